"""The dispatcher, which sends one epoch's tasks to a pool and turns the results into batches."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker._backends.pool import Pool, UnsendableKeys
from stoker._checkpoint.cursor import Cursor
from stoker._checkpoint.stream_deal import can_deal
from stoker._engine.budget import Account, Budget
from stoker._engine.division import Division, division_of, prefetch_config
from stoker._engine.epoch import Epoch
from stoker._engine.prefetch import PrefetchPolicy
from stoker._engine.scheduler import Batch, Scheduler
from stoker._engine.takeover import Takeover
from stoker._guards.repeated_items import Verdict
from stoker._protocol.messages import (
    Begin,
    Done,
    Failure,
    LastSample,
    Mode,
    Sized,
    Skip,
    Task,
)
from stoker._sampling.sampler_iterator import IndexBatch
from stoker._speedups.runtime import session
from stoker._transport import rows
from stoker._transport.device import Stager
from stoker._transport.serialization import INLINE_BYTES, deserialize
from stoker._transport.slots import Slot, is_worth_keeping
from stoker._util.errors import StokerError, UnpicklableError
from stoker._util.sizes import format_bytes
from stoker._worker import collation, wrappers
from stoker._worker.failures import SampleError, capture, failure_of, rebuild
from stoker._worker.misfits import Misfits

_MOST_READ_AHEAD = 256  # Batches of each worker's stream, to learn whether it is a repeat.
_DRAWS_DIFFER = (
    'With seeding="worker", a worker that is replaced or resumed cannot know how far its '
    "generators had got. It seeds each sample instead, so its random draws are no longer torch's."
)


@dataclass(slots=True)
class _InFlight:
    """What a batch in flight has beside its results: its shared memory, skips and error."""

    slot: Slot | None = None
    made: dict[int, Slot] = field(default_factory=dict)  # By first row: slots that workers made.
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
    """The link between one loader's scheduler and a pool of workers, for one epoch."""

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
        self.stager = stager
        self._account = Account(budget)
        self._in_flight: dict[Batch, _InFlight] = {}
        self._cursors = list(epoch.position.cursors)  # After each stream's last finished task.
        self._checks_repeats = spec.is_stream and spec.repairs and spec.workers > 1
        # By worker: the task, its round and the mark of the last sample that was loaded.
        self.marks: dict[int, tuple[Task, int, tuple[int, int, Any]]] = {}
        self._division = division_of(settings)
        config = prefetch_config(epoch, self._division, pool.slots is not None, stager is not None)
        history = epoch.loader_state.prefetch
        self.policy = PrefetchPolicy(config, history)
        keyless = (IndexBatch(n, 0, spec.batch_size or 1, None, None) for n in itertools.count())
        self.scheduler = Scheduler(
            self.policy,
            self._account,
            keyless.__next__ if order is None else order.pull,
            ids,
            spec=number,
            in_order=settings.in_order,
            stream_turn=epoch.position.turn if order is None else None,
        )
        # By worker. Loaders with few workers start at different processes of a shared pool.
        self.processes = [(number * spec.workers + n) % pool.size for n in range(spec.workers)]
        self.takeover = Takeover(pool, self.scheduler, self.processes)
        for worker, cursor in enumerate(self._cursors):
            if cursor.ended:
                self.scheduler.end_stream(worker)
        # A worker's own generators repeat only if it loads its samples in the same order each time.
        if config.splits and settings.in_order and history.split_bytes and not spec.worker_init_fn:
            self.scheduler.presume(history.split_bytes)

    def begin(self, worker: int, replaces: bool = False) -> None:
        position, cursor = self.epoch.position, self._cursors[worker]
        if replaces and self.spec.is_stream and position.round and cursor[:3] == (0, None, None):
            raise StokerError(
                "a persistent worker was lost together with its copy of the iterable dataset, "
                "which no replay can be checked against. Give the dataset state_dict() and "
                "load_state_dict(), or turn persistent_workers off."
            )
        known = self.spec.is_stream and cursor != Cursor() and (replaces or position.is_restored)
        is_midway = replaces or position.delivered > 0
        is_midway |= position.is_restored and position.round > 0
        if is_midway and self.spec.draws_as_torch and not self.spec.is_stream:
            self.epoch.loader_state.notices.once("seeding", _DRAWS_DIFFER)
        place = self.number, worker, position.base_seed, position.round
        rest = self.epoch.changes, is_midway, self.epoch.reader(worker)
        begin = Begin(*place, cursor if known else None, *rest)
        if replaces and worker in self.marks:
            task, round, mark = self.marks[worker]
            begin = begin._replace(last_sample=LastSample(task.keys, task.position, round, *mark))
        self._pool.send(self.processes[worker], begin)

    def admit(self) -> bool:
        """Send the next batch on its way, if there is room for it."""
        scheduler = self.scheduler
        tasks = scheduler.admit()
        if tasks:
            batch = scheduler.tasks[tasks[0].id][1]
            entry = self._in_flight.setdefault(batch, _InFlight())
            slots, nbytes = self._pool.slots, self.policy.estimate
            wants_slot = batch.split or (nbytes > INLINE_BYTES and tasks[0].mode != Mode.PROBE)
            if wants_slot and slots is not None:
                nbytes += rows.CLAIM_BYTES + 1024
                entry.slot = slots.take(nbytes) or slots.grow(nbytes, self._account.budget.room())
                rows.clear_claims(entry.slot.segment)
            is_movable = self._division is Division.MOVING and not self.policy.is_grouped()
            is_probed = tasks[0].mode == Mode.PROBE or batch.sized is not None
            for task in tasks:
                # A probe's worker holds the first sample of its batch.
                self.send(task, is_movable and not (is_probed and task.first_row == 0))
        return bool(tasks)

    def take_over(self, idle_workers: list[int]) -> float:
        """Move work that is waiting behind a slow sample, and say how soon to look again."""
        for task in self.takeover.moves(idle_workers):
            self.send(task, is_movable=True)
        self._pool.flush()
        return self.takeover.patience()

    def send(self, task: Task, is_movable: bool = False) -> None:
        self.takeover.offered.discard(task.id)
        if is_movable:
            task = self.takeover.offer(task)
        slot = self._in_flight[self.scheduler.tasks[task.id][1]].slot
        self._owners[task.id] = self
        if switched_off := session.switched_off():
            task = task._replace(switched_off=switched_off)
        try:
            self._pool.send(self.processes[task.worker], task, slot)
        except UnsendableKeys as error:
            text = f"{wrappers.describe_batch(task.keys)} cannot be sent to a worker: {error}"
            self.receive(Done(task.id, None, failure=failure_of(UnpicklableError, text)), None)

    def sized(self, answer: Sized) -> None:
        if answer.stopped:
            del self._owners[answer.task]
        self.scheduler.sized(answer)

    def receive(self, done: Done, made: Slot | None) -> None:
        scheduler = self.scheduler
        task = scheduler.tasks[done.task][0]
        del self._owners[task.id]
        self.takeover.finished(done)
        self.epoch.loader_state.stats._worker_time.loading += done.seconds
        if done.mark is not None:
            self.marks[task.worker] = task, self.epoch.position.round, done.mark
        if done.cursor is not None:
            if done.cursor.saved is not None:
                done = done._replace(
                    cursor=done.cursor._replace(saved=deserialize(done.cursor.saved))
                )
            self._follow_stream(task.worker, done)
        batch = scheduler.done(done)
        entry = self._in_flight[batch]
        if made is not None:
            entry.made[task.first_row] = made
        if not is_worth_keeping(done.nbytes, task.size, done.rows, done.seconds):
            for slot in filter(None, (entry.slot, made)):
                slot.reusable = False
        if self.abandoned:
            if not batch.running:
                self._in_flight.pop(batch).release()
        elif done.serialized is not None:
            self._check_size()

    def _follow_stream(self, worker: int, done: Done) -> None:
        assert done.cursor is not None
        self._cursors[worker] = self._cursors[worker].then(done.cursor)
        if (self.scheduler.ended or done.cursor.ended) and not can_deal(self.spec.dataset):
            self.epoch.loader_state.guards.stream_shards(self._cursors)

    def _check_size(self) -> None:
        loader_state, budget = self.epoch.loader_state, self._account.budget
        stats, estimate = loader_state.stats, self.policy.estimate
        stats.peak_bytes = max(stats.peak_bytes, self.scheduler.batch_bytes())
        if estimate > budget.limit:
            loader_state.notices.once(
                "budget",
                f"One batch takes {format_bytes(estimate)}, more than the whole memory "
                f"budget of {format_bytes(budget.limit)}, so batches are loaded one at a time. "
                "Raise memory=, or use a smaller batch_size.",
            )

    def next_ready(self) -> Batch | None:
        """The batch that is due, once it is whole and its skips are dealt with."""
        while (batch := self.scheduler.ready()) is not None:
            if self._checks_repeats and self._may_be_repeat(batch):
                return None
            first = next(iter(batch.results.values()))
            if first.serialized is not None and self.epoch.skipping is None:
                return batch
            if self._settle(batch):
                return batch
        return None

    def _may_be_repeat(self, batch: Batch) -> bool:
        """Whether a stream's batch must wait for more items. One that is a repeat gets an error."""
        guards, scheduler = self.epoch.loader_state.guards, self.scheduler
        has_room = self._account.budget.room() > self.spec.workers * self.policy.loading_bytes()
        can_read = has_room and scheduler.admitted() < _MOST_READ_AHEAD * self.spec.workers
        verdict = guards.repeated_items.judge(batch.worker, can_read or bool(scheduler.tasks))
        if verdict is Verdict.REPEATED:
            self._in_flight[batch].error = guards.repeat_error
        elif verdict is Verdict.UNSURE and not scheduler.tasks:
            scheduler.read_further()
        return verdict is Verdict.UNSURE

    def _settle(self, batch: Batch) -> bool:
        entry, skipping = self._in_flight[batch], self.epoch.skipping
        results = [batch.results[row] for row in sorted(batch.results)]
        if entry.skips is None:
            entry.skips = [skip for done in results for skip in done.skips]
            try:
                if skipping is not None:
                    loaded = sum(done.rows for done in results)
                    skipping.record(batch.index_batch, entry.skips, loaded, batch.worker)
            except StokerError as error:
                entry.error = lambda text=str(error): StokerError(text)  # type: ignore[misc]
        if entry.error or any(done.serialized or done.failure for done in results):
            return True
        if self.spec.is_stream:
            self._take(batch, delivered=False).release()
            return False
        assert skipping is not None
        if entry.substitutes is None:
            later = [
                other.index_batch.keys for other in self.scheduler.upcoming() if other is not batch
            ]
            entry.substitutes = skipping.substitutes(later)
        keys = next(entry.substitutes, entry)
        if keys is entry:
            entry.error = lambda: skipping.no_substitute(batch.index_batch)
            return True
        self.send(self.scheduler.redo(batch, keys))
        return False

    def _take(self, batch: Batch, delivered: bool = True) -> _InFlight:
        self.scheduler.take(batch, delivered)
        for done in batch.results.values():
            if done.cursor is not None:
                self.epoch.position.advance_stream(batch.worker, done.cursor, delivered)
            if done.sources:
                self.epoch.add_source_times(done.sources)
            if done.speedups:
                self.epoch.loader_state.add_speedups(done.speedups)
        if delivered:
            self.epoch.consumed(batch.index_batch)
        return self._in_flight.pop(batch)

    def deliver(self, batch: Batch) -> Any:
        """Hand a ready batch over, or raise its error. Either way it is used up."""
        if self.policy.saves_memory():
            self.policy.on_large_delivered(time.monotonic(), self.scheduler.spare_bytes())
        entry = self._take(batch)
        try:
            if entry.staged is not None and self.stager is not None:
                value = self.stager.finish(entry.staged)
            else:
                value = self._open(batch, entry)
                if self.stager is not None:
                    value = self.stager.finish(self.stager.start(value, _backing_slot(entry)))
                elif (slot := _backing_slot(entry)) is not None:
                    if slot.unpin is not None:  # By another loader of a Zip.
                        slot.unpin()
                    self.scheduler.hold()
                    slot.on_free = self.on_release
        finally:
            entry.release()
        substitute = entry.substitutes is not None
        if substitute and self.epoch.skipping is not None:
            self.epoch.skipping.report_substitute(batch.index_batch, batch.keys)
        count = sum([done.rows for done in batch.results.values()])
        skips: Sequence[Skip] = entry.skips or ()
        if entry.misfits and self.epoch.skipping is not None:
            self.epoch.skipping.record(batch.index_batch, entry.misfits, -len(entry.misfits))
            skips, count = [*skips, *entry.misfits], count - len(entry.misfits)
        self.epoch.delivered(batch.index_batch, value, count, skips, substitute)
        return value

    def loaded_ahead(self) -> int:
        """The batches that are here, and are sure to be delivered."""
        results = (done for batch in self._in_flight for done in batch.results.values())
        return sum(done.serialized is not None for done in results)

    def stage_next(self) -> None:
        """Start pinning or copying the next batch, if it is already here."""
        batch = self.scheduler.ready() if self.stager is not None else None
        if batch is None or self.stager is None or (entry := self._in_flight[batch]).staged:
            return
        if self._checks_repeats and self._may_be_repeat(batch):
            return
        if all(done.serialized is not None for done in batch.results.values()):
            try:
                value = self._open(batch, entry)
            except Exception:  # It is raised again in its turn.
                return
            entry.staged = self.stager.start(value, _backing_slot(entry))

    def _open(self, batch: Batch, entry: _InFlight) -> Any:
        if entry.error is not None:
            raise entry.error()
        if text := self.epoch.loader_state.guards.disagreement:
            raise StokerError(text)
        results = sorted(batch.results.items()) if batch.split else batch.results.items()
        for _, done in results:
            if done.failure is not None:
                raise self._error_of(done.failure)
        if not batch.split:
            serialized = batch.results[0].serialized
            assert serialized is not None
            return deserialize(serialized, entry.made.get(0) or entry.slot)
        parts = [
            deserialize(done.serialized, entry.made.get(first_row))
            for first_row, done in results
            if done.serialized
        ]
        for slot in entry.made.values():
            slot.reusable = False  # Of a size that no batch asks for.
        assert entry.slot is not None
        if rows.is_complete(parts):
            try:
                return rows.join(parts, entry.slot)
            except Exception:  # Ordinary collation raises it again, and can say where.
                pass
        return self._collate(batch, entry, rows.as_samples(parts, entry.slot.segment))

    def _collate(self, batch: Batch, entry: _InFlight, samples: dict[int, Any]) -> Any:
        """A split batch whose rows do not lie in their slot as one."""
        misfits = Misfits() if self.spec.skips_errors else None
        arguments = batch.keys, list(samples.values()), list(samples)
        try:
            value, entry.misfits = collation.collate(self.spec, misfits, *arguments)
            if value is NotImplemented:  # It is too late for a substitute, so this raises.
                collation.collate(self.spec, None, *arguments)
            return value
        except SampleError as failed:
            failure = capture(failed.error, "in the DataLoader", failed.note)
        raise self._error_of(failure)

    def _error_of(self, failure: Failure) -> BaseException:
        error = rebuild(failure)
        is_stop = isinstance(error, StopIteration)
        return self.epoch.in_place_of(error, failure.text) if is_stop else error  # type: ignore[arg-type]

    def abandon(self, workers_gone: bool) -> None:
        """Free the slots that no worker is still writing to."""
        if self._division is Division.AS_TORCH and not (workers_gone or self.abandoned):
            # torch's persistent workers load all that was prefetched.
            self.scheduler.forced_starts = self.scheduler.pending()
            while self.scheduler.queued() and self.admit():
                pass
        self.abandoned = True
        self._account.charge(0)
        self._account.budget = Budget(0)
        for batch in [batch for batch in self._in_flight if workers_gone or not batch.running]:
            self._in_flight.pop(batch).release()
        self.epoch.close()


def _backing_slot(entry: _InFlight) -> Slot | None:
    """The slot that an opened batch lives in."""
    return next((s for s in (entry.slot, *entry.made.values()) if s and s.loans), None)
