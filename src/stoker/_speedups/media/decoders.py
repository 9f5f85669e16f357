"""A stand-in for a library's native decoder, which opens that only when the cache cannot answer."""

import collections
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker._file_cache.client import CacheClient
from stoker._file_cache.sources import Source
from stoker._speedups.media import files
from stoker._speedups.runtime import scope

Call = Callable[[Any], Any]  # Of the real decoder.
_REMEMBERED_CALLS = 32
_BUFFERED_BYTES = 1 << 17  # A decoder may hold a file of this size, and go on after it is closed.


class LazyDecoder:
    """It takes every call that the real decoder would get, also outside a sample.

    `key` holds the library's version and each setting so far. `create` opens a real decoder.
    """

    _pinned: Any = None  # The file at the path, which may be removed before the real one opens.

    def __init__(self, file: Any, source: Source, key: Any, create: Callable[[Any], Any]) -> None:
        self.file, self.source, self.key, self._create = file, source, key, create
        self.is_served = True  # False once all frames and samples are left to the real decoder.
        self.skipped: list[Call] = []  # That take the real decoder to where it would be by now.
        self.calls: collections.deque[Call] = collections.deque(maxlen=_REMEMBERED_CALLS)
        self._settings: list[Call] = []
        self._real: Any = None

    def __del__(self) -> None:
        if self._pinned is not None:
            self._pinned.close()

    def is_fit(self, head: bytes) -> bool:
        return files.is_container(head)

    def start(self, cache: CacheClient) -> Any:
        """What the library gets for a decoder: this, or the real one if nothing can be kept."""
        is_known = cache.find(self.source, (self.key, "opens")) is not None
        if is_known and self._may_wait(cache):
            return self
        began, self._real = time.perf_counter(), self._create(self.file)
        if self._real is None or not (is_known or cache.admits(self.source, 0)):
            return self._real
        if not self.is_fit(files.head_of(self.file)):
            return self._real
        cache.keep(self.source, (self.key, "opens"), b"", time.perf_counter() - began)
        return self

    def _may_wait(self, cache: CacheClient) -> bool:
        """Whether the real decoder can still be opened later, whatever the program does."""
        if files.is_path(self.file):
            self._pinned = files.hold(cache, self.file)
            return self._pinned is not None
        is_object = hasattr(self.file, "read")
        return not is_object or files.FileView(self.file).seek(0, os.SEEK_END) > _BUFFERED_BYTES

    def cache(self) -> CacheClient | None:
        """The cache, if it may answer a call now. A closed file must raise."""
        return None if getattr(self.file, "closed", False) or not self.is_served else scope.cache()

    def open(self, file: Any) -> Any:
        decoder = self._create(file)
        for call in self._settings:
            call(decoder)
        return decoder

    def open_another(self) -> Any:
        """A decoder with the same settings, whose use the program does not notice."""
        return self.open(files.again(self.file, self.source))

    def real(self) -> Any:
        if self._real is None:
            pinned, file = self._pinned, self.file
            if pinned is not None and not self.source.is_current():
                file = pinned
            elif files.is_path(file):
                file = files.again(file, self.source)
            if hasattr(file, "read") and not file.closed:
                file.seek(0)
            self._real = self.open(file)
            if pinned is not None and pinned is not file:
                pinned.close()
        return self._real

    def fact(self, name: Any, call: Call) -> Any:
        """The result of a call that no decoding bears on."""
        cache, key = self.cache(), (self.key, name)
        if cache is not None and (kept := cache.find(self.source, key)) is not None:
            if kept.meta is not None:
                return kept.meta[0]
            if (value := kept.value()) is not None:
                return value
        began, value = time.perf_counter(), call(self.real())
        if cache is not None:
            is_array = isinstance(value, torch.Tensor | np.ndarray)
            data, meta = (value, None) if is_array else (b"", (value,))
            cache.keep(self.source, key, data, time.perf_counter() - began, meta)
        return value

    def set_up(self, name: Any, call: Call) -> None:
        """Make a call that bears on all later results, or put it off if it is known to succeed."""
        if is_made := self._real is not None:
            call(self._real)
        self.fact(name, lambda real: None if is_made else call(real))
        self._settings.append(call)
        self.key = self.key, name

    def run(self, call: Call) -> Any:
        """Leave a call to the real decoder, in the state in which the library would have it."""
        real, skipped, self.skipped = self.real(), self.skipped, []
        self.calls.append(call)
        try:
            for each in skipped:
                each(real)
            return call(real)
        except IndexError:
            raise
        except BaseException:  # What a decoder gives after an error depends on that error.
            self.is_served = False
            raise

    def start_over(self) -> None:
        """Stop serving, and have a new real decoder repeat the calls so far, if all are known."""
        self.is_served = False
        if 0 < len(self.calls) < _REMEMBERED_CALLS and self.source.is_current():
            self._real, self.skipped = None, []
            for call in self.calls:
                with contextlib.suppress(IndexError):
                    call(self.real())
