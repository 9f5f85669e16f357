"""The batch source of an iterable dataset, which can pick it up again where it stood."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from stoker._checkpoint.cursor import ROUGH, Cursor
from stoker._guards.repeats import digest
from stoker._inspect.objects import attributes
from stoker._protocol.messages import Begin, Skip, Task, WorkerSpec
from stoker._protocol.worker_status import WorkerStatus
from stoker._rng import generators
from stoker._sampling import buffer_edits
from stoker._sampling.mix_reader import MixReader
from stoker._sampling.reader import Reader, announce_for_process, announced, announcing
from stoker._sampling.shard_reader import PLACE, ShardReader
from stoker._sampling.stream_mix import StreamMix
from stoker._sampling.stream_state import StreamState
from stoker._sampling.throttle import Throttle
from stoker._transport.serialization import serialize
from stoker._util import events, plain_values
from stoker._util.errors import StokerError
from stoker._worker.failures import SampleError, summary
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.seeding import Seeder
from stoker._worker.source import BatchSource

_NOTHING = object()
_MOST_FAILURES_IN_A_ROW = 1000  # A stream that only ever raises must still come to an end.


class StreamSource(BatchSource):
    """A source that reads one copy of a stream."""

    def __init__(
        self, spec: WorkerSpec, status: WorkerStatus, guards: SampleGuards, seeder: Seeder | None
    ) -> None:
        super().__init__(spec, status, guards, seeder)
        self.reader: Reader | None = None
        self._in_worker = seeder is not None
        self._is_mix = isinstance(spec.dataset, StreamMix)
        self._size = spec.batch_size or 1  # Of the batch that is loading.
        self.seeded: generators.States = {}  # As a worker's generators are when it starts.
        self._given_epoch = attributes(spec.dataset).get("epoch")
        self._opened_in_epoch: int | None = None
        self._unreported: generators.States | None = None  # As a later epoch of a worker began.
        self._reset()

    def _reset(self) -> None:
        self.ended = False
        self._failed: list[Skip] = []  # Of the batch that is loading, by number in the stream.
        self._watch: Callable[[Any, int], bool] | None = None
        self._iterator: Any = iter(())
        self.batches = self._items = self._first_item = 0
        self._check: int | None = None
        self._last: Any = _NOTHING
        self._state = StreamState(self.spec.dataset)
        self._throttle = Throttle()
        self._journal: buffer_edits.Journal | None = None  # Of the last state that was sent.
        self._opened_at = Cursor()
        self._before_batch: tuple[int, Any, int | None] = 0, _NOTHING, None
        self._last_saved = Cursor()
        self._moved = False
        self._at_start: generators.States = {}  # In the trainer: what a replay has to draw from.

    def begin(self, begin: Begin) -> None:
        self._reset()
        cursor, self.reader = begin.cursor, begin.reader
        if begin.changes is not None:
            self._given_epoch = begin.changes.epochs.get(("dataset",), self._given_epoch)
        self._unreported = None
        if begin.round and not (cursor and (cursor.batches or cursor.generators is not None)):
            self._unreported = generators.capture_globals()
        if cursor is not None and cursor.epoch is not None:
            self.spec.dataset.set_epoch(cursor.epoch)
        self._opened_in_epoch = self._own_epoch()
        self.open(cursor)

    def _own_epoch(self) -> int | None:
        """The epoch of a stream that has counted on from the one that it was given."""
        dataset = self.spec.dataset
        epoch = attributes(dataset).get("epoch") if hasattr(type(dataset), "set_epoch") else None
        return epoch if type(epoch) is int and epoch != self._given_epoch else None

    def open(self, cursor: Cursor | None) -> None:
        """Start an epoch, or pick one up at `cursor`."""
        cursor = self._opened_at = self._last_saved = Cursor(**(cursor or Cursor()).stored())
        self.reader = self.reader and self.reader._replace(is_old=cursor.is_old)
        if self._in_worker:
            announce_for_process(self.reader)
        if not cursor.batches and self.reader is not None:
            self._watch = self._guards.begin_stream(self.reader)
        with announcing(self.reader):
            self._open(cursor)

    def _open(self, cursor: Cursor) -> None:
        saved, states = cursor.saved or {}, cursor.generators or {}
        self._state.load(saved)
        if self._in_worker:
            generators.restore(generators.GLOBALS, states)
        if cursor.ended:
            self.ended, self.batches, self._check = True, cursor.batches, cursor.check
        elif not cursor.batches:
            with generators.borrowed({} if self._in_worker else states):
                self._take_iterator(self._state.begin(saved))
            if not self._in_worker:
                self._at_start = self._state.at_iter
                self._opened_at = cursor._replace(generators=self._at_start or None)
        else:
            with contextlib.ExitStack() as stack:
                if not self._in_worker:  # The training process's generators are not ours to move.
                    stack.enter_context(generators.globals_preserved())
                    generators.restore(generators.GLOBALS, states)
                    self._at_start = states
                self.batches = cursor.saved_at
                start = self._state.carry_on if cursor.saved_at else self._state.begin
                self._take_iterator(start(saved))
                self._replay(cursor)
            self._moved = False

    def _take_iterator(self, iterator: Any) -> None:
        self._iterator = iterator
        if isinstance(iterator, MixReader):
            iterator.compare_by(digest)
            if self.spec.dataset._stoker_can_deal_again():  # stoker splits all its sources.
                self._watch = None

    def _replay(self, cursor: Cursor) -> None:
        if self.batches == cursor.batches:
            self._check = cursor.check
            return
        watch, self._watch = self._watch, None
        while self.batches < cursor.batches and not self.ended:
            try:
                items = list(self._read(0))
                if items:
                    self.spec.collate_fn(items if self.spec.batched else items[0])  # It may draw.
            except Exception:  # It was reported when it first happened.
                continue
        self._failed.clear()
        self.take_source_times()
        self._watch = watch
        check = self._check if self._in_worker else self._digest_last()
        if self.batches != cursor.batches or check is None or check != cursor.check:
            reason = "its items cannot be compared" if check is None else "it gave other items"
            raise StokerError(
                f"cannot pick {type(self.spec.dataset).__name__} up after {cursor.batches} "
                f"batches: replayed from the same seed, {reason}, so samples could be lost or "
                "repeated. Make it repeatable, or give it state_dict() and load_state_dict()."
            )

    def samples(self, task: Task) -> Iterator[tuple[int, Any]]:
        return enumerate(self._read(task.id))

    def _read(self, task: int) -> Iterator[Any]:
        """The items of the next batch; none if the stream is used up."""
        if self.ended:
            return
        self._begin_batch()
        self._last, failure, count, in_a_row = _NOTHING, None, 0, 0
        self._first_item = self._items
        size = self._size
        get = self.speedups.around(next)
        while count < size:
            self._status.enter(task, count)
            try:
                self._last = self._next_early() if self._state.early else get(self._iterator)
            except StopIteration:
                self.ended = True
                for observer in events.observers:
                    observer.on_stream_end()
                self.batches -= not self._items and not self._opened_at.batches
                if failure is not None and not getattr(self._iterator, "survives_errors", False):
                    self._failed.pop()
                    lost = "The stream cannot go on after it, so it was not skipped."
                    raise SampleError(failure, f"{self._where(failure)} {lost}") from None
                return
            except Exception as error:
                in_a_row = in_a_row + 1 if failure is not None else 1
                if not self.spec.skips_errors or in_a_row > _MOST_FAILURES_IN_A_ROW:
                    raise SampleError(error, self._where(error)) from None
                failure, skip = error, self._skip(self._items, summary(error))
                where, key = getattr(error, PLACE, (skip.where, None))
                files = self.reads.latest() if key is None else ""
                self._failed.append(skip._replace(where=where, key=key, files=files))
                self._items += 1
                continue
            failure = None
            count += 1
            self._items += 1
            is_shown = self._watch and (not self._is_mix or self._iterator.is_split_by_source())
            if (
                is_shown
                and self._watch
                and not self._watch(self._last, getattr(self._iterator, "source", 0))
            ):
                self._watch = None
            if count == size and self._in_worker:
                self._digest_last()  # Before a collate function can change the item.
            if events.observers:
                for observer in events.observers:
                    observer.on_stream_item(self._last)
            yield self._last

    def _skip(self, item: int, reason: str) -> Skip:
        info = get_worker_info()
        where = f" in worker {info.id}" if self._in_worker and info else ""
        return Skip(item, f"item {item} of {type(self.spec.dataset).__name__}{where}", reason)

    def finish(self, task: Task) -> tuple[Skip, ...]:
        """A stream's skips go by their numbers in the stream."""
        skips, self._failed = self._failed, []
        if self.skips:
            failed = {skip.row for skip in skips}
            items = [item for item in range(self._first_item, self._items) if item not in failed]
            skips += [self._skip(items[one.row], one.reason) for one in super().finish(task)]
        return tuple(sorted(skips))

    def _begin_batch(self) -> None:
        if not (self.batches or self._in_worker or self._opened_at.batches):
            self._at_start = generators.capture_globals() | self._at_start
        if not self._in_worker:
            if self._checks_sources():
                self._digest_last()
            self._before_batch = self.batches, self._last, self._check
        self._moved = True
        if self._is_mix and self.spec.dataset._batch_sizes:
            self._size = self._iterator.batch_size()
        self.batches += 1

    def _next_early(self) -> Any:
        try:
            return self.speedups.load(self._state.next_early, self._iterator)
        except StopIteration:
            if not self._state.was_at_end():
                raise
        self._state.load({})
        self._iterator = self._state.begin({})
        self._state.was_at_end()  # A second time it is simply empty.
        return self.speedups.load(self._state.next_early, self._iterator)

    def fetch(self, task: Task) -> tuple[Any, list[int] | None]:
        """In the trainer nothing watches each item, so they are taken as fast as a bare loop."""
        outer, announced.reader = announced.reader, self.reader
        try:
            is_watched = self._in_worker or self._watch or self.spec.skips_errors
            self._guards.reuse.begin()
            is_copied = self._guards.reuse.wants_all and self.may_hold_several(task)
            if is_watched or is_copied or self._state.early or self.ended:
                return super().fetch(task)
            return self._take(task), None
        finally:
            announced.reader = outer
            if self.ended:
                self._guards.end_stream()

    def _take(self, task: Task) -> Any:
        items: list[Any] = []
        self._begin_batch()
        size = self._size
        try:
            self.speedups.load(items.extend, itertools.islice(self._iterator, 1))
            if items and size > 1:
                self._guards.reuse.see(items[0])
                self.speedups.load(
                    items.extend, itertools.islice(self._iterator, size - 1), size - 1
                )
        except Exception as error:
            self._items += len(items)
            raise SampleError(error, self._where(error)) from None
        self._items += len(items)
        self.ended = len(items) < size
        if not self.ended:
            self._last = items[-1]
        return (
            self._guards.reuse.intact(items) if self.is_whole(task, len(items)) else NotImplemented
        )

    def may_hold_several(self, task: Task) -> bool:
        return task.size > 1 or (self._is_mix and bool(self.spec.dataset._batch_sizes))

    def take_source_times(self) -> dict[int, tuple[int, float]] | None:
        return self._iterator.take_times() if isinstance(self._iterator, MixReader) else None

    def _where(self, error: Exception) -> str:
        if place := getattr(error, PLACE, None):
            return f"It was raised while reading {place[0]}."
        name = type(self.spec.dataset).__name__
        return (
            f"It was raised by {name} after {self._items} items of this epoch{self.reads.latest()}."
        )

    def is_whole(self, task: Task, count: int) -> bool:
        return count > 0 and not (self.spec.drop_last and count < self._size)

    def _checks_sources(self) -> bool:
        """A Mix's last item would not show that another of its sources has failed to repeat."""
        return self._is_mix and not self.spec.dataset._stoker_can_deal_again()

    def _digest_last(self) -> int | None:
        if self._last is not _NOTHING:
            self._check = digest(self._last)
            if self._checks_sources():
                self._check = digest(list(map(digest, self._iterator.latest.values())))
        return self._check

    def report(self) -> Cursor:
        if self.ended:
            self._guards.end_stream()
        cursor = self.cursor()
        if (epoch := self._own_epoch() if self.ended else self._opened_in_epoch) is not None:
            cursor = cursor._replace(epoch=epoch)
        if cursor.generators is None and self._unreported is not None:
            cursor = cursor._replace(generators=self._unreported)
        self._unreported = None
        if cursor.saved is None:
            return cursor
        try:
            return cursor._replace(saved=serialize(cursor.saved)[0])
        except Exception:  # A state that cannot travel: the stream is replayed instead.
            self._journal = None
            if self._is_mix and self._iterator.distrust_states():
                return self.report()
            return cursor._replace(saved=None, saved_at=0, generators=None)

    def cursor(self) -> Cursor:
        """Where the stream stands."""
        if not self._moved:  # A lazy stream has not yet looked at the state that it was given.
            return self._opened_at
        if not self._in_worker:
            return self._cursor_in_trainer()
        cursor = Cursor(self.batches, self._check, ended=self.ended, is_old=self._opened_at.is_old)
        # A Mix's next epoch starts from its latest state, which must not depend on timing.
        if not (self._throttle.allows() or self.ended or self._is_mix):
            return cursor
        journal = buffer_edits.Journal(self._journal)
        is_ours = isinstance(self._iterator, ShardReader | MixReader)
        with buffer_edits.noted_in(journal if is_ours else None):
            saved = self._own_state()
        self._throttle.taken()
        self._journal = None if saved is None else journal
        if saved is not None and journal.buffers:
            saved[buffer_edits.BUFFERS] = journal.buffers
        if (saved is None or ROUGH in saved) and not self.ended:
            return cursor._replace(saved=saved)
        states = generators.changed(generators.capture_globals(), self.seeded)
        return cursor._replace(saved=saved, saved_at=self.batches, generators=states)

    def _own_state(self) -> dict[str, Any] | None:
        saved = self._state.take(self._iterator, self.ended, self._is_mix)
        is_rough = saved is not None and self._is_mix and saved["iterator"]["is_rough"]
        return {"iterator": saved["iterator"], ROUGH: True} if saved and is_rough else saved

    def _cursor_in_trainer(self) -> Cursor:
        cursor = Cursor(self.batches, self._digest_last(), ended=self.ended)
        cursor = cursor._replace(is_old=self._opened_at.is_old)
        saved = plain_values.copy_of(self._own_state())
        if saved is not None and ROUGH not in saved:
            self._last_saved = cursor._replace(saved=saved, saved_at=self.batches)
            return self._last_saved
        if self.ended:
            return cursor._replace(places=saved)
        return self._replayed(cursor._replace(places=saved))

    def _replayed(self, cursor: Cursor) -> Cursor:
        """A Mix is replayed from the places that its epoch began with."""
        start = self._opened_at if self._is_mix else Cursor()
        states = self._to_replay_from()
        return cursor._replace(saved=start.saved, saved_at=start.saved_at, generators=states)

    def _to_replay_from(self) -> generators.States:
        if self._opened_at.batches:
            return self._at_start
        return generators.changed(self._at_start, generators.capture_globals())

    def cursor_before_batch(self) -> Cursor:
        """In the trainer, where the stream stood before the batch that it began last.

        Its own state has moved on since, so it is replayed from the last one that was taken.
        """
        batches, last, check = self._before_batch
        if batches == self._opened_at.batches:
            return self._opened_at
        known = self._last_saved if self._last_saved.batches <= batches else self._opened_at
        check = check if last is _NOTHING or self._checks_sources() else digest(last)
        states = known.generators if known.saved_at else self._to_replay_from()
        return Cursor(batches, check, known.saved, known.saved_at, states, is_old=known.is_old)
