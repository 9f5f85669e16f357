"""What gets a cache's room: not what is read only once, and first what saves most time a byte.

Worth is judged by kind, such as the PNG files of a drive or their pixels, as one timing is noise.
The counts are shared without a lock. All of this is a guess, which can only cost time.
"""

import functools
import math
import time
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker._file_cache.counters import counters
from stoker._file_cache.hash_table import Tables
from stoker._system import host
from stoker._system.files import UnnamedFile

KINDS = 128  # Each has two rows of counts: an even one for its files, an odd one for their results.
MARGIN = 2  # The difference in level at which one kind makes way for another.
_TIMED, _LEVELS, _WANTED, _REFUSED = range(4)  # Bytes; but the second is their sum of levels.
_SAMPLES, _EARLIER_SAMPLES, _ALL_WANTED, _BEGAN_AT, _EPOCH, _TRIED_LEVEL, _CLAIMED = range(7)
_SIGHTINGS = 1 << 19
_REVIEW_BYTES = 32 << 20  # The cache grows by this much between two looks at the host's memory.
_REVIEW_SECONDS = 1.0
_AMPLE_BYTES, _AMPLE_SECONDS = 1 << 30, 0.02  # No host writes so much in that time.


@functools.lru_cache(maxsize=1024)
def kind_of(*facts: Any) -> int:
    return xxh3_64_intdigest(repr(facts).encode()) % KINDS


class Room:
    """The room in `tables`, as all their users share it."""

    def __init__(self, tables: Tables, limit: int, file: UnnamedFile) -> None:
        self._tables, self.limit, self._file = tables, limit, file
        self._state, self._rows, self._seen = counters(file, "d", 8, 8 * KINDS, _SIGHTINGS)
        self._counts = np.asarray(self._rows).reshape(-1, 4)
        self._affordable = 0  # The size up to which the host had memory to spare.
        self._next_review = self._ample_until = 0.0
        self._used = 0

    def __reduce__(self) -> Any:
        return Room, (self._tables, self.limit, self._file)

    def used(self) -> int:
        """The bytes that are taken. Far below the limit, a recent count serves."""
        if (now := time.monotonic()) >= self._ample_until:
            self._used = self._tables.used()
            self._ample_until = now + _AMPLE_SECONDS * (self.limit - self._used > _AMPLE_BYTES)
        return self._used

    def begin_epoch(self, epoch: int, claimed: int) -> None:
        """Start the counts anew. In this epoch, claimed room is held for those who claimed it."""
        state = self._state
        state[_EARLIER_SAMPLES] += state[_SAMPLES]
        state[_SAMPLES] = state[_ALL_WANTED] = self._counts[:, _WANTED:] = 0
        state[_BEGAN_AT], state[_EPOCH], state[_CLAIMED] = time.time_ns(), epoch, claimed

    @property
    def epoch_start(self) -> float:
        return float(self._state[_BEGAN_AT])

    def count_samples(self, count: int) -> None:
        self._state[_SAMPLES] += count

    def is_new(self, changed_ns: int) -> bool:
        """Whether a file has been written in this epoch, as a scratch file is."""
        return changed_ns > self.epoch_start > 0

    def has_seen_all(self, length: int | None) -> bool:
        """Whether earlier epochs have been through a dataset."""
        state = self._state
        return bool(state[_EPOCH] > 1 and state[_EARLIER_SAMPLES] >= (length or 1))

    def is_seen_again(self, what: bytes, sample: int) -> bool:
        """Note that a sample has read something, and say whether an earlier one did too."""
        place, mark = divmod(xxh3_64_intdigest(what) % (_SIGHTINGS << 32), 1 << 32)
        found, first = divmod(int(self._seen[place]), 1 << 20)
        if found != mark:
            self._seen[place] = mark << 20 | sample % (1 << 20)
        return found == mark and first != sample % (1 << 20)

    def note_time(self, row: int, nbytes: int, seconds: float) -> None:
        """Learn a row's level: the binary logarithm of the time that a byte saves, above zero."""
        if nbytes > 0 and 0 < seconds < math.inf:
            self._rows[4 * row + _TIMED] += nbytes
            self._rows[4 * row + _LEVELS] += nbytes * min(
                max(math.log2(seconds / nbytes) + 64, 1), 99
            )

    def level(self, row: int) -> float:
        """0 if unknown. A file is worth no less than its results, which need it for a whole hit."""
        rows, at = self._rows, 4 * row
        own: float = rows[at + _LEVELS] / (rows[at + _TIMED] or 1)
        return own if row % 2 else max(own, self.level(row + 1))

    def _levels(self) -> np.ndarray:
        levels = self._counts[:, _LEVELS] / np.maximum(self._counts[:, _TIMED], 1)
        levels[::2] = np.maximum(levels[::2], levels[1::2])
        return levels

    def admits(self, row: int, nbytes: int, length: int | None) -> bool:
        """Whether bytes fit beside what worthier kinds will bring in the rest of the epoch."""
        state, used = self._state, self.used()
        samples = max(1, state[_SAMPLES])
        to_come = 1 if length is None else max(0, length - samples) / samples
        spare = self.limit - used - nbytes
        if 0 <= spare < state[_ALL_WANTED] * to_come and (level := self.level(row)):
            spare -= self._counts[self._levels() >= level + MARGIN, _WANTED].sum() * to_come
        if state[_CLAIMED] and 0 < self.level(row) <= state[_TRIED_LEVEL] - MARGIN:
            spare -= state[_CLAIMED]
        if spare >= 0 and (self._tables[0].on_disk or self._can_afford(used, nbytes)):
            return True
        self.note_wanted(row, nbytes)
        self._rows[4 * row + _REFUSED] += nbytes
        return False

    def note_wanted(self, row: int, nbytes: int) -> None:
        self._rows[4 * row + _WANTED] += nbytes
        self._state[_ALL_WANTED] += nbytes

    def is_within_limit(self) -> bool:
        return self.used() <= self.limit

    def _can_afford(self, used: int, nbytes: int) -> bool:
        """Whether the host can spare the memory."""
        if used + nbytes <= self._affordable:
            return True
        if time.monotonic() < self._next_review:
            return False
        # More than the tenth at which workers start to be replaced for their growth.
        spare = host.available_memory() - max(host.memory_limit() // 8, 256 << 20)
        self._affordable = used + min(spare, nbytes + _REVIEW_BYTES)
        if spare < nbytes:
            self._next_review = time.monotonic() + _REVIEW_SECONDS
        return spare >= nbytes

    def take_claim(self) -> tuple[float, int]:
        """The highest level that must make way for what was refused, and for how many bytes."""
        levels, refused = self._levels(), self._counts[:, _REFUSED]
        top = levels[refused > 0].max(initial=0)
        has_cheaper = self._tables[0].on_disk or ((levels > 0) & (levels <= top - MARGIN)).any()
        if not has_cheaper or top < self._state[_TRIED_LEVEL] + 1:  # To look takes a while.
            return 0, 0
        self._state[_TRIED_LEVEL] = top
        return top - MARGIN, int(refused[levels > top - 1].sum())
