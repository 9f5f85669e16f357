"""The shards of one pack as one process sees them: found by index, mapped on first use."""

import bisect
import collections
import itertools
import os
import time
import traceback
from collections.abc import Callable, Iterable

import numpy as np

from stoker._datasets.packs.columns import BatchRows
from stoker._datasets.packs.downloads import Downloads, is_evicted
from stoker._datasets.packs.fields import Schema
from stoker._datasets.packs.manifest import Manifest
from stoker._datasets.packs.object_store import ObjectStore
from stoker._datasets.packs.shard import Shard
from stoker._system.host import memory_limit, ranks_on_host
from stoker._util.errors import StokerError, warn
from stoker._util.sizes import format_bytes

_MOST_MAPPED = 16384  # Linux allows a process 65,530 mappings.
_MOST_WATCHED = 8  # shards of one batch
_QUICK_STAT = 5e-5  # seconds
_SLOW_STATS = 16  # so many in a row show that the file system is slow
_AHEAD = 2  # shards fetched ahead of a reader that goes in order
_THRASHING = 8  # shards opened again too soon, before a warning
_IN_ORDER = 8  # so many rising indices in a row
_Where = Callable[[str], str]  # from the name of a file of the pack to its path or URL


class ShardSet:
    """The shards of a pack in a local folder.

    `checked` has an entry for each chunk of each shard, and is shared among processes.
    """

    def __init__(self, where: _Where, manifest: Manifest, checked: memoryview) -> None:
        self.pid = os.getpid()
        self.schema = Schema(manifest.layout)
        self._where, self._infos, self._checked = where, manifest.shards, checked
        self.starts = [0, *itertools.accumulate(info.rows for info in self._infos)]
        self._start_array = np.array(self.starts)
        self._first_chunks = [0, *itertools.accumulate(info.chunks for info in self._infos)]
        self._outgrows_memory = manifest.bytes > 1 << 30 and manifest.bytes > memory_limit()
        self._mapped: dict[int, Shard] = {}
        self._slow_stats, self._next_stat = 0, 0.0

    def locate(self, index: int) -> tuple[Shard, int]:
        number = bisect.bisect_right(self.starts, index) - 1
        row = index - self.starts[number]
        self._forget_changed([number])
        return self._ready(number, [row]), row

    def locate_all(self, indices: np.ndarray) -> BatchRows:
        numbers = self._start_array.searchsorted(indices, "right") - 1
        rows = indices - self._start_array[numbers]
        shard_of = numbers.tolist()
        cells, distinct = {}, dict.fromkeys(shard_of)
        self._forget_changed(itertools.islice(distinct, _MOST_WATCHED))
        for number in distinct:
            shard = self._mapped.get(number)
            if shard is None or shard.unchecked:
                shard = self._ready(number, rows[numbers == number].tolist())
            cells[number] = shard.cells
        return BatchRows(cells, shard_of, rows)

    def _forget_changed(self, numbers: Iterable[int]) -> None:
        """Unmap the shards whose files have changed, so that opening them anew reports it.

        Reading past a mapped file's new end would kill the process.
        Where the file system is slow to answer, this gets about a hundredth of the time.
        """
        for number in numbers:
            shard, started = self._mapped.get(number), time.perf_counter()
            if shard is not None and started >= self._next_stat:
                if shard.has_changed():
                    self._mapped.pop(number, None)
                took = time.perf_counter() - started
                self._slow_stats = self._slow_stats + 1 if took > _QUICK_STAT else 0
                if self._slow_stats >= _SLOW_STATS:
                    self._next_stat = started + 100 * took

    def room(self) -> int | None:
        """How many shards this rank can keep at hand, or None if it can keep them all."""
        return None

    def fetch_ahead(self, numbers: list[int]) -> None:
        """Say which shards are needed soon."""

    def _ready(self, number: int, rows: list[int]) -> Shard:
        shard = self._mapped.get(number)
        if shard is None:
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped = {}
            shard = self._mapped[number] = self._open(number)
        for row in rows:
            if not shard.unchecked:
                break
            shard.check_row(row)
        return shard

    def _open(self, number: int) -> Shard:
        return self._map(number, self._where(self._infos[number].file))

    def _map(self, number: int, path: str) -> Shard:
        info, first = self._infos[number], self._first_chunks[number]
        checked = self._checked[first : first + info.chunks]
        shard = Shard(path, info, self.schema, self._where(info.file), checked)
        if self._outgrows_memory:
            shard.expect_scattered_reads()
        return shard


