"""Moving work from a worker that is held up to one that will get to it sooner."""

import time
from collections import deque

from stoker._backends.pool import Pool
from stoker._engine.scheduler import Scheduler
from stoker._protocol.messages import Done, Mode, Task

# A worker is held up once a sample has taken so many times as long as a quick one, and so long.
_HELD_UP_ROWS, _HELD_UP_SECONDS = 4, 0.02
_TASKS_TIMED = 32


class Takeover:
    """The tasks of one epoch that may move: whole while they wait, and by rows once they run.

    An idle worker takes what waits behind any other task. A busy one takes only from a worker that
    has been held up for longer than its own backlog will take.
    """

    def __init__(self, pool: Pool, scheduler: Scheduler, processes: list[int]) -> None:
        """`processes` has the process of each worker."""
        self.offered: set[int] = set()
        self._pool = pool
        self._scheduler = scheduler
        self._processes = processes
        self._row_seconds: deque[float] = deque(maxlen=_TASKS_TIMED)
        self._seen: dict[int, tuple[tuple[int, int], float]] = {}  # By worker: a row, since when.
        self._next_look = 0.0

    def offer(self, task: Task) -> Task:
        """The task as it is to be sent."""
        if not self._pool.offer(self._processes[task.worker], task.id):
            return task
        self.offered.add(task.id)
        return task._replace(is_offered=True)

    def finished(self, done: Done) -> None:
        if done.task in self.offered:
            self.offered.remove(done.task)
            if done.rows:
                self._row_seconds.append(done.seconds / done.rows)

    def patience(self) -> float:
        """The seconds on one sample after which a worker is held up."""
        return max(_HELD_UP_SECONDS, _HELD_UP_ROWS * min(self._row_seconds, default=1.0))

    def moves(self, idle: list[int]) -> list[Task]:
        """Withdraw what another worker should load, and return the tasks to send in its place."""
        now, patience = time.monotonic(), self.patience()
        if not idle and now < self._next_look:
            return []
        self._next_look = now + patience / 2
        tasks = sorted((task for task, _ in self._scheduler.tasks.values()), key=_age)
        doing = self._look({task.worker for task in tasks}, now)
        held = {worker: now - self._seen[worker][1] for worker in doing}
        # In rows. A worker that is not idle has at least one to go, if only of another loader.
        backlog = {
            worker: int(worker not in idle)
            for worker in range(len(self._processes))
            if held.get(worker, 0) < patience
        }
        for task in tasks:
            if task.worker in backlog:
                backlog[task.worker] += _rows_left(task, doing.get(task.worker))
        row_seconds, moved = min(self._row_seconds, default=1.0), []
        for task in tasks:
            if task.id not in self.offered or task.worker not in doing or not backlog:
                continue
            (running, row), target = doing[task.worker], min(backlog, key=backlog.__getitem__)
            is_late = held[task.worker] > max(patience, backlog[target] * row_seconds)
            if not (is_late or (running != task.id and not backlog[target])):
                continue
            if later := self._withdraw(task, row if running == task.id else None, target):
                backlog[target] += _rows(later)
                moved.append(later)
        return moved

    def _look(self, workers: set[int], now: float) -> dict[int, tuple[int, int]]:
        """The task and the row that each of these workers is at, unless it is between tasks."""
        doing = {}
        for worker in workers:
            for place in self._pool.activity(self._processes[worker]):
                doing[worker] = place
                if worker not in self._seen or self._seen[worker][0] != place:
                    self._seen[worker] = place, now
        return doing

    def _withdraw(self, task: Task, row: int | None, target: int) -> Task | None:
        """The task, or its rows after the one that is loading, as a task for `target`."""
        process, scheduler = self._processes[task.worker], self._scheduler
        if row is not None:
            is_cut = scheduler.can_cut(task, row) and self._pool.withdraw(process, task.id, row)
            return scheduler.cut(task, row, target) if is_cut else None
        if not self._pool.withdraw(process, task.id):
            return None
        scheduler.amend(task := task._replace(worker=target))
        return task


def _age(task: Task) -> tuple[int, int]:
    return task.batch, task.first_row


def _rows(task: Task) -> int:
    return len(task.keys) if task.mode == Mode.PART else task.size


def _rows_left(task: Task, doing: tuple[int, int] | None) -> int:
    done = doing[1] - task.first_row if doing and doing[0] == task.id else 0
    return _rows(task) - max(0, done)
