"""Measures the insides of stoker's loader, through the engine's events."""

import contextlib
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from stoker._doctor.agent import starts, state
from stoker._doctor.agent.meter import Meter, meter_in_trainer
from stoker._doctor.agent.state import State, careful
from stoker._doctor.agent.wrapping import replace
from stoker._protocol.worker_status import WHOLE_BATCH

_TASKS_KEPT = 64


class _Tasks:
    """What this process is loading."""

    def __init__(self) -> None:
        self.meters: weakref.WeakValueDictionary[int, Meter] = weakref.WeakValueDictionary()
        self.meter: Meter | None = None
        self.quick = False
        self.keys: Any = None
        self.rows = 0
        self.first_rows: dict[int, tuple[Any, int]] = {}  # By task: its keys, and their first row.
        self.in_threads: dict[int, Any] = {}  # By thread: its key. The oldest comes first.


def observe(event: str, name: int = 0, keys: Any = None, **details: Any) -> None:
    agent = state.current
    if agent is None:
        return
    if event == "task_begin":
        _task_begin(agent, name, keys)
    elif event == "task_end":
        _task_end(agent)
    elif event == "task_fetched":
        if agent.tasks and agent.tasks.meter:
            agent.tasks.meter.loaded()
    elif event in _RARE_EVENTS:
        _RARE_EVENTS[event](agent, name=name, **details)


def _ticket_file(agent: State, trainer: int, name: int) -> str:
    return os.path.join(agent.folder, f"{trainer}-{name}.ticket")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


@careful
def _install(agent: State) -> _Tasks:
    from stoker._protocol.worker_status import WorkerStatus
    from stoker._worker.fetcher import Fetcher
    from stoker._worker.stream import StreamReader

    replace(WorkerStatus, "enter", _entering)
    replace(WorkerStatus, "leave", _leaving)
    replace(Fetcher, "_rows", _noting_rows)
    replace(Fetcher, "extend", _tracking_keys)
    replace(StreamReader, "items", _watching_items)
    agent.tasks = agent.tasks or _Tasks()
    return agent.tasks


@careful
def _iter_begin(agent: State, loader: Any, **_: Any) -> None:
    watched = agent.calling.loader
    if watched is None:
        return
    tasks, watched.stock = _install(agent), False
    agent.send("engine", loader=watched.number)
    if watched.workers:
        # The workers may come from a template that is older than this loader.
        path = _ticket_file(agent, os.getpid(), id(loader))
        if not os.path.exists(path):
            weakref.finalize(loader, _remove, path).atexit = False
        with open(f"{path}.new", "w", encoding="utf-8") as file:
            json.dump(starts.make_ticket(agent, watched), file)
        os.replace(f"{path}.new", path)
    else:
        roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        meter = tasks.meters[id(loader)] = meter_in_trainer(agent, watched, roots)
        meter.threaded = getattr(loader, "threads", 1) > 1
        meter.batch_size = loader.batch_size or 1
        meter.begin_epoch()


def _specs_pickled(agent: State, seconds: float, nbytes: int, **_: Any) -> None:
    if watched := agent.calling.loader:
        watched.pickled = True
        watched.totals.add({"pickling": seconds, "pickled_bytes": nbytes, "pickled": 1})


@careful
def _worker_begin(agent: State, name: int, worker: int, spec: Any) -> None:
    path = _ticket_file(agent, os.getppid(), name)
    if not os.path.exists(path):
        import psutil

        path = _ticket_file(agent, psutil.Process(os.getppid()).ppid(), name)
    try:
        with open(path, encoding="utf-8") as file:
            ticket = json.load(file)
    except OSError:
        return
    now, began = time.monotonic(), ticket["began"]
    forked = min(now, max(began, agent.forked_at or now))
    if ticket["parent"] == os.getppid() and agent.forked_at:
        phases = {"process": now - began}
    else:
        phases = {"imports": forked - began, "sending": now - forked}
    agent.ticket, tasks = ticket, _install(agent)
    starts.announce_worker(agent, phases)
    if earlier := tasks.meters.get(name):  # Where nothing can fork, a process serves many epochs.
        earlier.retire()
    meter = tasks.meters[name] = Meter(agent, spec.roots(), ticket, worker)
    meter.threaded, meter.batch_size = spec.threads > 1, spec.batch_size or 1


