"""The file object that `open` gives for a file in the cache."""

import contextlib
import io
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from stoker._file_cache.hash_table import HashTable, TableEntry
from stoker._file_cache.sources import Stamp
from stoker._file_cache.versions import FileSource
from stoker._system.files import UnnamedFile

# Modules that want a descriptor only to read from it, so that a copy in RAM serves them.
READING_MODULES: set[str] = set()


class CachedFile(io.RawIOBase):
    """A stand-in for a `FileIO` that is open for reading. It reads from a cache's entry.

    Whatever the entry cannot do is left to the real file, which takes over from the same position.
    """

    mode, closefd = "rb", True
    _real: io.FileIO | None = None
    _pinned: io.FileIO | None = None
    _position = 0

    def __init__(
        self, name: str | bytes, source: FileSource, table: HashTable, entry: TableEntry
    ) -> None:
        self.name, self.source, self._table, self._entry = name, source, table, entry
        source.ends_with(self)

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
        if self._real is None and not self.closed and self._is_entry_right():
            start, stop = self._position, self._entry.size
            if size is not None and 0 <= size < stop - start:
                stop = start + size
            data = self._table.read(self._entry, start, stop) if start < stop else b""
            if data is not None:
                self._position += len(data)
                return data
        return self._take_over().read(size)

    def _is_entry_right(self) -> bool:
        """Whether the real file has the entry's bytes. Without a guard, only opening it asks."""
        is_guarded = self.source.guard is not None
        return self._pinned is None and (not is_guarded or self._is_same_or_unlinked())

    def _is_same_or_unlinked(self) -> bool:
        """A file that has lost its name stays as it was for those who have it open."""
        return self.source.is_current() or not self.source.has_its_name()

    def pin(self) -> None:
        """Open the real file now, and leave later reads to it. Any thread may call this."""
        with contextlib.suppress(OSError):
            if self._real is None and not self.closed:
                self._pinned = self._open_real()

    def _open_real(self) -> io.FileIO:
        """The file is judged once it is open, since another may take its name at any time."""
        source = self.source
        with contextlib.suppress(OSError):
            stamp = Stamp.of(os.fstat((real := io.FileIO(source.path)).fileno()))
            if (source.is_settled and stamp == source.stamp) or source.has_its_name():
                return real
            real.close()
        return self._open_copy() or io.FileIO(source.path)

    def _open_copy(self) -> io.FileIO | None:
        if (data := self.contents()) is None:
            return None
        (copy := UnnamedFile.in_memory().open()).write_at(0, data)
        return io.FileIO(os.dup(copy.fd))

    def contents(self) -> bytes | None:
        """All the bytes that the file had when it was opened, also once it is closed."""
        return self._table.read(self._entry)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: object) -> int:
        view = memoryview(buffer)  # type: ignore[arg-type]
        count = min(view.nbytes, self._entry.size - self._position)
        if count > 0 and self._real is None and not self.closed and self._is_entry_right():
            if self._table.read_into(self._entry, self._position, view.cast("B")[:count]):
                self._position += count
                return count
            self._take_over()
        if data := self.read(view.nbytes):
            view.cast("B")[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position if self._real is None and not self.closed else self.seek(0, 1)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        is_known = whence in (0, 1) or (whence == os.SEEK_END and self._is_entry_right())
        if self._real is None and not self.closed and is_known:
            position = operator.index(offset) + (0, self._position, self._entry.size)[whence]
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
        is_copied = self._real is None and self._is_open() and self._is_entry_right()
        return self._take_over(self._open_copy() if is_copied else None).fileno()

    def _take_over(self, copy: io.FileIO | None = None) -> io.FileIO:
        self._is_open()
        if self._real is None:
            self._real = copy or self._pinned or self._open_real()
            self._real.seek(self._position)
        return self._real

    def close(self) -> None:
        for file in (self._real, self._pinned):
            if file is not None:
                file.close()
        super().close()

    def __repr__(self) -> str:
        state = "[closed]" if self.closed else f"name={self.name!r} mode='rb' closefd=True"
        return f"<_io.FileIO {state}>"

    def __reduce__(self) -> str:
        raise TypeError("cannot pickle '_io.FileIO' object")


def rereader(file: Any, source: Any) -> Callable[[], bytes]:
    """A way to get the bytes of a file object that has this source, after it is closed."""
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is io.BytesIO:
        return io.BytesIO(raw.getvalue()).getvalue

    def reread() -> bytes:
        if type(raw) is CachedFile and (data := raw.contents()) is not None:
            return data
        with io.FileIO(source.path) as real:
            return real.readall()

    return reread


def descriptor_of(file: CachedFile | io.FileIO) -> int:
    """A descriptor from which native code can read the file's bytes."""
    return file.copy_fileno() if isinstance(file, CachedFile) else file.fileno()
