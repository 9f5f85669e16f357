"""Which samples a pass delivered, so that the ranks' values can be put back in order."""

import array
import operator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import Subset

from stoker._inspect.model_parallel import splits_a_model
from stoker._rng.seeds import key_number
from stoker._sampling import samplers
from stoker._sampling.reader import given_ranks_of
from stoker._sampling.sampler_iterator import IndexBatch, SamplerIterator
from stoker._sampling.source_batches import chosen_sampler

REPEAT = -1
_MOST_KEYS = 1 << 22
_MOST_RUNS = 1 << 20


class Places(NamedTuple):
    """One rank's pass. The arrays have an entry per delivered sample."""

    places: np.ndarray  # In the order over all ranks, or REPEAT.
    keys: np.ndarray | None  # Where padding cannot be worked out, it is a key that comes again.
    may_be_blocks: bool  # The ranks may each have read one stretch of the dataset.
    whole: str | None  # A mark of the dataset, if the rank read all of it.


class PassLog:
    """Runs of consecutive positions: a pass in order with no skips takes a single one."""

    def __init__(self, order: SamplerIterator | None, dataset: Any) -> None:
        self.too_long = False
        self._order = order
        self._dataset = dataset
        self._runs: list[list[int]] = []
        self._count = 0
        self._strided = order is not None and samplers.deals_in_turn(order.sampler)
        by_key = order is not None and not self._strided and samplers.rank_and_world()[1] > 1
        self._keys = array.array("q") if by_key else None

    def add(
        self, index_batch: IndexBatch, rows: int, skipped: frozenset[int], batched: bool
    ) -> None:
        if self._order is None:
            self.extend(self._count, rows)
            return
        kept = [row for row in range(index_batch.rows) if row not in skipped] if skipped else None
        if kept is None:
            self.extend(index_batch.position, index_batch.rows)
        for row in kept or ():
            self.extend(index_batch.position + row, 1)
        if self._keys is None:
            return
        indices = index_batch.indices if batched else [index_batch.indices]
        if self._count > _MOST_KEYS or not hasattr(indices, "__len__"):
            self._keys, self.too_long = None, self._count > _MOST_KEYS
            return
        keys = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        keys = keys if kept is None else [keys[row] for row in kept]
        try:
            self._keys.fromlist(keys)
        except (TypeError, OverflowError):
            self._keys.fromlist(list(map(_identity, keys)))

    def add_substitute(self, rows: int) -> None:
        self._runs.append([REPEAT, rows])
        self._count += rows
        if self._keys is not None:
            self._keys.extend([REPEAT] * rows)

    def extend(self, start: int, rows: int) -> None:
        self._count += rows
        if self._runs and self._runs[-1][0] != REPEAT and sum(self._runs[-1]) == start:
            self._runs[-1][1] += rows
        elif len(self._runs) < _MOST_RUNS:
            self._runs.append([start, rows])
        else:
            self.too_long = True

    def take_back(self, rows: int) -> None:
        """Forget the last rows, which were loaded but not delivered."""
        self._count -= rows
        if self._keys is not None:
            del self._keys[self._count :]
        while rows > 0 and self._runs:
            start, length = self._runs.pop()
            if length > rows:
                self._runs.append([start, length - rows])
            rows -= length

    def has_substitutes(self) -> bool:
        return any(start == REPEAT for start, _ in self._runs)

    def positions(self) -> np.ndarray:
        """Per delivered sample: its position in this rank's order, or REPEAT."""
        runs = [
            np.full(n, REPEAT) if at == REPEAT else np.arange(at, at + n) for at, n in self._runs
        ]
        return np.concatenate([np.empty(0, np.int64), *runs])

    def places(self) -> Places:
        order, positions = self._order, self.positions()
        index_sampler = order and order.index_sampler
        rank, world = samplers.rank_and_world(index_sampler if self._strided else None)
        if (given := given_ranks_of(self._dataset)) and (given[1] > 1 or splits_a_model()):
            rank, world = given  # Ranks that hold parts of one model have the same samples.
        dealer, run = samplers.batch_dealer(index_sampler), 1  # A rank is dealt so many in a row.
        if type(size := getattr(dealer, "batch_size", None)) is int:
            run = max(1, size // world if dealer.split_batches else size)
        places = (positions // run * world + rank) * run + positions % run
        places[positions == REPEAT] = REPEAT
        if order is not None and self._strided:
            earlier = sum(ranks * samples for ranks, _, samples in order.deals)
            places[places + earlier >= len(order.sampler.dataset)] = REPEAT
        if self._keys is None or order is None:
            return Places(places, None, False, None)
        is_dealt = dealer is not None or samplers.sharder(index_sampler) is not None
        whole = None
        if samplers.is_unsharded(chosen_sampler(index_sampler)):
            whole = f"{len(self._dataset)} {subset_mark(self._dataset)}"
        blocks = whole is None and not (is_dealt and samplers.shuffles(index_sampler))
        return Places(places, np.array(self._keys, np.int64), blocks, whole)


def assumed_pass(sampler: Any, batch_size: int | None, drop_last: bool) -> PassLog | None:
    """A whole pass on torch's own engine, which keeps no record. Only plain padding is known."""
    if not samplers.deals_in_turn(sampler):
        return None
    log = PassLog(SamplerIterator(sampler, False, None, 0), None)
    log.extend(0, len(sampler) - (len(sampler) % (batch_size or 1) if drop_last else 0))
    return log


def subset_mark(dataset: Any) -> str | None:
    """Tells apart the parts that `random_split` makes under different seeds."""
    if not isinstance(dataset, Subset):
        return None
    count = len(dataset.indices)
    some = [dataset.indices[at] for at in range(0, count, count // 8 + 1)]
    return f"indices with checksum {key_number(some) & 0xFFFFFFFF:08x}"


def _identity(index: Any) -> int:
    """A number for an index of any type. REPEAT stands for one that cannot be told from others."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, tuple | list):
        if REPEAT in (index := list(map(_identity, index))):
            return REPEAT
    elif hasattr(index, "__index__"):
        index = operator.index(index)
    elif not isinstance(index, str | bytes | float):
        return REPEAT
    return xxhash.xxh3_64_intdigest(repr(index).encode()) >> 1
