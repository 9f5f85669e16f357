"""Loading in the training process itself, for `num_workers=0`."""

import os
from typing import Any

from stoker._engine import events
from stoker._engine.board import Board
from stoker._engine.epoch import END, Epoch
from stoker._engine.failures import Blame, add_note, summary
from stoker._engine.fetcher import Fetcher
from stoker._engine.inline_stalls import InlineStalls
from stoker._engine.messages import Task
from stoker._engine.read_ahead import ReadAhead
from stoker._engine.stream import Stream
from stoker._engine.watch import SampleWatch
from stoker._order.cursor import Cursor
from stoker._order.order import Ticket
from stoker._transport.device import Stager
from stoker._transport.layout import weigh

_NOTHING = NotImplemented


class InlineReader:
    def __init__(self, epoch: Epoch, stager: Stager | None) -> None:
        job, ledger = epoch.job, epoch.ledger
        self._epoch = epoch
        self._job = job
        self._stager = stager
        self._pid = os.getpid()
        board = Board(memoryview(bytearray(Board.size(job.threads))))
        self._fetcher = Fetcher(job, board, None)
        self._watch = SampleWatch(job, ledger.notices.once, ledger.guards.trainer_leaks(job))
        self._stalls = InlineStalls(job, ledger)
        self._stream: Stream | None = None
        self._batches = 0
        self._ticket: Ticket | None = None
        self._is_continued = False  # A resumed stream draws as it would in an unbroken run.
        if job.is_stream:
            self._stream = Stream(job, board, self._fetcher.speedups, in_worker=False)
            position = epoch.position
            self._draws_before = ledger.continuation.draws
            with ledger.continuation.in_force():
                self._stream.open(position.cursors[0] if position.is_restored else None)
            self._is_continued = bool(ledger.continuation)
            self._undelivered = self._stream.batches - position.delivered
            position.live_cursor = self.cursor
        elif job.threads > 1:
            # They are idle between batches, so a fork finds none of them holding a lock.
            self._fetcher.read_ahead = ReadAhead(job.threads)

    def next(self) -> Any:
        self._stalls.before_batch()
        if not self._is_continued:
            return self._next()
        continuation = self._epoch.ledger.continuation
        with continuation.in_force():
            batch = self._next()
        self._is_continued = continuation.draws > self._draws_before and bool(continuation)
        return batch

    def recover(self) -> bool:
        """After an interrupt, make ready to load the same batch again; false if that cannot be."""
        order, delivered = self._epoch.order, self._epoch.position.delivered
        if order is None:
            return not self._is_ahead_of(delivered)
        if self._ticket is not None and order.pulled - len(order.waiting) > delivered:
            order.waiting.appendleft(self._ticket)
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
        epoch, self._ticket = self._epoch, None
        if epoch.ledger.notices.pending:
            epoch.ledger.notices.flush()
        if epoch.order is None:
            ticket: Ticket | None = Ticket(0, 0, self._job.batch_size or 1, None, None)
        else:
            ticket = self._ticket = epoch.order.pull()
        if ticket is None:
            return END
        if events.observers:
            events.emit("task_begin", name=self._job.name, keys=ticket.keys)
        try:
            with self._fetcher.speedups:
                while (batch := self._deliver(ticket)) is _NOTHING:
                    pass  # Every item of a stream's batch was skipped.
                return batch
        except Blame as blame:
            error = blame.error
            add_note(error, blame.note)
            if isinstance(error, StopIteration):
                epoch.warn_of_stop_iteration(f"{blame.note} {summary(error)}")
        finally:
            if usage := self._fetcher.speedups.take_usage():
                epoch.add_speedups(usage)
            if events.observers:
                events.emit("task_end", name=self._job.name)
        try:
            raise error
        finally:
            del error  # Or this frame and its traceback would keep each other alive.

    def _deliver(self, ticket: Ticket) -> Any:
        epoch, source = self._epoch, self._stream or self._fetcher
        source.skips, self._fetcher.skips = [], []
        try:
            batch, count = self._load(ticket, ticket.keys)
        except Exception:
            self._consume(ticket)
            raise
        if self._stream is not None and self._fetcher.skips:
            self._stream.skip_rows(self._fetcher.skips)
        if batch is _NOTHING and self._stream is not None:
            if epoch.skipping is not None:
                epoch.skipping.record(ticket, source.skips, 0)
            self._undelivered += not self._stream.ended
            return END if self._stream.ended else _NOTHING
        self._consume(ticket)
        skips, substitute = source.skips, False
        if epoch.skipping is not None:
            epoch.skipping.record(ticket, skips, count)
            if substitute := batch is _NOTHING:
                batch, count = self._substitute(ticket)
        if times := self._fetcher.take_source_times():
            epoch.add_source_times(times)
        self._watch.after_batch(ticket.keys)
        if not self._batches % 64:
            epoch.ledger.stats.peak_bytes = max(epoch.ledger.stats.peak_bytes, weigh(batch))
        self._batches += 1
        if self._stager is not None:
            batch = self._stager.finish(self._stager.start(batch, None))
        epoch.delivered(ticket, batch, count, skips, substitute)
        return batch

    def _consume(self, ticket: Ticket) -> None:
        self._epoch.consumed(ticket)
        self._epoch.position.delivered += self._stream is not None

    def _substitute(self, ticket: Ticket) -> tuple[Any, int]:
        skipping, order = self._epoch.skipping, self._epoch.order
        assert skipping is not None and order is not None
        for keys in skipping.substitutes(later.keys for later in [order.peek()] if later):
            self._fetcher.skips = []
            batch, count = self._load(ticket, keys)
            if batch is not _NOTHING:
                skipping.report_substitute(ticket, keys)
                return batch, count
        raise skipping.no_substitute(ticket)

    def _load(self, ticket: Ticket, keys: Any) -> tuple[Any, int]:
        job, fetcher = self._job, self._fetcher
        size = len(keys) if job.batched and type(keys) is list else ticket.rows
        task = Task(1, 0, ticket.number, 0, keys, ticket.position, size)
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
        if events.observers:
            events.emit("task_fetched", name=job.name)
        offered = len(samples) + len(fetcher.skips) if fetcher.by_sample or job.is_stream else size
        batch = fetcher.collate(task, samples if job.batched else samples[0], rows)
        return batch, offered - len(fetcher.skips)

    def _fetch(self, task: Task) -> tuple[Any, list[int] | None]:
        fetcher, threads = self._fetcher, self._fetcher.read_ahead
        if fetcher.by_sample and threads is None and not self._job.skips_errors:
            samples: list[Any] = []
            keys = iter(task.keys if self._job.batched else [task.keys])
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
