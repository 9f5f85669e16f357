"""A worker's core: commands in, replies out. It knows nothing of processes or sockets."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from stoker._protocol.messages import (
    Allowance,
    Begin,
    Command,
    Done,
    Mode,
    Note,
    Reply,
    Retiring,
    Task,
    WorkerSpec,
)
from stoker._protocol.worker_status import STARTING, WorkerStatus
from stoker._speedups import session
from stoker._transport.segment import Segment
from stoker._transport.serialization import INLINE_BYTES, Private
from stoker._util import errors, events
from stoker._util.torch_private import publish_worker_info
from stoker._worker.logical_worker import LogicalWorker
from stoker._worker.read_ahead import Call, ReadAhead
from stoker._worker.vitals import VitalsWatch


class Connection(Protocol):
    """A worker's side of its pool."""

    def send(self, reply: Reply, memory: Segment | None = None) -> None:
        """`memory` holds the bytes of the reply's serialized batch."""

    def allocate(self, nbytes: int) -> Segment:
        """New memory for a batch that has no slot, or outgrew it."""

    def poll(self) -> None:
        """Pass any commands that have come on to `WorkerLoop.accept`, without waiting."""


class WorkerLoop:
    def __init__(self, specs: Sequence[WorkerSpec], status: WorkerStatus, link: Connection) -> None:
        self.retired = False
        self._specs = specs
        self._status = status
        self._link = link
        self._queue: deque[tuple[Begin | Task, Segment | None]] = deque()
        self._logical_workers: dict[int, LogicalWorker] = {}
        self._active: LogicalWorker | None = None
        self._planned: set[int] = set()
        self._current: Task | None = None
        self._vitals = VitalsWatch()
        self._warnings: deque[str] = deque()
        self._warned: set[str] = set()
        self._may_retire = not any(spec.is_stream for spec in specs)
        errors.redirect_warnings(self._warnings.append)

    def accept(self, command: Command, slot: Segment | None = None) -> None:
        if isinstance(command, Allowance):
            self._vitals.allowance = command.nbytes
        else:
            self._queue.append((command, slot))

    def has_work(self) -> bool:
        return bool(self._queue) and not self.retired

    def step(self) -> None:
        """Carry out the oldest command."""
        command, slot = self._queue.popleft()
        if isinstance(command, Begin):
            self._begin(command)
        else:
            self._run(command, slot)
        self._status.leave()

    def _switch_to(self, logical_worker: LogicalWorker) -> None:
        if logical_worker is not self._active:
            self._active = logical_worker
            logical_worker.activate()

    def _begin(self, begin: Begin) -> None:
        self._status.enter(0, STARTING)
        logical_worker = self._logical_workers.get(begin.spec)
        if logical_worker is None or not begin.round:
            self._close(logical_worker)
            spec = self._specs[begin.spec]
            logical_worker = self._logical_workers[begin.spec] = LogicalWorker(
                spec, begin, self._status, self._link.send
            )
            if spec.threads > 1 and not spec.is_stream:
                logical_worker.fetcher.read_ahead = ReadAhead(spec.threads, self._upcoming_calls)
        self._switch_to(logical_worker)
        logical_worker.begin(begin)

    def _run(self, task: Task, slot: Segment | None) -> None:
        logical_worker = self._logical_workers[task.spec]
        self._switch_to(logical_worker)
        if task.switched_off:
            session.adopt(task.switched_off)
        started = time.perf_counter()
        for observer in events.observers:
            observer.on_task_begin(logical_worker.spec.name, task.keys)
        if task.mode == Mode.PROBE:
            sized = logical_worker.probe(task)
            self._link.send(sized)
            if sized.stopped:
                for observer in events.observers:
                    observer.on_task_end()
                return
        threads = logical_worker.fetcher.read_ahead
        if threads is not None:
            self._current = task
            logical_worker.seed_threads(task)
            if task.id not in self._planned and not task.serial:
                threads.plan(logical_worker.calls(task))
            self._planned.discard(task.id)
        # The parts of a split batch share their slot, so what else they send goes elsewhere.
        own_slot = None if task.mode == Mode.PART else slot

        def space(nbytes: int) -> Segment:
            if own_slot is not None and nbytes <= own_slot.size:
                return own_slot
            return Private(nbytes) if nbytes <= INLINE_BYTES else self._link.allocate(nbytes)

        done, memory = logical_worker.run(task, space, slot)
        if threads is not None:
            threads.drop(lambda name: name[0] == task.id)
        while self._warnings:
            if (text := self._warnings.popleft()) not in self._warned and len(self._warned) < 100:
                self._warned.add(text)
                self._link.send(Note(task.spec, task.worker, "warning", text))
        seconds = time.perf_counter() - started
        self._link.send(Done._make((*done[:4], seconds, *done[5:])), memory)
        for observer in events.observers:
            observer.on_task_end()
        if report := self._vitals.after_task(seconds, self._may_retire):
            self.retired = isinstance(report, Retiring)
            self._link.send(report)

    def _upcoming_calls(self) -> Iterator[Call]:
        """Keep the threads busy across batches, up to the next change of loader or epoch."""
        current, logical_worker = self._current, self._active
        assert current is not None and logical_worker is not None
        if all(isinstance(task, Task) and task.id in self._planned for task, _ in self._queue):
            self._link.poll()
        for task, _ in self._queue:
            if not isinstance(task, Task) or task.spec != current.spec or task.serial:
                return
            if task.id not in self._planned:
                self._planned.add(task.id)
                yield from logical_worker.calls(task)
                return

    def _close(self, logical_worker: LogicalWorker | None) -> None:
        if logical_worker is not None and logical_worker.fetcher.read_ahead is not None:
            logical_worker.fetcher.read_ahead.close(wait=False)

    def close(self) -> None:
        for logical_worker in self._logical_workers.values():
            self._close(logical_worker)
        self._logical_workers.clear()
        self._active = None
        publish_worker_info(None)
        errors.redirect_warnings(None)
