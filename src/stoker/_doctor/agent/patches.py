"""Wraps the few functions of torch and multiprocessing through which every batch passes."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.reduction
import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from stoker._doctor import trace
from stoker._doctor.agent import engine, loaders, loop, starts, state, stock
from stoker._doctor.agent.state import State, careful, with_agent, wrap
from stoker._inspect.objects import package_of
from stoker._util import events


class Activator:
    """An object that starts the agent in the process that unpickles it.

    As a `worker_init_fn`, it calls `function`.
    """

    def __init__(self, folder: str, function: Callable[[int], None] | None = None) -> None:
        self._folder, self._function = folder, function

    def __call__(self, worker: int) -> None:
        if self._function is not None:
            self._function(worker)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_activator, (self._folder,), vars(self)


def _unpickle_activator(folder: str) -> Activator:
    activate_if_ours(folder)
    return Activator(folder)


def activate_if_ours(folder: str) -> None:
    if trace.is_ours(folder):
        _activate(folder)


def _activate(folder: str) -> None:
    from torch.utils.data import DataLoader

    if state.current is None:
        wrap(DataLoader, "__setattr__", _create)
        wrap(DataLoader, "__iter__", _iterate)
        for name in ("_MultiProcessingDataLoaderIter", "_SingleProcessDataLoaderIter"):
            wrap(getattr(sys.modules[DataLoader.__module__], name), "__init__", _construct)
        wrap(BaseProcess, "start", _start)
        wrap(BaseProcess, "run", _run)
        wrap(multiprocessing.reduction, "dump", _dump)
        wrap(sys, "excepthook", _excepthook)
        atexit.register(_finish)
        state.patches.callback(atexit.unregister, _finish)
    if state.current is None or state.current.folder != folder:
        switch_to(State(folder))


@contextlib.contextmanager
def activated(folder: str, *loaders_made_earlier: Any) -> Iterator[None]:
    """Watch this process for a while, and then leave it as it was."""
    outer = state.current
    _activate(folder)
    try:
        for loader in loaders_made_earlier:
            _wrap_subclass(type(loader))
        yield
    finally:
        _finish()
        switch_to(outer)
        if outer is None:
            state.patches.close()


def switch_to(agent: State | None) -> None:
    state.current = agent
    others = [one for one in events.observers if not isinstance(one, engine.EngineObserver)]
    if agent:
        agent.observer = agent.observer or engine.EngineObserver(agent)
        others.append(agent.observer)
    events.observers[:] = others
    events.row_observers[:] = [one for one in events.row_observers if one in others]


def _after_fork() -> None:
    if inherited := state.current:
        agent = State(inherited.folder)
        agent.forked_at = time.monotonic()
        switch_to(agent)
        inherited.close()


@with_agent
def _iterate(agent: State, original: Any, loader: Any) -> Any:
    iterator = loop.timed_iter(agent, original, loader)
    if package_of(type(iterator)) != "stoker":  # stoker's iterators have a hook.
        with contextlib.suppress(TypeError):  # A generator's type cannot be changed.
            wrap(type(iterator), "__next__", loop.timed_next)
    return iterator


@with_agent
def _construct(agent: State, original: Any, iterator: Any, loader: Any) -> None:
    """ultralytics and fastai make torch's iterators without calling its `__iter__`."""

    def construct(loader: Any) -> Any:
        original(iterator, loader)
        return iterator

    wrap(type(iterator), "__next__", loop.timed_next)
    loop.timed_iter(agent, construct, loader)


@careful
def _wrap_subclass(kind: type) -> None:
    """torchdata's loaders make their iterators without calling torch's `__iter__`."""
    for base in kind.__mro__:
        if package_of(base) == "torchdata" and "__iter__" in vars(base):
            wrap(base, "__iter__", _iterate)


@with_agent
def _create(agent: State, original: Any, loader: Any, name: str, value: Any) -> None:
    """Every loader is given its dataset, though not every subclass calls torch's `__init__`."""
    original(loader, name, value)
    if name != "dataset":
        return
    careful(loaders.note_creation)(loader)
    _wrap_subclass(type(loader))
    if agent.ticket is None and not agent.built_loader:
        agent.built_loader = True
        agent.send("built")


@with_agent
def _start(agent: State, original: Any, process: Any) -> None:
    watched = agent.calling.loader
    if watched and watched.workers and watched.stock:
        starts.start_worker(agent, watched, original, process, Activator(agent.folder))
    else:
        original(process)


@with_agent
def _run(agent: State, original: Any, process: Any) -> None:
    starts.enter_worker(agent, process)
    if agent.ticket:
        stock.install()
    try:
        original(process)
    finally:
        if state.current:
            state.current.flush()  # multiprocessing's children skip atexit.


@with_agent
def _dump(agent: State, original: Any, *arguments: Any) -> None:
    watched = agent.calling.loader
    if watched and watched.workers and watched.stock:
        starts.pickle_worker(agent, watched, original, *arguments)
    else:
        original(*arguments)


@with_agent
def _excepthook(agent: State, original: Any, kind: Any, error: Any, traceback: Any) -> None:
    starts.report_crash(error, traceback)
    original(kind, error, traceback)


def _finish() -> None:
    if agent := state.current:
        agent.flush()
        agent.close()
        if agent.loop:
            agent.loop.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
