"""The zip files of `torch.save`. Any that is not exactly as torch writes them is refused."""

import os
import struct
import sys
from typing import Any

_EDGE_BYTES = 1 << 12  # Read from each end of the file, where all but the tensors' data lies.
_MOST_RECORDS = 1024
_ENTRY = struct.Struct("<16s4xIIH12sI")
_ENTRY_START = b"PK\x01\x02\0\0\0\0\x08\x08\0\0\0\0\0\0"  # Stored as it is, with no date.
_LOCAL = struct.Struct("<26sHH")
_LOCAL_START = b"PK\x03\x04\0\0\x08\x08" + bytes(18)
_END = struct.Struct("<4sQHH8xQQQQ" + "4s4xQI" + "4s4xHHII2x")  # zip64's two records, and zip's.
# What the records that describe the format must hold.
_CONSTANTS = {
    b"version": b"3\n",
    b"byteorder": sys.byteorder.encode(),
    b".format_version": b"1",
    b".storage_alignment": b"64",
}


class Unusual(Exception):
    """The error for a file that torch itself must read."""


def require(condition: object) -> None:
    if not condition:
        raise Unusual


class Archive:
    """An open file's records, by their names within its one folder."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._head: bytes = file.read(_EDGE_BYTES)
        require(self._head.startswith(_LOCAL_START))
        self._tail_start = file.seek(max(0, file.seek(0, os.SEEK_END) - _EDGE_BYTES))
        self._tail: bytes = file.read(_EDGE_BYTES)
        self._records = self._read_directory()
        require(b"version" in self._records and sys.byteorder == "little")
        for name in self._records:
            if name in _CONSTANTS:
                require(self.read(name) == _CONSTANTS[name])
            else:
                require(
                    name.startswith(b"data/") or name in (b"data.pkl", b".data/serialization_id")
                )

    def __contains__(self, name: bytes) -> bool:
        return name in self._records

    def _at(self, start: int, count: int) -> bytes:
        if start + count <= len(self._head):
            return self._head[start : start + count]
        if start >= self._tail_start:
            return self._tail[start - self._tail_start :][:count]
        self._file.seek(start)
        return self._file.read(count)

    def _read_directory(self) -> dict[bytes, tuple[int, int]]:
        """The start and size of each record's data."""
        end = self._tail[-_END.size :]
        count, size, start = _END.unpack(end)[5:8]
        require(
            count <= _MOST_RECORDS and start + size + len(end) == self._tail_start + len(self._tail)
        )
        zip64 = (
            b"PK\x06\x06",
            44,
            0x31E,
            45,
            count,
            count,
            size,
            start,
            b"PK\x06\x07",
            start + size,
            1,
        )
        require(end == _END.pack(*zip64, b"PK\x05\x06", count, count, size, start))
        directory, at, records, folders = self._at(start, size), 0, {}, set()
        for _ in range(count):
            mark, packed, length, name_length, unused, offset = _ENTRY.unpack_from(directory, at)
            at += _ENTRY.size + name_length
            path = directory[at - name_length : at]
            local = self._at(offset, _LOCAL.size + name_length)
            local_mark, local_name_length, padding = _LOCAL.unpack_from(local)
            offset += len(local) + padding
            require(
                (mark, local_mark, packed, local_name_length, local[_LOCAL.size :])
                == (_ENTRY_START, _LOCAL_START, length, name_length, path)
                and not any(unused)
                and offset + length <= start
            )
            folder, _, name = path.partition(b"/")
            folders.add(folder)
            records[name] = offset, length
        require(at == size and len(records) == count and len(folders) == 1)
        return records

    def size(self, name: bytes) -> int:
        return self._records[name][1]

    def read(self, name: bytes) -> bytes:
        return self._at(*self._records[name])

    def read_into(self, name: bytes, buffer: Any) -> None:
        start, size = self._records[name]
        self._file.seek(start)
        require(self._file.readinto(buffer) == size)
