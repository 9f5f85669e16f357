"""Deciding what a worker's death, or its silence, means."""

import os
import time
from collections import Counter
from collections.abc import Iterable

from stoker._backends.pool import Pool
from stoker._engine.dispatcher import EpochDispatcher
from stoker._engine.notices import Notices
from stoker._protocol import worker_status
from stoker._protocol.messages import Died, Done, Task
from stoker._system.stacks import without_plumbing
from stoker._util.errors import StokerError
from stoker._worker import wrappers
from stoker._worker.failures import failure_of
from stoker._worker.reads import files_text

_STRIKES = 3  # Deaths on one sample, or while starting, before the loader stops trying.
_DEATHS_IN_A_ROW = 10  # Of one worker, on whatever, with no task finished in between.
_INHERITED_LOCK_SECONDS = 3.0
_LONGEST_TICK = 1.0  # A longer gap means that the trainer itself was not running.
_OR_ITS_OWN = "If every replacement sticks too, this code waits for a lock that it holds itself."


def stall_seconds() -> float:
    text = os.environ.get("STOKER_STALL_SECONDS") or "30"
    try:
        return float(text)
    except ValueError:
        raise StokerError(f"STOKER_STALL_SECONDS is {text!r}, which is not a number") from None


class Supervisor:
    """The judge of a pool's deaths and stalls."""

    def __init__(self, pool: Pool, owners: dict[int, EpochDispatcher]) -> None:
        """`owners` has the dispatcher of every unanswered task."""
        self._pool = pool
        self._owners = owners
        self._stall_seconds = stall_seconds()
        self._strikes: Counter[tuple[int, int]] = Counter()
        self._deaths_in_a_row = [0] * pool.size
        self._failed_starts = [0] * pool.size
        self._has_finished = [False] * pool.size
        self._times_stuck = [0] * pool.size
        self._locked_since: dict[int, float] = {}
        self._unchanged: dict[int, tuple[object, float]] = {}
        self._reported: dict[int, object] = {}

    def finished(self, process: int, task: int) -> None:
        self._has_finished[process] = True
        self._deaths_in_a_row[process] = self._failed_starts[process] = 0
        if self._strikes:
            for strike in [strike for strike in self._strikes if strike[0] == task]:
                del self._strikes[strike]

    def replaced(self, process: int) -> None:
        self._has_finished[process] = False
        self._locked_since.pop(process, None)
        self._unchanged.pop(process, None)

    def _task(self, task_id: int) -> tuple[EpochDispatcher, Task] | None:
        dispatcher = self._owners.get(task_id)
        return None if dispatcher is None else (dispatcher, dispatcher.scheduler.tasks[task_id][0])

    def describe(self, activity: Iterable[tuple[int, int]]) -> str:
        """Such as "loading sample 7 of Photos"."""
        for one in activity:
            task_id, row = one
            if row == worker_status.STARTING:
                return "starting up"
            if (found := self._task(task_id)) is None:
                continue
            spec, task = found[0].spec, found[1]
            file = getattr(one, "last_file" if spec.is_stream else "file", "")
            files = files_text([file] if file else [])
            if spec.is_stream and row >= 0:
                return f"reading item {row} of a batch from {type(spec.dataset).__name__}{files}"
            if row >= 0:
                key = task.keys[row - task.first_row] if spec.batched else task.keys
                return f"loading {wrappers.describe_sample(spec.dataset, key)}{files}"
            verb = {worker_status.WHOLE_BATCH: "loading", worker_status.COLLATING: "collating"}.get(
                row, "sending"
            )
            batch = "a batch" if spec.is_stream else wrappers.describe_batch(task.keys)
            return f"{verb} {batch}{files}"
        return "between batches"

    def judge(self, process: int, died: Died, doing: str) -> None:
        """Settle the fate of what a dead worker was loading. Raises if a restart is hopeless."""
        self._deaths_in_a_row[process] += 1
        words = f"\nIts last words:\n{without_plumbing(died.last_words)}" if died.last_words else ""
        text = f"DataLoader worker {died.how}, while {doing}."
        suspects = [(found, row) for task, row in died.activity if (found := self._task(task))]
        if len(suspects) == 1:
            (dispatcher, task), row = suspects[0]
            self._strikes[task.id, row] += 1
            if self._strikes[task.id, row] >= _STRIKES:
                self._deaths_in_a_row[process] = 0
                verdict = f"{text} That has now killed {_STRIKES} workers in a row.{words}"
                _convict(dispatcher, task, row, verdict)
                return
        for (dispatcher, task), row in suspects:
            if len(suspects) > 1 or row == worker_status.WHOLE_BATCH:
                dispatcher.scheduler.amend(task._replace(serial=True))
        if any(row == worker_status.STARTING for _, row in died.activity):
            self._failed_starts[process] += 1
        deaths = self._deaths_in_a_row[process]
        if self._failed_starts[process] >= _STRIKES or deaths >= _DEATHS_IN_A_ROW:
            raise StokerError(
                f"{text} It has died {deaths} times without finishing a batch.{words}"
            )

    def stuck_from_fork(self, processes: Iterable[int]) -> list[int]:
        """Those that have finished nothing, and wait on a lock that they must have inherited."""
        now, stuck = time.monotonic(), []
        for process in processes:
            if self._has_finished[process] or not self._pool.is_stuck_from_fork(process):
                self._locked_since.pop(process, None)
            elif now - self._locked_since.setdefault(process, now) >= _INHERITED_LOCK_SECONDS:
                stuck.append(process)
        return stuck

    def unstick(self, process: int, notices: Notices) -> None:
        """Report a worker from `stuck_from_fork`, which is about to be replaced."""
        self._times_stuck[process] += 1
        text = (
            f"A forked worker was stuck while {self.describe(self._pool.activity(process))}, on a "
            "lock or thread pool that it inherited from the process it was forked from"
        )
        stack = without_plumbing(self._pool.stack(process))
        if self._times_stuck[process] == 1:
            notices.once("inherited lock", f"{text}. It is replaced. {_OR_ITS_OWN}\n{stack}")
        elif way := self._pool.avoid_forking(process):
            fix = 'Pass multiprocessing_context="spawn" to skip this wait.'
            notices.once(way, f"{text}, and so was its replacement. Workers now start {way}. {fix}")

    def check_stalls(self, processes: Iterable[int], waited: float, notices: Notices) -> bool:
        """Count `waited` seconds against workers that have not moved; true if a sample stalls."""
        for process in processes:
            activity = self._pool.activity(process)
            before, seconds = self._unchanged.get(process, (None, 0.0))
            seconds = seconds + min(waited, _LONGEST_TICK) if activity == before else 0.0
            self._unchanged[process] = activity, seconds
            if seconds >= self._stall_seconds and self._reported.get(process) != activity:
                self._reported[process] = activity
                is_loading = any(row != worker_status.STARTING for _, row in activity)
                notices.report(
                    ("stall", is_loading),  # A slow start does not use up the warning.
                    f"The DataLoader has stalled: no progress for {seconds:.0f} s. It keeps "
                    "waiting; pass timeout= to get an error instead.\n" + self.account([process]),
                )
                return is_loading
        return False

    def account(self, processes: Iterable[int]) -> str:
        """What each of these workers is doing, with its stack."""
        lines = []
        for process in list(processes)[:4]:
            activity = self._pool.activity(process)
            started = activity or self._has_finished[process]
            doing = self.describe(activity) if started else "starting up"
            lines.append(f"Worker {process} ({self._pool.label(process)}) is {doing}.")
            lines.append(without_plumbing(self._pool.stack(process)))
        return "\n".join(filter(None, lines))


def _convict(dispatcher: EpochDispatcher, task: Task, row: int, verdict: str) -> None:
    if dispatcher.spec.is_stream:
        raise StokerError(f"{verdict}\nA stream cannot be read past that point.")
    if dispatcher.spec.skips_errors and row >= 0:
        dispatcher.scheduler.exclude(task, row)
    else:
        dispatcher.receive(Done(task.id, None, failure=failure_of(StokerError, verdict)), None)
