"""A cache's one file: a header, a slot for each sample, and entries appended as they come.

A slot is written after its entry and holds the entry's checksum. So no kill, collision or
damage can make a wrong sample readable, and readers take no lock. Unnamed caches may share a
file: each has its header and slots at its own start, and their entries interleave.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from stoker._datasets.fingerprint.sources import extend_record
from stoker._system.files import SharedFile, WriteLock

VERSION = 2  # Version 1 had no record of its sources beside it.
_MAGIC = b"STOKERCA"
_HEADER = struct.Struct("<8sIIQQ")  # magic, version, retired, the label's size and checksum
_RETIRED_AT = 12
_SLOTS_AT = 4096
_TAKEN_AT = _SLOTS_AT - 8  # In a file that is shared, the bytes of this store's entries.
_SLOT = struct.Struct("<QQQ")  # offset, size, checksum seeded with the index
_ZEROS = bytes(1 << 20)


def overhead(length: int) -> int:
    return _SLOTS_AT + _SLOT.size * length


def is_stokers(head: bytes) -> bool:
    """Whether a file that begins so was written as a store, however damaged it is now."""
    marked = _MAGIC.startswith(head[: len(_MAGIC)]) or head.startswith(b'{"length":', _HEADER.size)
    return marked or head == bytes(_SLOTS_AT)  # A store's header is written last.


class Store:
    """A dataset's cached samples. `label` says whose they are, and their number as "length"."""

    def __init__(self, file: SharedFile, label: dict[str, Any], start: int = 0) -> None:
        self.file, self.label, self.start = file, label, start
        self._entries_at = start + overhead(label["length"])
        self._shares_file = bool(label.get("shares_file"))
        self._retired = False
        self.version = VERSION

    @classmethod
    def create(cls, file: SharedFile, label: dict[str, Any]) -> Store:
        opened, size = file.open(), overhead(label["length"])
        with WriteLock(opened):
            start = opened.size()
            # Written out, because touching a hole in a mapping kills on a full disk.
            for offset in range(0, size, len(_ZEROS)):
                opened.write_at(start + offset, _ZEROS[: size - offset])
        store = cls(file, {**label, "id": os.urandom(16).hex()}, start)
        store.relabel({})
        file.map()
        return store

    @classmethod
    def load(cls, file: SharedFile, start: int = 0) -> Store:
        """Raises ValueError, with a phrase that completes "the cache ...", if it is of no use."""
        head = bytes(file.map()[start : start + _SLOTS_AT])
        head = head if len(head) == _SLOTS_AT else bytes(_SLOTS_AT)
        magic, version, retired, size, expected = _HEADER.unpack_from(head)
        text = head[_HEADER.size : _HEADER.size + size]
        if magic == _MAGIC and version not in (1, VERSION):
            raise ValueError(f"has format version {version}, and this stoker reads {VERSION}")
        if magic != _MAGIC or checksum(text) != expected:
            raise ValueError("has a damaged header")
        if retired:
            raise ValueError("was given up, because its dataset did not repeat its samples")
        store = cls(file, json.loads(text), start)
        store.version = version
        return store

    def relabel(self, changes: dict[str, Any]) -> None:
        self.label = {**self.label, **changes}
        text = json.dumps(self.label).encode()
        with WriteLock(opened := self.file.open()):
            header = _HEADER.pack(_MAGIC, VERSION, 0, len(text), checksum(text))
            opened.write_at(self.start, header + text)

    def filled(self) -> np.ndarray:
        """The indices that have an entry."""
        slots = self.file.map()[self.start + _SLOTS_AT : self._entries_at]
        return np.flatnonzero(np.frombuffer(slots[: len(slots) // 8 * 8], "<u8")[1::3])

    def get(self, indices: list[int]) -> list[memoryview] | None:
        """The entries, if every one is there and intact."""
        file = self.file
        view, file_size = file.view, file.size()
        if file_size < self._entries_at:
            return None
        if not self._entries_at <= len(view) <= file_size:  # Reading past the end is fatal.
            view = file.map()
        if self._retired or view[self.start + _RETIRED_AT]:
            self._retired = True
            return None
        entries, unpack, step, slots_at = [], _SLOT.unpack_from, _SLOT.size, self.start + _SLOTS_AT
        for index in indices:
            offset, size, expected = unpack(view, slots_at + step * index)
            if len(view) < offset + size <= file_size:
                view = file.map()
            entry = view[offset : offset + size]
            if not size or checksum(entry, index) != expected:
                return None
            entries.append(entry)
        return entries

    def put(
        self, index: int, entry: bytes, limit: int, sources: str = "", lines: bytes = b""
    ) -> bool:
        """Add an entry, after its `lines` in the file `sources`. False if it would pass `limit`."""
        if self._retired:
            return True
        opened, digest, start = self.file.open(), checksum(entry, index), self.start
        with WriteLock(opened):
            offset = max(opened.size(), self._entries_at)
            taken = offset - self._entries_at + len(entry)
            if self._shares_file:
                before = int.from_bytes(opened.read_at(start + _TAKEN_AT, 8), "little")
                taken = before + len(entry)
            if self._entries_at - start + taken > limit:
                return False
            if lines:
                extend_record(sources, lines)
            opened.write_at(offset, entry)
            slot = _SLOT.pack(offset, len(entry), digest)
            opened.write_at(start + _SLOTS_AT + _SLOT.size * index, slot)
            if self._shares_file:
                opened.write_at(start + _TAKEN_AT, taken.to_bytes(8, "little"))
        return True

    def forget(self, indices: list[int]) -> None:
        """Empty these slots. The caller holds the file's WriteLock."""
        opened, slots_at = self.file.open(), self.start + _SLOTS_AT
        for index in indices:
            opened.write_at(slots_at + _SLOT.size * index, bytes(_SLOT.size))

    def retire(self) -> None:
        """Stop every process, and every later run, from serving what is here."""
        self._retired = True
        with contextlib.suppress(OSError), WriteLock(opened := self.file.open()):
            opened.write_at(self.start + _RETIRED_AT, b"\1")

    def __reduce__(self) -> Any:
        return Store, (self.file, self.label, self.start)
