"""The zip files of `torch.save`. Any that is not exactly as torch writes them is refused.

torch's own reader takes longer over a small file, given one that Python has opened.
"""

import os
import struct
import sys
from typing import Any

_EDGE_BYTES = 1 << 12  # Read from each end of the file, where all but the tensors' data lies.
_MOST_RECORDS, _MOST_PICKLE_BYTES = 1024, 1 << 14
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


def require(condition: object) -> None:
    if not condition:
        raise ValueError("torch itself must read this file")


def read_archive(file: Any) -> tuple[dict[bytes, tuple[int, int]], bytes]:
    """The start and size of each record's data, by its name in the one folder; and the pickle."""
    require((head := file.read(_EDGE_BYTES)).startswith(_LOCAL_START) and sys.byteorder == "little")
    tail_start = file.seek(max(0, file.seek(0, os.SEEK_END) - _EDGE_BYTES))
    tail = file.read(_EDGE_BYTES)

    def read(start: int, count: int) -> Any:
        if start + count <= len(head):
            return head[start : start + count]
        if start >= tail_start:
            return tail[start - tail_start :][:count]
        file.seek(start)
        return file.read(count)

    stop = tail_start + len(tail) - _END.size
    count, size, start = _END.unpack(end := tail[-_END.size :])[5:8]
    require(count <= _MOST_RECORDS and start + size == stop)
    place = count, count, size, start
    zip64 = b"PK\x06\x06", 44, 0x31E, 45, *place, b"PK\x06\x07", stop, 1
    require(end == _END.pack(*zip64, b"PK\x05\x06", *place))
    directory, at, records, folders = read(start, size), 0, {}, set()
    for _ in range(count):
        mark, packed, length, name_length, unused, offset = _ENTRY.unpack_from(directory, at)
        at += _ENTRY.size + name_length
        path = directory[at - name_length : at]
        local = read(offset, _LOCAL.size + name_length)
        local_mark, local_name_length, padding = _LOCAL.unpack_from(local)
        offset += len(local) + padding
        folder, _, name = path.partition(b"/")
        require(
            (mark, local_mark, packed, local_name_length, local[_LOCAL.size :])
            == (_ENTRY_START, _LOCAL_START, length, name_length, path)
            and not any(unused)
            and offset + length <= start
        )
        if name in _CONSTANTS:
            require(read(offset, length) == _CONSTANTS[name])
        else:
            require(name.startswith(b"data/") or name in (b"data.pkl", b".data/serialization_id"))
        folders.add(folder)
        records[name] = offset, length
    require(at == size and len(records) == count and len(folders) == 1 and b"version" in records)
    require(records[b"data.pkl"][1] <= _MOST_PICKLE_BYTES)
    return records, read(*records[b"data.pkl"])
