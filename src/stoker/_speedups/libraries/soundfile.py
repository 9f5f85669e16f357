"""soundfile through the cache: a file's bytes, the results of `read`, and FLAC block by block."""

import contextlib
import os
import threading
import time
import weakref
from typing import Any

import numpy as np
import soundfile
from soundfile import SoundFile, _ffi, _snd

from stoker._file_cache.cached_file import CachedFile
from stoker._file_cache.client import CacheClient
from stoker._inspect.libraries import trust
from stoker._speedups.media import files, sounds
from stoker._speedups.media.checks import CachedPath
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch

VERSIONS = "soundfile", soundfile.__version__, soundfile.__libsndfile_version__
_BLOCK = 1 << 16  # Frames.
_DTYPES = {"double": np.float64, "float": np.float32, "int": np.int32, "short": np.int16}

_PATH = CachedPath("cached soundfile", "soundfile")
_sources: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # Of FLAC files.
latest = threading.local()  # Its `format` is that of the file which the thread last read from.


def _open(
    cache: CacheClient, original: Any, self: Any, file: Any, mode_int: int, closefd: bool
) -> Any:
    if mode_int != _snd.SFM_READ:
        return original(self, file, mode_int, closefd)
    is_wanted = type(file) is not bytes and not sounds.is_kept_above()
    source, handle = files.source_of(cache, file) if is_wanted else None, None
    if source is not None and hasattr(file, "read") and file.tell():
        source = None
    if (opened := files.hold(cache, file)) is not None:
        with contextlib.suppress(RuntimeError):  # libsndfile tells a few formats by their names.
            if isinstance(opened, CachedFile):
                handle = original(self, opened, mode_int, closefd)
            else:
                with opened:  # libsndfile closes the descriptor, even if it fails.
                    handle = original(self, os.dup(opened.fileno()), mode_int, True)
    if handle is None:
        handle = original(self, file, mode_int, closefd)
    if source is not None and self.format == "FLAC" and type(self) is SoundFile:
        _sources[self] = source
    return handle


def _block(cache: CacheClient, sound: Any, ctype: str, number: int) -> Any:
    """A block of a FLAC file, which is the same wherever the decoder came from; or None."""
    source, key = _sources[sound], (VERSIONS, ctype, number)
    if (kept := cache.find(source, key)) is None:
        shape = min(_BLOCK, sound.frames - number * _BLOCK), sound.channels
        block = np.empty(shape, _DTYPES[ctype])
        if not (cache.admits(source, block.nbytes) and source.is_current()):
            return None
        began, file = time.perf_counter(), files.again(sound.name, source)
        _sources[sound] = None  # Unless all goes well: a damaged file is left to the library.
        try:  # With a decoder of its own, since an error would stay with the program's.
            with sounds.kept_here(), SoundFile(file) as spare:
                spare.seek(number * _BLOCK)
                if len(spare.read(out=block)) < len(block):
                    return None
        except (RuntimeError, OSError):
            return None
        if cache.keep(source, key, block, time.perf_counter() - began):
            _sources[sound] = source
        kept = cache.find(source, key)
    return kept


def _from_blocks(cache: CacheClient, sound: Any, buffer: Any, ctype: str, start: int) -> bool:
    width = sound.channels * _ffi.sizeof(ctype)
    while buffer:
        number, offset = divmod(start, _BLOCK)
        part = buffer[: (_BLOCK - offset) * width]
        kept = _block(cache, sound, ctype, number)
        if kept is None or not kept.read_into(part, offset * width):
            return False
        buffer, start = buffer[len(part) :], start + len(part) // width
    return True


def _cdata_io(
    cache: CacheClient, original: Any, self: Any, action: str, data: Any, ctype: str, frames: Any
) -> Any:
    is_wanted = action == "read" and _sources.get(self) and not self.closed and _PATH.is_on()
    if is_wanted and not getattr(self.name, "closed", False) and WATCH.holds():
        start = self.tell()
        count = min(int(frames), self.frames - start)
        buffer = memoryview(_ffi.buffer(data, max(count, 0) * self.channels * _ffi.sizeof(ctype)))
        if 0 < count == frames and _from_blocks(cache, self, buffer, ctype, start):
            if not _PATH.is_due():
                self.seek(start + count)
                latest.format = self.format
                return count
            ours, count = bytes(buffer), original(self, action, data, ctype, frames)
            if ours != buffer:
                _PATH.switch_off()
            return count
    latest.format = None  # Also if it raises, after a block has been read.
    frames = original(self, action, data, ctype, frames)
    latest.format = self.format
    return frames


def _read(
    cache: CacheClient, original: Any, file: Any, frames: Any, start: Any, stop: Any, *rest: Any
) -> Any:
    def read() -> Any:
        latest.format = None
        return original(file, frames, start, stop, *rest)

    def is_fit() -> bool:  # A slice of FLAC is in its blocks.
        return latest.format is not None and (span[:2] == (0, None) or latest.format != "FLAC")

    is_plain = all(isinstance(n, int | np.integer) for n in (frames, start, stop or 0))
    if not (is_plain and all(map(is_setting, rest)) and WATCH.holds()):
        return read()
    end = start + frames if frames >= 0 else stop
    span = int(start), None if end is None else int(end), int(frames), stop is None
    return sounds.SoundCall(cache, file, (VERSIONS, rest)).result(_PATH, span, read, is_fit)


def is_setting(value: Any) -> bool:
    """Whether a value's `repr` says all about it."""
    is_dtype = isinstance(value, np.dtype) or any(value is one for one in _DTYPES.values())
    return is_dtype or value is None or isinstance(value, str | int | float)


trust("soundfile")  # The module for librosa may import this one before the registry does.
_METHODS = [name for name, value in vars(SoundFile).items() if callable(value)]
WATCH = CodeWatch(Calls((soundfile.read,), (SoundFile,), " ".join(_METHODS), inside=()))
hooks.reader(SoundFile, "_open", _open)
hooks.reader(SoundFile, "_cdata_io", _cdata_io)
hooks.code_reader(soundfile, "read", _read)
