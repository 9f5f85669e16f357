"""One loader's epoch on a pool: pulls its order, sends its tasks, and opens what comes back."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from stoker._engine import wrappers
from stoker._engine.budget import Account, Budget
from stoker._engine.epoch import Epoch
from stoker._engine.failures import capture, failure_of, rebuild
from stoker._engine.fetcher import blame_collation, find_misfits
from stoker._engine.idleness import Idleness
from stoker._engine.messages import Begin, Done, Mode, Sized, Skip, Task
from stoker._engine.misfits import Misfits
from stoker._engine.pool import Pool, UnsendableKeys
from stoker._engine.scheduler import SPLIT_BYTES, Batch, Rules, Scheduler
from stoker._errors import StokerError
from stoker._order.cursor import Cursor
from stoker._order.order import Ticket
from stoker._probes.host import format_bytes, ranks_on_host, usable_cores
from stoker._speedups import session
from stoker._transport import rows
from stoker._transport.device import Stager
from stoker._transport.parcel import INLINE_BYTES, unpack
from stoker._transport.slots import Slot

_QUEUED_SECONDS = 0.012  # Work that each worker is given ahead, where batches take less.
_GROUPED = 8  # From this many extra tasks ahead, they are sent and collected in groups.


@dataclass(slots=True)
class _Cargo:
    """What belongs to a batch beside its results."""

    slot: Slot | None = None
    made: dict[int, Slot] = field(default_factory=dict)  # By part: slots that workers made.
    skips: list[Skip] | None = None  # Once they are recorded.
    misfits: Sequence[Skip] = ()  # Of a split batch, found as its parts are put together.
    substitutes: Iterator[Any] | None = None
    error: Callable[[], BaseException] | None = None
    staged: Any = None

    def release(self) -> None:
        slots, self.slot, self.made = [self.slot, *self.made.values()], None, {}
        for slot in slots:
            if slot is not None:
                slot.release()


class Lane:
    def __init__(
        self,
        epoch: Epoch,
        number: int,
        pool: Pool,
        budget: Budget,
        ids: Iterator[int],
        owners: "dict[int, Lane]",
        stager: Stager | None,
    ) -> None:
        self.epoch = epoch
        self.number = number
        self.job = job = epoch.job
        self.abandoned = False
        self.on_release: Callable[[], None] | None = None
        settings, order = epoch.settings, epoch.order
        self._pool = pool
        self._owners = owners
        self._stager = stager
        self._account = Account(budget)
        self._cargo: dict[Batch, _Cargo] = {}
        self._cursors = list(epoch.position.cursors)  # After each stream's last finished task.
        self._tickets = 0
        self._seconds = 1.0
        self._by_sample = job.batched and not wrappers.fetches_whole_batches(job.dataset)
        # A probe loads one sample alone, which would keep a worker's threads waiting.
        probes = self._by_sample and not job.is_stream and job.threads == 1
        splits = probes and job.collate_fn is default_collate and pool.slots is not None
        rules = Rules(
            number,
            job.workers,
            settings.prefetch,
            settings.in_order,
            job.is_stream,
            probes,
            splits,
            frugal=not settings.prefetch_chosen and stager is None,
            cores=None if pool.slots is None else max(1, usable_cores() // ranks_on_host()),
        )
        self.scheduler = Scheduler(rules, self._account, ids, epoch.position.turn)
        self.idleness = Idleness(job.workers)
        # One less than last time, so that a passing need fades.
        self.scheduler.reserve = epoch.ledger.reserve = max(0, epoch.ledger.reserve - 1)
        self.scheduler.ended.update(w for w, cursor in enumerate(self._cursors) if cursor.ended)
        self._may_stretch = (
            order is not None
            and order.predictable
            and settings.in_order
            and not (settings.prefetch_chosen or order.generator or settings.generator)
        )
        # A worker's own generators repeat only if it loads its samples in the same order each time.
        if splits and settings.in_order and epoch.ledger.split_bytes and not job.worker_init_fn:
            self.scheduler.presume(epoch.ledger.split_bytes, True)

    def process_of(self, worker: int) -> int:
        """Loaders with few workers start at different processes of a shared pool."""
        return (self.number * self.job.workers + worker) % self._pool.size

    def workers_on(self, process: int) -> list[int]:
        return [worker for worker in range(self.job.workers) if self.process_of(worker) == process]

    def stages(self) -> bool:
        return self._stager is not None

    def begin(self, worker: int, replaces: bool = False) -> None:
        position, cursor = self.epoch.position, self._cursors[worker]
        if replaces and self.job.is_stream and position.round and cursor[:3] == (0, None, None):
            raise StokerError(
                "a persistent worker was lost together with its copy of the iterable dataset, "
                "which no replay can be checked against. Give the dataset state_dict() and "
                "load_state_dict(), or turn persistent_workers off."
            )
        known = self.job.is_stream and cursor != Cursor() and (replaces or position.is_restored)
        begin = Begin(
            self.number, worker, position.base_seed, position.round, cursor if known else None
        )
        self._pool.send(self.process_of(worker), begin._replace(changes=self.epoch.changes))

    def refill(self, extra: int) -> None:
        """Pull the order as far ahead as stock does, or further where that cannot be seen."""
        scheduler, order = self.scheduler, self.epoch.order
        ahead = max(scheduler.rules.prefetch * self.job.workers, scheduler.depth()) + extra
        for _ in range(ahead - scheduler.pending()):
            if order is not None:
                if (ticket := order.pull()) is None:
                    return
            elif len(scheduler.ended) == self.job.workers:
                return
            else:
                ticket = Ticket(self._tickets, 0, self.job.batch_size or 1, None, None)
            if not self._tickets:
                self._stretch(ticket.rows)
            self._tickets += 1
            scheduler.add(ticket)

    def _stretch(self, batch_rows: int) -> None:
        if not self._may_stretch:
            return
        scheduler = self.scheduler
        if scheduler.estimate <= INLINE_BYTES:
            most = 48
        else:
            most = min(8, 32 // self.job.workers, SPLIT_BYTES // 2 // scheduler.estimate)
        stretch = min(most, int(_QUEUED_SECONDS / self._seconds))
        if self.job.threads > 1:
            stretch = max(stretch, self.job.threads // (batch_rows or 1 if self._by_sample else 1))
        scheduler.stretch = stretch

    def _review_reserve(self) -> None:
        scheduler = self.scheduler
        if self.idleness.wants_more(time.monotonic(), is_uneven=scheduler.reserve > 0):
            scheduler.deepen()
            self.epoch.ledger.reserve = scheduler.reserve

    def is_grouped(self) -> bool:
        return self.scheduler.stretch >= _GROUPED and self._seconds < _QUEUED_SECONDS / _GROUPED

    def admit(self) -> bool:
        """Send the next batch on its way, if there is room for it."""
        scheduler = self.scheduler
        tasks = scheduler.admit()
        if tasks:
            cargo = self._cargo.setdefault(scheduler.tasks[tasks[0].id][1], _Cargo())
            slots, nbytes = self._pool.slots, scheduler.estimate
            wants_slot = nbytes > INLINE_BYTES and tasks[0].mode != Mode.PROBE
            if wants_slot and slots is not None:
                nbytes += rows.CLAIM_BYTES + 1024
                cargo.slot = slots.take(nbytes) or slots.grow(nbytes, self._account.budget.room())
                rows.clear_claims(cargo.slot.segment)
            for task in tasks:
                self.send(task)
        return bool(tasks)

    def send(self, task: Task) -> None:
        slot = self._cargo[self.scheduler.tasks[task.id][1]].slot
        self._owners[task.id] = self
        if switched_off := session.switched_off():
            task = task._replace(switched_off=switched_off)
        try:
            self._pool.send(self.process_of(task.worker), task, slot)
        except UnsendableKeys as error:
            text = f"{wrappers.describe_batch(task.keys)} cannot be sent to a worker: {error}"
            self.receive(Done(task.id, None, failure=failure_of(StokerError, text)), None)

    def sized(self, answer: Sized) -> None:
        if answer.stopped:
            del self._owners[answer.task]
        self.scheduler.sized(answer)

    def receive(self, done: Done, made: Slot | None) -> None:
        scheduler = self.scheduler
        task = scheduler.tasks[done.task][0]
        del self._owners[task.id]
        if done.cursor is not None:
            if done.cursor.saved is not None:
                done = done._replace(cursor=done.cursor._replace(saved=unpack(done.cursor.saved)))
            self._follow_stream(task.worker, done)
        batch = scheduler.done(done)
        cargo = self._cargo[batch]
        if made is not None:
            cargo.made[task.part] = made
        if self.abandoned:
            if not batch.running:
                self._cargo.pop(batch).release()
        elif done.parcel is not None:
            self._seconds = min(4 * done.seconds, 0.8 * self._seconds + 0.2 * done.seconds) + 1e-6
            self._stretch(task.size)
            self._check_size()

    def _follow_stream(self, worker: int, done: Done) -> None:
        assert done.cursor is not None
        self._cursors[worker] = self._cursors[worker].then(done.cursor)
        if self.scheduler.ended or done.cursor.ended:
            self.epoch.ledger.guards.stream_shards(self._cursors)

    def _check_size(self) -> None:
        scheduler, ledger, budget = self.scheduler, self.epoch.ledger, self._account.budget
        ledger.stats.peak_bytes = max(ledger.stats.peak_bytes, scheduler.batch_bytes())
        splits = scheduler.parts > 1 and scheduler.estimate >= SPLIT_BYTES
        ledger.split_bytes = scheduler.estimate if splits else None
        if scheduler.estimate > budget.limit:
            ledger.notices.once(
                "budget",
                f"One batch takes {format_bytes(scheduler.estimate)}, more than the whole memory "
                f"budget of {format_bytes(budget.limit)}, so batches are loaded one at a time. "
                "Raise memory=, or use a smaller batch_size.",
            )

    def wanted_bytes(self) -> int:
        """For batches, when nothing holds them back."""
        return (self.scheduler.depth() + 1) * self.scheduler.estimate

    def next_ready(self) -> Batch | None:
        """The batch that is due, once it is whole and its skips are dealt with."""
        while (batch := self.scheduler.ready()) is not None:
            first = next(iter(batch.results.values()))
            if first.parcel is not None and self.epoch.skipping is None:
                return batch
            if self._settle(batch):
                return batch
        return None

    def _settle(self, batch: Batch) -> bool:
        cargo, skipping = self._cargo[batch], self.epoch.skipping
        results = [batch.results[part] for part in sorted(batch.results)]
        if cargo.skips is None:
            cargo.skips = [skip for done in results for skip in done.skips]
            try:
                if skipping is not None:
                    loaded = sum(done.rows for done in results)
                    skipping.record(batch.ticket, cargo.skips, loaded, batch.worker)
            except StokerError as error:
                cargo.error = lambda text=str(error): StokerError(text)  # type: ignore[misc]
        if cargo.error or any(done.parcel or done.failure for done in results):
            return True
        if self.job.is_stream:
            self._take(batch, delivered=False).release()
            return False
        assert skipping is not None
        if cargo.substitutes is None:
            later = [other.ticket.keys for other in self.scheduler.upcoming() if other is not batch]
            cargo.substitutes = skipping.substitutes(later)
        keys = next(cargo.substitutes, cargo)
        if keys is cargo:
            cargo.error = lambda: skipping.no_substitute(batch.ticket)
            return True
        self.send(self.scheduler.redo(batch, keys))
        return False

    def _take(self, batch: Batch, delivered: bool = True) -> _Cargo:
        self.scheduler.take(batch, delivered)
        for done in batch.results.values():
            if done.cursor is not None:
                self.epoch.position.advance_stream(batch.worker, done.cursor, delivered)
            if done.sources:
                self.epoch.add_source_times(done.sources)
            if done.speedups:
                self.epoch.add_speedups(done.speedups)
        if delivered:
            self.epoch.consumed(batch.ticket)
        return self._cargo.pop(batch)

    def deliver(self, batch: Batch) -> Any:
        """Hand a ready batch over, or raise its error. Either way it is used up."""
        if self.scheduler.parts > 1:
            self._review_reserve()
        cargo = self._take(batch)
        try:
            if cargo.staged is not None and self._stager is not None:
                value = self._stager.finish(cargo.staged)
            else:
                value = self._open(batch, cargo)
                if self._stager is not None:
                    value = self._stager.finish(self._stager.start(value, _lender(cargo)))
                elif (lender := _lender(cargo)) is not None:
                    if lender.unpin is not None:  # By another loader of a Zip.
                        lender.unpin()
                    self.scheduler.hold()
                    lender.on_free = self.on_release
        finally:
            cargo.release()
        substitute = cargo.substitutes is not None
        if substitute and self.epoch.skipping is not None:
            self.epoch.skipping.report_substitute(batch.ticket, batch.keys)
        count = sum([done.rows for done in batch.results.values()])
        skips: Sequence[Skip] = cargo.skips or ()
        if cargo.misfits and self.epoch.skipping is not None:
            self.epoch.skipping.record(batch.ticket, cargo.misfits, -len(cargo.misfits))
            skips, count = [*skips, *cargo.misfits], count - len(cargo.misfits)
        self.epoch.delivered(batch.ticket, value, count, skips, substitute)
        return value

    def stage_next(self) -> None:
        """Start pinning or copying the next batch, if it is already here."""
        batch = self.scheduler.ready() if self._stager is not None else None
        if batch is None or self._stager is None or (cargo := self._cargo[batch]).staged:
            return
        if all(done.parcel is not None for done in batch.results.values()):
            try:
                value = self._open(batch, cargo)
            except Exception:  # It is raised again in its turn.
                return
            cargo.staged = self._stager.start(value, _lender(cargo))

    def _open(self, batch: Batch, cargo: _Cargo) -> Any:
        if cargo.error is not None:
            raise cargo.error()
        results = sorted(batch.results.items()) if batch.split else batch.results.items()
        for _, done in results:
            if done.failure is not None:
                if done.failure.name == "StopIteration":
                    self.epoch.warn_of_stop_iteration(done.failure.text)
                raise rebuild(done.failure)
        if not batch.split:
            parcel = batch.results[0].parcel
            assert parcel is not None
            return unpack(parcel, cargo.made.get(0) or cargo.slot)
        shares = [
            unpack(done.parcel, cargo.made.get(part)) for part, done in results if done.parcel
        ]
        for slot in cargo.made.values():
            slot.reusable = False  # Of a size that no batch asks for.
        assert cargo.slot is not None
        if rows.is_complete(shares):
            try:
                return rows.join(shares, cargo.slot)
            except Exception:  # Ordinary collation raises it again, and can say where.
                pass
        return self._collate(batch, cargo, rows.as_samples(shares, cargo.slot.segment))

    def _collate(self, batch: Batch, cargo: _Cargo, samples: dict[int, Any]) -> Any:
        """A split batch whose rows do not lie in their slot as one."""
        listed = list(samples.values())
        try:
            return default_collate(listed)
        except Exception as error:
            if self.job.skips_errors:
                found = find_misfits(self.job, Misfits(), batch.keys, listed, list(samples))
                gone = {skip.row for skip in found}
                if 0 < len(gone) < len(samples):
                    cargo.misfits = sorted({*cargo.misfits, *found})
                    kept = {row: one for row, one in samples.items() if row not in gone}
                    return self._collate(batch, cargo, kept)
            blame = blame_collation(self.job, error, batch.keys, listed, list(samples))
            failure = capture(error, "in the DataLoader", blame.note)
        raise rebuild(failure)

    def abandon(self, workers_gone: bool) -> None:
        """Free the slots that no worker is still writing to."""
        self.abandoned = True
        self._account.charge(0)
        self._account.budget = Budget(0)
        for batch in [batch for batch in self._cargo if workers_gone or not batch.running]:
            self._cargo.pop(batch).release()
        self.epoch.close()


def _lender(cargo: _Cargo) -> Slot | None:
    """The slot that an opened batch lives in."""
    return next((s for s in (cargo.slot, *cargo.made.values()) if s and s.loans), None)
