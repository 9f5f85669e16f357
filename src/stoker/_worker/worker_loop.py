"""A worker's core: commands in, replies out. It knows nothing of processes or sockets."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from stoker._protocol.messages import (
    Allowance,
    Begin,
    CannotStart,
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
from stoker._sampling.reader import announce_for_process
from stoker._speedups.runtime import session
from stoker._system.memory import release_free_heap
from stoker._transport.segment import Segment
from stoker._transport.serialization import INLINE_BYTES, Private
from stoker._transport.slots import is_worth_keeping
from stoker._util import errors, events
from stoker._util.torch_private import publish_worker_info
from stoker._worker.logical_worker import LogicalWorker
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
    """A worker process's queue of commands, and the logical workers that carry them out."""

    def __init__(
        self, specs: Sequence[WorkerSpec], status: WorkerStatus, connection: Connection
    ) -> None:
        self.retired = False
        self._specs = specs
        self._status = status
        self._connection = connection
        self._queue: deque[tuple[Begin | Task, Segment | None]] = deque()
        self._workers: dict[int, LogicalWorker] = {}
        self._active: LogicalWorker | None = None
        self._vitals = VitalsWatch()
        # By loader and batch: the seconds of a first sample that was loaded ahead of the rest.
        self._probes: dict[tuple[int, int], float] = {}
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
        elif not command.is_offered or self._status.take(command.id):
            self._run(command, slot)
        self._status.leave()

    def _switch_to(self, worker: LogicalWorker) -> None:
        if worker is not self._active:
            self._active = worker
            worker.activate()

    def _begin(self, begin: Begin) -> None:
        self._status.enter(0, STARTING)
        worker = self._workers.get(begin.spec)
        if worker is None or not begin.round:
            if worker is not None:
                worker.source.close(wait=False)
            spec = self._specs[begin.spec]
            worker = self._workers[begin.spec] = LogicalWorker(
                spec, begin, self._status, self._connection.send, self._upcoming_tasks
            )
        self._switch_to(worker)
        worker.begin(begin)
        if refusal := worker.refusal(begin):
            self.retired = True
            self._connection.send(CannotStart(refusal))

    def _run(self, task: Task, slot: Segment | None) -> None:
        worker = self._workers[task.spec]
        self._switch_to(worker)
        if task.switched_off:
            session.adopt(task.switched_off)
        if self._vitals.allowance is not None:
            worker.guards.leaks.look_before(self._vitals.allowance)
        started = time.perf_counter()
        for observer in events.observers:
            observer.on_task_begin(worker.spec.name, task.keys)
        if task.mode == Mode.PROBE:
            sized = worker.probe(task)
            self._connection.send(sized)
            if sized.stopped:
                seconds = self._probes[task.spec, task.batch] = time.perf_counter() - started
                if not is_worth_keeping(sized.nbytes, task.size, 1, seconds):
                    release_free_heap()
                for observer in events.observers:
                    observer.on_task_end()
                return
        # The parts of a split batch share their slot, so what else they send goes elsewhere.
        own_slot = None if task.mode == Mode.PART else slot

        def space(nbytes: int) -> Segment:
            if own_slot is not None and nbytes <= own_slot.size:
                return own_slot
            return Private(nbytes) if nbytes <= INLINE_BYTES else self._connection.allocate(nbytes)

        done, memory = worker.run(task, space, slot)
        while self._warnings:
            if (text := self._warnings.popleft()) not in self._warned and len(self._warned) < 100:
                self._warned.add(text)
                self._connection.send(Note(task.spec, task.worker, "warning", text))
        seconds = time.perf_counter() - started
        if self._probes and not task.first_row:
            seconds += self._probes.pop((task.spec, task.batch), 0.0)
        self._connection.send(Done._make((*done[:4], seconds, *done[5:])), memory)
        for observer in events.observers:
            observer.on_task_end()
        if not is_worth_keeping(done.nbytes, task.size, done.rows, seconds):
            release_free_heap()
        if report := self._vitals.after_task(seconds, self._may_retire):
            self.retired = isinstance(report, Retiring)
            worker.guards.after_growth(task.keys, self._vitals.growth.copied, self.retired)
            self._connection.send(report)

    def _upcoming_tasks(self) -> Iterator[Task]:
        """Those that threads may start on, up to the next change of loader or epoch."""
        for number in itertools.count():
            if number == len(self._queue):
                self._connection.poll()
            task = self._queue[number][0] if number < len(self._queue) else None
            if not isinstance(task, Task) or task.serial:
                return
            if self._workers.get(task.spec) is not self._active:
                return
            yield task

    def close(self) -> None:
        for worker in self._workers.values():
            worker.source.close(wait=False)
        self._workers.clear()
        self._active = None
        publish_worker_info(None)
        announce_for_process(None)
        errors.redirect_warnings(None)
