"""Python's own `open`, which pathlib, Pillow, `np.load` and `torch.load` all go through."""

import builtins
import io
import os
import pathlib
import sys
import time
import weakref
from typing import Any

from stoker._file_cache.client import CacheClient
from stoker._speedups.runtime import hooks, scope

_BINARY, _TEXT = ("rb", "br"), ("r", "rt", "tr")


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
    name = os.fspath(file) if is_plain and isinstance(file, (str, bytes, os.PathLike)) else None
    if name is None or (raw := cache.find_file(name)) is None:
        start = time.perf_counter()
        real = original(file, mode, buffering, encoding, errors, newline, closefd, opener)
        if name is not None and isinstance(real, io.IOBase):  # Else `open` is a mock.
            cache.missed(name, real.fileno(), start)
        return real
    opened = weakref.ref(raw)
    scope.current.sample.defer(lambda: None if opened() is None else cache.left_open.append(opened))
    if not buffering:
        return raw
    buffered = io.BufferedReader(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if mode in _BINARY:
        return buffered
    text = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
    text.mode = mode  # type: ignore[misc]
    return text


hooks.reader(builtins, "open", _open)
hooks.reader(io, "open", _open)
if hasattr(pathlib, "_normal_accessor"):  # Python 3.10 took `open` on import,
    hooks.reader(pathlib._normal_accessor, "open", _open)
if hasattr(shell := sys.modules.get("IPython.core.interactiveshell"), "io_open"):
    hooks.reader(shell, "io_open", _open)  # and so did a notebook's `open`.
