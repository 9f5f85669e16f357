"""Loading in the training process itself, for `num_workers=0`."""

import os
from typing import Any

from stoker._checkpoint.cursor import Cursor
from stoker._engine.epoch import END, Epoch
from stoker._engine.inline_stalls import InlineStalls
from stoker._protocol.messages import Task
from stoker._protocol.worker_status import WorkerStatus
from stoker._sampling.sampler_iterator import IndexBatch
from stoker._transport.device import Stager
from stoker._transport.layout import weigh
from stoker._util import events
from stoker._worker.failures import SampleError, add_note, summary
from stoker._worker.fetcher import Fetcher
from stoker._worker.read_ahead import ReadAhead
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.stream import StreamReader

_NOTHING = NotImplemented


class InlineReader:
    def __init__(self, epoch: Epoch, stager: Stager | None) -> None:
        spec, loader_state = epoch.spec, epoch.loader_state
        self._epoch = epoch
        self._spec = spec
        self._stager = stager
        self._pid = os.getpid()
        status = WorkerStatus(memoryview(bytearray(WorkerStatus.size(spec.threads))))
        self._fetcher = Fetcher(spec, status, None)
        self._watch = SampleGuards(
            spec, loader_state.notices.once, loader_state.guards.trainer_leaks(spec)
        )
        self._stalls = InlineStalls(spec, loader_state)
        self._stream: StreamReader | None = None
        self._batches = 0
        self._index_batch: IndexBatch | None = None
        self._is_continued = False  # A resumed stream draws as it would in an unbroken run.
        if spec.is_stream:
            self._stream = StreamReader(spec, status, self._fetcher.speedups, in_worker=False)
            position = epoch.position
            self._draws_before = loader_state.resume.continuation.draws
            with loader_state.resume.continuation.in_force():
                self._stream.open(position.cursors[0] if position.is_restored else None)
            self._is_continued = bool(loader_state.resume.continuation)
            self._undelivered = self._stream.batches - position.delivered
            position.live_cursor = self.cursor
        elif spec.threads > 1:
            # They are idle between batches, so a fork finds none of them holding a lock.
            self._fetcher.read_ahead = ReadAhead(spec.threads)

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
        epoch, self._index_batch = self._epoch, None
        if epoch.loader_state.notices.pending:
            epoch.loader_state.notices.flush()
        if epoch.order is None:
            index_batch: IndexBatch | None = IndexBatch(
                0, 0, self._spec.batch_size or 1, None, None
            )
        else:
            index_batch = self._index_batch = epoch.order.pull()
        if index_batch is None:
            return END
        for observer in events.observers:
            observer.on_task_begin(self._spec.name, index_batch.keys)
        try:
            with self._fetcher.speedups:
                while (batch := self._deliver(index_batch)) is _NOTHING:
                    pass  # Every item of a stream's batch was skipped.
                return batch
        except SampleError as sample_error:
            error = sample_error.error
            add_note(error, sample_error.note)
            if isinstance(error, StopIteration):
                epoch.warn_of_stop_iteration(f"{sample_error.note} {summary(error)}")
        finally:
            if usage := self._fetcher.speedups.take_usage():
                epoch.add_speedups(usage)
            for observer in events.observers:
                observer.on_task_end()
        try:
            raise error
        finally:
            del error  # Or this frame and its traceback would keep each other alive.

    def _deliver(self, index_batch: IndexBatch) -> Any:
        epoch, source = self._epoch, self._stream or self._fetcher
        source.skips, self._fetcher.skips = [], []
        try:
            batch, count = self._load(index_batch, index_batch.keys)
        except Exception:
            self._consume(index_batch)
            raise
        if self._stream is not None and self._fetcher.skips:
            self._stream.skip_rows(self._fetcher.skips)
        if batch is _NOTHING and self._stream is not None:
            if epoch.skipping is not None:
                epoch.skipping.record(index_batch, source.skips, 0)
            self._undelivered += not self._stream.ended
            return END if self._stream.ended else _NOTHING
        self._consume(index_batch)
        skips, substitute = source.skips, False
        if epoch.skipping is not None:
            epoch.skipping.record(index_batch, skips, count)
            if substitute := batch is _NOTHING:
                batch, count = self._substitute(index_batch)
        if times := self._fetcher.take_source_times():
            epoch.add_source_times(times)
        self._watch.after_batch(index_batch.keys)
        if not self._batches % 64:
            epoch.loader_state.stats.peak_bytes = max(
                epoch.loader_state.stats.peak_bytes, weigh(batch)
            )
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
            self._fetcher.skips = []
            batch, count = self._load(index_batch, keys)
            if batch is not _NOTHING:
                skipping.report_substitute(index_batch, keys)
                return batch, count
        raise skipping.no_substitute(index_batch)

    def _load(self, index_batch: IndexBatch, keys: Any) -> tuple[Any, int]:
        spec, fetcher = self._spec, self._fetcher
        size = len(keys) if spec.batched and type(keys) is list else index_batch.rows
        task = Task(1, 0, index_batch.number, 0, keys, index_batch.position, size)
        rows = None
        if self._stream is not None:
            samples = self._stream.take()
            if not self._stream.is_whole(len(samples)):
                return _NOTHING, 0
        elif (batch := fetcher.fill(task)) is not NotImplemented:
            return batch, size
        else:
            samples, rows = self._fetch(task)
            if samples is NotImplemented or (fetcher.skips and rows == []):
                return _NOTHING, 0
        for observer in events.observers:
            observer.on_task_fetched()
        offered = len(samples) + len(fetcher.skips) if fetcher.by_sample or spec.is_stream else size
        batch = fetcher.collate(task, samples if spec.batched else samples[0], rows)
        return batch, offered - len(fetcher.skips)

    def _fetch(self, task: Task) -> tuple[Any, list[int] | None]:
        fetcher, threads = self._fetcher, self._fetcher.read_ahead
        if fetcher.by_sample and threads is None and not self._spec.skips_errors:
            samples: list[Any] = []
            keys = iter(task.keys if self._spec.batched else [task.keys])
            if self._batches < 2 and task.size > 1:
                fetcher.extend(samples, [next(keys)])
                self._watch.first_sample(samples[0])
            fetcher.extend(samples, keys)
            self._watch.all_samples()
            return samples, None
        if threads is not None:
            threads.plan(fetcher.calls(task))
        self._watch.before_threads()
        try:
            if not fetcher.by_sample:
                return fetcher.whole_batch(task), None
            loaded = dict(fetcher.samples(task))
            return list(loaded.values()), list(loaded)
        finally:
            if threads is not None:
                threads.drop(lambda name: True)
                self._watch.after_threads()

    def close(self) -> None:
        position = self._epoch.position
        self._stalls.close()
        if self._stream is not None:
            position.cursors[0], position.live_cursor = self.cursor(position.received()), None
        if self._fetcher.read_ahead is not None and self._pid == os.getpid():
            self._fetcher.read_ahead.close(wait=position.finished)
        self._epoch.close()
