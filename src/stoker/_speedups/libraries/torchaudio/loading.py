"""`torchaudio.load` through the cache.

Since version 2.9, it decodes the whole file with torchcodec and returns a view of that. So the
whole is kept once, and a hit copies only the part that the view shows.
"""

import functools
import sys
import time
from typing import Any

import torch
import torchaudio

from stoker._file_cache.client import CacheClient
from stoker._speedups.media import files, sounds
from stoker._speedups.media.checks import CachedPath
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry

_QUIET = True, None, 4096, None  # The settings for which it gives no warning.
_PATH = CachedPath("cached torchaudio.load", "torchaudio")


@functools.cache
def _watch(decoders: Any) -> CodeWatch:
    entry = Entry(vars(decoders), "AudioDecoder")
    kind = (entry.read(),) if isinstance(entry.read(), type) else ()
    inside = ("torchcodec.decoders.",)
    return CodeWatch(Calls((), kind, "get_all_samples", (entry,), inside))


def _load(
    cache: CacheClient,
    original: Any,
    uri: Any,
    start: Any,
    count: Any,
    normalize: Any,
    channels_first: Any,
    *rest: Any,
) -> Any:
    def read() -> Any:
        return original(uri, start, count, normalize, channels_first, *rest)

    def view(whole: torch.Tensor) -> torch.Tensor:
        part = whole[:, start : start + count if count > 0 else None]
        return part if channels_first else part.transpose(0, 1)

    # It is declared once torchaudio has imported torchcodec.
    codec = sys.modules.get("stoker._speedups.libraries.torchcodec")
    is_plain = type(start) is type(count) is int and start >= 0 and count != 0
    if codec is None or not is_plain or (normalize, *rest) != _QUIET:
        return read()
    reading = sounds.SoundCall(cache, uri, ("torchaudio", torchaudio.__version__, codec.VERSIONS))
    watches = codec.WATCH, _watch(sys.modules["torchcodec.decoders"])
    if reading.source is None or not (all(one.holds() for one in watches) and _PATH.is_on()):
        return read()
    if (kept := reading.find("whole", None)) is not None:
        strides = [step // kept.dtype.itemsize for step in kept.strides]
        whole = torch.empty_strided(kept.shape, strides, dtype=kept.dtype, device="cpu")
        rows = view(whole) if channels_first else view(whole).transpose(0, 1)
        offsets = (row * kept.strides[0] + start * kept.strides[1] for row in range(len(whole)))
        if rows.numel() and all(map(kept.read_into, rows, offsets)):
            return reading.deliver(_PATH, kept, view(whole), read)
        return read()
    if hasattr(uri, "read") and uri.tell():
        return read()
    began = time.perf_counter()
    with sounds.kept_here():
        whole, rate = original(uri)
    if files.is_container(files.head_of(uri)):
        reading.keep("whole", None, (whole, rate), time.perf_counter() - began)
    if start < whole.shape[1] or not start:
        return view(whole), rate
    if hasattr(uri, "read"):
        uri.seek(0)
    return read()


if (_HOME := sys.modules.get("torchaudio._torchcodec")) is not None:
    hooks.code_reader(_HOME, "load_with_torchcodec", _load)
