"""Files that the processes of one host map together, and that cost few descriptors."""

from __future__ import annotations

import collections
import contextlib
import errno
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from multiprocessing import reduction
from typing import Any, ClassVar

from stoker._system import memfd
from stoker._system.mapping import map_part
from stoker._system.places import remove

try:
    import fcntl
except ImportError:  # On Windows two writers may collide, which costs one of them a re-read.
    fcntl = None  # type: ignore[assignment]

_BINARY = getattr(os, "O_BINARY", 0)
_MOST_OPEN = 128  # named files
_ALONE_UP_TO = 32  # tenants of a pool


class OpenFile:
    """A descriptor that stays open for as long as something refers to it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.has_locks = fcntl is not None  # Some network file systems turn out to have none.
        weakref.finalize(self, os.close, fd).atexit = False

    def size(self) -> int:
        if sys.platform == "win32":  # There the position is in use for reading and writing.
            return os.fstat(self.fd).st_size
        return os.lseek(self.fd, 0, os.SEEK_END)

    def identity(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_dev, status.st_ino

    def read_at(self, offset: int, size: int) -> bytes:
        """Where the system lacks pread, threads must take turns."""
        if hasattr(os, "pread"):
            return os.pread(self.fd, size, offset)
        os.lseek(self.fd, offset, os.SEEK_SET)
        return os.read(self.fd, size)

    def write_at(self, offset: int, data: Any) -> None:
        """Write all of `data`. Where the system lacks pwrite, threads must take turns."""
        if type(data) is not bytes:
            view = memoryview(data)
            data = view.cast("B") if view.nbytes else b""
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self.fd, data, offset)
            else:
                os.lseek(self.fd, offset, os.SEEK_SET)
                count = os.write(self.fd, data)
            offset, data = offset + count, data[count:]


class WriteLock:
    """A context in which no other thread or process writes to a file, if each of them uses one."""

    # A POSIX record lock keeps out other processes only. A signal's handler may write too.
    _threads = threading.RLock()

    def __init__(self, opened: OpenFile) -> None:
        self._opened = opened

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            self._lock(exclusive=True)
        except BaseException:
            self._threads.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._lock(exclusive=False)
        finally:
            self._threads.release()

    def _lock(self, exclusive: bool) -> None:
        if self._opened.has_locks:
            try:
                fcntl.lockf(self._opened.fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_UN)
            except OSError as error:
                self._opened.has_locks = error.errno == errno.EDEADLK


if hasattr(os, "register_at_fork"):  # Another thread may have held the lock.
    os.register_at_fork(after_in_child=WriteLock._threads._at_fork_reinit)  # type: ignore[attr-defined]


class SharedFile:
    """A file that follows its owner into child processes, under any start method."""

    view = memoryview(b"")  # All of it, as of the last `map`.

    def open(self) -> OpenFile:
        raise NotImplementedError

    def size(self) -> int:
        return self.open().size()

    def map(self) -> memoryview:
        opened = self.open()
        if size := opened.size():
            self.view = map_part(opened.fd, 0, size)
        return self.view

    def __reduce__(self) -> Any:
        raise TypeError("a shared file travels only to child processes")


class UnnamedFile(SharedFile):
    """A file that the system removes when its last user ends, even by a kill."""

    _held: ClassVar[MutableMapping[tuple[int, int], UnnamedFile]] = weakref.WeakValueDictionary()

    def __init__(self, fd: int, path: str = "") -> None:
        self._descriptor = OpenFile(fd)
        self._path = path  # Windows hands no descriptors on, so a child opens the name.
        self._held.setdefault(self._descriptor.identity(), self)

    @classmethod
    def in_memory(cls) -> UnnamedFile:
        fd = memfd.create("stoker-data")
        return cls.on_disk(None) if fd is None else cls(fd)

    @classmethod
    def on_disk(cls, folder: str | None) -> UnnamedFile:
        fd, path = tempfile.mkstemp(prefix="stoker-", dir=folder)
        if sys.platform == "win32":
            os.close(fd)
            return cls.reopen(path)
        os.unlink(path)
        return cls(fd)

    @classmethod
    def reopen(cls, address: str) -> UnnamedFile:
        """The file that another process has open. No second descriptor is spent on one."""
        status = os.stat(address)
        flags = os.O_RDWR | _BINARY | getattr(os, "O_TEMPORARY", 0)
        return cls._held.get((status.st_dev, status.st_ino)) or cls(
            os.open(address, flags), address
        )

    def open(self) -> OpenFile:
        return self._descriptor


def _send_unnamed(file: UnnamedFile) -> Any:
    if sys.platform == "win32":
        return UnnamedFile.reopen, (file._path,)
    return _receive_unnamed, (reduction.DupFd(file.open().fd),)


def _receive_unnamed(handle: Any) -> UnnamedFile:
    return UnnamedFile(handle.detach())


class NamedFile(SharedFile):
    """A file that is closed while many others are in use, and opened again by its path.

    If another file has taken the path meanwhile, only what is mapped can still be read.
    """

    _open: ClassVar[collections.deque[OpenFile]] = collections.deque(maxlen=_MOST_OPEN)

    def __init__(self, path: str, flags: int, identity: tuple[int, int] | None = None) -> None:
        self._path, self._flags, self._identity = path, flags, identity
        self._descriptor: Callable[[], OpenFile | None] = lambda: None

    def open(self) -> OpenFile:
        opened = self._descriptor()
        if opened is None:
            opened = OpenFile(os.open(self._path, self._flags | _BINARY, 0o600))
            if self._identity not in (None, identity := opened.identity()):
                raise OSError(errno.ENOENT, "its file was replaced")
            self._identity, self._flags = identity, self._flags & ~(os.O_CREAT | os.O_EXCL)
            self._descriptor = weakref.ref(opened)
            self._open.append(opened)
        return opened

    def size(self) -> int:
        try:
            return self.open().size()
        except OSError:
            return len(self.view)

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, this module's imports may be gone)
            self._open.remove(self._descriptor())  # type: ignore[arg-type]
        except (ValueError, RuntimeError):  # It is closed, or soon will be.
            pass


def _send_named(file: NamedFile) -> Any:
    return _receive_named, (file._path, file._flags, file._identity)


def _receive_named(path: str, flags: int, identity: tuple[int, int]) -> NamedFile:
    file = NamedFile(path, flags, identity)
    with contextlib.suppress(OSError):
        file.map()
    return file


class FilePool:
    """A supply of unnamed files: one for each of the first tenants, and shared by later ones.

    A file's memory returns only when all its tenants are gone, so no file takes more than a
    quarter of them. Ten thousand then need 60 files.
    """

    def __init__(self, make: Callable[[], UnnamedFile]) -> None:
        self._make = make
        self._tenants: weakref.WeakKeyDictionary[UnnamedFile, int] = weakref.WeakKeyDictionary()
        self._spare: dict[int, weakref.ref[UnnamedFile]] = {}  # By the process that may fill it.

    @contextlib.contextmanager
    def next_file(self) -> Iterator[tuple[UnnamedFile, bool]]:
        """A file for one more tenant, and whether others may use it too after this block."""
        total = sum(self._tenants.values())
        shares, spare = total >= _ALONE_UP_TO, self._spare.pop(os.getpid(), None)
        file = (spare() if shares and spare else None) or self._make()
        yield file, shares
        self._tenants[file] = self._tenants.get(file, 0) + 1
        if shares and self._tenants[file] < total // 4:
            self._spare[os.getpid()] = weakref.ref(file)


def replace_file(path: str, pieces: Iterable[bytes], mode: int = 0o600) -> None:
    """Write a file that appears whole or not at all."""
    draft = f"{path}.{os.urandom(8).hex()}.stoker-draft"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
        os.replace(draft, path)
    finally:
        remove(draft)


def next_start(file: OpenFile) -> int:
    """The first offset past the file's end at which a mapping may begin."""
    return -(-file.size() // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY


reduction.ForkingPickler.register(UnnamedFile, _send_unnamed)
reduction.ForkingPickler.register(NamedFile, _send_named)
