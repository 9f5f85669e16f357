"""Loading in the training process itself, for `num_workers=0`."""

import functools
import itertools
import os
from typing import Any

from stoker._checkpoint.cursor import Cursor
from stoker._engine.epoch import END, Epoch
from stoker._engine.inline_stalls import InlineStalls
from stoker._protocol.messages import Begin, Note, Skip, Task
from stoker._protocol.worker_status import WorkerStatus
from stoker._rng.twisters import SetAside
from stoker._sampling.sampler_iterator import IndexBatch, SamplerIterator
from stoker._transport.device import Stager
from stoker._transport.layout import weigh
from stoker._util import events
from stoker._util.interrupts import INTERRUPTS
from stoker._worker.failures import SampleError, add_note, summary
from stoker._worker.map_source import MapSource
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.seeding import Seeder
from stoker._worker.source import BatchSource
from stoker._worker.stream_source import StreamSource


class InlinePool:
    """The stand-in for workers, which runs their batch source as each batch is asked for.

    Nothing is loaded early, seeded or copied, and errors are not rebuilt, just as with torch.
    """

    def __init__(self, epoch: Epoch, stager: Stager | None) -> None:
        spec, loader_state, position = epoch.spec, epoch.loader_state, epoch.position
        self._epoch = epoch
        self._stager = stager
        self._pid = os.getpid()
        status = WorkerStatus(memoryview(bytearray(WorkerStatus.size(spec.threads))))
        leaks = loader_state.guards.trainer_leaks(spec)
        self._guards = SampleGuards(spec, functools.partial(_tell, epoch), leaks)
        self._stalls = InlineStalls(spec, loader_state)
        self._stream: StreamSource | None = None
        self._batches = 0
        self._index_batch: IndexBatch | None = None
        self._is_continued = False  # A resumed stream draws as it would in an unbroken run.
        self._aside: SetAside | None = None  # Keeps the loop's generators while samples are seeded.
        self._source: BatchSource
        if epoch.order is not None:
            # Its threads are idle between batches, so a fork finds none of them holding a lock.
            seeder = Seeder(position.base_seed, None) if spec.workers else None
            self._source = MapSource(spec, status, self._guards, seeder)
            self._pull = epoch.order.pull
            if spec.workers:
                self._stand_in_for_workers(epoch.order)
            return
        self._source = self._stream = StreamSource(spec, status, self._guards, None)
        self._stream.reader = epoch.reader(0)
        self._pull = itertools.repeat(IndexBatch(0, 0, spec.batch_size or 1, None, None)).__next__
        continuation = loader_state.resume.continuation
        self._draws_before = continuation.draws
        with continuation.in_force():
            self._stream.open(position.cursors[0] if position.is_restored else None)
        self._is_continued = bool(continuation)
        self._undelivered = self._stream.batches - position.delivered
        position.live_cursor = self.cursor

    def _stand_in_for_workers(self, order: SamplerIterator) -> None:
        """Where "auto" has chosen none, make the draws that a loader with workers does."""
        position = self._epoch.position
        self._aside = SetAside()
        self._source.begin(Begin(0, 0, position.base_seed, 0, None))
        if position.opens_twice:
            order.open()
        if not order.waits_for_set_epoch():
            order.peek()

    def next(self) -> Any:
        self._stalls.before_batch()
        if not self._is_continued:
            return self._next()
        continuation = self._epoch.loader_state.resume.continuation
        with continuation.in_force():
            batch = self._next()
        self._is_continued = continuation.draws > self._draws_before and bool(continuation)
        return batch

    def recover(self) -> bool:
        """After an interrupt, make ready to load the same batch again; false if that cannot be."""
        order, delivered = self._epoch.order, self._epoch.position.delivered
        if order is None:
            return not self._is_ahead_of(delivered)
        if self._index_batch is not None and order.pulled - len(order.waiting) > delivered:
            order.waiting.appendleft(self._index_batch)
        return not order.was_interrupted and order.pulled - len(order.waiting) == delivered

    def _is_ahead_of(self, delivered: int) -> bool:
        assert self._stream is not None
        return self._stream.batches > delivered + self._undelivered

    def cursor(self, received: int) -> Cursor:
        """The stream's place once the loop has got so many batches."""
        stream, position = self._stream, self._epoch.position
        assert stream is not None
        is_unreceived = position.before is not None or received < position.delivered
        if is_unreceived and not position.finished and self._is_ahead_of(received):
            return stream.cursor_before_batch()
        # Once this pass is closed, the dataset's own state may be that of the next.
        return stream.cursor() if position.live_cursor else position.cursors[0]

    def _next(self) -> Any:
        epoch, speedups, self._index_batch = self._epoch, self._source.speedups, None
        if epoch.loader_state.notices.pending:
            epoch.loader_state.notices.flush()
        if (index_batch := self._pull()) is None:
            return END
        self._index_batch = index_batch
        for observer in events.observers:
            observer.on_task_begin(epoch.spec.name, index_batch.keys)
        try:
            with self._source:
                while (batch := self._deliver(index_batch)) is NotImplemented:
                    pass  # Every item of a stream's batch was skipped.
                return batch
        except INTERRUPTS:
            self._source.__exit__()  # It may have come just as the hooks were put in or taken out.
            raise
        except SampleError as failed:
            error = failed.error
            add_note(error, failed.note)
            if isinstance(error, StopIteration):
                error = epoch.in_place_of(error, f"{failed.note} {summary(error)}")
        finally:
            if usage := speedups.take_usage():
                epoch.loader_state.add_speedups(usage)
            for observer in events.observers:
                observer.on_task_end()
        try:
            raise error
        finally:
            del error  # Or this frame and its traceback would keep each other alive.

    def _deliver(self, index_batch: IndexBatch) -> Any:
        epoch, stream = self._epoch, self._stream
        try:
            batch, count, skips = self._load(index_batch, index_batch.keys)
        except Exception:
            self._consume(index_batch)
            raise
        if is_used := batch is not NotImplemented or stream is None:
            self._consume(index_batch)
        if epoch.skipping is not None:
            epoch.skipping.record(index_batch, skips, count)
        if stream is not None and not is_used:
            self._undelivered += not stream.ended
            return END if stream.ended else NotImplemented
        if substitute := batch is NotImplemented:
            batch, count = self._substitute(index_batch)
        if times := self._source.take_source_times():
            epoch.add_source_times(times)
        self._guards.after_batch(index_batch.keys)
        if not self._batches % 64:
            stats = epoch.loader_state.stats
            stats.peak_bytes = max(stats.peak_bytes, weigh(batch))
        self._batches += 1
        if self._stager is not None:
            batch = self._stager.finish(self._stager.start(batch, None))
        epoch.delivered(index_batch, batch, count, skips, substitute)
        return batch

    def _consume(self, index_batch: IndexBatch) -> None:
        self._epoch.consumed(index_batch)
        self._epoch.position.delivered += self._stream is not None

    def _substitute(self, index_batch: IndexBatch) -> tuple[Any, int]:
        skipping, order = self._epoch.skipping, self._epoch.order
        assert skipping is not None and order is not None
        for keys in skipping.substitutes(later.keys for later in [order.peek()] if later):
            batch, count, _ = self._load(index_batch, keys)
            if batch is not NotImplemented:
                skipping.report_substitute(index_batch, keys)
                return batch, count
        raise skipping.no_substitute(index_batch)

    def _load(self, index_batch: IndexBatch, keys: Any) -> tuple[Any, int, tuple[Skip, ...]]:
        source = self._source
        count = len(keys) if source.spec.batched and type(keys) is list else index_batch.rows
        task = Task(1, 0, index_batch.number, 0, keys, index_batch.position, count)
        try:
            if self._aside is None:
                loaded = self._make(task)
            else:
                with self._aside:
                    loaded = self._make(task)
        finally:
            skips = source.finish(task)
        return *loaded, skips

    def _make(self, task: Task) -> tuple[Any, int]:
        source = self._source
        if (batch := source.fill(task)) is not NotImplemented:
            return batch, task.size
        samples, rows = source.fetch(task)
        source.fetched()
        return source.collate(task, samples, rows)

    def close(self) -> None:
        position = self._epoch.position
        self._stalls.close()
        if self._stream is not None:
            position.cursors[0], position.live_cursor = self.cursor(position.received()), None
        if self._pid == os.getpid():
            self._source.close(wait=position.finished)
        self._epoch.close()


def _tell(epoch: Epoch, topic: str, content: Any) -> None:
    if topic == "leak" and epoch.settings.memory != "auto":
        content += (
            " With num_workers=0 the memory budget cannot hold, since there is no worker to "
            "recycle: use num_workers=1 or more, or stoker run --workers auto."
        )
    epoch.loader_state.guards.note(Note(0, 0, topic, content))
