"""The batch source of a map-style dataset."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from stoker._guards.content import hash_of
from stoker._protocol.messages import Begin, LastSample, Mode, Sized, Skip, Task, WorkerSpec
from stoker._protocol.worker_status import WHOLE_BATCH, WorkerStatus
from stoker._rng import reseeds, twisters
from stoker._sampling import wrapped_mix
from stoker._sampling.mix import Mix
from stoker._transport.layout import learn, snapshot, weigh
from stoker._util import events
from stoker._util.torch_private import custom_collate_types
from stoker._worker import wrappers
from stoker._worker.failures import SampleError, summary
from stoker._worker.read_ahead import Call, ReadAhead
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.sample_marks import SampleMarks
from stoker._worker.seeding import Seeder
from stoker._worker.source import BatchSource
from stoker._worker.vitals import seconds_not_blocked


class MapSource(BatchSource):
    """A source that asks the dataset for each of a task's keys, or for all at once."""

    def __init__(
        self,
        spec: WorkerSpec,
        status: WorkerStatus,
        guards: SampleGuards,
        seeder: Seeder | None,
        upcoming: Callable[[], Iterable[Task]] = tuple,
    ) -> None:
        """`upcoming` gives the tasks after the current one, on which threads may start early."""
        super().__init__(spec, status, guards, seeder)
        self._by_sample = not (spec.batched and wrappers.fetches_whole_batches(spec.dataset))
        self._filler = wrappers.batch_filler(spec.dataset) if self.stacks_rows else None
        self.stacks_rows &= self._by_sample
        self._declined = False  # The dataset's batch hook did, and is left alone for this epoch.
        self._probed: dict[int, Callable[[], Any]] = {}  # By batch: gives its first sample.
        self._upcoming = upcoming
        self._planned: set[int] = set()
        self._threads = ReadAhead(spec.threads, self._upcoming_calls) if spec.threads > 1 else None
        self._timings: list[tuple[int, float]] = []
        self._getter: Callable[[Any], Any] = functools.partial(operator.getitem, spec.dataset)
        if isinstance(spec.dataset, Mix):
            self._getter = _timed(spec.dataset, self._timings)
        elif wrapped_mix.wrapped_mixes(spec.dataset):
            self._getter = functools.partial(wrapped_mix.read, spec.dataset)
        if self._filler is None and self.stacks_rows and wrappers.holds_small_rows(spec.dataset):
            # Such rows need no seed and no early copy, which would cost more than they do.
            self._filler = functools.partial(_collate_rows, self._getter)
        self._load: Callable[[Callable[[Any], Any], int, Any], Any] = _unseeded
        # With `threads`, the user has said that the order of loading does not matter.
        is_checked = seeder is not None and spec.threads == 1 and not spec.is_stateless
        self._marks = SampleMarks() if is_checked else None

    def begin(self, begin: Begin) -> None:
        self._probed.clear()
        self._declined = False
        # Seeded as torch does it, a worker that starts in mid-run would repeat earlier draws.
        self.reseeds |= not self.spec.draws_as_torch or begin.is_midway
        self.seeds_samples = self.reseeds and self.spec.threads == 1
        if self._seeder is not None and self.seeds_samples:
            self._load = self._seeder.load
        elif self._marks is not None:
            self._load = self._marks.load_unseeded

    def take_mark(self) -> tuple[int, int, Any] | None:
        return self._marks.take() if self._marks else None

    def difference_from(self, last: LastSample) -> str | None:
        """Load a lost worker's last sample again, and say how that went if it is another."""
        assert self._seeder is not None
        row, keys, is_seeded = last.row, last.keys, last.draws is None
        key = keys[row] if self.spec.batched and row != WHOLE_BATCH else keys
        name = wrappers.describe_sample(self.spec.dataset, key)
        if last.draws:
            twisters.SetAside().restore(last.draws)
        try:
            with self.speedups:
                if row != WHOLE_BATCH:
                    load = self._seeder.load if is_seeded else _unseeded
                    sample = load(self.speedups.around(self._getter), last.position + row, key)
                else:
                    name = wrappers.describe_batch(keys)
                    if is_seeded:
                        self._seeder.seed_batch(last.position, keys, 0)
                    sample = _last_of(self.speedups.load(self.spec.dataset.__getitems__, keys))
        except Exception as error:
            return f"{name}, which that one loaded last, now raises {summary(error)}"
        is_same = hash_of(sample)[0] == last.hash
        return None if is_same else f"{name}, which that one loaded last, comes out otherwise"

    def _fills(self) -> bool:
        return self._filler is not None and not self._declined and not custom_collate_types()

    def fill(self, task: Task) -> Any:
        if self._filler is None or not self._fills():
            return NotImplemented
        batch = NotImplemented
        if not task.excluded:
            self._status.enter(task.id, WHOLE_BATCH)
            with contextlib.suppress(Exception):  # Sample by sample, the error names its index.
                batch = self._filler(task.keys)
        self._declined = batch is NotImplemented
        return batch

    def _rows(self, task: Task) -> Iterator[tuple[int, Any]]:
        keys = task.keys if self.spec.batched else [task.keys]
        for observer in events.observers:
            observer.on_task_keys(task.id, keys, task.first_row)
        rows = enumerate(keys, task.first_row)
        return self._until_taken(task, rows) if task.is_offered and task.mode == Mode.PART else rows

    def _until_taken(
        self, task: Task, rows: Iterator[tuple[int, Any]]
    ) -> Iterator[tuple[int, Any]]:
        """While a row loads, the trainer may give the later ones to another worker."""
        for row, key in rows:
            self._status.offer_rest(task.id, row)
            yield row, key
            if not self._status.take_rest(task.id, row):
                return

    def _start_threads(self, task: Task) -> ReadAhead | None:
        """The threads that load this task, if any do."""
        if self._threads is None:
            return None
        if self.reseeds and self._seeder:  # Threads share the generators, so a task has one seed.
            with reseeds.under_way():
                self._seeder.seed_batch(task.position, task.keys, 0)
        self._guards.before_threads()
        if task.serial:
            return None
        if task.id not in self._planned:
            self._threads.plan(self._calls(task))
        return self._threads

    def _upcoming_calls(self) -> list[Call]:
        later = next((task for task in self._upcoming() if task.id not in self._planned), None)
        return [] if later is None else self._calls(later)

    def _calls(self, task: Task) -> list[Call]:
        self._planned.add(task.id)
        if not self._by_sample:
            return [((task.id, WHOLE_BATCH), functools.partial(self._get_all, task, task.keys))]
        return [
            ((task.id, row), functools.partial(self._get_in_thread, task, row, key))
            for row, key in self._rows(task)
            if row not in task.excluded
        ]

    def _get_in_thread(self, task: Task, row: int, key: Any, thread: int) -> Any:
        self._status.enter(task.id, row, thread)
        self.reads.on_thread(thread)
        try:
            return self.speedups.load_in_thread(self._getter, key, 1)
        finally:
            self._status.leave(thread)

    def take_source_times(self) -> dict[int, tuple[int, float]] | None:
        totals: dict[int, tuple[int, float]] = {}
        while self._timings:
            source, seconds = self._timings.pop()
            count, total = totals.get(source, (0, 0.0))
            totals[source] = count + 1, total + seconds
        return totals

    def probe(self, task: Task) -> Sized:
        """Load the first sample, and keep its outcome for the task that goes on with this batch."""
        if not task.size or self._fills():
            return Sized(task.id)
        started, not_blocked = time.perf_counter(), seconds_not_blocked()
        self._status.enter(task.id, 0)
        key = next(self._rows(task))[1]
        try:
            with self:
                sample = self._load(self.speedups.around(self._getter), task.position, key)
        except Exception as error:  # It is raised again in its turn.
            self._probed[task.batch] = functools.partial(_raise, error)
            return Sized(task.id)
        self._probed[task.batch] = lambda: sample
        computes = seconds_not_blocked() - not_blocked > 0.75 * (time.perf_counter() - started)
        try:
            layout = learn(sample)
            nbytes = task.size * (layout.row_bytes if layout.divisible else weigh(sample))
        except Exception:  # Collating it says what is wrong.
            return Sized(task.id)
        stopped = nbytes >= task.large
        if stopped and task.batch and self.stacks_rows and task.size > 1:
            sample = snapshot(sample)  # Rows of earlier batches are loaded here before its own.
        return Sized(task.id, max(nbytes, 1), layout.divisible, stopped, computes)

    def samples(self, task: Task) -> Iterator[tuple[int, Any]]:
        first = self._probed.pop(task.batch, None) if task.first_row == 0 else None
        threads = self._start_threads(task)
        enter, load, get = self._status.enter, self._load, self.speedups.around(self._getter)
        task_id, position, excluded = task.id, task.position, task.excluded
        marks, last_row = self._marks, task.size - 1
        for row, key in self._rows(task):
            if row in excluded:
                self._skip(row, key, "it kills every worker that loads it")
                continue
            try:
                if first is not None:
                    replay, first = first, None
                    sample = replay()
                    del replay
                elif threads is not None:
                    self._status.leave()
                    sample = threads.result((task_id, row))
                else:
                    enter(task_id, row)
                    sample = load(get, position + row, key)
            except Exception as error:
                self.reads.recover(error, WorkerStatus.mark(task_id, row))
                if not self.spec.skips_errors:
                    raise self._error(error, key, task, row) from None
                self._skip(row, key, summary(error))
                continue
            if sample is None and self.misfits is not None:
                self._skip(row, key, "sample is None")
                continue
            if marks is not None and (row == last_row or self.skips):
                marks.note(row, sample)
            yield row, sample
            del sample  # Its memory is then warm for the next one.

    def fetch(self, task: Task) -> tuple[Any, list[int] | None]:
        if not self._by_sample:
            return self._whole_batch(task), None
        reuse = self._guards.reuse
        if self._seeder or self._threads or self.spec.skips_errors:
            return super().fetch(task)
        samples: list[Any] = []
        keys = iter(task.keys if self.spec.batched else [task.keys])
        if task.size < 2 or reuse.is_resting():
            self._extend(samples, keys)
            return samples, None
        reuse.begin()
        if reuse.wants_all:
            return super().fetch(task)
        self._extend(samples, [next(keys)])
        reuse.see(samples[0])
        self._extend(samples, keys)
        return reuse.intact(samples, task.keys), None

    def _count(self, task: Task, samples: Any) -> int:
        return len(samples) if self._by_sample else task.size - len(self.skips)

    def finish(self, task: Task) -> tuple[Skip, ...]:
        if self._threads is not None:
            self._planned.discard(task.id)
            self._threads.drop(lambda name: name[0] == task.id)
        skips = super().finish(task) if self.skips else ()
        return skips and tuple(one._replace(files=self.reads.of(task.id, one.row)) for one in skips)

    def close(self, wait: bool) -> None:
        if self._threads is not None:
            self._threads.close(wait)

    def _extend(self, samples: list[Any], keys: Iterable[Any]) -> None:
        """For the trainer, where no seed, status or skip is needed: as fast as a bare loop."""
        get, append = self.speedups.around(self._getter), samples.append
        self.reads.progress = samples
        for observer in events.observers:
            keys = observer.track_keys(keys)
        try:
            for key in keys:
                append(get(key))
        except Exception as error:
            self.reads.recover(error, self._status.current_mark(0))
            raise SampleError(error, self._while_loading(key, self.reads.current())) from None

    def _error(self, error: Exception, key: Any, task: Task, row: int) -> SampleError:
        return SampleError(error, self._while_loading(key, self.reads.of(task.id, row)))

    def _while_loading(self, key: Any, files: str) -> str:
        sample = wrappers.describe_sample(self.spec.dataset, key)
        return f"It was raised while loading {sample}{files}."

    def _skip(self, row: int, key: Any, reason: str) -> None:
        self.skips.append(Skip(row, wrappers.describe_sample(self.spec.dataset, key), reason))

    def _get_all(self, task: Task, keys: Any, thread: int = 0, row: int = WHOLE_BATCH) -> Any:
        self._status.enter(task.id, row, thread)
        if thread:
            self.reads.on_thread(thread)
        if self.seeds_samples and self._seeder is not None:
            self._seeder.seed_batch(task.position, keys, 0)
        load = self.speedups.load_in_thread if thread else self.speedups.load
        if self._marks is not None and not self.seeds_samples:
            self._marks.note_draws()
        try:
            samples = load(self.spec.dataset.__getitems__, keys, task.size)
        finally:
            self._status.leave(thread)
        if self._marks is not None and keys is task.keys:
            self._marks.note(WHOLE_BATCH, _last_of(samples))
        return samples

    def _whole_batch(self, task: Task) -> Any:
        """The result of `__getitems__`, or NotImplemented if every row was skipped."""
        listed, threads = isinstance(task.keys, list | tuple), self._start_threads(task)
        if task.serial and listed:
            return self._sift(task, None)
        try:
            if threads is not None:
                return threads.result((task.id, WHOLE_BATCH))
            return self._get_all(task, task.keys)
        except Exception as error:
            if not listed:
                raise self._batch_error(error, task.keys) from None
            failure = error
        return self._sift(task, failure)

    def _batch_error(self, error: Exception, keys: Any) -> SampleError:
        return SampleError(
            error, f"It was raised by __getitems__ for {wrappers.describe_batch(keys)}."
        )

    def _sift(self, task: Task, failure: Exception | None) -> Any:
        """Ask for one sample at a time, to learn which of them raises or crashes."""
        good = []
        for row, key in enumerate(task.keys):
            try:
                if row in task.excluded:
                    self._skip(row, key, "it kills every worker that loads it")
                    continue
                self._get_all(task, task.keys[row : row + 1], row=row)
                good.append(key)
            except Exception as error:
                if not self.spec.skips_errors:
                    raise self._error(failure or error, key, task, row) from None
                self._skip(row, key, summary(error))
        if failure is not None and not self.spec.skips_errors:
            raise self._batch_error(failure, task.keys)
        try:
            keys = tuple(good) if isinstance(task.keys, tuple) else good
            return self._get_all(task, keys) if good else NotImplemented
        except Exception as error:
            raise self._batch_error(error, good) from None


def _collate_rows(get: Callable[[Any], Any], keys: Iterable[Any]) -> Any:
    return default_collate(list(map(get, keys)))


def _last_of(samples: Any) -> Any:
    return samples[-1] if type(samples) is list and samples else samples


def _unseeded(get: Callable[[Any], Any], position: int, key: Any) -> Any:
    return get(key)


def _timed(mix: Mix, timings: list[tuple[int, float]]) -> Callable[[Any], Any]:
    """`mix[key]`, with a note of its source and its time. On tiny samples every call shows."""
    now, note, sources = time.perf_counter, timings.append, mix._sources
    is_plain = type(mix) is Mix and not mix._with_source

    def get(key: Any) -> Any:
        started = now()
        sample = sources[key[0]][key[1]] if is_plain else mix[key]
        note((key[0], now() - started))
        return sample

    return get


def _raise(error: Exception) -> None:
    raise error
