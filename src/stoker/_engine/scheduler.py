"""Which worker loads which rows, and when: a state machine with no processes and no clock."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker._engine.budget import Account
from stoker._protocol.messages import Done, Mode, Sized, Task
from stoker._sampling.sampler_iterator import IndexBatch

SPLIT_BYTES = 16 << 20
HUGE_BYTES = 128 << 20  # One more batch this large can take more memory than torch's loader does.
_PART_BYTES = 8 << 20  # Smaller parts would cost the trainer more messages than they are worth.
_MOST_PARTS = 64
_EVEN_FROM_ROWS = 64  # In a part; one row more or less then makes no difference.
# A batch that is not collated in place also exists as samples and as a result in its worker.
_COPIES_WHILE_LOADING = 3


class Rules(NamedTuple):
    spec: int
    workers: int
    prefetch: int  # Tasks that each worker is given ahead.
    in_order: bool = True
    is_stream: bool = False
    probes: bool = False  # Whether a batch is loaded sample by sample, so one tells its size.
    splits: bool = False
    frugal: bool = False  # Whether the batch in the loop's hands counts as one of `prefetch`.
    cores: int | None = None  # That the workers have between them, if that is known.


@dataclass(slots=True, eq=False)
class Batch:
    index_batch: IndexBatch
    keys: Any
    worker: int = -1
    running: int = 0
    admitted: bool = False
    sized: Sized | None = None
    results: dict[int, Done] = field(default_factory=dict)  # By part.
    split: bool = False


class Scheduler:
    """One epoch of one loader.

    Who loads a sample follows from positions and sizes alone; timing decides only when.
    """

    def __init__(
        self, rules: Rules, account: Account, ids: Iterator[int], first_worker: int = 0
    ) -> None:
        self.rules = rules
        self.estimate = 0  # Bytes of the larger recent batches; 0 until one is seen.
        self.parts = 1
        self.extra_prefetch = (
            0  # Further tasks ahead per worker, for batches that take next to no time.
        )
        self.reserve = 0  # Further split batches in flight, for samples whose times vary.
        self.ended: set[int] = set()  # Workers whose stream is used up.
        self.tasks: dict[int, tuple[Task, Batch]] = {}
        self._account = account
        self._ids = ids
        self._batches: dict[int, Batch] = {}  # Not yet taken, oldest first.
        self._queue: deque[Batch] = deque()
        self._probed: deque[Batch] = deque()
        self._arrived: deque[Batch] = deque()
        self._probes_left = rules.workers if rules.probes and rules.in_order else 0
        self._settled = not self._probes_left
        self._turn = first_worker
        self._load = [0] * rules.workers
        self._admitted = self._loading = self._held = self._kept = self._held_before = 0
        self._in_place = rules.splits
        self._first_rows = 0
        self._asked = False
        self._most_loading: int | None = None  # Until the epoch's first batch is taken.

    def presume(self, nbytes: int, divisible: bool) -> None:
        """Go by an earlier epoch's size instead of waiting for the first sample."""
        self._probes_left = 0
        self._settle(nbytes, divisible)

    def add(self, index_batch: IndexBatch) -> None:
        batch = self._batches[index_batch.number] = Batch(index_batch, index_batch.keys)
        self._queue.append(batch)
        if not self._first_rows:
            self._first_rows = max(1, index_batch.rows)
            self.parts = min(self.parts, self._first_rows)

    def pending(self) -> int:
        return len(self._batches)

    def upcoming(self) -> list[Batch]:
        return list(self._batches.values())

    def queued(self) -> bool:
        return bool(self._queue or self._probed)

    def admitted(self) -> int:
        return self._admitted

    def vacancies(self) -> int:
        return self.depth() - self._admitted

    def depth(self) -> int:
        """The most batches that are loading or waiting for the loop."""
        tasks = (self.rules.prefetch + self.extra_prefetch) * (self.rules.workers - len(self.ended))
        return tasks if self.parts == 1 else -(-tasks // self.parts) + self.reserve

    def room_to_deepen(self) -> int:
        """How many more split batches could start, within the budget and what stock would hold."""
        if self.parts == 1 or not self._queue:
            return 0
        rules = self.rules
        short_of_stock = rules.prefetch * rules.workers - self._ahead()
        return max(0, min(short_of_stock, self._account.budget.room() // self.estimate))

    def deepen(self) -> None:
        self.reserve += min(self._ahead(), self.room_to_deepen())

    def _ahead(self) -> int:
        """Of split batches, beside the one that the loop is using."""
        return max(1, self.depth() - self._is_frugal())

    def _is_frugal(self) -> bool:
        """With one batch in flight, its early parts wait for its slowest. Few are worth that."""
        leaves_two = self.depth() - self.reserve > 2
        return self.rules.frugal and self.parts > 1 and (leaves_two or self.estimate > HUGE_BYTES)

    def batch_bytes(self) -> int:
        """Held now by batches in flight and by the one that the loop is using."""
        return (self._admitted + self._in_use()) * self.estimate

    def _in_use(self) -> int:
        return max(0, self._held - self._kept)

    def _recharge(self) -> None:
        copies = 0 if self._in_place else _COPIES_WHILE_LOADING - 1
        self._account.charge(self.batch_bytes() + self._loading * copies * self.estimate)

    def admit(self) -> list[Task]:
        """The tasks of the next batch, or none if it has to wait."""
        if self._probes_left and self._queue:
            return self._probe(self._queue.popleft())
        while self._probed and (sized := self._probed[0].sized) and not sized.stopped:
            self._probed.popleft()
        line = self._probed or self._queue
        if not line or (self._probed and not line[0].sized) or not self._has_room(line[0]):
            return []
        batch = line[0]
        if batch.worker < 0 and not self._assign(batch):
            return []
        line.popleft()
        self._enter(batch)
        return self._divide(batch)

    def _has_room(self, batch: Batch) -> bool:
        if self._asked and self._is_awaited(batch):
            return True  # The loop is never made to wait for memory that only it can free.
        budget = self._account.budget
        if not self.estimate:
            first_round = self.rules.workers * (1 + self.extra_prefetch)
            return self._admitted < (first_round if budget.automatic else 1)
        if not self._admitted and not self._in_use():
            return True
        if self._most_loading is not None and self._loading >= self._most_loading:
            return False
        if self._admitted + (self._in_use() if self._is_frugal() else 0) >= self.depth():
            return False
        return self._fits()

    def _fits(self) -> bool:
        copies = 1 if self._in_place else _COPIES_WHILE_LOADING
        return self.estimate * copies <= self._account.budget.room()

    def waits_for_memory(self) -> bool:
        """Whether memory that another loader frees might let the next batch start."""
        return self.queued() and not self._fits()

    def _is_awaited(self, batch: Batch) -> bool:
        if self.rules.in_order:
            return batch is next(iter(self._batches.values()))
        return not self._admitted

    def _assign(self, batch: Batch) -> bool:
        workers, prefetch = self.rules.workers, self.rules.prefetch
        if self.rules.in_order and not self.rules.is_stream:
            self._turn = batch.index_batch.number % workers
        for step in range(workers):
            worker = (self._turn + step) % workers
            if worker not in self.ended and (self.rules.in_order or self._load[worker] < prefetch):
                batch.worker, self._turn = worker, worker + 1
                self._load[worker] += 1
                return True
        return False

    def _enter(self, batch: Batch) -> None:
        batch.admitted = True
        self._admitted += 1
        self._loading += 1
        self._recharge()

    def _task(self, batch: Batch, worker: int, keys: Any, **details: Any) -> Task:
        number, position, rows = batch.index_batch[:3]
        task = Task(
            next(self._ids), self.rules.spec, number, worker, keys, position, rows, **details
        )
        self.tasks[task.id] = task, batch
        batch.running += 1
        return task

    def _probe(self, batch: Batch) -> list[Task]:
        """Every worker starts on its own batch at once, and stops if that is a large one."""
        self._probes_left -= 1
        self._probed.append(batch)
        self._assign(batch)
        share = self._account.budget.limit // (_COPIES_WHILE_LOADING * self.rules.workers)
        large = min(SPLIT_BYTES, share)
        return [self._task(batch, batch.worker, batch.keys, mode=Mode.PROBE.value, large=large)]

    def _divide(self, batch: Batch) -> list[Task]:
        rows = batch.index_batch.rows
        parts = min(self.parts, rows)
        if parts < 2 or not isinstance(batch.keys, list | tuple):
            return [self._task(batch, batch.worker, batch.keys)]
        batch.split = True
        workers = self.rules.workers
        # A probe's worker holds row 0. After that a worker keeps to the same rows of every slot.
        first = batch.worker if batch.sized else batch.index_batch.number * parts
        turns = 0
        if rows % parts and rows < _EVEN_FROM_ROWS * parts and not batch.sized:
            # Unless the parts are unequal: then the workers take turns at the longer ones.
            turns = first // math.lcm(parts, workers)
        tasks = []
        for part in range(parts):
            start, stop = -(-rows * part // parts), -(-rows * (part + 1) // parts)
            worker, keys = (first + (part + turns) % parts) % workers, batch.keys[start:stop]
            tasks.append(
                self._task(batch, worker, keys, mode=Mode.PART.value, first_row=start, part=part)
            )
        return tasks

    def _settle(self, nbytes: int, divisible: bool) -> None:
        self._settled = True
        self.estimate = max(self.estimate, nbytes)
        if self.rules.splits and divisible and nbytes >= SPLIT_BYTES:
            most = min(self.rules.workers, _MOST_PARTS, self._first_rows or _MOST_PARTS)
            self.parts = min(most, max(2, nbytes // _PART_BYTES))

    def sized(self, answer: Sized) -> None:
        task, batch = self.tasks[answer.task]
        batch.sized = answer
        if not self._settled and batch is self._probed[0]:
            self._settle(answer.nbytes, answer.divisible)
            if answer.stopped and answer.computes and self.parts == 1:
                # More large batches than cores would all be late together.
                self._most_loading = self.rules.cores
        self.estimate = max(self.estimate, answer.nbytes)
        if answer.stopped:
            del self.tasks[task.id]
            batch.running -= 1
        else:
            self.tasks[task.id] = task._replace(mode=Mode.WHOLE.value), batch
            self._enter(batch)

    def done(self, result: Done) -> Batch:
        if self.tasks[result.task][0].mode == Mode.PROBE:
            self.sized(Sized(result.task, 0, False, False))
        task, batch = self.tasks.pop(result.task)
        batch.results[task.part] = result
        batch.running -= 1
        if result.serialized is not None:
            self.estimate = max(result.nbytes, 1, self.estimate - self.estimate // 64)
            self._in_place = result.in_place
        if result.cursor is not None and result.cursor.ended:
            self.ended.add(task.worker)
            if len(self.ended) == self.rules.workers:
                for unneeded in self._queue:
                    del self._batches[unneeded.index_batch.number]
                self._queue.clear()
        if not batch.running:
            self._loading -= 1
            if not self.rules.in_order:
                self._arrived.append(batch)
        self._recharge()
        return batch

    def amend(self, task: Task) -> None:
        self.tasks[task.id] = task, self.tasks[task.id][1]

    def exclude(self, task: Task, row: int) -> None:
        """Go on without a row that kills its worker."""
        if task.mode == Mode.PROBE:
            self.sized(Sized(task.id, 0, False, False))
        task = self.tasks[task.id][0]
        self.amend(task._replace(excluded=(*task.excluded, row)))

    def ask(self) -> None:
        """The loop wants a batch. Whatever it still holds beside the last one is its own."""
        self._asked = True
        hoarding = self._held > max(1, self._held_before)
        self._kept = self._held if hoarding else max(0, self._held - 1)
        self._held_before = self._held
        self._recharge()

    def ready(self) -> Batch | None:
        if not self.rules.in_order:
            return self._arrived[0] if self._arrived else None
        batch = next(iter(self._batches.values()), None)
        return batch if batch is not None and batch.admitted and not batch.running else None

    def redo(self, batch: Batch, keys: Any) -> Task:
        """Load other keys in the place of a finished batch."""
        batch.keys, batch.split = keys, False
        batch.results.clear()
        self._loading += 1
        if not self.rules.in_order:
            self._arrived.remove(batch)
        task = self._task(batch, batch.worker, keys)
        if isinstance(keys, list) and len(keys) != task.size:
            task = task._replace(size=len(keys))
            self.amend(task)
        return task

    def take(self, batch: Batch, delivered: bool = True) -> None:
        del self._batches[batch.index_batch.number]
        if not self.rules.in_order:
            self._arrived.popleft()
        self._admitted -= 1
        self._most_loading = None
        self._load[batch.worker] -= 1
        self._asked = self._asked and not delivered
        self._recharge()

    def hold(self) -> None:
        """The loop now has a batch that lives in the loader's memory."""
        self._held += 1
        self._recharge()

    def release(self) -> None:
        self._held -= 1
        self._recharge()
