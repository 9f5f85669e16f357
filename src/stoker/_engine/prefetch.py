"""The prefetch policy: how many batches load ahead of the loop, and in how many parts.

It is pure: it is told sizes, times and free memory, and touches no process and no clock.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stoker._transport.rows import MOST_PARTS
from stoker._transport.serialization import INLINE_BYTES

_SPLIT_BYTES = 16 << 20  # From this size on, several workers load one batch together.
_HUGE_BYTES = 128 << 20  # One more batch this large can take more memory than torch's loader does.
_OPENING_BATCHES = 8  # A pass splits up to so many of its first batches, whatever their size.
_PART_BYTES = 8 << 20  # Smaller parts would cost the loop more messages than they are worth.
# A batch that is not collated in place also exists as samples and as a result in its worker.
_COPIES_WHILE_LOADING = 3
_QUEUED_SECONDS = 0.012  # The work that each worker is given ahead, where batches take less.
_GROUPED = 8  # From this many extra tasks ahead, they are sent and collected in groups.

_WINDOW_BATCHES = 32  # Idle time is judged over this many.
# The shares of the time that workers may be idle before more batches are worth their memory:
_IDLE_OF_BUSIEST = 0.15  # On a shared host, cores take turns at being a third slower.
_IDLE_ON_AVERAGE = 0.25
_IDLE_ON_AVERAGE_IF_UNEVEN = 0.02
_IDLE_BY_CHANCE = 0.3  # Of one batch's time, which a short window may lose by bad luck.


class PrefetchConfig(NamedTuple):
    """The facts about a loader that the policy goes by."""

    workers: int
    prefetch: int  # Tasks that each worker is given ahead.
    probes: bool = False  # Whether each worker's first sample reveals the size of a batch.
    splits: bool = False  # Whether several workers may fill one batch.
    in_place: bool = False  # Whether samples are expected to go straight to their rows.
    counts_held: bool = False  # Whether the batch in the loop's hands counts as one of `prefetch`.
    adapts: bool = False  # Whether the sampler may run further ahead than torch runs it.
    threads: int = 1  # In each worker.
    by_sample: bool = True  # Whether a thread loads one sample, and not a whole batch.
    cores: int | None = None  # That the workers have between them, if that is known.


@dataclass(slots=True)
class PrefetchHistory:
    """What one epoch's policy has learned for the next."""

    split_bytes: int | None = None  # The size of the batches, if they can be split.
    extra_batches: int = 0  # Further large batches that it took to keep the workers busy.