class RemoteShardSet(ShardSet):
    """The shards of a pack at a URL, which are downloaded ahead of the reads."""

    def __init__(self, store: ObjectStore, manifest: Manifest, checked: memoryview) -> None:
        super().__init__(store.where, manifest, checked)
        self._store, self._downloads = store, Downloads(store)
        self._bytes = manifest.bytes
        self._capacity = self._downloads.limit // max((i.bytes for i in self._infos), default=1)
        self._recent: collections.deque[int] = collections.deque(maxlen=_IN_ORDER)
        self._leading, self._reads = -1, 0
        self._opened_at: dict[int, int] = {}
        self._early_returns = 0
        self._fits = self._bytes <= self._downloads.limit

    def room(self) -> int | None:
        return None if self._fits else self._capacity // ranks_on_host()

    def fetch_ahead(self, numbers: list[int]) -> None:
        self._downloads.fetch_ahead(self._infos[number] for number in numbers)

    def locate(self, index: int) -> tuple[Shard, int]:
        self._follow([index])
        return super().locate(index)

    def locate_all(self, indices: np.ndarray) -> BatchRows:
        self._follow(indices.tolist())
        numbers = set((self._start_array.searchsorted(indices, "right") - 1).tolist())
        if self._fits or len(numbers) <= self._capacity:
            self.fetch_ahead(sorted(numbers - self._mapped.keys())[1:])
        return super().locate_all(indices)

    def _follow(self, indices: list[int]) -> None:
        """Fetch the next shards for a reader that goes through the pack in order."""
        self._recent.extend(indices)
        self._reads += len(indices)
        number = bisect.bisect_right(self.starts, indices[-1]) - 1
        if number == self._leading:
            return
        recent = list(self._recent.copy())
        if self._fits or (len(recent) == _IN_ORDER and recent == sorted(set(recent))):
            self._leading, room = number, self.room()
            depth = _AHEAD if room is None else min(_AHEAD, room - 2)
            self.fetch_ahead(list(range(number + 1, min(number + 1 + depth, len(self._infos)))))

    def _ready(self, number: int, rows: list[int]) -> Shard:
        try:
            return super()._ready(number, rows)
        except StokerError as error:
            self._mapped.pop(number, None)
            cause: BaseException | None = error
            while cause is not None:  # Frames hold the mapping, and Windows removes no mapped file.
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__
            # A download is verified, so if there is a local copy, it was damaged afterwards.
            if not self._downloads.discard(self._infos[number]):
                raise
        return super()._ready(number, rows)

    def _open(self, number: int) -> Shard:
        with self._downloads.local_copy(self._infos[number]) as path:
            shard = self._map(number, path)
        # An evicted shard takes disk space for as long as it is mapped.
        mapped = self._mapped.copy().items()
        for evicted in [other for other, held in mapped if is_evicted(held.path)]:
            self._mapped.pop(evicted, None)
        # In order or by shard, a shard comes up once a pass, and not again within a few reads.
        since = self._reads - self._opened_at.get(number, -self.starts[-1])
        self._opened_at[number] = self._reads
        self._early_returns += since < self._infos[number].rows
        if self._early_returns == _THRASHING and not self._fits:
            self._early_returns += 1
            warn(
                f"{self._store.url} has {format_bytes(self._bytes)}, more than the "
                f"{format_bytes(self._downloads.limit)} of the download cache, and reading it in "
                "this order fetches shards over and over. Shuffle with "
                "sampler=dataset.shard_sampler(), or raise STOKER_CACHE_LIMIT."
            )
        return shard
