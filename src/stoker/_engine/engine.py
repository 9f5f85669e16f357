"""The trainer's side of a pool. It has no thread: all happens in `next()`, or as a batch dies."""

import copy
import functools
import heapq
import itertools
import os
import threading
import time
import weakref
from multiprocessing import util
from typing import Any

from stoker._backends.pool import Pool
from stoker._engine.budget import Account, Budget
from stoker._engine.dispatcher import EpochDispatcher
from stoker._engine.epoch import END, Epoch
from stoker._engine.notices import log
from stoker._engine.scheduler import Batch
from stoker._engine.supervisor import Supervisor
from stoker._protocol.messages import (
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
from stoker._protocol.worker_status import TASK_IDS
from stoker._transport.device import Stager
from stoker._transport.slots import Slot
from stoker._util.errors import LoaderTimeoutError, StokerError, WorkerStartError
from stoker._util.interrupts import INTERRUPTS, raised_when_dropped
from stoker._util.sizes import format_bytes

_TICK_SECONDS = 0.25
_NAP_SECONDS = 0.003  # Lets tiny batches pile up, where waking for each would cost more than it.
_GRACE_SECONDS = 2.0  # For a worker to finish its sample, and so release any lock that it holds.
_HURRIED_GRACE_SECONDS = 0.3
INTERRUPTED = (
    "this iterator was interrupted in the middle of its bookkeeping, and could now lose a batch; "
    "iterate over the loader again, after load_state_dict(state_dict()) to carry on from here"
)


class _Bookkeeping:
    """A context for changing the engine's records. An exception leaves them torn for good."""

    def __init__(self) -> None:
        self.is_open = False  # It stays open after an exception.

    def __enter__(self) -> None:
        self.is_open = True

    def __exit__(self, error_type: object, *details: object) -> None:
        self.is_open = error_type is not None


class Engine:
    """Serves one loader, or the several of a `Zip`, each in a dispatcher of its own."""

    def __init__(self, pool: Pool, budget: Budget) -> None:
        self.pool = pool
        self.closed = False
        self._pid = os.getpid()
        self._budget = budget
        self._dispatchers: dict[int, EpochDispatcher] = {}
        self._owners: dict[int, EpochDispatcher] = {}
        # A Zip may have hundreds of dispatchers, so a dispatch looks only at those that something
        # has happened to, and those that wait for memory.
        self._unsettled: set[EpochDispatcher] = set()
        self._wanted: dict[int, int] = {}  # Bytes, by dispatcher, as of its last dispatch.
        self._ids = (1 + number % (TASK_IDS - 1) for number in itertools.count())
        self._growth: dict[int, int] = {}
        self._growth_account = Account(budget)
        self._allowances: dict[int, int] = {}
        self._lock = threading.RLock()
        self._inside = False
        self._books = _Bookkeeping()
        self._fatal: StokerError | None = None  # Only copies are raised: it must hold no frames.
        self._hurried = False
        self._released: list[EpochDispatcher] = []
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` has started.
        self._at_exit = util.Finalize(None, _close, (weakref.ref(self),), exitpriority=20)
        self._supervisor = Supervisor(pool, self._owners)

    def is_usable(self) -> bool:
        return not (self.closed or self._books.is_open or self._fatal) and self._pid == os.getpid()

    def open_dispatcher(self, number: int, epoch: Epoch, stager: Stager | None) -> EpochDispatcher:
        """Start an epoch, dropping what is left of the same loader's last one."""
        with self._lock:
            with self._books:
                dispatcher = self._replace_dispatcher(number, epoch, stager)
            order = epoch.order
            if order is not None and epoch.position.opens_twice:
                order.open()
            if order is None or not order.waits_for_set_epoch():
                dispatcher.scheduler.refill()
                self._unsettled.add(dispatcher)
                with self._books:
                    self._dispatch()
            return dispatcher

    def _replace_dispatcher(
        self, number: int, epoch: Epoch, stager: Stager | None
    ) -> EpochDispatcher:
        if (earlier := self._dispatchers.get(number)) is not None:
            earlier.abandon(workers_gone=False)
        dispatcher = self._dispatchers[number] = EpochDispatcher(
            epoch, number, self.pool, self._budget, self._ids, self._owners, stager
        )
        if earlier and epoch.position.round and earlier.epoch.changes is epoch.changes:
            dispatcher.marks = earlier.marks  # The same workers go on with the same dataset.
        self._wanted[number] = dispatcher.policy.wanted_bytes()
        dispatcher.on_release = functools.partial(
            _released, weakref.ref(self), weakref.ref(dispatcher)
        )
        for worker, process in enumerate(dispatcher.processes):
            dispatcher.begin(worker)
            self._allow(process)
            self.pool.flush()
        return dispatcher

    def next(self, dispatcher: EpochDispatcher) -> Any:
        """The dispatcher's next batch, or END."""
        if self._pid != os.getpid():
            raise StokerError("a DataLoader's iterator cannot be used in a forked process")
        with self._lock:
            if self._inside:
                raise StokerError("next() was called on a DataLoader's iterator from inside itself")
            self._check_open()
            is_waiting = False
            try:
                self._inside = True
                dispatcher.scheduler.refill(1)
                dispatcher.scheduler.ask()
                is_waiting = True
                batch = self._await(dispatcher)
                is_waiting = False
                dispatcher.epoch.loader_state.notices.flush()
                if batch is None:
                    return END
                try:
                    return dispatcher.deliver(batch)
                finally:
                    with self._books:
                        self._after_delivery(dispatcher)
            except INTERRUPTS:
                self._hurried = True
                self._books.is_open |= not is_waiting
                raise
            finally:
                self._inside = False

    def loaded_ahead(self, dispatcher: EpochDispatcher) -> int:
        with self._lock:
            with self._books:
                self._collect()
            return dispatcher.loaded_ahead()

    def _check_open(self) -> None:
        if self.closed:
            raise copy.copy(self._fatal) or StokerError(
                "the loader was closed; iterate over it again"
            )
        if self._books.is_open:
            raise StokerError(INTERRUPTED)

    def _after_delivery(self, dispatcher: EpochDispatcher) -> None:
        if dispatcher.stager is not None:
            self._collect()
            dispatcher.stage_next()
        if dispatcher.policy.should_dispatch(dispatcher.scheduler.admitted()):
            self._unsettled.add(dispatcher)
            self._dispatch()

    def _await(self, dispatcher: EpochDispatcher) -> Batch | None:
        """Wait for the next batch, or None at the end. A timeout or an interrupt loses nothing."""
        timeout, notices = dispatcher.epoch.settings.timeout, dispatcher.epoch.loader_state.notices
        started = ticked = heard = 0.0
        naps, stall_reported = dispatcher.policy.is_grouped(), False
        while True:
            with self._books:
                batch = dispatcher.next_ready()
                if batch is None:
                    if self._collect():
                        heard = time.monotonic()
                        batch = dispatcher.next_ready()
                    if batch is None and dispatcher.spec.is_stream:
                        dispatcher.scheduler.refill(1)
                    self._unsettled.add(dispatcher)
                    self._dispatch()
                    batch = batch or dispatcher.next_ready()
            if batch is not None or not dispatcher.scheduler.pending():
                return batch
            if self._fatal is not None:
                self.close()
                raise copy.copy(self._fatal)
            now = time.monotonic()
            if not started:
                started = ticked = heard = now
            if timeout and now - heard >= timeout:
                self._hurried = True
                account = self._supervisor.account(self._awaited(dispatcher))
                raise LoaderTimeoutError(f"DataLoader timed out after {timeout} seconds. {account}")
            if now - ticked >= _TICK_SECONDS:
                with self._books:
                    self._free_stuck_workers(dispatcher)
                if self._fatal is not None:
                    continue  # A worker is gone, and none could take its place.
                if not timeout and not stall_reported:
                    awaited = self._awaited(dispatcher)
                    stall_reported = self._supervisor.check_stalls(awaited, now - ticked, notices)
                    self._hurried |= stall_reported
                ticked = now
            notices.flush()
            if naps:
                naps = False
                time.sleep(_NAP_SECONDS)
            else:
                patience = min(_TICK_SECONDS, heard + timeout - now if timeout else 1)
                if dispatcher.takeover.offered:
                    with self._books:
                        next_look = dispatcher.take_over(self._idle_workers(dispatcher))
                    patience = min(patience, next_look)
                self.pool.wait(patience)
                if dispatcher.policy.room_to_deepen(dispatcher.scheduler.spare_bytes()):
                    idle = self._idle_workers(dispatcher)
                    dispatcher.policy.on_idle(idle, time.monotonic() - now)

    def _idle_workers(self, dispatcher: EpochDispatcher) -> list[int]:
        busy = self._busy_processes()
        return [worker for worker, one in enumerate(dispatcher.processes) if one not in busy]

    def _busy_processes(self) -> set[int]:
        return {owner.processes[task.worker] for owner, task in self._unanswered()}

    def _awaited(self, dispatcher: EpochDispatcher) -> list[int]:
        """The processes that the dispatcher's next batch waits for."""
        tasks = [task for task, _ in dispatcher.scheduler.tasks.values()]
        if dispatcher.epoch.settings.in_order and tasks:
            oldest = min(task.batch for task in tasks)
            tasks = [task for task in tasks if task.batch == oldest]
        return sorted({dispatcher.processes[task.worker] for task in tasks})

    def _dispatch(self) -> None:
        """The dispatcher that is least far ahead goes first, so the next step's batches do."""
        while self._released:
            (dispatcher := self._released.pop()).scheduler.release()
            self._unsettled.add(dispatcher)
        waiting = sorted(
            [_turn(dispatcher) for dispatcher in self._unsettled if not dispatcher.abandoned]
        )  # A heap.
        self._unsettled.clear()
        while waiting and self._fatal is None:
            dispatcher = waiting[0][-1]
            if dispatcher.scheduler.queued() and dispatcher.admit():
                if len(waiting) > 1:
                    heapq.heapreplace(waiting, _turn(dispatcher))
                continue
            heapq.heappop(waiting)
            self._wanted[dispatcher.number] = dispatcher.policy.wanted_bytes()
            if dispatcher.scheduler.waits_for_memory():
                self._unsettled.add(dispatcher)
        if self.pool.slots is not None and (wanted := sum(self._wanted.values())):
            self.pool.slots.trim(min(2 * wanted, self._budget.room()), keep_count=1)
        self.pool.flush()

    def on_release(self, dispatcher: EpochDispatcher) -> None:
        """The loop has dropped a batch, so its slot can be filled again at once."""
        self._released.append(dispatcher)
        if self.is_usable() and self._lock.acquire(blocking=False):
            try:
                if not (self._inside or self._books.is_open):
                    with self._books:
                        self._dispatch()
            finally:
                self._lock.release()

    def _collect(self) -> bool:
        """Deal with the workers' replies, and say whether any of them was progress."""
        progress = False
        for process, reply, slot in self.pool.poll():
            try:
                progress |= self._handle(process, reply, slot)
            except StokerError as error:
                # Batches that are already here come first.
                self._fatal = self._fatal or copy.copy(error)
        return progress

    def _handle(self, process: int, reply: Reply, slot: Slot | None) -> bool:
        if isinstance(reply, Done):
            self._supervisor.finished(process, reply.task)
            self._unsettled.add(dispatcher := self._owners[reply.task])
            dispatcher.receive(reply, slot)
            return True
        if isinstance(reply, Sized):
            self._unsettled.add(dispatcher := self._owners[reply.task])
            dispatcher.sized(reply)
            return True
        if isinstance(reply, Note):
            self._dispatchers[reply.spec].epoch.loader_state.guards.note(reply)
        elif isinstance(reply, Vitals):
            self._take_vitals(process, reply)
        elif isinstance(reply, CannotStart):
            raise WorkerStartError(f"DataLoader worker {process} cannot start. {reply.text}")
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
        if len(self._dispatchers) == 1:
            (dispatcher,) = self._dispatchers.values()
            loader_state = dispatcher.epoch.loader_state
            total = loader_state.stats._worker_time
            total.reported += vitals.busy_seconds
            total.blocked += vitals.blocked_seconds
            loader_state.guards.vitals(dispatcher.spec, total, loader_state.waited())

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
            (dispatcher.number, dispatcher.policy.wanted_bytes())
            for dispatcher in self._unsettled
            if not dispatcher.abandoned
        )
        wanted = sum(self._wanted.values()) or limit // 2
        share = int(0.9 * max(limit - wanted, limit // 4)) // self.pool.size
        if abs(share - self._allowances.get(process, -limit)) > share // 8:
            self._allowances[process] = share
            self.pool.send(process, Allowance(share))

    def _after_death(self, process: int, died: Died) -> None:
        doing = self._supervisor.describe(died.activity)
        self._supervisor.judge(process, died, doing)
        text = f"DataLoader worker {died.how}, while {doing}. It is restarted."
        self._dispatchers_on(process)[0].epoch.loader_state.notices.report("restart", text)
        self._replace(process)

    def _dispatchers_on(self, process: int) -> list[EpochDispatcher]:
        return [one for one in self._dispatchers.values() if process in one.processes]

    def _free_stuck_workers(self, dispatcher: EpochDispatcher) -> None:
        for process in self._supervisor.stuck_from_fork(sorted(self._busy_processes())):
            self._supervisor.unstick(process, dispatcher.epoch.loader_state.notices)
            try:
                self._replace(process)
            except StokerError as error:
                self._fatal = copy.copy(error)
                self._fatal.args = (
                    f"A forked worker is stuck on a lock that it inherited, and {error}",
                )
                return

    def _unanswered(self) -> list[tuple[EpochDispatcher, Any]]:
        """The tasks that await a reply, each with its dispatcher, in the order of sending."""
        return [(owner, owner.scheduler.tasks[task][0]) for task, owner in self._owners.items()]

    def _replace(self, process: int) -> None:
        self.pool.restart(process)
        self._supervisor.replaced(process)
        self._set_growth(process, 0)
        self._allowances.pop(process, None)
        for dispatcher in self._dispatchers_on(process):
            dispatcher.epoch.loader_state.stats.restarts += 1
            dispatcher.begin(dispatcher.processes.index(process), replaces=True)
        self._allow(process)
        for dispatcher, task in self._unanswered():
            if dispatcher.processes[task.worker] != process:
                continue
            if dispatcher.abandoned:
                dispatcher.receive(Done(task.id, None), None)
            else:
                dispatcher.send(task)

    def close(self) -> None:
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        self._at_exit.cancel()
        dispatchers = {*self._dispatchers.values(), *self._owners.values()}
        idle = not (self._owners or self._books.is_open or self._fatal)
        try:
            self.pool.close(_HURRIED_GRACE_SECONDS if self._hurried else _GRACE_SECONDS, idle)
        finally:
            self._growth_account.charge(0)
            for dispatcher in dispatchers:
                dispatcher.abandon(workers_gone=True)
            # Warm slots are kept only for a loader that is read to its end.
            finished = any(
                dispatcher.epoch.position.finished for dispatcher in self._dispatchers.values()
            )
            if self.pool.slots is not None and not finished:
                self.pool.slots.trim(0)
            self._dispatchers.clear()
            self._owners.clear()
            self._unsettled.clear()

    def __del__(self) -> Any:
        try:
            self.close()
        except INTERRUPTS as error:
            return raised_when_dropped(error)


def _turn(dispatcher: EpochDispatcher) -> tuple[int, int, EpochDispatcher]:
    """Sorts by how many batches the dispatcher is ahead."""
    return dispatcher.scheduler.admitted(), dispatcher.number, dispatcher


def _released(
    engine_ref: "weakref.ref[Engine]", dispatcher_ref: "weakref.ref[EpochDispatcher]"
) -> None:
    engine, dispatcher = engine_ref(), dispatcher_ref()
    if engine is not None and dispatcher is not None and not dispatcher.abandoned:
        engine.on_release(dispatcher)


def _close(engine_ref: "weakref.ref[Engine]") -> None:
    if (engine := engine_ref()) is not None:
        engine.close()
