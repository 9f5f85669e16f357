"""One epoch's index order, pulled as the stock loader pulls it."""

import contextlib
import functools
import inspect
import itertools
import operator
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from stoker._rng import generators
from stoker._rng.continuation import Continuation
from stoker._rng.seeds import key_number
from stoker._sampling import rank_shares, samplers
from stoker._sampling.mix import Mix
from stoker._sampling.source_batches import chosen_sampler, mix_moves_on
from stoker._sampling.throttle import Throttle
from stoker._sampling.wrapped_mix import in_epoch
from stoker._util import events, plain_values

# The own state of a "sampler", of its "iterator" or of both, after so many "batches".
Snapshot = dict[str, Any]
# Less than for a stream: this runs in the loop, and a replay loads nothing.
_DEAR_SECONDS = 0.00001


class IndexBatch(NamedTuple):
    """One batch to be loaded."""

    number: int
    position: int  # Of its first sample in the epoch.
    rows: int
    keys: Any  # What the dataset is asked for.
    indices: Any  # What the sampler said; differs from `keys` only for a Mix.
    snapshot: Snapshot | None = None  # The latest, once this batch was pulled.


class SamplerIterator:
    """One pass over a sampler. It notes what its first batch followed from, for `replay`."""

    def __init__(self, index_sampler: Any, batched: bool, dataset: Any, epoch: int) -> None:
        self.index_sampler = index_sampler
        self.sampler = samplers.unbatched(index_sampler)
        self.epoch_owner = samplers.epoch_owner(index_sampler)
        self.predictable = samplers.is_torchs_own(chosen_sampler(index_sampler))
        self.own_generators = samplers.own_generators(index_sampler)
        self.generator = next(iter(self.own_generators.values()), None)
        shared = generators.TORCH_GLOBAL if self.predictable else generators.GLOBALS
        self.watched = {**shared, **self.own_generators}
        # torch's batching is redone here, to reach the iterator inside it.
        self.batch_size = index_sampler.batch_size if type(index_sampler) is BatchSampler else 0
        self.epoch = epoch
        self.pulled = self.position = 0
        self.exhausted = False
        self.iterator: Any = None
        self.waiting: deque[IndexBatch] = deque()
        self.deals: list[list[int]] = []  # World size, batches and samples of earlier deals.
        self.sampler_epoch: int | None = None
        self.at_iter: generators.States = {}  # The generators that `iter()` drew from,
        self.at_pull: generators.States | None = None  # and those that the first pull did.
        self.forecast: generators.States | None = None  # Of `at_pull`, before that pull.
        self.first_check: int | None = None
        self.first_snapshot: Snapshot | None = None
        self.snapshots: deque[Snapshot] = deque(maxlen=2)
        self.follows_restored = False  # The epoch before it ended in an earlier run.
        self.continuation = Continuation({})
        self.was_interrupted = False  # Inside the sampler, whose iterator may have lost indices.
        self._may_draw = True
        self._batched = batched
        self._mix = dataset if isinstance(dataset, Mix) else None
        self.moves_on = mix_moves_on(dataset, index_sampler)
        self._wraps_mix = self.moves_on and self._mix is None
        self._shuffles = self._mix is not None and samplers.shuffles(index_sampler)
        self._throttle: Throttle | None = None
        self._epoch_after_iter: int | None = None
        self._length: int | None = None

    def open(self) -> None:
        """Stock's `iter()` on the index sampler."""
        if not self.batch_size:
            started = time.perf_counter()
            with self.continuation.in_force():
                before = generators.capture(self.watched)
                self.start()
                self.at_iter = generators.changed(before, generators.capture(self.watched))
            _tell_time(started)

    def start(self, skip: int = 0) -> None:
        self.sampler_epoch = self.owner_epoch()
        self.iterator, self.exhausted = None, False
        self.first_snapshot = self.snapshot()
        is_dealt = skip or self._is_dealt_here()
        self.iterator = self._deal(skip) if is_dealt else rank_shares.whole(self.sampler)
        self._epoch_after_iter = self.owner_epoch()
        if self.first_snapshot or samplers.is_stateful(self.iterator):
            self._throttle = Throttle(_DEAR_SECONDS)

    def owner_epoch(self) -> int | None:
        return None if self.epoch_owner is None else int(self.epoch_owner.epoch)

    def _is_dealt_here(self) -> bool:
        return bool(self.deals) or samplers.deals_itself(self.sampler) or self._keeps_laps()

    def _keeps_laps(self) -> bool:
        mix, sampler = self._mix, self.sampler
        if mix is None or not mix._is_weighted or samplers.covered_length(sampler) != len(mix):
            return False
        return samplers.shuffles(sampler)

    def can_jump(self) -> bool:
        """Whether `start` can skip batches without making them."""
        sampler = self.sampler
        return samplers.deals_itself(sampler) or samplers.covered_length(sampler) is not None

    def _deal(self, skip: int) -> Iterator[Any]:
        epoch = self.owner_epoch() or self.epoch
        if samplers.deals_itself(self.sampler):
            return self.sampler._stoker_batches(epoch, self.deals, skip)
        consumed = sum(world * samples for world, _, samples in self.deals)
        laps = None
        if self._mix is not None and self._keeps_laps():
            laps = functools.partial(self._mix._in_laps, epoch=epoch)
        return rank_shares.remainder(self.sampler, consumed, skip * (self.batch_size or 1), laps)

    def close(self) -> None:
        """Let go of the sampler's list of indices, unless a state may yet have to see its end."""
        if not (self.predictable and self.pulled and self.pulled == self._expected_length()):
            self.iterator = None

    def pull(self) -> IndexBatch | None:
        if self.waiting:
            return self.waiting.popleft()
        if self.exhausted:
            return None
        started = time.perf_counter() if events.observers else 0.0
        try:
            return self._drawing_index_batch() if self._may_draw else self.next_index_batch()
        except BaseException as error:
            self.was_interrupted |= not isinstance(error, Exception)
            raise
        finally:
            if started:
                _tell_time(started)

    def _drawing_index_batch(self) -> IndexBatch | None:
        with self.continuation.in_force():
            is_first = self.at_pull is None
            index_batch = self._first_index_batch() if is_first else self.next_index_batch()
        drew = generators.GLOBALS.keys() & {*self.at_iter, *(self.at_pull or ())}
        self._may_draw = bool(drew and self.continuation and not self.predictable)
        return index_batch

    def peek(self) -> IndexBatch | None:
        if (index_batch := self.pull()) is not None:
            self.waiting.appendleft(index_batch)
        return index_batch

    def waits_for_set_epoch(self) -> bool:
        """Lightning, resuming, makes its iterator first and calls `set_epoch` afterwards."""
        return self.follows_restored and self.epoch_owner is not None and not self.pulled

    def _first_index_batch(self) -> IndexBatch | None:
        if not self.batch_size and self.owner_epoch() != self._epoch_after_iter:
            if inspect.isgenerator(self.iterator) and not self._is_dealt_here():
                self.sampler_epoch = self.owner_epoch()
            elif self.follows_restored or self._is_dealt_here():
                self.open()
        before, self.at_pull = generators.capture(self.watched), {}
        self.epoch = self.owner_epoch() or self.epoch
        if self.batch_size:
            self.start()
        index_batch = self.next_index_batch()
        if index_batch is None and self.follows_restored and self.first_snapshot:
            self.start()  # The state that it was given said "at the end".
            index_batch = self.next_index_batch()
        self.at_pull = generators.changed(before, generators.capture(self.watched))
        return index_batch

    def next_index_batch(self) -> IndexBatch | None:
        if self.batch_size:
            indices: Any = list(itertools.islice(self.iterator, self.batch_size))
            short = self.index_sampler.drop_last and len(indices) < self.batch_size
            self.exhausted = short or not indices
        else:
            indices = next(self.iterator, self)
            self.exhausted = indices is self
            if type(indices) is list or (self._batched and isinstance(indices, Iterator)):
                indices = list(indices)  # The sampler may go on to reuse its list.
        if self.exhausted:
            self.iterator = None
            return None
        number, position = self.pulled, self.position
        # `__getitems__` may take something without a length, such as a slice.
        rows = operator.length_hint(indices, 1) if self._batched else 1
        keys, epoch = indices, self.epoch if self.moves_on else 0
        if self._mix is not None:
            locate = self._mix._locate_all if self._batched else self._mix._locate
            keys = locate(indices, epoch, self._shuffles and self.moves_on)
        elif self._wraps_mix:
            keys = [in_epoch(n, epoch) for n in keys] if self._batched else in_epoch(keys, epoch)
        self.pulled, self.position = number + 1, position + rows
        if not number:
            self.first_check = key_number(indices)
        if self._throttle is not None and self._throttle.allows():
            self.snapshots.append(self.snapshot() or {})
            self._throttle.taken()
        snapshot = self.snapshots[-1] if self.snapshots else None
        return IndexBatch(number, position, rows, keys, indices, snapshot)

    def snapshot(self) -> Snapshot | None:
        owners = {"sampler": self.sampler}
        if self.iterator is not self.sampler:
            owners["iterator"] = self.iterator
        states = {n: o.state_dict() for n, o in owners.items() if samplers.is_stateful(o)}
        return {"batches": self.pulled, **plain_values.copy_of(states)} if states else None

    def ends_after(self, delivered: int) -> bool:
        """Whether the epoch has no more than `delivered` batches, as far as can be known."""
        if delivered < self.pulled or not delivered or self.was_interrupted:
            return False
        # Pulling early is visible, so it is done only where the end is expected.
        if self.iterator is not None and (self.deals or delivered == self._expected_length()):
            self.peek()
        return self.exhausted and delivered == self.pulled

    def _expected_length(self) -> int:
        if self._length is None:
            self._length = -1
            # A sampler that buckets may shuffle, only to count its batches.
            unseen = generators.preserved({} if self.predictable else self.watched)
            with contextlib.suppress(TypeError, NotImplementedError), unseen:
                self._length = len(self.index_sampler)
        return self._length


def _tell_time(started: float) -> None:
    for observer in events.observers:
        observer.on_sampler(time.perf_counter() - started)
