"""The trainer's side of a pool. It has no thread: all happens in `next()`, or as a batch dies."""

import functools
import heapq
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from stoker._engine.board import TASK_IDS
from stoker._engine.budget import Account, Budget
from stoker._engine.epoch import END, Epoch
from stoker._engine.lane import Lane
from stoker._engine.messages import (
    Allowance,
    CannotStart,
    Died,
    Done,
    Note,
    Reply,
    Retiring,
    Sized,
    Vitals,
)
from stoker._engine.notices import log
from stoker._engine.pool import Pool
from stoker._engine.scheduler import Batch
from stoker._engine.supervisor import Supervisor
from stoker._errors import StokerError
from stoker._interrupts import INTERRUPTS, raised_when_dropped
from stoker._probes.host import format_bytes
from stoker._transport.device import Stager
from stoker._transport.slots import Slot

_TICK_SECONDS = 0.25
_NAP_SECONDS = 0.003  # Lets tiny batches pile up, where waking for each would cost more than it.
_GRACE_SECONDS = 2.0  # For a worker to finish its sample, and so release any lock that it holds.
_HURRIED_GRACE_SECONDS = 0.3
INTERRUPTED = (
    "this iterator was interrupted in the middle of its bookkeeping, and could now lose a batch; "
    "iterate over the loader again, after load_state_dict(state_dict()) to carry on from here"
)


