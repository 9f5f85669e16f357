"""Wraps the few functions of torch and multiprocessing through which every batch passes."""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.reduction
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from stoker._doctor.agent import loaders, starts, state, stock
from stoker._doctor.agent.loop import Loop
from stoker._doctor.agent.state import State, careful
from stoker._probes.walk import package_of

_MISSING = object()
_undo: list[tuple[Any, str, Any]] = []


def activate(folder: str) -> None:
    if state.current and state.current.folder == folder:
        return
    state.current = State(folder)
    if _undo:
        return
    from torch.utils.data import DataLoader

    pickler = multiprocessing.reduction.ForkingPickler
    _wrap(DataLoader, "__init__", _create)
    _wrap(DataLoader, "__iter__", _iterate)
    _wrap(BaseProcess, "start", _start)
    _wrap(BaseProcess, "run", _run)
    _wrap(multiprocessing.reduction, "dump", _dump)
    _wrap(pickler, "dumps", _dumps, staticmethod)
    _wrap(pickler, "loads", _loads, staticmethod)
    _wrap(sys, "excepthook", _excepthook)
    atexit.unregister(_flush)
    atexit.register(_flush)


@contextlib.contextmanager
def activated(folder: str, loader: Any) -> Iterator[None]:
    """Watch this process for a while, and then leave it as it was."""
    outer, patched = state.current, len(_undo)
    activate(folder)
    agent = state.current
    assert agent
    try:
        _wrap_subclass(type(loader))
        yield
    finally:
        agent.flush()
        agent.close()
        if agent.loop:
            agent.loop.close()
        state.current = outer
        while len(_undo) > patched and outer is None:
            owner, name, original = _undo.pop()
            if original is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _wrap(owner: Any, name: str, around: Callable[..., Any], kind: Any = None) -> None:
    original = getattr(owner, name)
    if getattr(original, "_stoker_doctor", None) is around:
        return

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if state.current is None:
            return original(*arguments, **options)
        return around(state.current, original, *arguments, **options)

    wrapper._stoker_doctor = around  # type: ignore[attr-defined]
    _undo.append((owner, name, vars(owner).get(name, _MISSING)))
    setattr(owner, name, kind(wrapper) if kind else wrapper)


@careful
def _wrap_fetching() -> None:
    """Not done with the rest: torch may have been imported by the module that this needs."""
    from stoker._doctor.agent import torch_names

    for fetcher in torch_names.STOCK_FETCHERS:
        _wrap(fetcher, "__init__", _create_fetcher)
        _wrap(fetcher, "fetch", stock.fetch)
    _wrap(*torch_names.STOCK_SAMPLING, _sample)
    _wrap(*torch_names.STOCK_PINNING, _pin)


@careful
def _wrap_subclass(kind: type) -> None:
    """These loaders make their iterators without calling torch's `__iter__`."""
    for base in kind.__mro__:
        if package_of(base) in ("stoker", "torchdata") and "__iter__" in vars(base):
            _wrap(base, "__iter__", _iterate)
        if package_of(base) == "stoker" and "gather" in vars(base):
            _wrap(base, "gather", _gather)


def _create(agent: State, original: Any, loader: Any, /, *arguments: Any, **options: Any) -> None:
    careful(loaders.note_creation)(loader)
    _wrap_subclass(type(loader))
    original(loader, *arguments, **options)
    if agent.loop is None and agent.ticket is None and not agent.built_loader:
        agent.built_loader = True
        agent.send("built")


def _iterate(agent: State, original: Any, loader: Any) -> Any:
    inside = agent.calling.loader
    # A script with no __main__ guard runs again in each worker, until multiprocessing stops it.
    importing_main = getattr(multiprocessing.current_process(), "_inheriting", False)
    if agent.ticket or importing_main or (inside and inside.loader() is loader):
        return original(loader)
    _wrap_fetching()
    agent.loop = agent.loop or Loop(agent)
    iterator = agent.loop.begin(original, loader)
    with contextlib.suppress(TypeError):  # A generator's type cannot be changed.
        _wrap(type(iterator), "__next__", _advance)
    return iterator


def _advance(agent: State, original: Any, iterator: Any) -> Any:
    current = agent.loop.passes.get(id(iterator)) if agent.loop else None
    if current is None or agent.calling.loader is current.watched:
        return original(iterator)
    return agent.loop.advance(original, iterator, current)


def _gather(agent: State, original: Any, loader: Any, /, *arguments: Any, **options: Any) -> Any:
    for watched in agent.loop.known.values() if agent.loop else ():
        if watched.loader() is loader:
            agent.send("gathered", loader=watched.number)
    return original(loader, *arguments, **options)


def _create_fetcher(agent: State, original: Any, fetcher: Any, *arguments: Any) -> None:
    original(fetcher, *arguments)
    stock.attach(agent, fetcher)


def _start(agent: State, original: Any, process: Any) -> None:
    watched = agent.calling.loader
    if watched and watched.workers and watched.stock:
        starts.start_worker(agent, watched, original, process)
    else:
        original(process)


def _run(agent: State, original: Any, process: Any) -> None:
    starts.enter_worker(agent, process)
    if agent.ticket:
        _wrap_fetching()
    try:
        original(process)
    finally:
        agent.flush()  # multiprocessing's children skip atexit.


def _dump(agent: State, original: Any, *arguments: Any) -> None:
    watched = agent.calling.loader
    if watched and watched.workers and watched.stock:
        starts.pickle_worker(agent, watched, original, *arguments)
    else:
        original(*arguments)


def _dumps(agent: State, original: Any, *arguments: Any, **options: Any) -> Any:
    if agent.ticket is None or threading.current_thread().name != "QueueFeederThread":
        return original(*arguments, **options)
    try:
        return original(*arguments, **options)
    except Exception as error:  # The queue drops the batch, and the loop waits for it for ever.
        text = f"{type(error).__name__}: {str(error)[:300]}"
        agent.send("lost_batch", loader=agent.ticket["loader"], text=text)
        raise
    finally:
        agent.sending_seconds = time.thread_time()  # This thread does nothing but send.


def _timing(name: str) -> Callable[..., Any]:
    def around(agent: State, original: Any, *arguments: Any, **options: Any) -> Any:
        calling = agent.calling
        # Pinning has a thread of its own, which serves the loader that was last asked.
        watched = calling.loader or (name == "pin" and agent.loop and agent.loop.last)
        if not watched or calling.timing:
            return original(*arguments, **options)
        started, calling.timing = time.monotonic(), True
        try:
            return original(*arguments, **options)
        finally:
            calling.timing = False
            watched.totals[name] += time.monotonic() - started

    return around


_loads, _sample, _pin = _timing("unpickle"), _timing("sampler"), _timing("pin")


def _excepthook(agent: State, original: Any, kind: Any, error: Any, traceback: Any) -> None:
    starts.report_crash(error, traceback)
    original(kind, error, traceback)


def _flush() -> None:
    if state.current:
        state.current.flush()
        state.current.close()