class PrefetchPolicy:
    """The prefetch decisions of one epoch."""

    def __init__(self, config: PrefetchConfig, history: PrefetchHistory) -> None:
        self.config = config
        self.history = history
        self.estimate = 0  # Bytes of the larger recent batches; 0 until one is seen.
        self.parts = 1  # The tasks that a batch is split into.
        self.active_workers = config.workers  # Those whose stream has not ended.
        history.extra_batches = max(0, history.extra_batches - 1)  # So a passing need fades.
        self._extra_prefetch = 0  # Further tasks for each worker, where batches take little time.
        self._seconds = 1.0  # That a recent task took.
        self._in_place = config.in_place
        self._is_divisible = False
        self._most_parts = min(config.workers, MOST_PARTS)
        self._most_loading: int | None = None  # Holds until the first batch is taken.
        self._idle = IdleTime(config.workers)

    def depth(self) -> int:
        """The most batches that are loading or waiting for the loop."""
        tasks = (self.config.prefetch + self._extra_prefetch) * self.active_workers
        if not self.saves_memory():
            return tasks
        if self.parts == 1 and self.estimate > _HUGE_BYTES:
            tasks -= self.active_workers // 2
        return -(-tasks // self.parts) + self.history.extra_batches

    def saves_memory(self) -> bool:
        """Whether batches are so large that fewer are in flight than torch's loader allows."""
        return self.parts > 1 or (self.config.counts_held and self.estimate >= _SPLIT_BYTES)

    def parts_of(self, ordinal: int) -> int:
        """The tasks for the pass's batch of this number. All workers share in the first ones."""
        opens = self._is_divisible and ordinal < min(self.config.workers, _OPENING_BATCHES)
        return self._most_parts if opens else self.parts

    def lookahead(self) -> int:
        """The batches to draw from the sampler: no fewer than torch, since a sampler can tell."""
        return max(self.config.prefetch * self.config.workers, self._ahead())

    def may_start(self, admitted: int, loading: int, in_use: int, room: int, auto: bool) -> bool:
        """Whether one more batch may start, with `room` bytes left of a budget that may be "auto".

        `admitted` batches are loading or ready, and the loop works on `in_use` others.
        """
        if not self.estimate:
            return admitted < (self.config.workers * (1 + self._extra_prefetch) if auto else 1)
        if not admitted and not in_use:
            return True
        if self._most_loading is not None and loading >= self._most_loading:
            return False
        return admitted + in_use * self._counts_held() < self.depth() and self.fits(room)

    def fits(self, room: int) -> bool:
        return self.loading_bytes() <= room

    def loading_bytes(self) -> int:
        """The memory of one batch while it loads."""
        return self.estimate * (1 if self._in_place else _COPIES_WHILE_LOADING)

    def wanted_bytes(self) -> int:
        """The memory that batches take when no budget holds them back."""
        return (self.depth() + 1) * self.estimate

    def probe_bytes(self, limit: int) -> int:
        """The batch size at which a worker stops after its first sample, to wait for orders."""
        if self.config.splits and self._most_parts > 1:
            return 0
        return min(_SPLIT_BYTES, limit // (_COPIES_WHILE_LOADING * self.config.workers))

    def is_grouped(self) -> bool:
        """Whether batches are so quick that handling each alone would cost more than loading it."""
        return self._extra_prefetch >= _GROUPED and self._seconds < _QUEUED_SECONDS / _GROUPED

    def should_dispatch(self, admitted: int) -> bool:
        """Whether to send tasks after a delivery. Groups wait until a quarter of them is used."""
        return not self.is_grouped() or 4 * admitted <= 3 * self.depth()

    def room_to_deepen(self, room: int) -> int:
        """How many more large batches could start, within `room` and what torch would hold."""
        if not self.saves_memory():
            return 0
        short_of_torch = self.config.prefetch * self.config.workers - self._ahead()
        return max(0, min(short_of_torch, room // self.estimate))

    def on_first_batch(self, rows: int) -> None:
        self._most_parts = min(self._most_parts, max(1, rows))
        self.parts = min(self.parts, self._most_parts)
        self._adapt(rows)

    def on_first_size(self, nbytes: int, divisible: bool, crowds_cores: bool = False) -> None:
        """Fix the number of parts. `crowds_cores` says that loading a sample needs a core."""
        self.on_size(nbytes)
        self._is_divisible = self.config.splits and divisible
        if self._is_divisible and nbytes >= _SPLIT_BYTES:
            self.parts = min(self._most_parts, max(2, nbytes // _PART_BYTES))
        if crowds_cores and not self._is_divisible and nbytes >= _SPLIT_BYTES:
            self._most_loading = self.config.cores  # More than that would all be late together.

    def on_size(self, nbytes: int) -> None:
        self.estimate = max(self.estimate, nbytes)

    def on_loaded(self, nbytes: int, in_place: bool, rows: int, seconds: float) -> None:
        self.estimate = max(nbytes, 1, self.estimate - self.estimate // 64)
        self._in_place = in_place
        self._seconds = min(4 * seconds, 0.8 * self._seconds + 0.2 * seconds) + 1e-6
        self._adapt(rows)
        self.history.split_bytes = self.estimate if self._is_divisible and in_place else None

    def on_idle(self, workers: Iterable[int], seconds: float) -> None:
        """The loop has waited for a batch while these workers had no task."""
        self._idle.add(workers, seconds)

    def on_large_delivered(self, now: float, room: int) -> None:
        """Allow up to twice the large batches in flight, if workers have been idle."""
        if self._idle.is_excessive(now, is_uneven=self.history.extra_batches > 0):
            self.history.extra_batches += min(self._ahead(), self.room_to_deepen(room))

    def on_taken(self) -> None:
        self._most_loading = None

    def _adapt(self, rows: int) -> None:
        config = self.config
        if not config.adapts:
            return
        if self.estimate <= INLINE_BYTES:
            most = 48
        else:
            most = min(8, 32 // config.workers, _SPLIT_BYTES // 2 // self.estimate)
        self._extra_prefetch = min(most, int(_QUEUED_SECONDS / self._seconds))
        if config.threads > 1:  # Every thread needs a call to make.
            calls = max(1, rows) if config.by_sample else 1
            self._extra_prefetch = max(self._extra_prefetch, config.threads // calls)

    def _ahead(self) -> int:
        """The batches in flight beside the one that the loop is using."""
        return max(1, self.depth() - self._counts_held())

    def _counts_held(self) -> bool:
        # With only one batch in flight, its early parts wait for its slowest. Few are worth that.
        if not (self.config.counts_held and self.saves_memory()):
            return False
        return self.depth() - self.history.extra_batches > 2 or self.estimate > _HUGE_BYTES


class IdleTime:
    """The time that each worker has had no task while the loop waited for a large batch.

    If the same worker is always last, as on a slower core, more batches in flight gain nothing.
    So a high average is tolerated more than a high minimum, until samples prove to be uneven.
    """

    def __init__(self, workers: int) -> None:
        self._seconds = [0.0] * workers
        self._since: float | None = None  # Start-up does not count.
        self._batches = 0

    def add(self, workers: Iterable[int], seconds: float) -> None:
        for worker in workers:
            self._seconds[worker] += seconds

    def is_excessive(self, now: float, is_uneven: bool) -> bool:
        """Call this as each batch is delivered."""
        excessive = False
        if self._since is not None:
            self._batches += 1
            elapsed = now - self._since
            least, average = min(self._seconds), sum(self._seconds) / len(self._seconds)
            tolerated = _IDLE_ON_AVERAGE_IF_UNEVEN if is_uneven else _IDLE_ON_AVERAGE
            excess = max(least - elapsed * _IDLE_OF_BUSIEST, average - elapsed * tolerated)
            excessive = excess > _IDLE_BY_CHANCE * elapsed / self._batches
        if excessive or self._since is None or self._batches == _WINDOW_BATCHES:
            self._seconds = [0.0] * len(self._seconds)
            self._since, self._batches = now, 0
        return excessive
