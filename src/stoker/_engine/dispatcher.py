"""One loader's epoch on a pool: pulls its order, sends its tasks, and opens what comes back."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from stoker._backends.pool import Pool, UnsendableKeys
from stoker._checkpoint.cursor import Cursor
from stoker._engine.budget import Account, Budget
from stoker._engine.epoch import Epoch
from stoker._engine.idleness import Idleness
from stoker._engine.scheduler import SPLIT_BYTES, Batch, Rules, Scheduler
from stoker._protocol.messages import Begin, Done, Mode, Sized, Skip, Task
from stoker._sampling.sampler_iterator import IndexBatch
from stoker._speedups import session
from stoker._system.host import format_bytes, ranks_on_host, usable_cores
from stoker._transport import rows
from stoker._transport.device import Stager
from stoker._transport.serialization import INLINE_BYTES, deserialize
from stoker._transport.slots import Slot
from stoker._util.errors import StokerError
from stoker._worker import wrappers
from stoker._worker.failures import capture, failure_of, rebuild
from stoker._worker.fetcher import find_misfits, sample_error_collation
from stoker._worker.misfits import Misfits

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


class EpochDispatcher:
    def __init__(
        self,
        epoch: Epoch,
        number: int,
        pool: Pool,
        budget: Budget,
        ids: Iterator[int],
        owners: "dict[int, EpochDispatcher]",
        stager: Stager | None,
    ) -> None:
        self.epoch = epoch
        self.number = number
        self.spec = spec = epoch.spec
        self.abandoned = False
        self.on_release: Callable[[], None] | None = None
        settings, order = epoch.settings, epoch.order
        self._pool = pool
        self._owners = owners
        self._stager = stager
        self._account = Account(budget)
        self._cargo: dict[Batch, _Cargo] = {}
        self._cursors = list(epoch.position.cursors)  # After each stream's last finished task.
        self._index_batches = 0
        self._seconds = 1.0
        self._by_sample = spec.batched and not wrappers.fetches_whole_batches(spec.dataset)
        # A probe loads one sample alone, which would keep a worker's threads waiting.
        probes = self._by_sample and not spec.is_stream and spec.threads == 1
        splits = probes and spec.collate_fn is default_collate and pool.slots is not None
        rules = Rules(
            number,
            spec.workers,
            settings.prefetch,
            settings.in_order,
            spec.is_stream,
            probes,
            splits,
            frugal=not settings.prefetch_chosen and stager is None,
            cores=None if pool.slots is None else max(1, usable_cores() // ranks_on_host()),
        )
        self.scheduler = Scheduler(rules, self._account, ids, epoch.position.turn)
        self.idleness = Idleness(spec.workers)
        # One less than last time, so that a passing need fades.
        self.scheduler.reserve = epoch.loader_state.reserve = max(0, epoch.loader_state.reserve - 1)
        self.scheduler.ended.update(w for w, cursor in enumerate(self._cursors) if cursor.ended)
        self._may_extra_prefetch = (
            order is not None
            and order.predictable
            and settings.in_order
            and not (settings.prefetch_chosen or order.generator or settings.generator)
        )
        # A worker's own generators repeat only if it loads its samples in the same order each time.
        if (
            splits
            and settings.in_order
            and epoch.loader_state.split_bytes
            and not spec.worker_init_fn
        ):
            self.scheduler.presume(epoch.loader_state.split_bytes, True)

    def process_of(self, worker: int) -> int:
        """Loaders with few workers start at different processes of a shared pool."""
        return (self.number * self.spec.workers + worker) % self._pool.size

    def workers_on(self, process: int) -> list[int]:
        return [worker for worker in range(self.spec.workers) if self.process_of(worker) == process]

    def stages(self) -> bool:
        return self._stager is not None

    def begin(self, worker: int, replaces: bool = False) -> None:
        position, cursor = self.epoch.position, self._cursors[worker]
        if replaces and self.spec.is_stream and position.round and cursor[:3] == (0, None, None):
            raise StokerError(
                "a persistent worker was lost together with its copy of the iterable dataset, "
                "which no replay can be checked against. Give the dataset state_dict() and "
                "load_state_dict(), or turn persistent_workers off."
            )
        known = self.spec.is_stream and cursor != Cursor() and (replaces or position.is_restored)
        begin = Begin(
            self.number, worker, position.base_seed, position.round, cursor if known else None
        )
        self._pool.send(self.process_of(worker), begin._replace(changes=self.epoch.changes))

    def refill(self, extra: int) -> None:
        """Pull the order as far ahead as stock does, or further where that cannot be seen."""
        scheduler, order = self.scheduler, self.epoch.order
        ahead = max(scheduler.rules.prefetch * self.spec.workers, scheduler.depth()) + extra
        for _ in range(ahead - scheduler.pending()):
            if order is not None:
                if (index_batch := order.pull()) is None:
                    return
            elif len(scheduler.ended) == self.spec.workers:
                return
            else:
                index_batch = IndexBatch(
                    self._index_batches, 0, self.spec.batch_size or 1, None, None
                )
            if not self._index_batches:
                self._extra_prefetch(index_batch.rows)
            self._index_batches += 1
            scheduler.add(index_batch)

    def _extra_prefetch(self, batch_rows: int) -> None:
        if not self._may_extra_prefetch:
            return
        scheduler = self.scheduler
        if scheduler.estimate <= INLINE_BYTES:
            most = 48
        else:
            most = min(8, 32 // self.spec.workers, SPLIT_BYTES // 2 // scheduler.estimate)
        extra_prefetch = min(most, int(_QUEUED_SECONDS / self._seconds))
        if self.spec.threads > 1:
            extra_prefetch = max(
                extra_prefetch, self.spec.threads // (batch_rows or 1 if self._by_sample else 1)
            )
        scheduler.extra_prefetch = extra_prefetch

    def _review_reserve(self) -> None:
        scheduler = self.scheduler
        if self.idleness.wants_more(time.monotonic(), is_uneven=scheduler.reserve > 0):
            scheduler.deepen()
            self.epoch.loader_state.reserve = scheduler.reserve

    def is_grouped(self) -> bool:
        return (
            self.scheduler.extra_prefetch >= _GROUPED and self._seconds < _QUEUED_SECONDS / _GROUPED
        )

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
                done = done._replace(
                    cursor=done.cursor._replace(saved=deserialize(done.cursor.saved))
                )
            self._follow_stream(task.worker, done)
        batch = scheduler.done(done)
        cargo = self._cargo[batch]
        if made is not None:
            cargo.made[task.part] = made
        if self.abandoned:
            if not batch.running:
                self._cargo.pop(batch).release()
        elif done.serialized is not None:
            self._seconds = min(4 * done.seconds, 0.8 * self._seconds + 0.2 * done.seconds) + 1e-6
            self._extra_prefetch(task.size)
            self._check_size()

    def _follow_stream(self, worker: int, done: Done) -> None:
        assert done.cursor is not None
        self._cursors[worker] = self._cursors[worker].then(done.cursor)
        if self.scheduler.ended or done.cursor.ended:
            self.epoch.loader_state.guards.stream_shards(self._cursors)

    def _check_size(self) -> None:
        scheduler, loader_state, budget = (
            self.scheduler,
            self.epoch.loader_state,
            self._account.budget,
        )
        loader_state.stats.peak_bytes = max(loader_state.stats.peak_bytes, scheduler.batch_bytes())
        splits = scheduler.parts > 1 and scheduler.estimate >= SPLIT_BYTES
        loader_state.split_bytes = scheduler.estimate if splits else None
        if scheduler.estimate > budget.limit:
            loader_state.notices.once(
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
            if first.serialized is not None and self.epoch.skipping is None:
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
                    skipping.record(batch.index_batch, cargo.skips, loaded, batch.worker)
            except StokerError as error:
                cargo.error = lambda text=str(error): StokerError(text)  # type: ignore[misc]
        if cargo.error or any(done.serialized or done.failure for done in results):
            return True
        if self.spec.is_stream:
            self._take(batch, delivered=False).release()
            return False
        assert skipping is not None
        if cargo.substitutes is None:
            later = [
                other.index_batch.keys for other in self.scheduler.upcoming() if other is not batch
            ]
            cargo.substitutes = skipping.substitutes(later)
        keys = next(cargo.substitutes, cargo)
        if keys is cargo:
            cargo.error = lambda: skipping.no_substitute(batch.index_batch)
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
            self.epoch.consumed(batch.index_batch)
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
            self.epoch.skipping.report_substitute(batch.index_batch, batch.keys)
        count = sum([done.rows for done in batch.results.values()])
        skips: Sequence[Skip] = cargo.skips or ()
        if cargo.misfits and self.epoch.skipping is not None:
            self.epoch.skipping.record(batch.index_batch, cargo.misfits, -len(cargo.misfits))
            skips, count = [*skips, *cargo.misfits], count - len(cargo.misfits)
        self.epoch.delivered(batch.index_batch, value, count, skips, substitute)
        return value

    def stage_next(self) -> None:
        """Start pinning or copying the next batch, if it is already here."""
        batch = self.scheduler.ready() if self._stager is not None else None
        if batch is None or self._stager is None or (cargo := self._cargo[batch]).staged:
            return
        if all(done.serialized is not None for done in batch.results.values()):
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
            serialized = batch.results[0].serialized
            assert serialized is not None
            return deserialize(serialized, cargo.made.get(0) or cargo.slot)
        shares = [
            deserialize(done.serialized, cargo.made.get(part))
            for part, done in results
            if done.serialized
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
            if self.spec.skips_errors:
                found = find_misfits(self.spec, Misfits(), batch.keys, listed, list(samples))
                gone = {skip.row for skip in found}
                if 0 < len(gone) < len(samples):
                    cargo.misfits = sorted({*cargo.misfits, *found})
                    kept = {row: one for row, one in samples.items() if row not in gone}
                    return self._collate(batch, cargo, kept)
            sample_error = sample_error_collation(
                self.spec, error, batch.keys, listed, list(samples)
            )
            failure = capture(error, "in the DataLoader", sample_error.note)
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
