"""The scope of a sample: the threads and the time in which hooks and the cache act for it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from stoker._file_cache.client import CacheClient
from stoker._transport.rows import RowWriter


class Sample:
    """The scope of loading a sample or collating a batch, with what the fast paths did in it."""

    def __init__(self, is_fast: bool, cache: CacheClient | None, new_samples: int = 0) -> None:
        if new_samples and cache is not None:
            cache.begin(new_samples)
        self.is_fast, self.cache = is_fast, cache
        self.rows: RowWriter | None = None  # Of the batch that is being collated in place.
        self.last_steps: Any = None  # Only their result may be written to a row.
        self.has_gained = False  # Whether a hook did anything that is worth having the hooks for.
        self.has_threads = False  # Whether it has reached other threads.
        self.taken: list[str] = []  # A path's name for each use.
        self.declined: list[str] = []  # A reason for each call that was left to the library.
        self._unfinished: dict[int, list[Callable[[], Any]]] = {}  # By thread.

    def end(self) -> None:
        """End the scope, also for a thread that goes on, and leave no deferred work behind."""
        self.is_fast, self.cache, self.rows = False, None, None
        for thread in [*self._unfinished]:
            self.finish(thread)

    def defer(self, call: Callable[[], Any]) -> None:
        """Note a call that completes some deferred work. It must be safe to make twice."""
        self._unfinished.setdefault(threading.get_ident(), []).append(call)

    def finish(self, thread: int) -> None:
        """Do a thread's deferred work. It stays listed meanwhile, so that nobody misses it."""
        for call in self._unfinished.get(thread, ())[::-1]:
            call()
        self._unfinished.pop(thread, None)


NO_SAMPLE = Sample(False, None)


class _Current(threading.local):
    """The scope that each thread is in."""

    sample = NO_SAMPLE
    skips_cache = False  # Whether it must read real files for now.


current = _Current()
if hasattr(os, "register_at_fork"):  # A process that a sample starts is no part of it.
    os.register_at_fork(after_in_child=lambda: setattr(current, "sample", NO_SAMPLE))


def cache() -> CacheClient | None:
    """The cache that this thread may use now."""
    return None if current.skips_cache else current.sample.cache


def take(*paths: str, gains: bool = True) -> None:
    """Count a use of these paths. `gains` says that it is surely quicker than the library."""
    if (sample := current.sample) is not NO_SAMPLE:
        sample.taken += paths
        sample.has_gained |= gains


def decline(reason: str) -> Any:
    """Note why a call is left to the library. The result tells a hook's caller to go there."""
    if (sample := current.sample) is not NO_SAMPLE:
        sample.declined.append(reason)
        sample.has_gained = True  # The user is told of each such sample.
    return NotImplemented


@contextlib.contextmanager
def libraries_alone(uses_cache: bool = True) -> Iterator[None]:
    """A block in which no fast path acts on this thread."""
    outer = current.sample
    try:
        current.sample = Sample(False, outer.cache if uses_cache else None)
        yield
    finally:
        current.sample = outer
