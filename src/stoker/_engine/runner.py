"""A worker's core: commands in, replies out. It knows nothing of processes or sockets."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from stoker import _errors
from stoker._engine import events
from stoker._engine.board import STARTING, Board
from stoker._engine.messages import (
    Allowance,
    Begin,
    Command,
    Done,
    Job,
    Mode,
    Note,
    Reply,
    Retiring,
    Task,
)
from stoker._engine.read_ahead import Call, ReadAhead
from stoker._engine.role import Role
from stoker._engine.vitals import VitalsWatch
from stoker._speedups import session
from stoker._torch_private import publish_worker_info
from stoker._transport.parcel import INLINE_BYTES, Private
from stoker._transport.segment import Segment


class Link(Protocol):
    """A worker's side of its pool."""

    def send(self, reply: Reply, memory: Segment | None = None) -> None:
        """`memory` holds the bytes of the reply's parcel."""

    def allocate(self, nbytes: int) -> Segment:
        """New memory for a batch that has no slot, or outgrew it."""

    def poll(self) -> None:
        """Pass any commands that have come on to `Runner.accept`, without waiting."""


class Runner:
    def __init__(self, jobs: Sequence[Job], board: Board, link: Link) -> None:
        self.retired = False
        self._jobs = jobs
        self._board = board
        self._link = link
        self._queue: deque[tuple[Begin | Task, Segment | None]] = deque()
        self._roles: dict[int, Role] = {}
        self._active: Role | None = None
        self._planned: set[int] = set()
        self._current: Task | None = None
        self._vitals = VitalsWatch()
        self._warnings: deque[str] = deque()
        self._warned: set[str] = set()
        self._may_retire = not any(job.is_stream for job in jobs)
        _errors.redirect_warnings(self._warnings.append)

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
        self._board.leave()

    def _switch_to(self, role: Role) -> None:
        if role is not self._active:
            self._active = role
            role.activate()

    def _begin(self, begin: Begin) -> None:
        self._board.enter(0, STARTING)
        role = self._roles.get(begin.job)
        if role is None or not begin.round:
            self._close(role)
            job = self._jobs[begin.job]
            role = self._roles[begin.job] = Role(job, begin, self._board, self._link.send)
            if job.threads > 1 and not job.is_stream:
                role.fetcher.read_ahead = ReadAhead(job.threads, self._upcoming_calls)
        self._switch_to(role)
        role.begin(begin)

    def _run(self, task: Task, slot: Segment | None) -> None:
        role = self._roles[task.job]
        self._switch_to(role)
        if task.switched_off:
            session.adopt(task.switched_off)
        started = time.perf_counter()
        if events.observers:
            events.emit("task_begin", name=role.job.name, keys=task.keys)
        if task.mode == Mode.PROBE:
            sized = role.probe(task)
            self._link.send(sized)
            if sized.stopped:
                events.emit("task_end", name=role.job.name)
                return
        threads = role.fetcher.read_ahead
        if threads is not None:
            self._current = task
            role.seed_threads(task)
            if task.id not in self._planned and not task.serial:
                threads.plan(role.calls(task))
            self._planned.discard(task.id)
        # The parts of a split batch share their slot, so what else they send goes elsewhere.
        own_slot = None if task.mode == Mode.PART else slot

        def space(nbytes: int) -> Segment:
            if own_slot is not None and nbytes <= own_slot.size:
                return own_slot
            return Private(nbytes) if nbytes <= INLINE_BYTES else self._link.allocate(nbytes)

        done, memory = role.run(task, space, slot)
        if threads is not None:
            threads.drop(lambda name: name[0] == task.id)
        while self._warnings:
            if (text := self._warnings.popleft()) not in self._warned and len(self._warned) < 100:
                self._warned.add(text)
                self._link.send(Note(task.job, task.worker, "warning", text))
        seconds = time.perf_counter() - started
        self._link.send(Done._make((*done[:4], seconds, *done[5:])), memory)
        if events.observers:
            events.emit("task_end", name=role.job.name)
        if report := self._vitals.after_task(seconds, self._may_retire):
            self.retired = isinstance(report, Retiring)
            self._link.send(report)

    def _upcoming_calls(self) -> Iterator[Call]:
        """Keep the threads busy across batches, up to the next change of loader or epoch."""
        current, role = self._current, self._active
        assert current is not None and role is not None
        if all(isinstance(task, Task) and task.id in self._planned for task, _ in self._queue):
            self._link.poll()
        for task, _ in self._queue:
            if not isinstance(task, Task) or task.job != current.job or task.serial:
                return
            if task.id not in self._planned:
                self._planned.add(task.id)
                yield from role.calls(task)
                return

    def _close(self, role: Role | None) -> None:
        if role is not None and role.fetcher.read_ahead is not None:
            role.fetcher.read_ahead.close(wait=False)

    def close(self) -> None:
        for role in self._roles.values():
            self._close(role)
        self._roles.clear()
        self._active = None
        publish_worker_info(None)
        _errors.redirect_warnings(None)
