"""The hook on `open`, which pathlib, Pillow, `np.load` and `torch.load` all go through."""

import builtins
import io
import os
import pathlib
import sys
from typing import Any

from stoker._speedups.cache.cached_file import CachedFile
from stoker._speedups.cache.client import CacheClient
from stoker._speedups.cache.replacements import replace

_BINARY, _TEXT = ("rb", "br"), ("r", "rt", "tr")
_PATHS = (str, bytes, os.PathLike)


def _open(
    cache: CacheClient,
    original: Any,
    /,
    file: Any,
    mode: Any = "r",
    buffering: Any = -1,
    encoding: Any = None,
    errors: Any = None,
    newline: Any = None,
    closefd: Any = True,
    opener: Any = None,
) -> Any:
    if mode in _BINARY:
        is_plain = encoding is errors is newline is None and buffering != 1
    else:
        is_plain = mode in _TEXT and buffering != 0
    is_plain = is_plain and type(buffering) is int and closefd and opener is None
    name = os.fspath(file) if is_plain and isinstance(file, _PATHS) else None
    if name is None or (raw := cache.find(name)) is None:
        real = original(file, mode, buffering, encoding, errors, newline, closefd, opener)
        if name is not None and isinstance(real, io.IOBase):  # Else `open` is a mock.
            cache.missed(name, real.fileno())
        return real
    if not buffering:
        return raw
    buffered = io.BufferedReader(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if mode in _BINARY:
        return buffered
    text = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
    text.mode = mode  # type: ignore[misc]
    return text


def open_raw(cache: CacheClient, path: Any) -> CachedFile | io.FileIO | None:
    """For a library that would open `path` in native code. None leaves the error to it."""
    if not isinstance(path, _PATHS):
        return None
    try:
        if (file := cache.find(name := os.fspath(path))) is not None:
            return file
        cache.missed(name, (real := io.FileIO(name)).fileno())
        return real
    except (OSError, ValueError):
        return None


def descriptor_of(file: CachedFile | io.FileIO) -> int:
    """One that native code can read the bytes from."""
    return file.copy_fileno() if isinstance(file, CachedFile) else file.fileno()


replace(builtins, "open", _open)
replace(io, "open", _open)
if hasattr(pathlib, "_normal_accessor"):  # Python 3.10 took `open` on import,
    replace(pathlib._normal_accessor, "open", _open)
if hasattr(shell := sys.modules.get("IPython.core.interactiveshell"), "io_open"):
    replace(shell, "io_open", _open)  # and so did a notebook's `open`.
