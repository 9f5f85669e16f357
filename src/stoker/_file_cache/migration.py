"""Moving the entries of a cache of version 1 into the tables of the present version."""

import os
import struct

import numpy as np

from stoker._file_cache.file_cache import LABEL
from stoker._file_cache.hash_table import HashTable, Tables
from stoker._file_cache.results import packed
from stoker._file_cache.sources import Stamp
from stoker._file_cache.versions import copy_key, record_of

_FILE = struct.Struct("<16s8xq")  # A file's label: the digest of its bytes, and its mtime.
_ARRAY = struct.Struct("<8sqqq")  # OpenCV's: a dtype and a shape. A flat image has 0 channels.
_DTYPES = {np.dtype(code).str.encode().ljust(8, b"\0"): code for code in "bBhHiIqQefd"}


def move(older: HashTable, records: HashTable, entries: Tables) -> None:
    """Move them from the end and cut the file, which needs no more room and survives a kill."""
    for entry in sorted(older.entries(), reverse=True):
        if (data := older.read(entry)) is not None:
            key, identity, parts = entry.key, b"", packed(data)  # Pillow's pixels have no label.
            if entry.label[:8] in _DTYPES:
                dtype, *shape = _ARRAY.unpack(entry.label)
                values = np.frombuffer(data, _DTYPES[dtype])
                parts = packed(values.reshape(shape if shape[2] else shape[:2]).copy())
            elif any(entry.label):
                identity, modified = _FILE.unpack(entry.label)
                stamp = Stamp(entry.size, modified)  # Too little: its first use compares the bytes.
                records.add(key, *record_of(identity, 0, stamp, False, "", None))
                key, parts = copy_key(identity, key), (b"", data)
            assert parts is not None
            entries.of(key).add(key, LABEL.pack(identity, len(parts[0]), 0, 0), *parts)
        os.ftruncate(older.file.open().fd, entry.offset)
