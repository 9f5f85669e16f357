"""`librosa.load` through the cache, with its mixing down and its resampling."""

from typing import Any

import soxr
from librosa import version
from librosa.core import audio

from stoker._file_cache.client import CacheClient
from stoker._inspect.libraries import trust
from stoker._speedups.libraries import soundfile
from stoker._speedups.media import sounds
from stoker._speedups.media.checks import CachedPath
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry

_VERSIONS = "librosa", version.version, soxr.__version__, soundfile.VERSIONS
_PATH = CachedPath("cached librosa.load", "librosa")


def _load(cache: CacheClient, original: Any, path: Any, **options: Any) -> Any:
    def read() -> Any:
        soundfile.latest.format = None
        return original(path, **options)

    settings = dict(options)
    start, length = settings.pop("offset") or 0, settings.pop("duration")
    is_plain = all(map(soundfile.is_setting, settings.values())) and all(
        isinstance(seconds, int | float) and abs(seconds) < 1e9 for seconds in (start, length or 0)
    )
    # The other resamplers are in packages that are not watched.
    is_known = is_plain and (options["sr"] is None or str(options["res_type"]).startswith("soxr"))
    if not (is_known and _WATCH.holds() and soundfile.WATCH.holds()):
        return read()
    span = start, None if length is None else start + length, length
    reading = sounds.SoundCall(cache, path, (_VERSIONS, settings))
    # If soundfile has failed, librosa has warned and used another decoder.
    return reading.result(_PATH, span, read, lambda: soundfile.latest.format is not None)


trust("soxr")
_STEPS = [(audio, "__soundfile_load"), (audio, "to_mono"), (audio, "resample"), (soxr, "resample")]
_STEPS += [(audio.util, "valid_audio"), (audio.util, "fix_length"), (audio.sf, "SoundFile")]
_ENTRIES = tuple(Entry(vars(module), name) for module, name in _STEPS if hasattr(module, name))
_WATCH = CodeWatch(Calls(entries=_ENTRIES, inside=()))
hooks.code_reader(audio, "load", _load)
