"""Getting a batch's samples out of a map-style dataset, in a worker or in the trainer."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from stoker._protocol.messages import Skip, Task, WorkerSpec
from stoker._protocol.worker_status import COLLATING, WHOLE_BATCH, WorkerStatus
from stoker._sampling.mix import Mix
from stoker._speedups.session import Speedups
from stoker._util import events
from stoker._util.torch_private import custom_collate_types
from stoker._worker import wrappers
from stoker._worker.failures import SampleError, find_odd_sample, summary
from stoker._worker.misfits import Misfits
from stoker._worker.read_ahead import Call, ReadAhead
from stoker._worker.seeding import Seeder


class Fetcher:
    """Failures leave as `SampleError`, or are listed in `skips` under `on_error="skip"`."""

    def __init__(self, spec: WorkerSpec, status: WorkerStatus, seeder: Seeder | None) -> None:
        self.spec = spec
        self.by_sample = not (spec.batched and wrappers.fetches_whole_batches(spec.dataset))
        self.skips: list[Skip] = []
        self.read_ahead: ReadAhead | None = None
        self.declined = False  # The dataset's batch hook did, and is left alone for this epoch.
        self._status = status
        self._seeder = seeder
        self._timed = isinstance(spec.dataset, Mix)
        self._timings: list[tuple[int, float]] = []
        self.speedups = Speedups(spec.speedups)
        self._getter: Callable[[Any], Any] = functools.partial(operator.getitem, spec.dataset)
        if self._timed:
            self._getter = functools.partial(_timed, self._getter, self._timings)
        self._load = _unseeded if seeder is None else seeder.load
        uses_default = spec.batched and spec.collate_fn is default_collate
        self._filler = wrappers.batch_filler(spec.dataset) if uses_default else None
        self.misfits = Misfits() if uses_default and spec.skips_errors else None

    def fills(self) -> bool:
        return self._filler is not None and not self.declined and not custom_collate_types()

    def fill(self, task: Task) -> Any:
        """The collated batch from the dataset's own hook, or NotImplemented."""
        if self._filler is None or not self.fills():
            return NotImplemented
        batch = NotImplemented
        if not task.excluded:
            self._status.enter(task.id, WHOLE_BATCH)
            with contextlib.suppress(Exception):  # Sample by sample, the error names its index.
                batch = self._filler(task.keys)
        self.declined = batch is NotImplemented
        return batch

    def _rows(self, task: Task) -> Iterator[tuple[int, Any]]:
        keys = task.keys if self.spec.batched else [task.keys]
        for observer in events.observers:
            observer.on_task_keys(task.id, keys, task.first_row)
        return enumerate(keys, task.first_row)

    def calls(self, task: Task) -> list[Call]:
        """What threads can do ahead of `samples` or `whole_batch`."""
        if not self.by_sample:
            return [((task.id, WHOLE_BATCH), functools.partial(self._get_all, task, task.keys))]
        return [
            ((task.id, row), functools.partial(self._get_in_thread, task, row, key))
            for row, key in self._rows(task)
            if row not in task.excluded
        ]

    def _get_in_thread(self, task: Task, row: int, key: Any, thread: int) -> Any:
        self._status.enter(task.id, row, thread)
        try:
            return self.speedups.load_in_thread(self._getter, key, 1)
        finally:
            self._status.leave(thread)

    def take_source_times(self) -> dict[int, tuple[int, float]] | None:
        if not self._timed:
            return None
        totals: dict[int, tuple[int, float]] = {}
        while self._timings:
            source, seconds = self._timings.pop()
            count, total = totals.get(source, (0, 0.0))
            totals[source] = count + 1, total + seconds
        return totals

    def first(self, task: Task) -> Callable[[], Any]:
        """Load row 0 now. The result replays the outcome, sample or exception, when called."""
        self._status.enter(task.id, 0)
        key = next(self._rows(task))[1]
        try:
            with self.speedups:
                sample = self._load(self.speedups.around(self._getter), task.position, key)
            return functools.partial(_identity, sample)
        except Exception as error:
            return functools.partial(_raise, error)

    def samples(
        self, task: Task, first: Callable[[], Any] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Each row that loads, with its sample. `first` stands in for row 0."""
        threads = None if task.serial else self.read_ahead
        enter, load, get = self._status.enter, self._load, self.speedups.around(self._getter)
        task_id, position, excluded = task.id, task.position, task.excluded
        for row, key in self._rows(task):
            if row in excluded:
                self.skip(row, key, "it kills every worker that loads it")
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
                if not self.spec.skips_errors:
                    raise SampleError(error, self._while_loading(key), row) from None
                self.skip(row, key, summary(error))
                continue
            if sample is None and self.misfits is not None:
                self.skip(row, key, "sample is None")
                continue
            yield row, sample
            del sample  # Its memory is then warm for the next one.

    def extend(self, samples: list[Any], keys: Iterable[Any]) -> None:
        """For the trainer, where no seed, status or skip is needed: as fast as a bare loop."""
        get, append = self.speedups.around(self._getter), samples.append
        for observer in events.observers:
            keys = observer.track_keys(keys)
        try:
            for key in keys:
                append(get(key))
        except Exception as error:
            raise SampleError(error, self._while_loading(key)) from None

    def _while_loading(self, key: Any) -> str:
        return f"It was raised while loading {wrappers.describe_sample(self.spec.dataset, key)}."

    def skip(self, row: int, key: Any, reason: str) -> None:
        self.skips.append(Skip(row, wrappers.describe_sample(self.spec.dataset, key), reason))

    def _get_all(self, task: Task, keys: Any, thread: int = 0, row: int = WHOLE_BATCH) -> Any:
        self._status.enter(task.id, row, thread)
        if self._seeder is not None and not thread:
            self._seeder.seed_batch(task.position, keys, 0)
        load = self.speedups.load_in_thread if thread else self.speedups.load
        try:
            return load(self.spec.dataset.__getitems__, keys, task.size)
        finally:
            self._status.leave(thread)

    def whole_batch(self, task: Task) -> Any:
        """The result of `__getitems__`, or NotImplemented if every row was skipped."""
        listed = isinstance(task.keys, list | tuple)
        if task.serial and listed:
            return self._sift(task, None)
        try:
            if self.read_ahead is not None and not task.serial:
                return self.read_ahead.result((task.id, WHOLE_BATCH))
            return self._get_all(task, task.keys)
        except Exception as error:
            if not listed:
                raise self._sample_error_batch(error, task.keys) from None
            failure = error
        return self._sift(task, failure)

    def _sample_error_batch(self, error: Exception, keys: Any) -> SampleError:
        return SampleError(
            error, f"It was raised by __getitems__ for {wrappers.describe_batch(keys)}."
        )

    def _sift(self, task: Task, failure: Exception | None) -> Any:
        """Ask for one sample at a time, to learn which of them raises or crashes."""
        good = []
        for row, key in enumerate(task.keys):
            try:
                if row in task.excluded:
                    self.skip(row, key, "it kills every worker that loads it")
                    continue
                self._get_all(task, task.keys[row : row + 1], row=row)
                good.append(key)
            except Exception as error:
                if not self.spec.skips_errors:
                    raise SampleError(failure or error, self._while_loading(key), row) from None
                self.skip(row, key, summary(error))
        if failure is not None and not self.spec.skips_errors:
            raise self._sample_error_batch(failure, task.keys)
        try:
            keys = tuple(good) if isinstance(task.keys, tuple) else good
            return self._get_all(task, keys) if good else NotImplemented
        except Exception as error:
            raise self._sample_error_batch(error, good) from None

    def collate(self, task: Task, samples: Any, rows: Sequence[int] | None = None) -> Any:
        """The batch, or NotImplemented if every sample was a misfit and is now in `skips`."""
        self._status.enter(task.id, COLLATING)
        if self._seeder is not None:
            self._seeder.seed_batch(task.position, task.keys, 1)
        try:
            batch = self.spec.collate_fn(samples)
        except Exception as error:
            if rows is None and type(samples) is list:
                skipped = {skip.row for skip in self.skips}
                rows = [row for row in range(len(samples) + len(skipped)) if row not in skipped]
            skips = self.misfits and find_misfits(self.spec, self.misfits, task.keys, samples, rows)
            if not skips or rows is None:
                raise sample_error_collation(self.spec, error, task.keys, samples, rows) from None
        else:
            if self.misfits is not None and self.misfits.learning > 0 and type(samples) is list:
                self.misfits.learn(samples[0])
            return batch
        self.skips = sorted([*self.skips, *skips])
        gone = {skip.row for skip in skips}
        kept = {row: one for row, one in zip(rows, samples, strict=True) if row not in gone}
        return self.collate(task, list(kept.values()), list(kept)) if kept else NotImplemented


def find_misfits(
    spec: WorkerSpec, misfits: Misfits, keys: Any, samples: Any, rows: Sequence[int] | None
) -> list[Skip]:
    """None are found where the samples cannot be matched with their keys."""
    if not rows or type(samples) is not list:
        return []
    if not spec.is_stream and not (hasattr(keys, "__len__") and rows[-1] < len(keys)):
        return []
    found = misfits.find(samples).items()
    return [Skip(rows[at], name_row(spec, keys, rows[at]), reason) for at, reason in found]


def name_row(spec: WorkerSpec, keys: Any, row: int) -> str:
    if spec.is_stream:
        return f"item {row} of the batch"
    return wrappers.describe_sample(spec.dataset, keys[row] if spec.batched else keys)


def sample_error_collation(
    spec: WorkerSpec, error: Exception, keys: Any, samples: Any, rows: Sequence[int] | None
) -> SampleError:
    """`rows` are those of `samples`, if some were skipped."""
    what = "a batch of the stream" if spec.is_stream else wrappers.describe_batch(keys)
    note = f"It was raised while collating {what}."
    listed = spec.is_stream or isinstance(keys, list | tuple)
    if spec.batched and listed and isinstance(samples, list):
        rows = rows or range(len(samples))
        fits = spec.is_stream or (bool(rows) and rows[-1] < len(keys))
        odd = fits and find_odd_sample(samples, lambda at: name_row(spec, keys, rows[at]))
        # Under a custom collate, unlike samples are normal, and only a hint.
        if odd and spec.collate_fn is default_collate:
            fix = "Change the sample, or pass a collate_fn that handles it."
            return SampleError(
                error, f"It was raised while collating. {odd[1]} {fix}", rows[odd[0]]
            )
        if odd:
            note += f" {odd[1]}"
    return SampleError(error, note)


def _unseeded(get: Callable[[Any], Any], position: int, key: Any) -> Any:
    return get(key)


def _timed(get: Callable[[Any], Any], timings: list[tuple[int, float]], key: Any) -> Any:
    started = time.perf_counter()
    sample = get(key)
    timings.append((key[0], time.perf_counter() - started))
    return sample


def _identity(value: Any) -> Any:
    return value


def _raise(error: Exception) -> None:
    raise error