class Engine:
    """Serves one loader, or the several of a `Zip`, each in a lane of its own."""

    def __init__(self, pool: Pool, budget: Budget) -> None:
        self.pool = pool
        self.closed = False
        self._pid = os.getpid()
        self._budget = budget
        self._lanes: dict[int, Lane] = {}
        self._owners: dict[int, Lane] = {}
        # A dispatch looks only at these lanes, since a Zip may have hundreds: those that something
        # has happened to, and those that wait for memory.
        self._unsettled: set[Lane] = set()
        self._wanted: dict[int, int] = {}  # Bytes, by lane, as of its last dispatch.
        self._ids = (1 + number % (TASK_IDS - 1) for number in itertools.count())
        self._growth: dict[int, int] = {}
        self._growth_account = Account(budget)
        self._allowances: dict[int, int] = {}
        self._lock = threading.RLock()
        self._inside = False
        self._torn = False  # An exception left the bookkeeping half done.
        self._fatal: str | None = None
        self._hurried = False
        self._released: list[Lane] = []
        self._supervisor = Supervisor(pool, self._owners)
        _close_at_exit(self)

    def is_usable(self) -> bool:
        return not (self.closed or self._torn or self._fatal) and self._pid == os.getpid()

    def open_lane(self, number: int, epoch: Epoch, stager: Stager | None) -> Lane:
        """Start an epoch, dropping what is left of the same loader's last one."""
        with self._lock:
            self._inside = self._torn = True
            if (earlier := self._lanes.get(number)) is not None:
                earlier.abandon(workers_gone=False)
            lane = Lane(epoch, number, self.pool, self._budget, self._ids, self._owners, stager)
            self._lanes[number] = lane
            self._wanted[number] = lane.wanted_bytes()
            lane.on_release = functools.partial(_released, weakref.ref(self), weakref.ref(lane))
            for worker in range(lane.job.workers):
                lane.begin(worker)
                self._allow(lane.process_of(worker))
                self.pool.flush()
            self._inside = self._torn = False
            order = epoch.order
            if order is not None and epoch.position.opens_twice:
                order.open()
            if order is None or not order.waits_for_set_epoch():
                lane.refill(0)
                self._unsettled.add(lane)
                self._guarded(self._dispatch)
            return lane

    def _guarded(self, action: Callable[[], None]) -> None:
        self._inside = self._torn = True
        try:
            action()
            self._torn = False
        finally:
            self._inside = False

    def next(self, lane: Lane) -> Any:
        """The lane's next batch, or END."""
        if self._pid != os.getpid():
            raise StokerError("a DataLoader's iterator cannot be used in a forked process")
        with self._lock:
            if self._inside:
                raise StokerError("next() was called on a DataLoader's iterator from inside itself")
            self._check_open()
            is_waiting = False
            try:
                self._inside = True
                lane.refill(1)
                lane.scheduler.ask()
                is_waiting = True
                batch = self._await(lane)
                is_waiting = False
                lane.epoch.ledger.notices.flush()
                if batch is None:
                    return END
                try:
                    return lane.deliver(batch)
                finally:
                    self._torn = True
                    self._after_delivery(lane)
                    self._torn = False
            except INTERRUPTS:
                self._hurried = True
                self._torn |= not is_waiting
                raise
            finally:
                self._inside = False

    def _check_open(self) -> None:
        if self.closed:
            raise StokerError(self._fatal or "the loader was closed; iterate over it again")
        if self._torn:
            raise StokerError(INTERRUPTED)

    def _after_delivery(self, lane: Lane) -> None:
        scheduler = lane.scheduler
        if lane.stages():
            self._collect()
            lane.stage_next()
        if not lane.is_grouped() or 4 * scheduler.vacancies() >= scheduler.depth():
            self._unsettled.add(lane)
            self._dispatch()

    def _await(self, lane: Lane) -> Batch | None:
        """Between rounds the books are whole, so a timeout or an interrupt loses nothing."""
        timeout, notices = lane.epoch.settings.timeout, lane.epoch.ledger.notices
        started = ticked = heard = 0.0
        naps, stall_reported = lane.is_grouped(), False
        while True:
            self._torn = True
            batch = lane.next_ready()
            if batch is None:
                if self._collect():
                    heard = time.monotonic()
                    batch = lane.next_ready()
                if batch is None and lane.job.is_stream:
                    lane.refill(1)
                self._unsettled.add(lane)
                self._dispatch()
                batch = batch or lane.next_ready()
            self._torn = False
            if batch is not None or not lane.scheduler.pending():
                return batch
            if self._fatal is not None:
                self.close()
                raise StokerError(self._fatal)
            now = time.monotonic()
            if not started:
                started = ticked = heard = now
            if timeout and now - heard >= timeout:
                self._hurried = True
                account = self._supervisor.account(self._awaited(lane))
                raise StokerError(f"DataLoader timed out after {timeout} seconds. {account}")
            if now - ticked >= _TICK_SECONDS:
                self._torn = True
                self._free_stuck_workers(lane)
                self._torn = False
                if self._fatal is not None:
                    continue  # A worker is gone, and none could take its place.
                if not timeout and not stall_reported:
                    awaited = self._awaited(lane)
                    stall_reported = self._supervisor.check_stalls(awaited, now - ticked, notices)
                    self._hurried |= stall_reported
                ticked = now
            notices.flush()
            if naps:
                naps = False
                time.sleep(_NAP_SECONDS)
            else:
                self.pool.wait(min(_TICK_SECONDS, heard + timeout - now if timeout else 1))
                if lane.scheduler.room_to_deepen():
                    lane.idleness.add(self._idle_workers(lane), time.monotonic() - now)

    def _idle_workers(self, lane: Lane) -> list[int]:
        busy = self._busy_processes()
        return [worker for worker in range(lane.job.workers) if lane.process_of(worker) not in busy]

    def _busy_processes(self) -> set[int]:
        return {owner.process_of(task.worker) for owner, task in self._unanswered()}

    def _awaited(self, lane: Lane) -> list[int]:
        """The processes that the lane's next batch waits for."""
        tasks = [task for task, _ in lane.scheduler.tasks.values()]
        if lane.epoch.settings.in_order and tasks:
            oldest = min(task.batch for task in tasks)
            tasks = [task for task in tasks if task.batch == oldest]
        return sorted({lane.process_of(task.worker) for task in tasks})

    def _dispatch(self) -> None:
        """The lane that is least far ahead goes first, so the next step's batches do."""
        while self._released:
            (lane := self._released.pop()).scheduler.release()
            self._unsettled.add(lane)
        waiting = sorted([_turn(lane) for lane in self._unsettled if not lane.abandoned])  # A heap.
        self._unsettled.clear()
        while waiting and self._fatal is None:
            lane = waiting[0][-1]
            if lane.scheduler.queued() and lane.admit():
                if len(waiting) > 1:
                    heapq.heapreplace(waiting, _turn(lane))
                continue
            heapq.heappop(waiting)
            self._wanted[lane.number] = lane.wanted_bytes()
            if lane.scheduler.waits_for_memory():
                self._unsettled.add(lane)
        if self.pool.slots is not None and (wanted := sum(self._wanted.values())):
            self.pool.slots.trim(min(2 * wanted, self._budget.room()), keep_count=1)
        self.pool.flush()

    def on_release(self, lane: Lane) -> None:
        """The loop has dropped a batch, so its slot can be filled again at once."""
        self._released.append(lane)
        if self.is_usable() and self._lock.acquire(blocking=False):
            try:
                if not self._inside and not self._torn:
                    self._guarded(self._dispatch)
            finally:
                self._lock.release()

    def _collect(self) -> bool:
        """Deal with the workers' replies, and say whether any of them was progress."""
        progress = False
        for process, reply, slot in self.pool.poll():
            try:
                progress |= self._handle(process, reply, slot)
            except StokerError as error:
                self._fatal = self._fatal or str(error)  # Batches that are already here come first.
        return progress

    def _handle(self, process: int, reply: Reply, slot: Slot | None) -> bool:
        if isinstance(reply, Done):
            self._supervisor.finished(process, reply.task)
            self._unsettled.add(lane := self._owners[reply.task])
            lane.receive(reply, slot)
            return True
        if isinstance(reply, Sized):
            self._unsettled.add(lane := self._owners[reply.task])
            lane.sized(reply)
            return True
        if isinstance(reply, Note):
            self._lanes[reply.job].epoch.ledger.guards.note(reply)
        elif isinstance(reply, Vitals):
            self._take_vitals(process, reply)
        elif isinstance(reply, CannotStart):
            raise StokerError(f"DataLoader worker {process} cannot start. {reply.text}")
        elif isinstance(reply, Retiring):
            growth = format_bytes(reply.growth)
            log.warning("DataLoader worker %d has grown by %s and is recycled.", process, growth)
            self._replace(process)
        elif self._fatal is None:
            self._after_death(process, reply)
        return False

    def _take_vitals(self, process: int, vitals: Vitals) -> None:
        self._set_growth(process, vitals.growth)
        self._allow(process)
        if len(self._lanes) == 1:
            (lane,) = self._lanes.values()
            ledger = lane.epoch.ledger
            ledger.guards.vitals(lane.job, vitals, time.monotonic(), ledger.waited())

    def _set_growth(self, process: int, growth: int) -> None:
        change = growth - self._growth.get(process, 0)
        self._growth[process] = growth
        self._growth_account.charge(self._growth_account.charged + change)

    def _allow(self, process: int) -> None:
        """Tell a worker its share of what the batches leave of the budget."""
        if self._budget.automatic:
            return
        limit = self._budget.limit
        self._wanted.update(
            (lane.number, lane.wanted_bytes()) for lane in self._unsettled if not lane.abandoned
        )
        wanted = sum(self._wanted.values()) or limit // 2
        share = int(0.9 * max(limit - wanted, limit // 4)) // self.pool.size
        if abs(share - self._allowances.get(process, -limit)) > share // 8:
            self._allowances[process] = share
            self.pool.send(process, Allowance(share))

    def _after_death(self, process: int, died: Died) -> None:
        doing = self._supervisor.describe(died.activity)
        self._supervisor.judge(process, died, doing)
        text = (
            f"DataLoader worker {died.how}, while {doing}. It is restarted, and no sample is lost."
        )
        self._lanes_on(process)[0].epoch.ledger.notices.report("restart", text)
        self._replace(process)

    def _lanes_on(self, process: int) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.workers_on(process)]

    def _free_stuck_workers(self, lane: Lane) -> None:
        for process in self._supervisor.stuck_from_fork(sorted(self._busy_processes())):
            self._supervisor.unstick(process, lane.epoch.ledger.notices)
            try:
                self._replace(process)
            except StokerError as error:
                self._fatal = f"A forked worker is stuck on a lock that it inherited, and {error}"
                return

    def _unanswered(self) -> list[tuple[Lane, Any]]:
        """In the order that they were sent."""
        return [(lane, lane.scheduler.tasks[task][0]) for task, lane in self._owners.items()]

    def _replace(self, process: int) -> None:
        self.pool.restart(process)
        self._supervisor.replaced(process)
        self._set_growth(process, 0)
        self._allowances.pop(process, None)
        for lane in self._lanes_on(process):
            lane.epoch.ledger.stats.restarts += 1
            for worker in lane.workers_on(process):
                lane.begin(worker, replaces=True)
        self._allow(process)
        for lane, task in self._unanswered():
            if lane.process_of(task.worker) != process:
                continue
            if lane.abandoned:
                lane.receive(Done(task.id, None), None)
            else:
                lane.send(task)

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        lanes = {*self._lanes.values(), *self._owners.values()}
        idle = not (self._owners or self._torn or self._fatal)
        try:
            self.pool.close(_HURRIED_GRACE_SECONDS if self._hurried else _GRACE_SECONDS, idle)
        finally:
            self._growth_account.charge(0)
            for lane in lanes:
                lane.abandon(workers_gone=True)
            # Warm slots are kept only for a loader that is read to its end.
            finished = any(lane.epoch.position.finished for lane in self._lanes.values())
            if self.pool.slots is not None and not finished:
                self.pool.slots.trim(0)
            self._lanes.clear()
            self._owners.clear()
            self._unsettled.clear()

    def __del__(self) -> Any:
        try:
            self.close()
        except INTERRUPTS as error:
            return raised_when_dropped(error)


def _turn(lane: Lane) -> tuple[int, int, Lane]:
    """Sorts by how many batches the lane is ahead."""
    return lane.scheduler.admitted(), lane.number, lane


def _released(engine_ref: "weakref.ref[Engine]", lane_ref: "weakref.ref[Lane]") -> None:
    engine, lane = engine_ref(), lane_ref()
    if engine is not None and lane is not None and not lane.abandoned:
        engine.on_release(lane)


_engines: dict[int, "weakref.WeakSet[Engine]"] = {}


def _close_at_exit(engine: Engine) -> None:
    """Through multiprocessing, whose children never run `atexit`."""
    if os.getpid() not in _engines:
        _engines[os.getpid()] = weakref.WeakSet()
        util.Finalize(None, _close_all, exitpriority=20)
    _engines[os.getpid()].add(engine)


def _close_all() -> None:
    for engine in list(_engines.pop(os.getpid(), ())):
        engine.close()
