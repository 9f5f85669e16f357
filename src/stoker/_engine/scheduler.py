"""Which worker loads which rows, and when: a state machine with no processes and no clock."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stoker._engine.budget import Account
from stoker._engine.prefetch import PrefetchPolicy
from stoker._protocol.messages import Done, Mode, Sized, Task
from stoker._sampling.sampler_iterator import IndexBatch
from stoker._transport.rows import MOST_PARTS

_EVEN_FROM_ROWS = 64  # In a part; one row more or less then makes no difference.


@dataclass(slots=True, eq=False)
class Batch:
    """A batch between the sampler and the loop, with the results of its tasks so far."""

    index_batch: IndexBatch
    keys: Any
    worker: int = -1
    running: int = 0
    admitted: bool = False
    sized: Sized | None = None
    results: dict[int, Done] = field(default_factory=dict)  # By first row.
    split: bool = False
    parts: int = 0  # If it is split, the tasks so far.


class Scheduler:
    """The tasks of one epoch of one loader, from the sampler's keys to finished batches.

    Who loads a sample follows from positions and sizes alone; timing decides only when.
    """

    def __init__(
        self,
        policy: PrefetchPolicy,
        account: Account,
        pull: Callable[[], IndexBatch | None],
        ids: Iterator[int],
        *,
        spec: int = 0,
        in_order: bool = True,
        stream_turn: int | None = None,
    ) -> None:
        """`pull` gives the next batch to load. `stream_turn` is a stream's first worker."""
        self.policy = policy
        self.ended: set[int] = set()  # Workers whose stream is used up.
        self.tasks: dict[int, tuple[Task, Batch]] = {}
        self.forced_starts = 0  # Queued batches that may start, whatever the policy says.
        self._workers = policy.config.workers
        self._account = account
        self._pull = pull
        self._ids = ids
        self._spec = spec
        self._in_order = in_order
        self._by_number = in_order and stream_turn is None  # Batch n goes to worker n % workers.
        self._turn = stream_turn or 0
        self._batches: dict[int, Batch] = {}  # Not yet taken, oldest first.
        self._queue: deque[Batch] = deque()
        self._probed: deque[Batch] = deque()
        self._arrived: deque[Batch] = deque()
        self._probes_left = self._workers if policy.config.probes and in_order else 0
        self._knows_size = not self._probes_left
        self._load = [0] * self._workers
        self._admitted = self._loading = self._divided = 0
        # Batches in the loop's hands: all, those that it keeps for good, and all at its last ask.
        self._held = self._kept = self._held_before = 0
        self._has_pulled = self._asked = False

    def presume(self, nbytes: int) -> None:
        """Go by an earlier epoch's size, instead of waiting for the first sample."""
        self._probes_left, self._knows_size = 0, True
        self.policy.on_first_size(nbytes, divisible=True)

    def refill(self, extra: int = 0) -> None:
        """Pull as many batches as the policy looks ahead, and `extra` more."""
        for _ in range(self.policy.lookahead() + extra - len(self._batches)):
            if not self.policy.active_workers or (index_batch := self._pull()) is None:
                return
            if not self._has_pulled:
                self._has_pulled = True
                self.policy.on_first_batch(index_batch.rows)
            batch = self._batches[index_batch.number] = Batch(index_batch, index_batch.keys)
            self._queue.append(batch)

    def read_further(self) -> None:
        """Start one more batch on each worker than has started, whatever the policy says."""
        self.forced_starts = self.policy.active_workers
        self.refill(self._admitted + self.forced_starts - self.policy.lookahead())

    def end_stream(self, worker: int) -> None:
        self.ended.add(worker)
        self.policy.active_workers = self._workers - len(self.ended)
        while self._queue and not self.policy.active_workers:
            del self._batches[self._queue.pop().index_batch.number]

    def pending(self) -> int:
        return len(self._batches)

    def upcoming(self) -> list[Batch]:
        return list(self._batches.values())

    def queued(self) -> bool:
        return bool(self._queue or self._probed)

    def admitted(self) -> int:
        return self._admitted

    def spare_bytes(self) -> int:
        """The memory that further batches could use, which is none when no batch is queued."""
        return self._account.budget.room() if self._queue else 0

    def batch_bytes(self) -> int:
        """Held now by batches in flight and by the one that the loop is using."""
        return (self._admitted + self._in_use()) * self.policy.estimate

    def _in_use(self) -> int:
        return max(0, self._held - self._kept)

    def _recharge(self) -> None:
        copies = self.policy.loading_bytes() - self.policy.estimate
        self._account.charge(self.batch_bytes() + self._loading * copies)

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
        self.forced_starts = max(0, self.forced_starts - 1)
        self._enter(batch)
        return self._divide(batch)

    def _has_room(self, batch: Batch) -> bool:
        if self.forced_starts or (self._asked and self._is_awaited(batch)):
            return True  # The loop is never made to wait for memory that only it can free.
        budget = self._account.budget
        return self.policy.may_start(
            self._admitted, self._loading, self._in_use(), budget.room(), budget.automatic
        )

    def waits_for_memory(self) -> bool:
        """Whether memory that another loader frees might let the next batch start."""
        return self.queued() and not self.policy.fits(self._account.budget.room())

    def _is_awaited(self, batch: Batch) -> bool:
        if self._in_order:
            return batch is next(iter(self._batches.values()))
        return not self._admitted

    def _assign(self, batch: Batch) -> bool:
        workers, prefetch = self._workers, self.policy.config.prefetch
        if self._by_number:
            self._turn = batch.index_batch.number % workers
        for step in range(workers):
            worker = (self._turn + step) % workers
            if worker not in self.ended and (self._in_order or self._load[worker] < prefetch):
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
        task = Task(next(self._ids), self._spec, number, worker, keys, position, rows, **details)
        self.tasks[task.id] = task, batch
        batch.running += 1
        return task

    def _probe(self, batch: Batch) -> list[Task]:
        """Every worker starts on its own batch at once, and stops if it is large or to be split."""
        self._probes_left -= 1
        self._probed.append(batch)
        self._assign(batch)
        large = self.policy.probe_bytes(self._account.budget.limit)
        return [self._task(batch, batch.worker, batch.keys, mode=Mode.PROBE.value, large=large)]

    def _divide(self, batch: Batch) -> list[Task]:
        rows = batch.index_batch.rows
        parts = min(self.policy.parts_of(self._divided), rows)
        self._divided += 1
        if parts < 2 or not isinstance(batch.keys, list | tuple):
            return [self._task(batch, batch.worker, batch.keys)]
        batch.split, batch.parts = True, parts
        workers = self._workers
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

    def sized(self, answer: Sized) -> None:
        task, batch = self.tasks[answer.task]
        batch.sized = answer
        if not self._knows_size and batch is self._probed[0]:
            self._knows_size = True
            crowds_cores = answer.stopped and answer.computes
            self.policy.on_first_size(answer.nbytes, answer.divisible, crowds_cores)
        self.policy.on_size(answer.nbytes)
        if answer.stopped:
            del self.tasks[task.id]
            batch.running -= 1
        else:
            self.tasks[task.id] = task._replace(mode=Mode.WHOLE.value), batch
            self._enter(batch)

    def done(self, result: Done) -> Batch:
        if self.tasks[result.task][0].mode == Mode.PROBE:
            self.sized(Sized(result.task))
        task, batch = self.tasks.pop(result.task)
        batch.results[task.first_row] = result
        batch.running -= 1
        if result.serialized is not None:
            self.policy.on_loaded(result.nbytes, result.in_place, task.size, result.seconds)
        if result.cursor is not None and result.cursor.ended:
            self.end_stream(task.worker)
        if not batch.running:
            self._loading -= 1
            if not self._in_order:
                self._arrived.append(batch)
        self._recharge()
        return batch

    def amend(self, task: Task) -> None:
        self.tasks[task.id] = task, self.tasks[task.id][1]

    def can_cut(self, task: Task, row: int) -> bool:
        has_rows_after = task.mode == Mode.PART and 0 <= row - task.first_row < len(task.keys) - 1
        return has_rows_after and self.tasks[task.id][1].parts < MOST_PARTS

    def cut(self, task: Task, row: int, worker: int) -> Task:
        """End a part at `row`, and return a new part with the rest of its rows."""
        batch, count = self.tasks[task.id][1], row + 1 - task.first_row
        self.amend(task._replace(keys=task.keys[:count]))
        batch.parts += 1
        details = {"mode": task.mode, "first_row": row + 1, "part": batch.parts - 1}
        return self._task(batch, worker, task.keys[count:], **details)

    def exclude(self, task: Task, row: int) -> None:
        """Go on without a row that kills its worker."""
        if task.mode == Mode.PROBE:
            self.sized(Sized(task.id))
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
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        batch = next(iter(self._batches.values()), None)
        return batch if batch is not None and batch.admitted and not batch.running else None

    def redo(self, batch: Batch, keys: Any) -> Task:
        """Load other keys in the place of a finished batch."""
        batch.keys, batch.split = keys, False
        batch.results.clear()
        self._loading += 1
        if not self._in_order:
            self._arrived.remove(batch)
        task = self._task(batch, batch.worker, keys)
        if isinstance(keys, list) and len(keys) != task.size:
            task = task._replace(size=len(keys))
            self.amend(task)
        return task

    def take(self, batch: Batch, delivered: bool = True) -> None:
        del self._batches[batch.index_batch.number]
        if not self._in_order:
            self._arrived.popleft()
        self._admitted -= 1
        self.policy.on_taken()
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
