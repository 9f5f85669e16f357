"""Unnamed files that the processes of one host map together."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any

from stoker._errors import StokerError

# A smaller block is cheaper to copy than to give two file descriptors.
_SHARE_FROM = 1 << 18
BINARY = getattr(os, "O_BINARY", 0)


class SharedFile:
    """An open file that follows its owner into child processes, under any start method."""

    def __init__(self, fd: int, reopen: tuple[str, int] | None = None) -> None:
        self.fd = fd
        self._reopen = reopen  # Windows hands no descriptors on, so a child opens the name.
        weakref.finalize(self, os.close, fd).atexit = False

    @classmethod
    def open(cls, path: str, flags: int) -> SharedFile:
        return cls(os.open(path, flags | BINARY, 0o666), (path, flags & ~os.O_CREAT))

    @classmethod
    def in_memory(cls) -> SharedFile:
        if hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):  # Some sandboxes forbid it.
                return cls(os.memfd_create("stoker-data"))
        return cls.on_disk(None)

    @classmethod
    def on_disk(cls, folder: str | None) -> SharedFile:
        """A file that the system removes when its last user ends, even by a kill."""
        fd, path = tempfile.mkstemp(prefix="stoker-", dir=folder)
        if sys.platform == "win32":
            os.close(fd)
            return cls.open(path, os.O_RDWR | os.O_TEMPORARY)
        os.unlink(path)
        return cls(fd)

    def size(self) -> int:
        if sys.platform == "win32":  # There the position is in use for writing.
            return os.fstat(self.fd).st_size
        return os.lseek(self.fd, 0, os.SEEK_END)

    def write_at(self, offset: int, data: Any) -> None:
        """Write all of `data`. Where the system lacks pwrite, threads must take turns."""
        done = 0
        if type(data) is bytes and hasattr(os, "pwrite"):  # twice for each sample of a cache
            done = os.pwrite(self.fd, data, offset)
            if done == len(data):
                return
        rest = memoryview(data)
        offset, rest = offset + done, rest.cast("B")[done:] if rest.nbytes else memoryview(b"")
        while rest:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self.fd, rest, offset)
            else:
                os.lseek(self.fd, offset, os.SEEK_SET)
                count = os.write(self.fd, rest)
            offset, rest = offset + count, rest[count:]

    def map(self, access: int = mmap.ACCESS_READ) -> memoryview:
        return memoryview(mmap.mmap(self.fd, 0, access=access))

    def __reduce__(self) -> Any:
        raise TypeError("a shared file travels only to child processes")


def _send_file(file: SharedFile) -> Any:
    if sys.platform == "win32":
        return SharedFile.open, file._reopen
    return _receive_file, (reduction.DupFd(file.fd),)


def _receive_file(handle: Any) -> SharedFile:
    return SharedFile(handle.detach())


class Block:
    """Bytes that child processes share and that an ordinary pickle copies."""

    def __init__(self, store: bytes | bytearray | SharedFile, writable: bool = False) -> None:
        self._store, self._writable = store, writable
        if isinstance(store, SharedFile):
            self.view = store.map(mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
        else:
            self.view = memoryview(bytearray(store) if writable else store)

    @classmethod
    def of(cls, pieces: Iterable[Any], writable: bool = False, always_share: bool = False) -> Block:
        """Join contiguous buffers, holding only one of them at a time."""
        small, file, size = bytearray(), None, 0
        for piece in pieces:
            view = memoryview(piece)
            if file is None and not always_share and size + view.nbytes < _SHARE_FROM:
                small += view.tobytes()
            else:
                file = _append(file, small, size, view)
            size += view.nbytes
        if file is None or not size:
            return cls(bytes(small), writable)
        block = cls(file, writable)
        # A page that only a worker has touched would count as that worker's private memory.
        block.view[:: mmap.PAGESIZE].tobytes()
        return block

    def __reduce__(self) -> Any:
        return Block.of, ([self.view.tobytes()], self._writable)

    def __deepcopy__(self, memo: Any) -> Block:
        return self


def _append(file: SharedFile | None, start: bytearray, size: int, data: memoryview) -> SharedFile:
    try:
        if file is None:
            file = SharedFile.in_memory()
            file.write_at(0, start)
        file.write_at(size, data)
    except OSError as error:
        raise StokerError(
            f"cannot hold {size + data.nbytes:,} bytes in shared memory: {error}"
        ) from error
    return file


def _send_block(block: Block) -> Any:
    return Block, (block._store, block._writable)


reduction.ForkingPickler.register(SharedFile, _send_file)
reduction.ForkingPickler.register(Block, _send_block)
