"""Wraps the few functions of torch and multiprocessing through which every batch passes."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.reduction
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from stoker._doctor.agent import engine, loaders, loop, starts, state, stock, wrapping
from stoker._doctor.agent.state import State, careful
from stoker._doctor.agent.wrapping import wrap
from stoker._inspect.objects import package_of
from stoker._util import events


def activate(folder: str) -> None:
    if state.current and state.current.folder == folder:
        return
    _switch_to(State(folder))
    if wrapping.replaced:
        return
    from torch.utils.data import DataLoader

    wrap(DataLoader, "__setattr__", _create)
    wrap(DataLoader, "__iter__", iterate)
    wrap(BaseProcess, "start", _start)
    wrap(BaseProcess, "run", _run)
    wrap(multiprocessing.reduction, "dump", _dump)
    wrap(sys, "excepthook", _excepthook)
    atexit.register(_finish)


@contextlib.contextmanager
def activated(folder: str, *loaders_made_earlier: Any) -> Iterator[None]:
    """Watch this process for a while, and then leave it as it was."""
    outer = state.current
    activate(folder)
    try:
        for loader in loaders_made_earlier:
            _wrap_subclass(type(loader))
        yield
    finally:
        _finish()
        _switch_to(outer)
        if outer is None:
            wrapping.restore()
            atexit.unregister(_finish)


def _switch_to(agent: State | None) -> None:
    state.current = agent
    others = [one for one in events.observers if not isinstance(one, engine.EngineObserver)]
    if agent:
        agent.observer = agent.observer or engine.EngineObserver(agent)
        others.append(agent.observer)
    events.observers[:] = others


def _after_fork() -> None:
    if inherited := state.current:
        agent = State(inherited.folder)
        agent.forked_at = time.monotonic()
        _switch_to(agent)
        inherited.close()


def iterate(agent: State, original: Any, loader: Any) -> Any:
    iterator = loop.timed_iter(agent, original, loader)
    if package_of(type(iterator)) != "stoker":  # stoker's iterators have a hook.
        with contextlib.suppress(TypeError):  # A generator's type cannot be changed.
            wrapping.replace(type(iterator), "__next__", _timed_next)
    return iterator


def _timed_next(original: Any) -> Any:
    return lambda iterator: loop.timed_next(original, iterator)


@careful
def _wrap_subclass(kind: type) -> None:
    """torchdata's loaders make their iterators without calling torch's `__iter__`."""
    for base in kind.__mro__:
        if package_of(base) == "torchdata" and "__iter__" in vars(base):
            wrap(base, "__iter__", iterate)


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


def _start(agent: State, original: Any, process: Any) -> None:
    watched = agent.calling.loader
    if watched and watched.workers and watched.stock:
        starts.start_worker(agent, watched, original, process)
    else:
        original(process)


def _run(agent: State, original: Any, process: Any) -> None:
    starts.enter_worker(agent, process)
    if agent.ticket:
        stock.install()
    try:
        original(process)
    finally:
        if state.current:
            state.current.flush()  # multiprocessing's children skip atexit.


def _dump(agent: State, original: Any, *arguments: Any) -> None:
    watched = agent.calling.loader
    if watched and watched.workers and watched.stock:
        starts.pickle_worker(agent, watched, original, *arguments)
    else:
        original(*arguments)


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