@careful
def _worker_ready(agent: State, name: int, **_: Any) -> None:
    if meter := agent.tasks and agent.tasks.meters.get(name):
        meter.begin_epoch()


def _task_begin(agent: State, name: int, keys: Any) -> None:
    tasks = agent.tasks
    if tasks and (meter := tasks.meters.get(name)):
        tasks.meter, tasks.keys, tasks.rows = meter, keys, 0
        tasks.quick = meter.begin_quickly()
        if not tasks.quick:
            # A thread of ours would hide that a new worker waits for a lock from before the fork.
            profile = agent.ticket is None or not meter.first
            meter.begin(keys if type(keys) is list else (), sys._getframe(3).f_code, profile)
        if meter.is_stream and agent.ticket is None:
            meter.whole_batch(None, True)


def _task_end(agent: State) -> None:
    tasks = agent.tasks
    if tasks and (meter := tasks.meter):
        tasks.meter, listed = None, type(tasks.keys) in (list, tuple)
        samples = tasks.rows or (len(tasks.keys) if listed else meter.batch_size)
        (meter.end_quickly if tasks.quick else meter.end)(samples)


def _entering(original: Any) -> Any:
    def enter(board: Any, task: int, row: int, thread: int = 0) -> None:
        original(board, task, row, thread)
        tasks = state.current and state.current.tasks
        if row < WHOLE_BATCH or not (tasks and (meter := tasks.meter)):
            return  # A batch that is being collated or sent is known from `task_fetched`.
        if row >= 0:
            keys, first = tasks.first_rows.get(task, ((), 0))
            key = keys[row - first] if 0 <= row - first < len(keys) else meter.streamed
        else:
            key = tasks.keys
        if thread:
            tasks.in_threads[thread] = key
            meter.watch_this_thread(None)
            key = [*tasks.in_threads.values(), key][0]
        elif row >= 0 and not meter.threaded:
            tasks.rows += 1
        meter.sample(key)

    return enter


def _leaving(original: Any) -> Any:
    def leave(board: Any, thread: int = 0) -> None:
        original(board, thread)
        agent = state.current
        if thread and agent and (tasks := agent.tasks) and agent.profiler:
            tasks.in_threads.pop(thread, None)
            agent.profiler.loading.pop(threading.get_ident(), None)
            meter = tasks.meter
            for oldest in list(tasks.in_threads.values())[:1] if meter else ():
                meter.sample(oldest)

    return leave


def _noting_rows(original: Any) -> Any:
    def rows(fetcher: Any, task: Any) -> Any:
        if tasks := state.current and state.current.tasks:
            keys = task.keys if fetcher.spec.batched else [task.keys]
            tasks.first_rows[task.id] = keys if type(keys) in (list, tuple) else (), task.first_row
            if len(tasks.first_rows) > _TASKS_KEPT:
                del tasks.first_rows[next(iter(tasks.first_rows))]
        return original(fetcher, task)

    return rows


def _tracking_keys(original: Any) -> Any:
    def extend(fetcher: Any, samples: Any, keys: Any) -> None:
        meter = state.current and state.current.tasks and state.current.tasks.meter
        original(fetcher, samples, meter.tracking(keys) if meter else keys)

    return extend


def _watching_items(original: Any) -> Any:
    def watched(items: Iterator[Any], stream: Any, meter: Meter) -> Iterator[Any]:
        for item in items:
            meter.saw(item)
            yield item
        if stream.ended:
            meter.end_stream()

    def items(stream: Any, task: int) -> Any:
        meter = state.current and state.current.tasks and state.current.tasks.meter
        return watched(original(stream, task), stream, meter) if meter else original(stream, task)

    return items


_RARE_EVENTS: dict[str, Any] = {
    "iter_begin": _iter_begin,
    "specs_pickled": _specs_pickled,
    "worker_begin": _worker_begin,
    "worker_ready": _worker_ready,
}
