"""The sample that a thread is loading. Hooks act only while there is one."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol


class FillingBatch(Protocol):
    """A batch that is being filled."""

    def next_row(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """A tensor over the memory that the next sample's first field will be copied to, if any."""


class Sample:
    """What the fast paths did for one sample, and what they still owe it."""

    __slots__ = ("declined", "last_transforms", "rows", "taken", "unfinished")

    def __init__(self, rows: FillingBatch | None = None, last_transforms: Any = None) -> None:
        self.rows = rows
        self.last_transforms = last_transforms  # Only their result may be written to a row.
        self.taken: list[str] = []  # A path's name for each use.
        self.declined: list[str] = []  # A reason for each call that was left to the library.
        self.unfinished: list[Callable[[], None]] = []

    def finish(self) -> None:
        """Do all deferred work, so that none of it outlives the sample."""
        while self.unfinished:
            self.unfinished.pop()()


class _Current(threading.local):
    """The sample that each thread is loading, if any."""

    sample: Sample | None = None
    cache: Any = None  # The `CacheClient` that the thread reads through.
    last_path: str | None = None  # Of the file that the cache last counted for this sample.


current = _Current()


def take(*paths: str) -> None:
    if (sample := current.sample) is not None:
        sample.taken += paths


def decline(reason: str) -> Any:
    """Note why a call is left to the library. The result tells a hook's caller to go there."""
    if (sample := current.sample) is not None:
        sample.declined.append(reason)
    return NotImplemented


@contextlib.contextmanager
def libraries_alone() -> Iterator[None]:
    """A block in which no hook acts on this thread."""
    sample, current.sample = current.sample, None
    try:
        yield
    finally:
        current.sample = sample


@contextlib.contextmanager
def using_cache(cache: Any) -> Iterator[None]:
    """A block in which this thread reads through a `CacheClient`, or with None, through none."""
    outer, current.cache = current.cache, cache
    try:
        yield
    finally:
        current.cache = outer
