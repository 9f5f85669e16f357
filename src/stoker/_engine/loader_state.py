"""All that a loader remembers from one epoch to the next."""

import dataclasses
import os
import time
import weakref
from collections.abc import Hashable
from typing import Any

from stoker._checkpoint.checkpointer import ResumeState
from stoker._engine.auto_workers import AutoWorkers
from stoker._engine.guards import Guards
from stoker._engine.notices import Notices
from stoker._engine.prefetch import PrefetchHistory
from stoker._engine.stats import Stats
from stoker._file_cache.file_cache import FileCache
from stoker._file_cache.location import CacheOptions, open_cache
from stoker._sampling.passes import PassLog
from stoker._speedups.runtime import session


@dataclasses.dataclass
class Setup:
    """What stoker notes on a loader beside torch's settings. A copy or a pickle keeps it."""

    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # Those that were chosen.
    follows_flags: bool = True  # The others come from `stoker run`, as it was written for torch.
    shows_options: bool = False  # Its attributes of their names are the options, and may be set.
    is_prefetch_chosen: bool = False
    auto_workers: int | None = None  # What "auto" came to.
    made_at: tuple[str, int] | None = None  # The file and the line.
    splits_ranks: bool = True  # False if a framework deals a stream's batches to the ranks itself.
    is_untouched: bool = False  # Only a tool of stoker's reads from it, apart from the other ranks.
    is_reached_into: bool = False  # The script uses private attributes of torch's iterator.


class LoaderState:
    """The part of a loader or a Zip that outlives an iterator: totals, position, warm workers."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner, os.getpid()
        self.made = time.monotonic()
        self.setup = Setup()
        self.stand_in: weakref.ref[Any] | None = None  # A framework's copy, which it runs instead.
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

    def waited(self) -> float:
        """Seconds inside `next()`, with the call that is under way."""
        now = time.perf_counter()
        return self.stats.wait_seconds + now - (self.waiting_since or now)

    def add_speedups(self, usage: session.Usage) -> None:
        stats = self.stats
        if usage.cache is not None:
            stats.cache = stats.cache._then(usage.cache)
        for totals, counts in ((stats.speedups, usage.taken), (stats.slow_paths, usage.declined)):
            for name, samples in counts.items():
                totals[name] = totals.get(name, 0) + samples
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
        return dict, (vars(self.setup),)  # A copy of a loader remembers nothing else.


def _close_all(resources: dict[str, Any], pid: int) -> None:
    while resources and pid == os.getpid():
        resources.popitem()[1].close()


def _setup_in_old_pickle(owner: Any) -> Setup:
    """An earlier release kept a loader's options in an attribute."""
    if (options := vars(owner).pop("_stoker_chosen", None)) is None:
        return Setup()
    return Setup(options, owner._stoker_is_adopted, type(owner).__module__ == "stoker")


def loader_state_of(owner: object) -> LoaderState:
    """A loader's state. It is made on first use, without `__setattr__`, which Lightning replays."""
    found = vars(owner).get("_loader_state")
    if isinstance(found, LoaderState) and found.owner == (id(owner), os.getpid()):
        return found
    loader_state = vars(owner)["_loader_state"] = LoaderState(id(owner))
    if not isinstance(found, LoaderState):
        loader_state.setup = Setup(**found) if found else _setup_in_old_pickle(owner)
        return loader_state
    loader_state.setup = dataclasses.replace(found.setup)
    if found.owner[0] == id(owner):  # A state may have been loaded before the ranks were forked.
        loader_state.resume = dataclasses.replace(found.resume, position=None, followed=None)
        loader_state.stand_in = found.stand_in
    return loader_state
