"""A logical worker of one loader: its identity, its seeds, and how it turns a task into a batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from stoker._guards import dataset_changes
from stoker._inspect.unpicklable import find_unpicklable, refuses
from stoker._protocol.messages import (
    Begin,
    Done,
    Failure,
    Mode,
    Note,
    Sized,
    Skip,
    Task,
    WorkerSpec,
)
from stoker._protocol.worker_status import COLLATING, SENDING, WorkerStatus
from stoker._rng.generators import capture_globals, globals_preserved
from stoker._transport import rows
from stoker._transport.layout import learn
from stoker._transport.reusable_batch import ReusableBatch
from stoker._transport.segment import Segment
from stoker._transport.serialization import Space, serialize
from stoker._util import events
from stoker._util.torch_private import make_worker_info, publish_worker_info
from stoker._worker.collation import collation_error, name_row
from stoker._worker.failures import SampleError, capture, summary
from stoker._worker.held_generators import HeldGenerators
from stoker._worker.map_source import MapSource
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.seeding import Seeder, SeederWithHeld, seed_as_stock_does
from stoker._worker.source import BatchSource
from stoker._worker.stream_source import StreamSource

Result = tuple[Done, Segment | None]  # A reply, and the memory that its serialized batch is in.
_SPARE_BYTES = 24  # Per row and loose leaf, so that a batch's labels fit behind its fields.
_CANNOT_REPLACE = (
    "It replaces a worker that died or outgrew its memory, but {difference}. The dataset may keep "
    "a state, such as a place in a file, that went with that worker, so samples could be lost or "
    "repeated. If no sample depends on those before it, pass stateless=True."
)


class LogicalWorker:
    """One of a loader's `num_workers`, as `get_worker_info()` shows it. A process can be many."""

    def __init__(
        self,
        spec: WorkerSpec,
        begin: Begin,
        status: WorkerStatus,
        send: Callable[[Any], None],
        upcoming: Callable[[], Iterator[Task]],
    ) -> None:
        self.spec = spec
        self.base_seed = begin.base_seed
        self._status = status
        self._place = f"in DataLoader worker process {begin.worker}"
        self._info = make_worker_info(
            begin.worker, spec.workers, begin.base_seed + begin.worker, spec.dataset
        )
        self._setup_failure: Failure | None = None
        self._epoch_failure: Failure | None = None
        self._reusable: ReusableBatch | None = None
        self._changes: dataset_changes.Changes | None = None
        self._tell = functools.partial(_tell, send, begin.spec, begin.worker)
        seed_as_stock_does(begin.base_seed, begin.worker)
        seeded = capture_globals()
        publish_worker_info(self._info)
        for observer in events.observers:
            observer.on_worker_begin(
                spec.name, begin.worker, spec.roots(), spec.threads, spec.batch_size or 1
            )
        before = seeded if spec.worker_init_fn is not None else None
        self._held = held = HeldGenerators(spec, self._tell)
        try:
            if spec.worker_init_fn is not None:
                with held.leaving_alone_the_seeded():
                    spec.worker_init_fn(begin.worker)
        except Exception as error:
            self._setup_failure = capture(error, self._place, "It was raised by worker_init_fn.")
        if held.seeds_any():
            self._tell("repaired", "workers had copies of a random generator")
        seeds = begin.base_seed, before
        self._seeder = SeederWithHeld(*seeds, held) if held else Seeder(*seeds)
        self.guards = SampleGuards(spec, self._tell, None)
        self.source: BatchSource
        if spec.is_stream:
            self.source = StreamSource(spec, status, self.guards, self._seeder)
            self.source.seeded = seeded
        else:
            self.source = MapSource(spec, status, self.guards, self._seeder, upcoming)

    def begin(self, begin: Begin) -> None:
        if self.spec.node_cache and self.spec.cache is not None:  # The loop cannot reach it.
            self.spec.cache.begin_epoch()
        self._seed_for(begin.round)
        self._epoch_failure = self._setup_failure
        if begin.changes is not None and self._epoch_failure is None:
            self._take_changes(begin.changes, begin.round)
        if self.spec.is_stream and self.spec.persists and self.spec.repairs:
            self.guards.watch_state()
        try:
            if self._epoch_failure is None:
                self.source.begin(begin)
        except Exception as error:
            note = "It was raised as the iterable dataset was started."
            self._epoch_failure = capture(error, self._place, note)
        for observer in events.observers:
            observer.on_worker_ready(self.spec.name)

    def _seed_for(self, round: int) -> None:
        self._seeder.begin(round)
        self._held.begin(self.base_seed if self.spec.is_shuffled else None, round)

    def refusal(self, begin: Begin) -> str | None:
        """After `begin`: why this worker cannot carry on for the one that it replaces."""
        if begin.last_sample is None or self._epoch_failure is not None:
            return None
        assert isinstance(self.source, MapSource)
        self._seed_for(begin.last_sample.round)
        difference = self.source.difference_from(begin.last_sample)
        self._seed_for(begin.round)
        return difference and _CANNOT_REPLACE.format(difference=difference)

    def _take_changes(self, changes: dataset_changes.Changes, round: int) -> None:
        try:
            # A `set_epoch` that shuffles must do so alike in all workers.
            with globals_preserved(), self._held.following_the_seeded():
                seed_as_stock_does(self.base_seed + round, 0)
                text = dataset_changes.apply(self.spec.roots(), changes, self._changes)
        except Exception as error:
            self._epoch_failure = capture(error, self._place, "It was raised by set_epoch.")
            return
        self._changes = changes
        if text:
            self._tell("changes", text)

    def activate(self) -> None:
        """A process may play a logical worker for each of several loaders."""
        publish_worker_info(self._info)
        if self.source.reseeds:
            self._seeder.report_initial_seed()

    def probe(self, task: Task) -> Sized:
        assert isinstance(self.source, MapSource)
        return Sized(task.id) if self._epoch_failure else self.source.probe(task)

    def run(self, task: Task, space: Space, slot: Segment | None) -> Result:
        source, segment = self.source, None
        if self._epoch_failure is not None:
            return Done(task.id, None, failure=self._epoch_failure), None
        try:
            with source:
                done, segment = self._produce(task, space, slot)
        except SampleError as failed:
            failure = capture(failed.error, self._place, failed.note)
            done = Done(task.id, None, failure=failure)
        except Exception as error:
            note = "It was raised while the batch was put together."
            done = Done(task.id, None, failure=capture(error, self._place, note))
        skips = source.finish(task)
        self.guards.after_batch(task.keys)
        cursor, times = source.report(), source.take_source_times()
        usage, mark = source.speedups.take_usage(), source.take_mark()
        if usage or skips or cursor or times or mark:
            done = Done(*done[:6], skips, cursor, times, done.in_place, usage, mark)
        return done, segment

    def _produce(self, task: Task, space: Space, slot: Segment | None) -> Result:
        source = self.source
        if task.mode == Mode.PART:
            return self._fill_part(task, space, slot)
        if (batch := source.fill(task)) is not NotImplemented:
            return self._serialize(task, batch, task.size, space)
        if source.stacks_rows:
            return self._fill_whole(task, space)
        samples, numbers = source.fetch(task)
        source.fetched()
        # A collate function may empty the list that it is given.
        listed = list(zip(numbers, samples, strict=True)) if numbers else []
        batch, count = source.collate(task, samples, numbers)
        try:
            return self._serialize(task, batch, count, space)
        except SampleError as failed:
            for row in (row for row, sample in listed if refuses(serialize, sample)):
                failed.note += f" It comes from {name_row(self.spec, task.keys, row)}."
                break
            raise

    def _fill_whole(self, task: Task, space: Space) -> Result:
        source = self.source
        writer, segment, end = None, None, 0
        reusable, self._reusable = self._reusable, None
        if reusable is not None and reusable.suits(task.size):
            writer, segment, end = reusable.writer, reusable.writer.segment, reusable.end
            writer.rewind()
        numbers: list[int] = []
        misfits = source.misfits
        for row, sample in source.samples(task):
            if misfits is not None and not numbers and misfits.learning > 0:
                misfits.learn(sample)
            if writer is None:
                layout = learn(sample)
                offsets, end = rows.arrange(layout, task.size)
                segment = space(end + _SPARE_BYTES * task.size * layout.fields.count(None))
                writer = source.speedups.rows = rows.RowWriter(layout, offsets, segment)
            writer.add(len(numbers), sample)
            numbers.append(row)
            del sample
        source.fetched()
        if not source.is_whole(task, len(numbers)):
            return Done(task.id, None), None
        if (
            reusable is not None
            and writer is reusable.writer
            and len(writer.partial.placed) == task.size
        ):
            self._reusable, serialized = reusable, reusable.copy()
            return Done(task.id, serialized, serialized.nbytes, task.size, in_place=True), None
        parts = [] if writer is None else [writer.partial]
        if writer is not None and not writer.partial.loose:
            if writer.partial.layout.divisible:
                self._status.enter(task.id, COLLATING)
            else:  # A collate rule of the user's may draw.
                source.before_collating(task)
            try:
                batch = rows.join(parts)
            except Exception:  # Ordinary collation raises it again, and can say where.
                pass
            else:
                done, memory = self._serialize(task, batch, len(numbers), space, segment, end)
                self._reusable = done.serialized and ReusableBatch.of(
                    writer, task.size, end, done.serialized
                )
                if self._reusable:
                    done = done._replace(serialized=self._reusable.copy())
                return done, memory
        items = list(rows.as_samples(parts, segment).values())
        return self._serialize(task, *source.collate(task, items, numbers), space)

    def _fill_part(self, task: Task, space: Space, slot: Segment | None) -> Result:
        source = self.source
        writer, end = None, 0
        for row, sample in source.samples(task):
            if writer is None:
                layout = learn(sample)
                offsets, end = rows.arrange(layout, task.size, rows.CLAIM_BYTES)
                fits = slot is not None and end <= slot.size and rows.claim(slot, task.part, layout)
                writer = rows.RowWriter(layout, offsets, slot if fits else None)
                source.speedups.rows = writer
            writer.add(row, sample)
            del sample
        source.fetched()
        if writer is None:
            return Done(task.id, None), None
        part = writer.partial
        for row, sample in list(part.loose.items()):
            try:
                default_collate([sample])
            except TypeError:
                continue  # The trainer's collation of the whole batch says what is wrong.
            except Exception as error:  # Such as negative strides, which do not travel.
                key = task.keys[row - task.first_row]
                if source.misfits is not None:
                    where = name_row(self.spec, [key], 0)
                    source.skips.append(
                        Skip(row, where, f"it cannot be collated: {summary(error)}")
                    )
                    del part.loose[row]
                    continue
                note = collation_error(self.spec, error, [key], [sample], [0]).note
                raise SampleError(error, note) from None
        if not (part.placed or part.loose):
            return Done(task.id, None), None
        done, segment = self._serialize(task, part, len(part.placed) + len(part.loose), space)
        return done._replace(nbytes=end - rows.CLAIM_BYTES, in_place=True), segment

    def _serialize(
        self,
        task: Task,
        batch: Any,
        count: int,
        space: Space,
        begun: Segment | None = None,
        used: int = 0,
    ) -> Result:
        if batch is NotImplemented:
            return Done(task.id, None), None
        self._status.enter(task.id, SENDING)
        try:
            serialized, segment = serialize(batch, space, begun, used)
        except OSError:
            raise
        except Exception as error:
            path, part = find_unpicklable("batch", batch, serialize)
            note = (
                f"The batch cannot be sent to the training process: {path} is a "
                f"{type(part).__name__}, which cannot be pickled. Leave it out of the sample."
            )
            raise SampleError(error, note) from None
        done = Done(task.id, serialized, serialized.nbytes, count, in_place=begun is not None)
        return done, segment


def _tell(send: Callable[[Any], None], spec: int, worker: int, topic: str, content: Any) -> None:
    send(Note(spec, worker, topic, content))
