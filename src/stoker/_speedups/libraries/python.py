"""Python's own `open`, which pathlib, Pillow, `np.load` and `torch.load` all go through.

Its writes are seen as audit events, which cover `os.open` and the rest too, in every thread.
"""

import builtins
import functools
import io
import os
import pathlib
import sys
from typing import Any

from stoker._file_cache.client import CacheClient
from stoker._speedups.runtime import hooks, scope

_BINARY, _TEXT = ("rb", "br"), ("r", "rt", "tr")
_WRITING = os.O_WRONLY | os.O_RDWR
# For each event, which of its arguments is a path that gets new contents, and which one vanishes.
_EVENTS = {
    **dict.fromkeys(("open", "os.truncate"), (0, None)),
    **dict.fromkeys(("os.link", "os.symlink"), (1, None)),
    "os.rename": (1, 0),
    "os.remove": (None, 0),
}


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


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (event != "open" or arguments[2] & _WRITING):
        changed, removed = _EVENTS[event]
        if changed is not None:
            scope.announce_write(arguments[changed])
        if removed is not None and scope.current.sample.cache is not None:
            scope.announce_write(arguments[removed])


hooks.WRITE_WATCHES.append(functools.cache(lambda: sys.addaudithook(_audit)))
hooks.reader(builtins, "open", _open)
hooks.reader(io, "open", _open)
if hasattr(pathlib, "_normal_accessor"):  # Python 3.10 took `open` on import,
    hooks.reader(pathlib._normal_accessor, "open", _open)
if hasattr(shell := sys.modules.get("IPython.core.interactiveshell"), "io_open"):
    hooks.reader(shell, "io_open", _open)  # and so did a notebook's `open`.
