"""All that a loader remembers from one epoch to the next."""

import os
import time
import weakref
from collections.abc import Hashable
from typing import Any

from stoker._checkpoint.checkpointer import Checkpointer, ResumeState
from stoker._engine.auto_workers import AutoWorkers
from stoker._engine.guards import Guards
from stoker._engine.notices import Notices
from stoker._engine.prefetch import PrefetchHistory
from stoker._engine.settings import LoaderSettings
from stoker._engine.stats import Stats
from stoker._sampling.passes import PassLog
from stoker._speedups import session
from stoker._speedups.cache.file_cache import FileCache
from stoker._speedups.cache.location import CacheOptions, open_cache


class LoaderState:
    """The part of a loader or a Zip that outlives an iterator: totals, position, warm workers."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner, os.getpid()
        self.stats = Stats()
        self.waiting_since: float | None = None
        self.notices = Notices()
        self.guards = Guards(self.notices)
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_begun = False  # Whether `iter()` was ever called.
        self.resume = ResumeState()
        self.log: PassLog | None = None
        self.prefetch = PrefetchHistory()
        self.auto_workers = AutoWorkers()
        self.name = os.urandom(8).hex()  # By which its workers on other hosts find each other.
        self.skipped_before: set[Hashable] = set()
        self._caches: dict[CacheOptions, FileCache | None] = {}
        self.resources: dict[str, Any] = {}  # By back end: what makes the next epoch start fast.
        weakref.finalize(self, _close_all, self.resources, os.getpid()).atexit = False

    def checkpointer(self, settings: LoaderSettings) -> Checkpointer:
        spec = settings.spec
        data = spec.dataset, settings.index_sampler, spec.batched, spec.batch_size
        workers = spec.workers, settings.persistent, settings.in_order
        rest = self.notices.once, spec.drop_last, settings.splits_ranks
        return Checkpointer(self.resume, *data, settings.generator, *workers, *rest)

    def waited(self) -> float:
        """Seconds inside `next()`, with the call that is under way."""
        now = time.perf_counter()
        return self.stats.wait_seconds + now - (self.waiting_since or now)

    def add_speedups(self, usage: session.Usage) -> None:
        self.stats._add_speedups(usage.taken, usage.declined, usage.cache)
        for text in session.new_warnings(usage):
            self.notices.once(text, text)

    def cache_for(self, options: CacheOptions | None) -> FileCache | None:
        if options not in self._caches:
            self._caches = {options: open_cache(options)} if options else {}
        return options and self._caches[options]

    def scratch(self) -> "LoaderState":
        """A state for a further pass, with a position of its own and this one's cache."""
        scratch = LoaderState()
        scratch._caches, scratch.name = self._caches, self.name
        return scratch

    def rewind(self) -> None:
        """End the workers, and make the next epoch the first again."""
        for iterator in list(self.iterators):
            iterator.close()
        self.resume = ResumeState()

    def close(self) -> None:
        self._caches = {}
        for iterator in list(self.iterators):
            iterator.close()
        _close_all(self.resources, self.owner[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a loader starts with nothing remembered.


def _close_all(resources: dict[str, Any], pid: int) -> None:
    while resources and pid == os.getpid():
        resources.popitem()[1].close()


def loader_state_of(owner: object) -> LoaderState:
    """Made on first use, and not through `__setattr__`, whose calls Lightning replays."""
    loader_state = vars(owner).get("_loader_state")
    if loader_state is None or loader_state.owner != (id(owner), os.getpid()):
        inherited, loader_state = loader_state, LoaderState(id(owner))
        if inherited is not None and inherited.owner[0] == id(owner):
            resume = inherited.resume  # A state may have been loaded before the ranks were forked.
            loader_state.resume = ResumeState(None, resume.loaded, resume.continuation)
        vars(owner)["_loader_state"] = loader_state
    return loader_state
