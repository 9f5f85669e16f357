"""A loader's cache: results under the identity of their source, and their upkeep between epochs."""

import functools
import struct
from typing import Any

from stoker._file_cache.hash_table import UNUSED_SHARE, HashTable, TableEntry, Tables
from stoker._file_cache.room import Room
from stoker._file_cache.versions import Versions

# Of an entry: its source's identity, the size of its description, and its row and level in `Room`.
LABEL = struct.Struct("<16sIBB10x")


class FileCache:
    """The cache as all of its users share it. A small file's own bytes are one of its results."""

    def __init__(self, entries: Tables, versions: Versions, room: Room) -> None:
        self.entries, self.versions, self.room = entries, versions, room
        self._epoch = 0

    def __reduce__(self) -> Any:
        return FileCache, (self.entries, self.versions, self.room)

    def begin_epoch(self) -> None:
        """Find changed files, and take back room."""
        self._epoch += 1
        if self._epoch == 1:
            self.versions.check_stored(self.entries.used() > self.room.limit // 2)
        self.versions.check_run()
        outdated, (level, claimed) = self.versions.take_outdated(), self.room.take_claim()
        if outdated or claimed:
            self._remove(outdated, level, claimed)
        for table in (*self.entries, *self.versions.tables):
            table.compact()
        self.room.begin_epoch(self._epoch, claimed)

    def _remove(self, outdated: set[bytes], most_level: float, claimed: int) -> None:
        """Discard outdated entries, and then the cheapest, until the claimed bytes are free."""
        level_of = functools.cache(self.room.level)
        cheap: list[tuple[float, TableEntry, HashTable]] = []
        for table in self.entries:
            for entry in table.entries():
                identity, _, row, level = LABEL.unpack(entry.label)
                if (identity if row % 2 else entry.key) in outdated:
                    table.discard(entry)
                    claimed -= entry.size
                elif claimed > 0 and (level := max(level, level_of(row))) <= most_level:
                    cheap.append((level, entry, table))
        claimed = min(claimed, sum(entry.size for _, entry, _ in cheap))
        if claimed > self.entries.used() * UNUSED_SHARE:  # Less would not be taken back.
            for _, entry, table in sorted(cheap, key=lambda one: (one[0], -one[1].offset)):
                if claimed > 0:
                    table.discard(entry)
                    claimed -= entry.size
