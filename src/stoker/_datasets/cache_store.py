"""A cache's one file: a header, a slot for each sample, and entries appended as they come.

A slot is written after its entry and holds the entry's checksum. So no kill, collision or
damage can make a wrong sample readable, and readers take no lock.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import struct
import threading
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from stoker._datasets.shared import SharedFile

try:
    import fcntl
except ImportError:  # On Windows two writers may collide, which costs one of them a re-read.
    fcntl = None  # type: ignore[assignment]

VERSION = 1
_MAGIC = b"STOKERCA"
_HEADER = struct.Struct("<8sIIQQ")  # magic, version, retired, the label's size and checksum
_RETIRED_AT = 12
_SLOTS_AT = 4096
_SLOT = struct.Struct("<QQQ")  # offset, size, checksum seeded with the index
_ZEROS = bytes(1 << 20)
_LOCK, _UNLOCK = (getattr(fcntl, name, 0) for name in ("LOCK_EX", "LOCK_UN"))

_appending = threading.Lock()  # A POSIX record lock keeps out other processes only.


def _renew_lock() -> None:
    global _appending
    _appending = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def overhead(length: int) -> int:
    return _SLOTS_AT + _SLOT.size * length


class Store:
    """`label` says whose samples these are. It holds at least their number, as "length"."""

    def __init__(self, file: SharedFile, label: dict[str, Any]) -> None:
        self.file, self.label = file, label
        self._entries_at = overhead(label["length"])
        self._view = memoryview(b"")
        self._retired, self._has_locks = False, fcntl is not None

    @classmethod
    def create(cls, file: SharedFile, label: dict[str, Any]) -> Store:
        label = {**label, "id": os.urandom(16).hex()}
        # Written out, because touching a hole in a mapping kills the process on a full disk.
        size = overhead(label["length"])
        for offset in range(0, size, len(_ZEROS)):
            file.write_at(offset, _ZEROS[: size - offset])
        text = json.dumps(label).encode()
        file.write_at(0, _HEADER.pack(_MAGIC, VERSION, 0, len(text), checksum(text)) + text)
        return cls(file, label)

    @classmethod
    def load(cls, file: SharedFile) -> Store:
        """Raises ValueError, with a phrase that completes "the cache ...", if it is of no use."""
        head = bytes(file.map()[:_SLOTS_AT]) if file.size() >= _SLOTS_AT else bytes(_SLOTS_AT)
        magic, version, retired, size, expected = _HEADER.unpack_from(head)
        text = head[_HEADER.size : _HEADER.size + size]
        if magic == _MAGIC and version != VERSION:
            raise ValueError(f"has format version {version}, and this stoker reads {VERSION}")
        if magic != _MAGIC or checksum(text) != expected:
            raise ValueError("has a damaged header")
        if retired:
            raise ValueError("was given up, because its dataset did not repeat its samples")
        return cls(file, json.loads(text))

    def get(self, indices: list[int]) -> list[memoryview] | None:
        """The entries, if every one is there and intact."""
        view, file_size = self._view, self.file.size()
        if file_size < self._entries_at:
            return None
        if not self._entries_at <= len(view) <= file_size:  # Reading past the end is fatal.
            view = self._view = self.file.map()
        if self._retired or view[_RETIRED_AT]:
            self._retired = True
            return None
        entries, unpack, step = [], _SLOT.unpack_from, _SLOT.size
        for index in indices:
            offset, size, expected = unpack(view, _SLOTS_AT + step * index)
            if len(view) < offset + size <= file_size:
                view = self._view = self.file.map()
            entry = view[offset : offset + size]
            if not size or checksum(entry, index) != expected:
                return None
            entries.append(entry)
        return entries

    def put(self, index: int, entry: bytes, limit: int) -> bool:
        """Add an entry. False means that the file would outgrow `limit`."""
        if self._retired:
            return True
        digest = checksum(entry, index)
        with _appending:
            self._lock(_LOCK)
            try:
                offset = max(self.file.size(), self._entries_at)
                if offset + len(entry) > limit:
                    return False
                self.file.write_at(offset, entry)
                slot = _SLOT.pack(offset, len(entry), digest)
                self.file.write_at(_SLOTS_AT + _SLOT.size * index, slot)
            finally:
                self._lock(_UNLOCK)
        return True

    def retire(self) -> None:
        """Stop every process, and every later run, from serving what is here."""
        self._retired = True
        with contextlib.suppress(OSError), _appending:
            self.file.write_at(_RETIRED_AT, b"\1")

    def _lock(self, operation: int) -> None:
        if self._has_locks:
            try:
                fcntl.lockf(self.file.fd, operation)
            except OSError as error:  # Some network file systems have none.
                self._has_locks = error.errno == errno.EDEADLK

    def __reduce__(self) -> Any:
        return Store, (self.file, self.label)
