"""A logical worker of one loader: its identity, its seeds, and how it turns a task into a batch."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from stoker._guards import dataset_changes
from stoker._inspect.objects import attributes
from stoker._inspect.unpicklable import find_unpicklable, refuses
from stoker._protocol.messages import Begin, Done, Failure, Mode, Note, Sized, Task, WorkerSpec
from stoker._protocol.worker_status import COLLATING, SENDING, WorkerStatus
from stoker._rng import reseeds
from stoker._rng.generators import States, capture_globals, globals_preserved
from stoker._transport import rows
from stoker._transport.layout import learn, snapshot, weigh
from stoker._transport.reusable_batch import ReusableBatch
from stoker._transport.segment import Segment
from stoker._transport.serialization import SerializedBatch, Space, serialize
from stoker._util import events
from stoker._util.torch_private import make_worker_info, publish_worker_info
from stoker._worker.failures import SampleError, capture, summary
from stoker._worker.fetcher import Fetcher, name_row, sample_error_collation
from stoker._worker.read_ahead import Call
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.seeding import Seeder, seed_as_stock_does
from stoker._worker.stream import StreamReader
from stoker._worker.vitals import seconds_not_blocked

_SPARE_BYTES = 24  # Per row and loose leaf, so that a batch's labels fit behind its fields.


class LogicalWorker:
    def __init__(
        self, spec: WorkerSpec, begin: Begin, status: WorkerStatus, send: Callable[[Any], None]
    ) -> None:
        self.spec = spec
        self.base_seed = begin.base_seed
        self._status = status
        self._worker = begin.worker
        self._place = f"in DataLoader worker process {begin.worker}"
        self._info = make_worker_info(
            begin.worker, spec.workers, begin.base_seed + begin.worker, spec.dataset
        )
        self._setup_failure: Failure | None = None
        self._epoch_failure: Failure | None = None
        self._probed: dict[int, Callable[[], Any]] = {}
        self._reusable: ReusableBatch | None = None
        self._stream: StreamReader | None = None
        self._start_generators: States | None = None
        self._changes: dataset_changes.Changes | None = None
        self._given_epoch = attributes(spec.dataset).get("epoch")
        self._opened_in_epoch: int | None = None
        self._tell = functools.partial(_tell, send, begin.spec, begin.worker)
        seed_as_stock_does(begin.base_seed, begin.worker)
        self._seeded = capture_globals()
        publish_worker_info(self._info)
        for observer in events.observers:
            observer.on_worker_begin(
                spec.name, begin.worker, spec.roots(), spec.threads, spec.batch_size or 1
            )
        before = capture_globals() if spec.worker_init_fn is not None else None
        try:
            if spec.worker_init_fn is not None:
                spec.worker_init_fn(begin.worker)
        except Exception as error:
            self._setup_failure = capture(error, self._place, "It was raised by worker_init_fn.")
        self._seeder = Seeder(begin.base_seed, before)
        self._by_position = not spec.is_stream and spec.threads == 1
        self.fetcher = Fetcher(spec, status, self._seeder if self._by_position else None)
        self._watch = SampleGuards(spec, self._tell, None)

    def begin(self, begin: Begin) -> None:
        self._seeder.begin(begin.round)
        self._probed.clear()
        self._epoch_failure = None
        self.fetcher.declined = False
        if begin.changes is not None and self._setup_failure is None:
            self._take_changes(begin.changes, begin.round)
        if self.spec.is_stream and self._setup_failure is self._epoch_failure is None:
            self._open_stream(begin)
        for observer in events.observers:
            observer.on_worker_ready(self.spec.name)

    def _take_changes(self, changes: dataset_changes.Changes, round: int) -> None:
        try:
            # A `set_epoch` that shuffles must do so alike in all workers.
            with globals_preserved():
                seed_as_stock_does(self.base_seed + round, 0)
                text = dataset_changes.apply(self.spec.roots(), changes, self._changes)
        except Exception as error:
            self._epoch_failure = capture(error, self._place, "It was raised by set_epoch.")
            return
        self._changes = changes
        self._given_epoch = changes.epochs.get(("dataset",), self._given_epoch)
        if text:
            self._tell("changes", text)

    def _own_epoch(self) -> int | None:
        """The epoch of a stream that has counted on from the one that it was given."""
        dataset = self.spec.dataset
        epoch = attributes(dataset).get("epoch") if hasattr(type(dataset), "set_epoch") else None
        return epoch if type(epoch) is int and epoch != self._given_epoch else None

    def seed_threads(self, task: Task) -> None:
        """Threads share the generators, so a task is the least that can have its own seed."""
        with reseeds.under_way():
            self._seeder.seed_batch(task.position, task.keys, 0)

    def _open_stream(self, begin: Begin) -> None:
        self._stream = StreamReader(self.spec, self._status, self.fetcher.speedups, in_worker=True)
        self._stream.seeded = self._seeded
        if begin.cursor is None or not begin.cursor.batches:
            self._stream.watch = self._watch.begin_stream()
        self._start_generators = capture_globals() if begin.round and not begin.cursor else None
        try:
            if begin.cursor is not None and begin.cursor.epoch is not None:
                self.spec.dataset.set_epoch(begin.cursor.epoch)
            self._opened_in_epoch = self._own_epoch()
            self._stream.open(begin.cursor)
        except Exception as error:
            note = "It was raised as the iterable dataset was started."
            self._epoch_failure = capture(error, self._place, note)

    def activate(self) -> None:
        """A process may play a logical worker for each of several loaders."""
        publish_worker_info(self._info)
        if not self.spec.is_stream:
            self._seeder.report_initial_seed()

    def calls(self, task: Task) -> list[Call]:
        if self._setup_failure is not None or self.fetcher.fills():
            return []
        return self.fetcher.calls(task)

    def probe(self, task: Task) -> Sized:
        """Load the first sample, and keep it for the task that goes on with this batch."""
        if self._setup_failure is not None or not task.size or self.fetcher.fills():
            return Sized(task.id, 0, False, False)
        started, not_blocked = time.perf_counter(), seconds_not_blocked()
        first = self._probed[task.batch] = self.fetcher.first(task)
        computes = seconds_not_blocked() - not_blocked > 0.75 * (time.perf_counter() - started)
        try:
            sample = first()
            layout = learn(sample)
            nbytes = task.size * (layout.row_bytes if layout.divisible else weigh(sample))
        except Exception:  # It is raised again in its turn.
            return Sized(task.id, 0, False, False)
        stopped = nbytes >= task.large
        if stopped and task.batch and self.spec.collate_fn is default_collate:
            kept = snapshot(sample)  # Rows of earlier batches are loaded here before its own.
            self._probed[task.batch] = lambda: kept
        return Sized(task.id, max(nbytes, 1), layout.divisible, stopped, computes)

    def run(self, task: Task, space: Space, slot: Segment | None) -> tuple[Done, Segment | None]:
        """The reply, and the memory that its serialized batch is in."""
        source = self._stream or self.fetcher
        source.skips, self.fetcher.skips = [], []
        failure = self._setup_failure or self._epoch_failure
        segment = None
        if failure is not None:
            done = Done(task.id, None, failure=failure)
        else:
            try:
                with self.fetcher.speedups:
                    done, segment = self._produce(task, space, slot)
            except SampleError as sample_error:
                failure = capture(
                    sample_error.error, self._place, sample_error.note, sample_error.row
                )
                done = Done(task.id, None, failure=failure)
            except Exception as error:
                note = "It was raised while the batch was put together."
                done = Done(task.id, None, failure=capture(error, self._place, note))
            self._watch.after_batch(task.keys)
        if self._stream is not None:
            if self.fetcher.skips:
                self._stream.skip_rows(self.fetcher.skips)
            done = done._replace(cursor=self._cursor(self._stream))
        sources = self.fetcher.take_source_times()
        usage = self.fetcher.speedups.take_usage()
        if source.skips or sources or usage:
            done = done._replace(skips=tuple(source.skips), sources=sources, speedups=usage)
        return done, segment

    def _cursor(self, stream: StreamReader) -> Any:
        if self._epoch_failure is not None:
            return None
        if stream.ended:
            self._watch.end_stream()
        cursor = stream.cursor()
        if (epoch := self._own_epoch() if stream.ended else self._opened_in_epoch) is not None:
            cursor = cursor._replace(epoch=epoch)
        if cursor.generators is None and self._start_generators is not None:
            cursor = cursor._replace(generators=self._start_generators)
        self._start_generators = None
        try:
            return (
                cursor
                if cursor.saved is None
                else cursor._replace(saved=serialize(cursor.saved)[0])
            )
        except Exception:  # A state that cannot travel: the stream is replayed instead.
            return cursor._replace(saved=None, saved_at=0, generators=None)

    def _produce(
        self, task: Task, space: Space, slot: Segment | None
    ) -> tuple[Done, Segment | None]:
        spec, fetcher = self.spec, self.fetcher
        unplanned = fetcher.read_ahead is not None and fetcher.fills()
        if self._stream is not None:
            samples: Iterator[tuple[int, Any]] = enumerate(self._stream.items(task.id))
        elif (batch := fetcher.fill(task)) is not NotImplemented:
            return self._ship(task, batch, task.size, space)
        else:
            if unplanned and fetcher.read_ahead is not None and not task.serial:
                fetcher.read_ahead.plan(self.calls(task))
            self._watch.before_threads()
            if not fetcher.by_sample:
                fetched = fetcher.whole_batch(task)
                self._fetched()
                if fetched is NotImplemented:
                    return Done(task.id, None), None
                return self._collate_and_ship(task, fetched, None, space)
            first = self._probed.pop(task.batch, None) if task.first_row == 0 else None
            samples = fetcher.samples(task, first)
            del first
        if task.mode == Mode.PART:
            return self._fill_part(task, samples, space, slot)
        if spec.batched and spec.collate_fn is default_collate:
            return self._fill_whole(task, samples, space)
        return self._collate_whole(task, samples, space)

    def _fetched(self) -> None:
        self._watch.after_threads()
        for observer in events.observers:
            observer.on_task_fetched()

    def _is_wanted(self, task: Task, count: int) -> bool:
        if self._stream is not None:
            return self._stream.is_whole(count)
        return count > 0 or not task.size

    def _collate_whole(
        self, task: Task, samples: Iterator[tuple[int, Any]], space: Space
    ) -> tuple[Done, Segment | None]:
        numbers: list[int] = []
        items: list[Any] = []
        for row, sample in samples:
            if not items and self.spec.batched:
                self._watch.first_sample(sample)
            numbers.append(row)
            items.append(sample)
        self._watch.all_samples()
        self._fetched()
        if not self._is_wanted(task, len(items)):
            return Done(task.id, None), None
        batch = self.fetcher.collate(task, items[:] if self.spec.batched else items[0], numbers)
        try:
            return self._ship(task, batch, len(items), space)
        except SampleError as sample_error:
            for row, item in zip(numbers, items, strict=True):
                if refuses(serialize, item):
                    sample_error.note += f" It comes from {name_row(self.spec, task.keys, row)}."
                    break
            raise

    def _fill_whole(
        self, task: Task, samples: Iterator[tuple[int, Any]], space: Space
    ) -> tuple[Done, Segment | None]:
        writer, segment, end = None, None, 0
        reusable, self._reusable = self._reusable, None
        if reusable is not None and reusable.suits(task.size):
            writer, segment, end = reusable.writer, reusable.writer.segment, reusable.end
            writer.rewind()
        numbers: list[int] = []
        misfits = self.fetcher.misfits
        learns = misfits is not None and misfits.learning > 0
        for row, sample in samples:
            if learns and misfits is not None:
                learns = False
                misfits.learn(sample)
            if writer is None:
                layout = learn(sample)
                offsets, end = rows.arrange(layout, task.size)
                segment = space(end + _SPARE_BYTES * task.size * layout.fields.count(None))
                writer = self.fetcher.speedups.rows = rows.RowWriter(layout, offsets, segment)
            writer.add(len(numbers), sample)
            numbers.append(row)
            del sample
        self._fetched()
        if not self._is_wanted(task, len(numbers)):
            return Done(task.id, None), None
        if (
            reusable is not None
            and writer is reusable.writer
            and len(writer.partial.placed) == task.size
        ):
            self._reusable, serialized = reusable, reusable.copy()
            return Done(task.id, serialized, serialized.nbytes, task.size, in_place=True), None
        shares = [] if writer is None else [writer.partial]
        if writer is not None and not writer.partial.loose:
            self._status.enter(task.id, COLLATING)
            if not writer.partial.layout.divisible and self._by_position:
                self._seeder.seed_batch(task.position, task.keys, 1)
            try:
                batch = rows.join(shares)
            except Exception:  # Ordinary collation raises it again, and can say where.
                pass
            else:
                done, memory = self._ship(task, batch, len(numbers), space, segment, end)
                self._reusable = done.serialized and ReusableBatch.of(
                    writer, task.size, end, done.serialized
                )
                return done._replace(
                    serialized=self._reusable.copy()
                ) if self._reusable else done, memory
        items = list(rows.as_samples(shares, segment).values())
        return self._collate_and_ship(task, items, numbers, space)

    def _collate_and_ship(
        self, task: Task, samples: Any, numbers: list[int] | None, space: Space
    ) -> tuple[Done, Segment | None]:
        fetcher = self.fetcher
        offered = task.size if numbers is None else len(numbers) + len(fetcher.skips)
        if (batch := fetcher.collate(task, samples, numbers)) is NotImplemented:
            return Done(task.id, None), None
        return self._ship(task, batch, offered - len(fetcher.skips), space)

    def _fill_part(
        self, task: Task, samples: Iterator[tuple[int, Any]], space: Space, slot: Segment | None
    ) -> tuple[Done, Segment | None]:
        writer, end = None, 0
        for row, sample in samples:
            if writer is None:
                layout = learn(sample)
                offsets, end = rows.arrange(layout, task.size, rows.CLAIM_BYTES)
                fits = slot is not None and end <= slot.size and rows.claim(slot, task.part, layout)
                writer = rows.RowWriter(layout, offsets, slot if fits else None)
                self.fetcher.speedups.rows = writer
            writer.add(row, sample)
            del sample
        self._fetched()
        if writer is None:
            return Done(task.id, None), None
        share = writer.partial
        for row, sample in list(share.loose.items()):
            try:
                default_collate([sample])
            except TypeError:
                continue  # The trainer's collation of the whole batch says what is wrong.
            except Exception as error:  # Such as negative strides, which do not travel.
                key = task.keys[row - task.first_row]
                if self.fetcher.misfits is not None:
                    self.fetcher.skip(row, key, f"it cannot be collated: {summary(error)}")
                    del share.loose[row]
                    continue
                sample_error = sample_error_collation(self.spec, error, [key], [sample], None)
                raise SampleError(error, sample_error.note, row) from None
        if not (share.placed or share.loose):
            return Done(task.id, None), None
        done, segment = self._ship(task, share, len(share.placed) + len(share.loose), space)
        return done._replace(nbytes=end - rows.CLAIM_BYTES, in_place=True), segment

    def _ship(
        self,
        task: Task,
        batch: Any,
        count: int,
        space: Space,
        begun: Segment | None = None,
        used: int = 0,
    ) -> tuple[Done, Segment | None]:
        self._status.enter(task.id, SENDING)
        serialized: SerializedBatch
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
        return Done(
            task.id, serialized, serialized.nbytes, count, in_place=begun is not None
        ), segment


def _tell(send: Callable[[Any], None], spec: int, worker: int, topic: str, content: Any) -> None:
    send(Note(spec, worker, topic, content))
