"""Wraps the few functions of torch and multiprocessing through which every batch passes."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.reduction
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from stoker._doctor.agent import engine, loaders, loop, starts, state, stock, wrapping
from stoker._doctor.agent.state import State, careful
from stoker._doctor.agent.wrapping import wrap
from stoker._inspect.walk import package_of
from stoker._util import events

ZIP_MODULE = "stoker._engine.zip_iterator"


def activate(folder: str) -> None:
    if state.current and state.current.folder == folder:
        return
    state.current = State(folder)
    if wrapping.replaced:
        return
    from torch.utils.data import DataLoader

    wrap(DataLoader, "__setattr__", _create)
    wrap(DataLoader, "__iter__", iterate)
    wrap(BaseProcess, "start", _start)
    wrap(BaseProcess, "run", _run)
    wrap(multiprocessing.reduction, "dump", _dump)
    wrap(sys, "excepthook", _excepthook)
    events.observers.append(engine.observe)
    atexit.register(_finish)


@contextlib.contextmanager
def activated(folder: str, *loaders_made_earlier: Any) -> Iterator[None]:
    """Watch this process for a while, and then leave it as it was."""
    outer = state.current
    activate(folder)
    try:
        for loader in loaders_made_earlier:
            _wrap_subclass(type(loader))
        if ZIP_MODULE in sys.modules:
            wrap_zip()
        yield
    finally:
        _finish()
        state.current = outer
        if outer is None:
            wrapping.restore()
            events.observers.remove(engine.observe)
            atexit.unregister(_finish)


def wrap_zip() -> None:
    """A `Zip` starts its loaders without calling their `__iter__`."""

    def start(agent: State, original: Any, zipped: Any, number: int) -> Any:
        return iterate(agent, lambda _: original(zipped, number), zipped._loaders[number])

    wrap(sys.modules[ZIP_MODULE].ZipIterator, "_open", start)


def iterate(agent: State, original: Any, loader: Any) -> Any:
    inside = agent.calling.loader
    # A script with no __main__ guard runs again in each worker, until multiprocessing stops it.
    importing_main = getattr(multiprocessing.current_process(), "_inheriting", False)
    if agent.ticket or importing_main or (inside and inside.loader() is loader):
        return original(loader)
    stock.install()
    agent.loop = agent.loop or loop.Loop(agent)
    iterator = agent.loop.begin(original, loader)
    with contextlib.suppress(TypeError):  # A generator's type cannot be changed.
        wrapping.replace(type(iterator), "__next__", loop.timed_next)
    return iterator


@careful
def _wrap_subclass(kind: type) -> None:
    """These loaders make their iterators without calling torch's `__iter__`."""
    for base in kind.__mro__:
        if package_of(base) in ("stoker", "torchdata") and "__iter__" in vars(base):
            wrap(base, "__iter__", iterate)
        if package_of(base) == "stoker" and "gather" in vars(base):
            wrap(base, "gather", _gather)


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


def _gather(agent: State, original: Any, loader: Any, /, *arguments: Any, **options: Any) -> Any:
    for watched in agent.loop.known.values() if agent.loop else ():
        if watched.loader() is loader._stoker_in_use():
            agent.send("gathered", loader=watched.number)
    return original(loader, *arguments, **options)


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
