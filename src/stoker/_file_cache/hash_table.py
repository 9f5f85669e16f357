"""A table of byte strings in one file, which many processes read and add to.

The file has a header, a fixed array of links, and entries appended as they come. A key's first bits
choose a link, and its next bits lead down a binary tree of entries, so the table is never resized.
An entry is linked only after it is written, and a reader checks afterwards that it has not moved.
So readers take no lock, and a killed writer leaves only unused bytes.

The file is read, not mapped: it would count in every worker's resident memory and page tables.
"""

import contextlib
import os
import random
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from stoker._system.files import UnnamedFile, WriteLock

VERSION = 2
_MAGIC = b"STOKERFC"
_HEADER = struct.Struct("<8sI16s")  # Magic, version and name.
_UNUSED_AT = 32  # The count of the bytes that discarded entries take.
_LINK = struct.Struct("<q")
_LINK_BITS = {1: 18, 2: 15}  # By version.
_LINKS_AT = 4096
# An entry is two links and the checksum of its head; its head; its data; and on a disk, a checksum
# for each block of the data.
_ENTRY = struct.Struct("<qqQ16sI32s")
_HEAD = struct.Struct("<16sI32s")  # Key, the data's size, and label.
_HEAD_AT = _ENTRY.size - _HEAD.size
_SUM = struct.Struct("<Q")
_NO_LINKS = bytes(2 * _LINK.size)
_NO_KEY = bytes(16)  # Of a discarded entry.
_BLOCK = 1 << 15
MOST_BYTES = 1 << 30  # Of an entry's data. One system call reads that much.
UNUSED_SHARE = 1 / 16  # Of a table, above which it pays to close the gaps.


class TableEntry(NamedTuple):
    """Where a key's data lies."""

    offset: int
    size: int
    label: bytes  # 32 bytes that are the caller's to use.
    checksum: int
    key: bytes


def write_header(file: UnnamedFile, name: bytes = b"") -> None:
    """Make a new file an empty table. Its links take room only as they are written."""
    file.open().write_at(0, _HEADER.pack(_MAGIC, VERSION, name))
    os.ftruncate(file.open().fd, _LINKS_AT + (_LINK.size << _LINK_BITS[VERSION]))


def version_of(file: UnnamedFile, name: bytes = b"") -> int | None:
    """The format version of the table of that name; None if the file is something else."""
    magic, version, found = _HEADER.unpack(file.open().read_at(0, _HEADER.size).ljust(_HEADER.size))
    return version if (magic, found) == (_MAGIC, name.ljust(16, b"\0")) else None


