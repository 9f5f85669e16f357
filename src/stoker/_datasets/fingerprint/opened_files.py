"""A watch on the files that the reading of a sample opens or looks for."""

from __future__ import annotations

import functools
import os
import re
import stat
import sys
import threading
from typing import Any

from stoker._speedups.runtime import scope
from stoker._system.files import OpenFile
from stoker._util.patching import Patch

Stamp = tuple[int, int, int]  # A file's size, and the times of its last write and last change.
ABSENT: Stamp = (-1, 0, 0)
# What changes by itself, what is installed, and stoker's own stores.
NO_SOURCE = re.compile(
    r"^/(proc/(?!self/cwd/)|(sys|etc|(usr/)?lib(64)?)/)"
    r"|[/\\]((site|dist)-packages|lib/python3[.\d]+|__pycache__|stoker-shards-\w+)[/\\]"
    r"|\.stoker-|shard-\d{5}[-\d]*\.arrow$"
)
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CODE_READERS = ("importlib._bootstrap_external", "zipimport", "linecache", "tokenize")
# Native code raises no audit event, so these get hooks. Each takes the path first. soundfile calls
# `stat` before it opens a file, and pyarrow and Polars call `expanduser`.
_TAKE_PATHS = {
    "os": ("stat",),
    "os.path": ("expanduser",),
    "cv2": ("imread", "imreadmulti"),
    "h5py._hl.files": ("make_fid",),
    "safetensors.numpy": ("safe_open",),
    "safetensors.torch": ("safe_open",),
    "torchvision.io.image": ("read_file",),
}
_stat = os.stat


class _Thread(threading.local):
    """What a thread is watched by, and where Linux counts the bytes that it reads."""

    watch: FileWatch | None = None
    counter: tuple[int, OpenFile | None] = (0, None)  # It is of one process.


this_thread = _Thread()
_watches: list[FileWatch] = []
_patches: dict[tuple[Any, str], Patch] = {}
_lock = threading.RLock()


def stamp_of(path: str) -> Stamp | None:
    """None for a pipe or a device. A folder has no size."""
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISDIR(status.st_mode):
        return -2, status.st_mtime_ns, 0
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_file else None


class FileWatch:
    """A context that stamps each file before it is read.

    A thread without a watch may be a helper of the dataset's, so its files count in all watches.
    """

    def __init__(self) -> None:
        self.stamps: dict[str, Stamp] = {}
        self.written: set[str] = set()
        self.missed_some = False  # Whether it read files that no hook saw.
        self._room = 0  # The bytes that the files which were seen account for.

    def __enter__(self) -> FileWatch:
        self._before = _bytes_read()[1]
        self._outer = this_thread.watch, scope.current.skips_cache
        # The loader's cache of files would serve them unseen.
        this_thread.watch, scope.current.skips_cache = self, True
        with _lock:
            _watches.append(self)
            _hook()
        return self

    def __exit__(self, *exception: object) -> None:
        this_thread.watch, scope.current.skips_cache = self._outer
        with _lock:
            _watches.remove(self)
            while _patches and not _watches:
                _patches.popitem()[1].undo()
        self.missed_some |= _bytes_read()[0] - self._before > self._room
        self.stamps = {p: stamp for p, stamp in self.stamps.copy().items() if p not in self.written}

    def note(self, path: str, how: str, is_code: bool) -> None:
        if how == "write":
            self.written.add(path)
        elif (stamp := self.stamps.get(path) or stamp_of(path)) is not None:
            self._room += 2 * max(0, stamp[0])  # Many readers go over a part twice.
            if stamp[0] == -2 and how != "list":
                self.missed_some |= how == "expanduser"  # A library may read all that is in it.
            elif not (is_code or NO_SOURCE.search(path)):
                self.stamps[path] = stamp


def _bytes_read() -> tuple[int, int]:
    """This thread's count before and after this look at it. Zeros where there is none."""
    pid, file = this_thread.counter
    try:
        if pid != os.getpid():
            this_thread.counter = os.getpid(), None
            file = OpenFile(os.open("/proc/thread-self/io", os.O_RDONLY))
            this_thread.counter = os.getpid(), file
        text = b"rchar: 0" if file is None else os.pread(file.fd, 32, 0)
        count = int(text.split()[1])
    except (OSError, ValueError, IndexError):
        return 0, 0
    return count, count + len(text)


def _note(path: Any, how: str) -> None:
    if isinstance(path, str | bytes | os.PathLike) and (name := os.fsdecode(path)):
        is_code = sys._getframe(2).f_globals.get("__name__") in _CODE_READERS
        for watch in [this_thread.watch] if this_thread.watch else _watches[:]:
            watch.note(name, how, is_code)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _watches:
        if event == "open":
            _note(arguments[0], "write" if arguments[2] & _WRITING else "open")
        elif event == "sqlite3.connect":
            _note(arguments[0], "open")
        elif event in ("os.listdir", "os.scandir"):
            _note(arguments[0], "list")


class _Noting(functools.partial[Any]):
    """A function that notes its first argument, and otherwise passes for the one that it calls."""

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if _watches:
            path = arguments[0] if arguments else options.get("filename")
            _note(path, getattr(self.func, "__name__", ""))
        return self.func(*arguments, **options)

    def __eq__(self, other: object) -> bool:  # for `os.stat in os.supports_fd`
        return other is self or other is self.func

    def __hash__(self) -> int:
        return hash(self.func)

    def __reduce__(self) -> Any:
        return functools.partial, (self.func,)


def _hook() -> None:
    _start()
    for module, names in _TAKE_PATHS.items():
        if (owner := sys.modules.get(module)) is not None:
            for name in names:
                if (owner, name) not in _patches and name in vars(owner):
                    _patches.setdefault((owner, name), Patch(owner, name, _Noting)).apply()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # Another thread may have held it.
    _watches[:] = [watch for watch in _watches if watch is this_thread.watch]


@functools.cache
def _start() -> None:
    sys.addaudithook(_audit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
