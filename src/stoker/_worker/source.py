"""The batch source: the one way from a task to its samples, and from those to a batch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from stoker._checkpoint.cursor import Cursor
from stoker._protocol.messages import Begin, Skip, Task, WorkerSpec
from stoker._protocol.worker_status import COLLATING, WorkerStatus
from stoker._speedups.runtime.session import Speedups
from stoker._util import events
from stoker._worker import collation, sideways
from stoker._worker.misfits import Misfits
from stoker._worker.read_timer import ReadTimer
from stoker._worker.reads import Reads
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.seeding import Seeder


class BatchSource:
    """A dataset of either kind, as a worker or the training process loads it.

    Failures leave as `SampleError`, or become skips under `on_error="skip"`. NotImplemented stands
    for a batch that has no sample.
    """

    seeds_samples = False  # Whether each sample's draws follow from its position.
    reseeds = False  # Whether the generators are seeded anew for each sample or task.

    def __init__(
        self, spec: WorkerSpec, status: WorkerStatus, guards: SampleGuards, seeder: Seeder | None
    ) -> None:
        """With no `seeder` it runs in the training process."""
        self.spec = spec
        self.speedups = Speedups(spec.speedups, spec.cache, spec.dataset)
        self.reads = Reads(status, spec, seeder is not None)
        self._timer = ReadTimer() if spec.times_reads else None
        self.skips: list[Skip] = []  # Of the batch that is loading, by row.
        self.stacks_rows = spec.batched and spec.collate_fn is default_collate
        self.misfits = Misfits() if self.stacks_rows and spec.skips_errors else None
        self._status = status
        self._guards = guards
        self._seeder = seeder

    def __enter__(self) -> None:
        """Put the hooks in place for a batch."""
        self.speedups.__enter__()
        if self.reads.begin():
            sideways.watch()
        if self._timer is not None:
            self._timer.__enter__()

    def __exit__(self, *exception: object) -> None:
        reads, timer = self.reads, self._timer
        if timer is not None:
            timer.__exit__()
        reads.end()
        self.speedups.__exit__()
        if timer is not None and (times := timer.take()):
            self._guards.tell("read times", times)
        if reads.sideways and not reads.has_read_tags:
            reads.has_read_tags = True  # Once is enough.
            self._guards.tell("sideways", reads.sideways)

    def begin(self, begin: Begin) -> None:
        """Start an epoch in a worker."""

    def fill(self, task: Task) -> Any:
        """The collated batch, if the dataset can make it at once."""
        return NotImplemented

    def samples(self, task: Task) -> Iterator[tuple[int, Any]]:
        """Each row that loads, with its sample."""
        raise NotImplementedError

    def fetch(self, task: Task) -> tuple[Any, list[int] | None]:
        """All the samples, and their rows unless none is missing."""
        loaded: dict[int, Any] = {}
        reuse = self._guards.reuse
        reuse.begin()
        holds_several = self.may_hold_several(task)
        for row, sample in self.samples(task):
            if holds_several and (reuse.wants_all or not loaded):
                reuse.see(sample)
            loaded[row] = sample
        samples = reuse.intact(list(loaded.values()), task.keys)
        return (
            (samples, list(loaded)) if self.is_whole(task, len(loaded)) else (NotImplemented, None)
        )

    def may_hold_several(self, task: Task) -> bool:
        """Whether a sample of this task may have to wait while a later one loads."""
        return task.size > 1

    def is_whole(self, task: Task, count: int) -> bool:
        """Whether `count` samples make a batch to deliver."""
        return count > 0 or not task.size

    def fetched(self) -> None:
        self._guards.after_threads()
        for observer in events.observers:
            observer.on_task_fetched()

    def before_collating(self, task: Task) -> None:
        self._status.enter(task.id, COLLATING)
        if self.seeds_samples and self._seeder is not None:
            self._seeder.seed_batch(task.position, task.keys, 1)

    def collate(self, task: Task, samples: Any, rows: Sequence[int] | None) -> tuple[Any, int]:
        """The batch of what `fetch` gave, and the number of samples in it."""
        if samples is NotImplemented:
            return NotImplemented, 0
        self.before_collating(task)
        count = len(rows) if rows is not None else self._count(task, samples)
        if rows is None and type(samples) is list:
            rows = range(len(samples) + len(self.skips))
            if skipped := {skip.row for skip in self.skips}:
                rows = [row for row in rows if row not in skipped]
        collate = functools.partial(
            collation.collate, self.spec, self.misfits, task.keys, rows=rows
        )
        given = samples if self.spec.batched else samples[0]
        batch, misfits = self.speedups.collate(collate, given, count)
        self.skips += misfits
        return batch, count - len(misfits)

    def _count(self, task: Task, samples: Any) -> int:
        return len(samples)

    def finish(self, task: Task) -> tuple[Skip, ...]:
        """End a task, however it went, and return its skips."""
        skips, self.skips = self.skips, []
        return tuple(sorted(skips))

    def take_source_times(self) -> dict[int, tuple[int, float]] | None:
        """For a Mix, each source's samples and seconds since the last call."""
        return None

    def take_mark(self) -> tuple[int, int, Any] | None:
        """The mark of the latest task's last sample, if this worker's replacement needs one."""
        return None

    def report(self) -> Cursor | None:
        """Where a worker's stream stands, in the form that is sent with a batch."""
        return None

    def close(self, wait: bool) -> None:
        """End any threads."""
