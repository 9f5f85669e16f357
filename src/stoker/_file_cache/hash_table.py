"""A table of byte strings in one file, which many processes read and add to.

The file has a header, a fixed array of links, and entries appended as they come. A key's first bits
choose a link, and its next bits lead down a binary tree of entries, so the table is never resized.
An entry is linked only after it is written. So readers take no lock, and a killed writer leaves
only unused bytes.

The file is read, not mapped: it would count in every worker's resident memory and page tables.
"""

import contextlib
import os
import struct
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from stoker._system.files import UnnamedFile, WriteLock

VERSION = 1
_MAGIC = b"STOKERFC"
_HEADER = struct.Struct("<8sI16s")  # Magic, version and name.
_LINK = struct.Struct("<q")
_LINK_BITS = 18
_LINKS_AT = 4096
_ENTRIES_AT = _LINKS_AT + (_LINK.size << _LINK_BITS)
# An entry is two links and the checksum of its head; its head; its data; and on a disk, a checksum
# for each block of the data.
_ENTRY = struct.Struct("<qqQ16sI32s")
_HEAD = struct.Struct("<16sI32s")  # Key, the data's size, and label.
_HEAD_AT = _ENTRY.size - _HEAD.size
_SUM = struct.Struct("<Q")
_BLOCK = 1 << 15
MOST_BYTES = 1 << 30  # Of an entry's data. One system call reads that much.


class TableEntry(NamedTuple):
    """Where a key's data lies."""

    offset: int
    size: int
    label: bytes  # 32 bytes that are the caller's to use.
    checksum: int


class HashTable:
    """The table. Keys are hashes of 16 bytes. Nothing is evicted, and no method raises OSError."""

    def __init__(self, file: UnnamedFile, on_disk: bool) -> None:
        self.file, self.on_disk = file, on_disk
        self._opened = file.open()
        self._fd = self._opened.fd

    def __reduce__(self) -> Any:
        return HashTable, (self.file, self.on_disk)

    @staticmethod
    def format(file: UnnamedFile, name: bytes = b"") -> None:
        """Make a new file an empty store. Its links take room only as they are written."""
        file.open().write_at(0, _HEADER.pack(_MAGIC, VERSION, name))
        os.ftruncate(file.open().fd, _ENTRIES_AT)

    @staticmethod
    def fault(file: UnnamedFile, name: bytes = b"") -> str | None:
        """Why a file is not the store of that name, as a phrase that completes "the cache ..."."""
        header = file.open().read_at(0, _HEADER.size)
        if header == _HEADER.pack(_MAGIC, VERSION, name):
            return None
        magic, version, _ = _HEADER.unpack(header.ljust(_HEADER.size))
        if magic == _MAGIC and version != VERSION:
            return f"has format version {version}, and this stoker reads {VERSION}"
        return "has a damaged header"

    def used(self) -> int:
        """The bytes that the entries take."""
        try:
            return max(0, os.lseek(self._fd, 0, os.SEEK_END) - _ENTRIES_AT)
        except OSError:
            return 0

    def find(self, key: bytes) -> TableEntry | None:
        return self._search(key)[0]

    def _search(self, key: bytes) -> tuple[TableEntry | None, int]:
        """The entry, and the place of the link to it. A damaged entry ends its branch."""
        bits = int.from_bytes(key, "little")
        link = _LINKS_AT + _LINK.size * (bits & ((1 << _LINK_BITS) - 1))
        bits >>= _LINK_BITS
        try:
            (offset,) = _LINK.unpack(os.pread(self._fd, _LINK.size, link))
            while offset > link:  # Links lead forward, so a damaged one makes no loop.
                start = os.pread(self._fd, _ENTRY.size, offset)
                left, right, expected, found, size, label = _ENTRY.unpack(start)
                if checksum(start[_HEAD_AT:], offset) != expected:
                    break
                if found == key:
                    return TableEntry(offset, size, label, expected), link
                link, offset = (offset + _LINK.size, right) if bits & 1 else (offset, left)
                bits >>= 1
        except (OSError, struct.error):
            pass
        return None, link

    def read(self, entry: TableEntry, start: int, stop: int) -> bytes | None:
        """A part of an entry's data. None if it is damaged, and then the entry is discarded."""
        at = entry.offset + _ENTRY.size
        try:
            if not self.on_disk:
                return os.pread(self._fd, stop - start, at + start)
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

    def add(self, key: bytes, label: bytes = b"", data: Any = b"", limit: int = 1 << 62) -> bool:
        """Keep `data`, unless the key has an entry. False if there is no room, or writing fails."""
        try:
            with WriteLock(self._opened):
                entry, link = self._search(key)
                if entry is not None:
                    return True
                offset = max(self._opened.size(), _ENTRIES_AT)
                head = _HEAD.pack(key, len(data), label)
                expected = checksum(head, offset)
                sums = _sums(data, expected) if self.on_disk else b""
                size = _ENTRY.size + len(data) + len(sums)
                if offset - _ENTRIES_AT + size > limit:
                    return False
                parts = [bytes(2 * _LINK.size), _SUM.pack(expected), head, data, sums]
                if os.pwritev(self._fd, parts, offset) != size:
                    os.ftruncate(self._fd, offset)
                    return False
                self._opened.write_at(link, _LINK.pack(offset))
        except OSError:
            return False
        return True

    def discard(self, entry: TableEntry) -> None:
        """Let the key take another entry. This one's room and its links stay."""
        head = bytes(_HEAD.size)
        with contextlib.suppress(OSError), WriteLock(self._opened):
            blank = _SUM.pack(checksum(head, entry.offset)) + head
            self._opened.write_at(entry.offset + 2 * _LINK.size, blank)


def _sums(data: Any, seed: int) -> bytes:
    """Each block's checksum. The seed ties it to its entry and to its place there."""
    view = memoryview(data)
    sums = [
        checksum(view[start : start + _BLOCK], seed + start // _BLOCK)
        for start in range(0, len(view), _BLOCK)
    ]
    return struct.pack(f"<{len(sums)}Q", *sums)
