"""The engine's side of the speedups: turning them on around loading, and counting their use."""

import functools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stoker._file_cache.client import CacheClient, CacheStats
from stoker._file_cache.file_cache import FileCache
from stoker._speedups.runtime import hooks, paths, registry
from stoker._speedups.runtime.scope import Sample, current
from stoker._transport.rows import RowWriter

# Small samples would notice the cost of hooks that gain them nothing.
_IDLE_BATCHES = 8  # After this many without a gain,
_IDLE_RETRY = 16  # only one in this many has the hooks.
_LIGHT_SAMPLES = 2000  # In a row, before paths that have too few pixels stop counting as a gain.
_TOO_LIGHT = "sample so small that the libraries may be quicker"

_announced: set[str] = set()


class Usage(NamedTuple):
    """What the speedups did since the last report."""

    taken: dict[str, int]  # Samples by fast path.
    declined: dict[str, int]  # Samples by reason.
    switched_off: dict[str, str]
    cache: CacheStats | None = None
    missed_imports: tuple[tuple[str, int], ...] = ()


def are_allowed() -> bool:
    return os.environ.get("STOKER_SPEEDUPS", "").strip().lower() not in ("0", "false", "no", "off")


def prepare(speedups: bool = True, cache: FileCache | None = None) -> None:
    """Make the hooks now, so that forked workers need not, and have a cache begin an epoch."""
    if speedups or cache is not None:
        registry.declare_hooks()
    if cache is not None:
        cache.begin_epoch()


def adopt(switched_off: Iterable[tuple[str, str]]) -> None:
    """Switch off the paths that another process of the job has switched off."""
    paths.switched_off.update(switched_off)


def switched_off() -> tuple[tuple[str, str], ...]:
    return tuple(paths.switched_off.items())


def new_warnings(usage: Usage) -> list[str]:
    """In the training process: one text for each path that has not been warned of yet."""
    adopt(usage.switched_off.items())
    registry.import_for_workers(usage.missed_imports)
    texts = [text for name, text in usage.switched_off.items() if name not in _announced]
    _announced.update(usage.switched_off)
    return texts


class Speedups:
    """One loader's use of the fast paths and its cache in one process.

    As a context, it spans a batch. The length of `dataset` tells how to spend the cache's room.
    """

    def __init__(self, enabled: bool, cache: FileCache | None = None, dataset: Any = None) -> None:
        self._cache = None if cache is None else CacheClient(cache, dataset)
        self.rows: RowWriter | None = None  # Of the batch that is being collated in place.
        self._enabled, self._dataset = bool(enabled), dataset
        readers = () if cache is None else (hooks.READERS,)
        self._patches = {
            False: readers and (hooks.SHARED, *readers),
            True: (hooks.SHARED, hooks.FAST_PATHS, *readers),
        }
        self._is_fast = False  # Whether this batch has the hooks.
        self._idle_batches = 0
        self._light_samples = 0
        # What each call took and declined, and for how many samples. Threads append to it.
        self._uses: deque[tuple[tuple[str, ...], tuple[str, ...], int]] = deque()

    def __enter__(self) -> None:
        idle, self._idle_batches = self._idle_batches, self._idle_batches + 1
        self._is_fast = self._enabled and (idle < _IDLE_BATCHES or not idle % _IDLE_RETRY)
        for patches in self._patches[self._is_fast]:
            patches.hold(self)

    def __exit__(self, *exception: object) -> None:
        for patches in reversed(self._patches[self._is_fast]):
            patches.release(self)
        self.rows, self._is_fast = None, False
        if self._cache is not None:
            self._cache.end_batch()

    def around(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`load` of `function`, to be called for each sample of this batch."""
        is_needed = self._is_fast or self._cache or self._light_samples >= _LIGHT_SAMPLES
        return functools.partial(self.load, function) if is_needed else function

    def load(self, function: Any, argument: Any, samples: int = 1, scope: Any = None) -> Any:
        """`function(argument)`, which loads that many samples, by default on the batch's thread."""
        sample, outer = scope or Sample(self._is_fast, self._cache, samples), current.sample
        if self.rows is not None and sample.is_fast and scope is None:
            sample.rows = self.rows
            for find in hooks.LAST_STEP_FINDERS:
                sample.last_steps = sample.last_steps or find(self._dataset, argument)
        elif not sample.is_fast and self._light_samples >= _LIGHT_SAMPLES:
            self._uses.append(((), (_TOO_LIGHT,) * samples, samples))
        try:
            current.sample = sample
            return function(argument)
        finally:
            try:
                sample.end()
            finally:
                current.sample = outer
            if sample.taken or sample.declined:
                self._uses.append((tuple(sample.taken), tuple(sample.declined), samples))
                # Without the hooks, a cache would get the same pixels again, from the library.
                gains = sample.has_gained or self._cache is not None
                self._light_samples = 0 if gains else self._light_samples + samples
                if self._light_samples < _LIGHT_SAMPLES:
                    self._idle_batches = 0

    def load_in_thread(self, function: Callable[[Any], Any], argument: Any, samples: int) -> Any:
        """As `load`, for a thread that may run ahead of its batch or outlast it."""
        sample, needed = Sample(self._enabled, self._cache, samples), self._patches[self._enabled]
        for patches in needed:
            patches.hold(sample)
        try:
            return self.load(function, argument, samples, sample)
        finally:
            for patches in reversed(needed):
                patches.release(sample)

    def collate(self, function: Callable[[Any], Any], argument: Any, samples: int) -> Any:
        """`function(argument)`, which collates that many samples, and may read and decode too."""
        if self._cache is not None:
            self._cache.begin(0)
        elif not self._is_fast:
            return function(argument)
        return self.load(function, argument, samples, Sample(self._is_fast, self._cache))

    def take_usage(self) -> Usage | None:
        if not (self._uses or registry.missed_imports) and self._cache is None:
            return None
        cache = None if self._cache is None else self._cache.take_stats()
        usage = Usage({}, {}, dict(paths.switched_off), cache, tuple(registry.missed_imports))
        registry.missed_imports.clear()
        uses = Counter(self._uses.popleft() for _ in range(len(self._uses)))
        for (taken, declined, samples), calls in uses.items():
            for totals, names in ((usage.taken, taken), (usage.declined, declined)):
                for name, count in Counter(names).items():
                    totals[name] = totals.get(name, 0) + calls * min(samples, count)
        return usage
