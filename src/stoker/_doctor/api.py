"""`stoker.doctor(loader)`: the doctor for one loader, in this process."""

import contextlib
import copy
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from stoker._doctor import trace
from stoker._doctor.agent import loaders, patches
from stoker._doctor.report import Report
from stoker._doctor.run import Run
from stoker._doctor.trials import ask, reserve
from stoker._doctor.watch import TICK, Watch
from stoker._engine.loader_state import loader_state_of
from stoker._launch.process import end_processes, is_alive
from stoker._loader import data_loader
from stoker._loader.zip import Zip
from stoker._rng import generators
from stoker._sampling.samplers import own_generators
from stoker._util import torch_private

SECONDS = 6.0

_LONGEST = 120.0
_WAKE = getattr(signal, "SIGURG", None)


class _Stop(BaseException):
    """Raised in the reading thread, to get it out of a hang."""


def doctor(loader: DataLoader[Any] | Zip) -> Report:
    """Read `loader` for about six seconds, and report on its speed, leaks, stalls and repeats.

    If it is slow, a few seconds more go to timing the options that may help. The loader's
    position and workers, and the global random generators, are left as they were.
    """
    if not isinstance(loader, DataLoader | Zip):
        raise TypeError(
            f"stoker.doctor takes a DataLoader, not {type(loader).__name__}: pass "
            "DataLoader(dataset, ...) with the settings that training uses"
        )
    run = Run("stoker.doctor(loader)", has_step=False)
    with tempfile.TemporaryDirectory(prefix="stoker-doctor-", ignore_cleanup_errors=True) as folder:
        trace.prepare(folder)
        watcher = _WatchThread(run, folder)
        parts = loader._loaders if isinstance(loader, Zip) else [loader]
        with (
            _same_draws_afterwards(parts),
            watcher.watching(),
            patches.activated(folder, *parts),
            reserve.following(folder),
        ):
            try:
                _read(loader, watcher)
            except _Stop:
                pass
            except KeyboardInterrupt:
                run.ending = "interrupted"
            except Exception as error:
                if run.ending == "finished":
                    run.ending = "failed"
                    run.crash = {"text": trace.error_text(error)}
        for one in run.loaders.values():
            one.notes.pop("same_order", None)  # It is the doctor that did not call set_epoch.
        try:
            if run.ending == "finished":
                ask.time_the_advice(run, folder, SECONDS / 6, bool)
        finally:
            ask.dismiss(run)
    return Report(run)


def _twin(original: Any, folder: str, in_zip: bool = False) -> Any:
    """Return a loader with the same settings, and a position and workers of its own."""
    if isinstance(original, Zip):
        twins = [_twin(one, folder, in_zip=True) for one in original._loaders]
        return Zip(twins, mode=original._mode)
    loader = copy.copy(original)
    torch_private.take_persistent_iterator(loader)
    loaders.copy_creation(original, loader)
    loader_state_of(loader).setup.is_untouched = True
    if (in_zip or isinstance(loader, data_loader.DataLoader)) and loader.num_workers:
        loader.worker_init_fn = patches.Activator(folder, loader.worker_init_fn)
    return loader


def _read(original: Any, watcher: "_WatchThread") -> None:
    loader = _twin(original, watcher.folder)
    deadline, batches = time.monotonic() + SECONDS, 0
    try:
        watcher.reading = True
        while time.monotonic() < deadline:
            before = batches
            for _ in loader:
                batches += 1
                if batches == 1:  # A slow start must leave time to see the loading too.
                    deadline = max(deadline, time.monotonic() + SECONDS / 2)
                if time.monotonic() > deadline or watcher.watch.run.ending != "finished":
                    return
            if batches == before:
                return
    finally:
        watcher.reading = False
        if isinstance(loader, data_loader.DataLoader | Zip):
            loader.close()
        else:
            torch_private.take_persistent_iterator(loader)


class _WatchThread:
    """A thread that follows the run, and ends it if the reading thread hangs."""

    def __init__(self, run: Run, folder: str) -> None:
        self.watch, self.folder = Watch(run, folder, os.getpid()), folder
        self.reading = False
        self._done = threading.Event()
        self._can_wake = bool(_WAKE) and threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._follow, name="stoker-doctor", daemon=True)
        handler = signal.signal(_WAKE, self._wake) if _WAKE and self._can_wake else None
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()
            if _WAKE and self._can_wake:
                signal.signal(_WAKE, handler or signal.SIG_DFL)
            self.watch.tick()

    def _wake(self, number: int, frame: object) -> None:
        if self.reading and self.watch.run.ending != "finished":
            self.reading = False
            raise _Stop

    def _follow(self) -> None:
        watch, run, began = self.watch, self.watch.run, time.monotonic()
        spare = min(run.available_memory / 4, run.memory_limit / 10)
        while run.ending == "finished":
            if self._done.wait(TICK):
                return
            watch.tick()
            if watch.cannot_start or watch.is_hung:
                run.ending = "hung"
            elif time.monotonic() - began > _LONGEST:
                run.ending = "time"
            elif run.available_memory < spare:
                run.ending = "memory"
        watch.conclude()
        if _WAKE and self._can_wake:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
        # torch gives a stuck worker five seconds, then ends it. With no signal, only this helps.
        if not self._done.wait(1 if not self._can_wake else 15):
            workers = [one.handle for one in watch.traced.values() if one.parent]
            end_processes(list(filter(is_alive, workers)))


def _same_draws_afterwards(parts: list[DataLoader[Any]]) -> contextlib.AbstractContextManager[None]:
    """A context that puts back the global generators, and those of the loaders and samplers."""
    found = [one.generator for one in parts if one.generator is not None]
    found += [own for one in parts for own in own_generators(loaders.index_sampler(one)).values()]
    return generators.preserved({**generators.GLOBALS, **{str(id(one)): one for one in found}})
