"""The observer that measures stoker's own loader, through its hooks."""

import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil

from stoker._doctor.agent import loop, starts
from stoker._doctor.agent.meter import Meter, meter_in_trainer
from stoker._doctor.agent.state import State, careful
from stoker._protocol.worker_status import WHOLE_BATCH
from stoker._system.files import replace_file
from stoker._system.places import remove
from stoker._util import events
from stoker._util.events import Observer

_TASKS_KEPT = 64


class EngineObserver(Observer):
    """The agent's view of what stoker's engine is loading in this process."""

    def __init__(self, agent: State) -> None:
        self._agent = agent
        self._meters: weakref.WeakValueDictionary[int, Meter] = weakref.WeakValueDictionary()
        self._meter: Meter | None = None  # That of the task under way.
        self._quick = False
        self._keys: Any = None
        self._rows = 0
        self._task_keys: dict[int, tuple[Any, int]] = {}  # By task: its keys, and their first row.
        self._in_threads: dict[int, Any] = {}  # By thread: its key. The oldest comes first.

    def around_iter(self, begin: Callable[[Any], Any], loader: Any) -> Any:
        def prepare_and_begin(loader: Any) -> Any:
            self._prepare(loader)
            return begin(loader)

        return loop.timed_iter(self._agent, prepare_and_begin, loader)

    around_next = staticmethod(loop.timed_next)  # type: ignore[assignment]

    @careful
    def _prepare(self, loader: Any) -> None:
        agent = self._agent
        if (watched := agent.calling.loader) is None:
            return
        watched.stock = False
        agent.send("engine", loader=watched.number)
        if watched.workers:
            # The workers may come from a fork server that is older than this loader.
            path = self._ticket_file(os.getpid(), id(loader))
            if not os.path.exists(path):
                weakref.finalize(loader, remove, path).atexit = False
            replace_file(path, [json.dumps(starts.make_ticket(agent, watched)).encode()])
        else:
            roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
            meter = self._meters[id(loader)] = meter_in_trainer(agent, watched, roots)
            meter.threaded = getattr(loader, "threads", 1) > 1
            meter.batch_size = loader.batch_size or 1
            meter.begin_epoch()

    def _ticket_file(self, trainer: int, name: int) -> str:
        return os.path.join(self._agent.folder, f"{trainer}-{name}.ticket")

    def on_gather(self, loader: Any) -> None:
        for watched in self._agent.loop.known.values() if self._agent.loop else ():
            if watched.loader() is loader:
                self._agent.send("gathered", loader=watched.number)

    def on_sampler(self, seconds: float) -> None:
        if (agent := self._agent).in_detail or agent.in_start:
            agent.add_sampler_time(seconds)

    def on_dataset_pickled(self, seconds: float, nbytes: int) -> None:
        if watched := self._agent.calling.loader:
            watched.pickled = True
            watched.totals.add({"pickling": seconds, "pickled_bytes": nbytes, "pickled": 1})

    @careful
    def on_worker_begin(
        self, name: int, worker: int, roots: Mapping[str, Any], threads: int, batch_size: int
    ) -> None:
        agent, path = self._agent, self._ticket_file(os.getppid(), name)
        if not os.path.exists(path):  # The parent is a fork server.
            path = self._ticket_file(psutil.Process(os.getppid()).ppid(), name)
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
        agent.ticket = ticket
        starts.announce_worker(agent, phases)
        if earlier := self._meters.get(name):  # Without fork, a process serves many epochs.
            earlier.retire()
        meter = self._meters[name] = Meter(agent, roots, ticket, worker)
        meter.threaded, meter.batch_size = threads > 1, batch_size

    def on_worker_ready(self, name: int) -> None:
        if meter := self._meters.get(name):
            meter.begin_epoch()

    def on_task_begin(self, name: int, keys: Any) -> None:
        if meter := self._meters.get(name):
            in_trainer = self._agent.ticket is None
            self._meter, self._keys, self._rows = meter, keys, 0
            self._quick = meter.begin_quickly()
            if not self._quick:
                # The profiler's thread would hide that a new worker waits for an inherited lock.
                profile = in_trainer or not meter.first
                meter.begin(keys if type(keys) is list else (), sys._getframe(1).f_code, profile)
            is_tiny = self._quick and meter.has_tiny_samples
            self._follow_rows(not is_tiny)
            if meter.is_stream and (in_trainer or is_tiny):
                meter.whole_batch(None, True)
            elif is_tiny:
                meter.whole_batch(keys, type(keys) is list)

    def _follow_rows(self, follows: bool) -> None:
        if follows != (self in events.row_observers):
            (events.row_observers.append if follows else events.row_observers.remove)(self)

    def on_task_keys(self, task: int, keys: Any, first_row: int) -> None:
        self._task_keys[task] = keys if type(keys) in (list, tuple) else (), first_row
        if len(self._task_keys) > _TASKS_KEPT:
            del self._task_keys[next(iter(self._task_keys))]

    def on_row_begin(self, task: int, row: int, thread: int) -> None:
        if row < WHOLE_BATCH or not (meter := self._meter):
            return  # `on_task_fetched` has told of collating and sending.
        key = self._keys
        if row >= 0:
            keys, first = self._task_keys.get(task, ((), 0))
            key = keys[row - first] if 0 <= row - first < len(keys) else meter.streamed
        if thread:
            self._in_threads[thread] = key
            meter.watch_this_thread(None)
            key = [*self._in_threads.values(), key][0]
        elif row >= 0 and not meter.threaded:
            self._rows += 1
        meter.sample(key)

    def on_thread_idle(self, thread: int) -> None:
        if thread and self._agent.profiler:
            self._in_threads.pop(thread, None)
            self._agent.profiler.loading.pop(threading.get_ident(), None)
            if (meter := self._meter) and (keys := list(self._in_threads.values())):
                meter.sample(keys[0])

    def track_keys(self, keys: Iterable[Any]) -> Iterable[Any]:
        meter = self._meter
        return meter.tracking(keys) if meter and self in events.row_observers else keys

    def on_stream_item(self, item: Any) -> None:
        if self._meter and (self._meter.digests is not None or self in events.row_observers):
            self._meter.saw(item)

    def on_stream_end(self) -> None:
        if self._meter:
            self._meter.end_stream()

    def on_task_fetched(self) -> None:
        if self._meter:
            self._meter.loaded()

    def on_task_end(self) -> None:
        if meter := self._meter:
            self._meter, listed = None, type(self._keys) in (list, tuple)
            samples = self._rows or (len(self._keys) if listed else meter.batch_size)
            (meter.end_quickly if self._quick else meter.end)(samples)
