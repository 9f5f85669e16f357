"""The speedups, the cache and the counts for a loader that stays on torch's engine.

Each of torch's iterators hands its `collate_fn` to its workers, under any start method. So a
stand-in for that function carries the settings there, and a wrapper of the fetchers uses them.
"""

import contextlib
import functools
import pickle
import socket
import time
import weakref
from collections.abc import Callable
from typing import Any

from stoker._engine.loader_state import LoaderState, loader_state_of
from stoker._engine.settings import cache_and_memory, options_of
from stoker._file_cache.file_cache import FileCache
from stoker._launch import exit_report
from stoker._launch.options import is_disabled
from stoker._loader import summary
from stoker._speedups.runtime import session
from stoker._util import torch_private
from stoker._util.patching import wrap
from stoker._worker.read_timer import ReadTimer


class _Collate:
    """A loader's `collate_fn`, with the settings and a socket for the workers' counts."""

    def __init__(
        self,
        function: Any,
        speedups: bool,
        cache: FileCache | None,
        outbox: socket.socket | None,
        times_reads: bool,
    ) -> None:
        self._settings = function, speedups, cache, outbox, times_reads
        self._timer = ReadTimer() if times_reads else None
        self._speedups: session.Speedups | None = None

    def __call__(self, samples: Any) -> Any:
        return self._settings[0](samples)

    def __reduce__(self) -> Any:
        return _arrive, self._settings

    def fetch(self, original: Callable[[Any, Any], Any], fetcher: Any, keys: Any) -> Any:
        _, enabled, cache, outbox, _ = self._settings
        speedups = self._speedups = self._speedups or session.Speedups(
            enabled, cache, fetcher.dataset
        )
        count = len(keys) if fetcher.auto_collation and type(keys) is list else 1
        with speedups, self._timer or contextlib.nullcontext():
            batch = speedups.load(functools.partial(original, fetcher), keys, count)
        if outbox is not None:
            with contextlib.suppress(OSError):  # A lost count is better than a wait.
                counts = count, speedups.take_usage(), self._timer and self._timer.take()
                outbox.send(pickle.dumps(counts), socket.MSG_DONTWAIT)
        return batch


def _arrive(*settings: Any) -> _Collate:
    _wrap_loading()
    return _Collate(*settings)


class _IteratorCounts:
    """The counts of one of torch's iterators."""

    def __init__(self, loader_state: LoaderState) -> None:
        self._loader_state = loader_state
        self._returned = 0.0
        self._inbox = self.outbox = None
        if hasattr(socket, "AF_UNIX"):
            self._inbox, self.outbox = ends = socket.socketpair(type=socket.SOCK_DGRAM)
            for end in ends:
                end.setblocking(False)
                weakref.finalize(self, end.close)

    def add(self, asked: float) -> None:
        stats, now = self._loader_state.stats, time.perf_counter()
        stats.batches += 1
        stats._add_wait(now - asked, now - (self._returned or asked))
        self._returned = now
        with contextlib.suppress(OSError):
            while self._inbox is not None:
                count, usage, times = pickle.loads(self._inbox.recv(1 << 16))
                stats.samples += count
                self._loader_state.notices.read_times.update(times)
                if usage is not None:
                    self._loader_state.add_speedups(usage)
        self._loader_state.notices.flush()

    def __reduce__(self) -> Any:
        return type(None), ()


def serve() -> None:
    """From now on, serve those of stoker's loaders that run on torch's engine."""
    wrap(torch_private.STOCK_ITERATOR, "__init__", _begin)


def _wrap_loading() -> None:
    wrap(torch_private.STOCK_ITERATOR, "__next__", _next)
    for fetcher in torch_private.STOCK_FETCHERS:
        wrap(fetcher, "fetch", _fetch)


def _begin(original: Any, iterator: Any, loader: Any, *arguments: Any, **options: Any) -> None:
    original(iterator, loader, *arguments, **options)
    if hasattr(type(loader), "_stoker_is_adopted"):
        attach(iterator, loader)


def attach(iterator: Any, loader: Any) -> None:
    """Serve one of torch's iterators, before it has made its workers or its fetcher."""
    loader_state = loader_state_of(loader)
    if "_stoker_account" in vars(iterator) or loader_state.setup.is_untouched or is_disabled():
        return
    _wrap_loading()
    chosen = options_of(loader)
    cache = loader_state.cache_for(cache_and_memory(loader, chosen)[0])
    speedups = chosen.speedups and session.are_allowed()
    session.prepare(speedups, cache)
    loader_state.stats._begin_epoch()
    loader_state.stats.workers = loader.num_workers
    summary.follow(loader, chosen)
    times_reads = exit_report.is_wanted() and cache is None
    account = iterator._stoker_account = _IteratorCounts(loader_state)
    torch_private.swap_collate_fn(
        iterator, lambda function: _Collate(function, speedups, cache, account.outbox, times_reads)
    )


def _next(original: Any, iterator: Any) -> Any:
    asked, batch = time.perf_counter(), original(iterator)
    if (account := vars(iterator).get("_stoker_account")) is not None:
        account.add(asked)
    return batch


def _fetch(original: Any, fetcher: Any, keys: Any) -> Any:
    if type(fetcher.collate_fn) is _Collate:
        return fetcher.collate_fn.fetch(original, fetcher, keys)
    return original(fetcher, keys)
