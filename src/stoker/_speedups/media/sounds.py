"""Keeping what a library makes of a sound file, or of a slice of one."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from stoker._file_cache.client import CacheClient
from stoker._file_cache.sources import Source
from stoker._speedups.media import files
from stoker._speedups.media.checks import CachedPath, are_all_same


class _Nesting(threading.local):
    """What the readers that call each other on one thread know of each other."""

    is_kept_above = False


_nesting = _Nesting()


def is_kept_above() -> bool:
    """Whether a caller keeps what it makes of this result, so that this need not be kept too."""
    return _nesting.is_kept_above


@contextlib.contextmanager
def kept_here(is_kept: bool = True) -> Iterator[None]:
    outer = _nesting.is_kept_above
    try:
        _nesting.is_kept_above = outer or is_kept
        yield
    finally:
        _nesting.is_kept_above = outer


def slot(start: float, stop: float | None) -> Any:
    """The place under which a slice is kept. The first slice that comes to a place holds it.

    After a seek, a lossy decoder gives other samples than in the whole, so a slice is kept as it
    was decoded. Slices that do not overlap each get a place, and random ones soon find none left.
    """
    if stop is None:
        return bool(start)
    scale = math.frexp(stop - start)[1] - 1
    return scale, math.floor(math.ldexp(start, -scale))


class SoundCall:
    """One call that reads a path, or a file object that it leaves at another position."""

    def __init__(self, cache: CacheClient, file: Any, key: Any) -> None:
        self._cache, self._file, self._is_object = cache, file, hasattr(file, "read")
        self.source: Source | None = None
        if self._is_object or files.is_path(file):
            self.source = files.source_of(cache, file)
        if self.source is not None:
            self._start = file.tell() if self._is_object else os.path.splitext(file)[1]
            self._key = key, self._start

    def find(self, place: Any, arguments: Any) -> Any:
        """The samples in a place, if they were read with these arguments."""
        kept = self._cache.find(self.source, (self._key, place))
        return kept if kept is not None and kept.meta[0] == arguments else None

    def keep(self, place: Any, arguments: Any, result: Any, seconds: float) -> None:
        is_view = getattr(result[0], "base", None) is not None
        meta = arguments, self._file.tell() if self._is_object else None, result[1], is_view
        self._cache.keep(self.source, (self._key, place), result[0], seconds, meta)

    def deliver(self, path: CachedPath, kept: Any, samples: Any, read: Callable[[], Any]) -> Any:
        """The result of a hit, or now and then the library's, after a comparison."""
        _, position, rate, is_view = kept.meta
        ours = samples[...] if is_view else samples, rate
        if path.is_due():
            with kept_here():
                if not are_all_same(ours, result := read()):
                    path.switch_off()
            return result
        if self._is_object:
            self._file.seek(position)
        return ours

    def result(
        self, path: CachedPath, span: Any, read: Callable[[], Any], is_fit: Callable[[], bool]
    ) -> Any:
        """The samples and the rate that `read` gives for a start and a stop, which may be None."""
        if self.source is None or is_kept_above() or not path.is_on():
            return read()
        place = slot(*span[:2])
        if (kept := self.find(place, span)) is not None and (samples := kept.value()) is not None:
            return self.deliver(path, kept, samples, read)
        began = time.perf_counter()
        with kept_here(place is False):
            result = read()
        if is_fit():
            self.keep(place, span, result, time.perf_counter() - began)
        return result
