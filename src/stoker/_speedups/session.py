"""The engine's side of the speedups: turning them on around loading, and counting their use."""

import functools
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stoker._speedups import folders, paths
from stoker._speedups.cache import replacements
from stoker._speedups.cache.client import CacheClient, CacheStats
from stoker._speedups.cache.file_cache import FileCache
from stoker._speedups.hooks import installed
from stoker._speedups.payoff import Payoff
from stoker._speedups.scope import FillingBatch, Sample, current, using_cache

# Tiny batches of a dataset that calls nothing hooked would notice the cost of the hooks.
_IDLE_BATCHES = 8  # After this many without a hooked call,
_IDLE_RETRY = 16  # only one in this many has the hooks.
_TOO_LIGHT = "sample so small that the libraries may be quicker"

_announced: set[str] = set()


class Usage(NamedTuple):
    """What the speedups did since the last report."""

    taken: dict[str, int]  # Samples by fast path.
    declined: dict[str, int]  # Samples by reason.
    switched_off: dict[str, str]
    cache: CacheStats | None = None


def are_allowed() -> bool:
    return os.environ.get("STOKER_SPEEDUPS", "").strip().lower() not in ("0", "false", "no", "off")


def prepare(speedups: bool = True, cache: FileCache | None = None) -> None:
    """Make the hooks now, so that each worker that is forked later need not."""
    if speedups:
        installed.prepare()
    if cache is not None:
        replacements.installed.prepare()


def adopt(switched_off: Iterable[tuple[str, str]]) -> None:
    """Switch off what another process of the job has."""
    paths.switched_off.update(switched_off)


def switched_off() -> tuple[tuple[str, str], ...]:
    return tuple(paths.switched_off.items())


def new_warnings(usage: Usage) -> list[str]:
    """In the training process: one text for each path that has not been warned of yet."""
    adopt(usage.switched_off.items())
    texts = [text for name, text in usage.switched_off.items() if name not in _announced]
    _announced.update(usage.switched_off)
    return texts


class Speedups:
    """One loader's use of the fast paths and its cache in one process.

    As a context, it spans a batch. The length of `dataset` tells how to spend the cache's room.
    """

    def __init__(self, enabled: bool, cache: FileCache | None = None, dataset: Any = None) -> None:
        self._cache = None if cache is None else CacheClient(cache, dataset)
        self._outer_caches: list[CacheClient | None] = []
        self.rows: FillingBatch | None = None  # Of the batch that is being collated in place.
        self._enabled, self._dataset = enabled, dataset
        self._active = False
        self._idle_batches = 0
        self._payoff = Payoff()
        self._started = 0.0  # Of the batch, if it is timed.
        self._samples = 0  # That it has loaded on its own thread.
        # What each call took and declined, and for how many samples. Threads append to it.
        self._uses: deque[tuple[tuple[str, ...], tuple[str, ...], int]] = deque()

    def __enter__(self) -> None:
        idle, uses_hooks = self._idle_batches, self._payoff.uses_hooks
        # With a cache there is no trial: Pillow's own decoder would keep the same pixels again.
        if self._enabled and self._cache is None and (idle < _IDLE_BATCHES or not uses_hooks):
            self._started, self._samples = time.perf_counter(), 0
        if self._enabled and uses_hooks:
            self._idle_batches += 1
            if idle < _IDLE_BATCHES or not idle % _IDLE_RETRY:
                installed.__enter__()
                self._active = True
        if self._cache is not None:
            replacements.installed.__enter__()
            self._outer_caches.append(current.cache)
            current.cache = self._cache

    def __exit__(self, *exception: object) -> None:
        self.rows = None
        if self._outer_caches:
            current.cache = self._outer_caches.pop()
            replacements.installed.__exit__()
        if self._active:
            self._active = False
            installed.__exit__()
        started, self._started = self._started, 0.0
        if started and self._samples:
            if not self._payoff.uses_hooks:
                self._uses.append(((), (_TOO_LIGHT,) * self._samples, self._samples))
            self._payoff.add(time.perf_counter() - started, self._samples)

    def around(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`load` of `function`, to be called for each sample of this batch."""
        is_needed = self._active or self._started or self._cache is not None
        return functools.partial(self.load, function) if is_needed else function

    def load(self, function: Callable[[Any], Any], argument: Any, samples: int = 1) -> Any:
        """`function(argument)`, which loads that many samples on the batch's own thread."""
        self._samples += samples
        if self._cache is not None:
            self._cache.begin(samples)
        if not self._active:
            return function(argument)
        return self._load(function, argument, samples, self.rows)

    def load_in_thread(self, function: Callable[[Any], Any], argument: Any, samples: int) -> Any:
        """As `load`, for a thread that may run ahead of its batch or outlast it."""
        if self._cache is not None and current.cache is not self._cache:
            with replacements.installed, using_cache(self._cache):
                self._cache.begin(samples)
                return self.load_in_thread(function, argument, samples)
        if not self._enabled:
            return function(argument)
        with installed:
            return self._load(function, argument, samples, None)

    def _load(
        self, function: Callable[[Any], Any], argument: Any, samples: int, rows: FillingBatch | None
    ) -> Any:
        outer = current.sample
        last = None if rows is None else folders.last_transforms(self._dataset, argument)
        sample = current.sample = Sample(rows, last)
        try:
            return function(argument)
        finally:
            try:
                sample.finish()
            finally:
                current.sample = outer
            if sample.taken or sample.declined:
                self._idle_batches = 0
                self._uses.append((tuple(sample.taken), tuple(sample.declined), samples))

    def take_usage(self) -> Usage | None:
        if not self._uses and self._cache is None:
            return None
        cache = None if self._cache is None else self._cache.take_stats()
        usage = Usage({}, {}, dict(paths.switched_off), cache)
        uses = Counter(self._uses.popleft() for _ in range(len(self._uses)))
        for (taken, declined, samples), calls in uses.items():
            for totals, names in ((usage.taken, taken), (usage.declined, declined)):
                for name, count in Counter(names).items():
                    totals[name] = totals.get(name, 0) + calls * min(samples, count)
        self._payoff.on_taken(usage.taken)
        return usage
