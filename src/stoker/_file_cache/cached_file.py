"""The file object that `open` gives for a file in the cache."""

import io
import operator
import os
import sys

from stoker._file_cache.hash_table import HashTable, TableEntry
from stoker._system.files import UnnamedFile

# Modules that want a descriptor only to read from it, so that a copy in RAM serves them.
READING_MODULES: set[str] = set()


class CachedFile(io.RawIOBase):
    """A stand-in for a `FileIO` that is open for reading. It reads from a cache's entry.

    Whatever the entry cannot do is left to the real file, which takes over from the same position.
    """

    mode, closefd = "rb", True
    _real: io.FileIO | None = None
    _position = 0

    def __init__(self, name: str | bytes, path: str, store: HashTable, entry: TableEntry) -> None:
        self.name, self.entry = name, entry
        self._path, self._store = path, store

    def _is_open(self) -> bool:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        return True

    readable = seekable = _is_open

    def writable(self) -> bool:
        return not self._is_open()

    def write(self, data: object) -> int:
        self._is_open()
        raise io.UnsupportedOperation("File not open for writing")

    def truncate(self, size: int | None = None) -> int:
        return self.write(b"")

    def read(self, size: int | None = -1) -> bytes:
        if self._real is None and not self.closed:
            start, stop = self._position, self.entry.size
            if size is not None and 0 <= size < stop - start:
                stop = start + size
            data = self._store.read(self.entry, start, stop) if start < stop else b""
            if data is not None:
                self._position += len(data)
                return data
        return self._take_over().read(size)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: object) -> int:
        view = memoryview(buffer)  # type: ignore[arg-type]
        if data := self.read(view.nbytes):
            view.cast("B")[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position if self._real is None and not self.closed else self.seek(0, 1)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self._real is None and not self.closed and whence in (0, 1, 2):
            position = operator.index(offset) + (0, self._position, self.entry.size)[whence]
            if 0 <= position < 1 << 40:
                self._position = position
                return position
        return self._take_over().seek(offset, whence)

    def fileno(self) -> int:
        """The real file's descriptor, since the caller may map it, lock it or `stat` it."""
        if sys._getframe(1).f_globals.get("__name__") in READING_MODULES:
            return self.copy_fileno()
        return self._take_over().fileno()

    def copy_fileno(self) -> int:
        """The descriptor of a copy in RAM, for native code that only reads."""
        if self._real is None and self._is_open():
            data = self._store.read(self.entry, 0, self.entry.size)
            if data is not None:
                copy = UnnamedFile.in_memory().open()
                copy.write_at(0, data)
                return self._take_over(os.dup(copy.fd)).fileno()
        return self._take_over().fileno()

    def _take_over(self, descriptor: int | None = None) -> io.FileIO:
        self._is_open()
        if self._real is None:
            self._real = io.FileIO(self._path if descriptor is None else descriptor)
            self._real.seek(self._position)
        return self._real

    def close(self) -> None:
        if self._real is not None:
            self._real.close()
        super().close()

    def __repr__(self) -> str:
        state = "[closed]" if self.closed else f"name={self.name!r} mode='rb' closefd=True"
        return f"<_io.FileIO {state}>"

    def __reduce__(self) -> str:
        raise TypeError("cannot pickle '_io.FileIO' object")


def descriptor_of(file: CachedFile | io.FileIO) -> int:
    """A descriptor from which native code can read the file's bytes."""
    return file.copy_fileno() if isinstance(file, CachedFile) else file.fileno()