class HashTable:
    """The table. Keys are hashes of 16 bytes. No method raises OSError."""

    def __init__(self, file: UnnamedFile, on_disk: bool, version: int = VERSION) -> None:
        self.file, self.on_disk = file, on_disk
        self._opened = file.open()
        self._fd, self._link_bits = self._opened.fd, _LINK_BITS[version]
        self._entries_at = _LINKS_AT + (_LINK.size << self._link_bits)

    def __reduce__(self) -> Any:
        return HashTable, (self.file, self.on_disk)

    def used(self) -> int:
        """The bytes that the entries take."""
        try:
            return max(0, os.lseek(self._fd, 0, os.SEEK_END) - self._entries_at)
        except OSError:
            return 0

    def room_for(self, size: int) -> int:
        """The bytes that an entry with so much data takes."""
        return _ENTRY.size + size + self.on_disk * _SUM.size * -(-size // _BLOCK)

    def find(self, key: bytes) -> TableEntry | None:
        return self._search(key)[0]

    def _search(self, key: bytes) -> tuple[TableEntry | None, int]:
        """The entry, and the place of the link to it. A damaged entry ends its branch."""
        bits = int.from_bytes(key, "little")
        link = _LINKS_AT + _LINK.size * (bits & ((1 << self._link_bits) - 1))
        bits >>= self._link_bits
        try:
            (offset,) = _LINK.unpack(os.pread(self._fd, _LINK.size, link))
            while offset > link:  # Links lead forward, so a damaged one makes no loop.
                start = os.pread(self._fd, _ENTRY.size, offset)
                left, right, expected, found, size, label = _ENTRY.unpack(start)
                if checksum(start[_HEAD_AT:], offset) != expected:
                    break
                if found == key:
                    return TableEntry(offset, size, label, expected, key), link
                link, offset = (offset + _LINK.size, right) if bits & 1 else (offset, left)
                bits >>= 1
        except (OSError, struct.error):
            pass
        return None, link

    def entries(self, sample: int | None = None) -> Iterator[TableEntry]:
        """All the entries, or those under so many links that are chosen at random."""
        with contextlib.suppress(OSError, ValueError):
            links = np.frombuffer(
                os.pread(self._fd, self._entries_at - _LINKS_AT, _LINKS_AT), "<i8"
            )
            waiting = links[links > 0].tolist()
            if sample is not None and sample < len(waiting):
                waiting = random.Random().sample(waiting, sample)
            while waiting:
                with contextlib.suppress(OSError, struct.error):
                    start = os.pread(self._fd, _ENTRY.size, offset := waiting.pop())
                    *children, expected, key, size, label = _ENTRY.unpack(start)
                    if checksum(start[_HEAD_AT:], offset) == expected:
                        waiting += {child for child in children if child > offset}
                        if key != _NO_KEY:
                            yield TableEntry(offset, size, label, expected, key)

    def _is_there(self, entry: TableEntry) -> bool:
        found = os.pread(self._fd, _SUM.size, entry.offset + len(_NO_LINKS))
        return found == _SUM.pack(entry.checksum)

    def read(self, entry: TableEntry, start: int = 0, stop: int | None = None) -> bytes | None:
        """A part of an entry's data. None if the entry has moved, is gone, or is damaged."""
        at, stop = entry.offset + _ENTRY.size, entry.size if stop is None else stop
        try:
            if not self.on_disk:
                data = os.pread(self._fd, stop - start, at + start)
                return data if len(data) == stop - start and self._is_there(entry) else None
            first = start // _BLOCK
            end = min(entry.size, -(-stop // _BLOCK) * _BLOCK)
            blocks = os.pread(self._fd, end - first * _BLOCK, at + first * _BLOCK)
            sums = _sums(blocks, entry.checksum + first)
            expected = os.pread(self._fd, len(sums), at + entry.size + _SUM.size * first)
            if len(blocks) == end - first * _BLOCK and sums == expected:
                return blocks[start - first * _BLOCK : stop - first * _BLOCK]
        except OSError:
            pass
        self.discard(entry)
        return None

    def read_into(self, entry: TableEntry, start: int, view: memoryview) -> bool:
        """As `read`, into bytes that are at hand."""
        if self.on_disk:
            if (data := self.read(entry, start, start + len(view))) is not None:
                view[:] = data
            return data is not None
        try:
            count = os.preadv(self._fd, [view], entry.offset + _ENTRY.size + start)
            return count == len(view) and self._is_there(entry)
        except OSError:
            return False

    def add(
        self, key: bytes, label: bytes = b"", *parts: Any, fits: Callable[[], bool] = lambda: True
    ) -> bool:
        """Keep the parts as one, unless the key has an entry. False if they are not kept.

        `fits` is asked once they are written, so that it counts what others write meanwhile.
        """
        with contextlib.suppress(OSError), WriteLock(self._opened):
            entry, link = self._search(key)
            if entry is not None:
                return True
            offset = max(self._opened.size(), self._entries_at)
            if self._write(offset, key, label, parts) and fits():
                self._opened.write_at(link, _LINK.pack(offset))
                return True
            os.ftruncate(self._fd, offset)
        return False

    def _write(self, offset: int, key: bytes, label: bytes, parts: Any) -> bool:
        head = _HEAD.pack(key, size := sum(map(len, parts)), label)
        expected = checksum(head, offset)
        if self.on_disk:
            parts = (data := b"".join(parts)), _sums(data, expected)
        pieces = [_NO_LINKS + _SUM.pack(expected) + head, *parts]
        return os.pwritev(self._fd, pieces, offset) == self.room_for(size)

    def discard(self, entry: TableEntry) -> None:
        """Let the key take another entry. This one's links stay, and its room until `compact`."""
        head = bytes(_HEAD.size)
        with contextlib.suppress(OSError), WriteLock(self._opened):
            if self._is_there(entry):
                blank = _SUM.pack(checksum(head, entry.offset)) + head
                self._opened.write_at(entry.offset + len(_NO_LINKS), blank)
                self._set_unused(self._unused() + self.room_for(entry.size))

    def _unused(self) -> int:
        return int.from_bytes(os.pread(self._fd, _SUM.size, _UNUSED_AT), "little")

    def _set_unused(self, count: int) -> None:
        self._opened.write_at(_UNUSED_AT, _SUM.pack(min(count, self.used())))

    def compact(self) -> None:
        """If there are many gaps, slide the entries together. Readers miss them meanwhile."""
        with contextlib.suppress(OSError), WriteLock(self._opened):
            if self._unused() <= self.used() * UNUSED_SHARE:
                return
            entries, end = sorted(self.entries()), self._entries_at
            self._set_unused(self.used())  # After a kill, the next call takes back what is left.
            self._opened.write_at(_LINKS_AT, bytes(self._entries_at - _LINKS_AT))
            for entry in entries:
                if entry.offset == end:
                    self._opened.write_at(end, _NO_LINKS)
                elif (data := self.read(entry)) is None:
                    continue
                elif not self._write(end, entry.key, entry.label, [data]):
                    break
                self._opened.write_at(self._search(entry.key)[1], _LINK.pack(end))
                end += self.room_for(entry.size)
            os.ftruncate(self._fd, end)
            self._set_unused(0)


def _sums(data: Any, seed: int) -> bytes:
    """Each block's checksum. The seed ties it to its entry and to its place there."""
    view = memoryview(data)
    sums = [
        checksum(view[start : start + _BLOCK], seed + start // _BLOCK)
        for start in range(0, len(view), _BLOCK)
    ]
    return struct.pack(f"<{len(sums)}Q", *sums)


class Tables(tuple[HashTable, ...]):
    """Tables among which keys are divided, since the kernel lets only one process write a file."""

    def of(self, key: bytes) -> HashTable:
        return self[key[-1] % len(self)]

    def used(self) -> int:
        return sum(map(HashTable.used, self))
