"""Tells a loop that waits for slow work from one that waits for nothing."""

from collections import defaultdict
from typing import Any

import psutil

from stoker._doctor.processes import Traced, cpu_seconds
from stoker._doctor.run import Message, Run, Stall
from stoker._launch.process import is_alive
from stoker._system.stacks import waits_on_own_lock

HANG_SECONDS = 30.0  # With no progress for this long, the run is ended.

_NOTICED = 0.75
_STUCK = 3.0  # If the run ends during a stall, a shorter one may just be a slow sample.
_UNTIL_ENDED = 2.0  # stoker replaces a worker that waits on a lock before it counts as stuck.
_SIGNALLED = 5.0
_MEMORABLE = 8.0
_MOST_STALLS = 8


class StallWatch:
    """Follows the waits of one training process."""

    def __init__(self, run: Run, rank: Traced) -> None:
        self._run, self._rank = run, rank
        self._progress: Any = None
        self._since = self._cpu = 0.0
        self._stall: Stall | None = None
        self._involved: list[Traced] = []
        self._signalled = self._spinning = False
        self._longest: defaultdict[int, float] = defaultdict(float)  # Of waits that came to an end.

    @property
    def is_stuck(self) -> bool:
        return self._has_lasted(_STUCK)

    @property
    def is_undecided(self) -> bool:
        return self._stall is not None and not self.is_stuck

    @property
    def is_hung(self) -> bool:
        if not (self._stall and self.is_stuck):
            return False
        lost = "lost_batch" in self._run.loaders[self._stall.loader].notes
        limit = max(HANG_SECONDS, self._run.ranks[self._rank.rank].seconds / 10)
        return lost or self._stall.seconds >= limit * (2 if self._spinning else 1)

    def look(self, now: float, workers: list[Traced], unborn: list[psutil.Process]) -> None:
        """`unborn` are the descendants that have not reported, as a worker that is importing."""
        rank, waiting = self._rank, self._rank.activity
        if self._ended_with_its_worker():
            self._record("ended")
        if not waiting or not waiting.wait_since or waiting.wait_loader not in self._run.loaders:
            self._passed()
            return
        self._involved = [rank, *(one for one in workers if waiting.wait_loader in one.loaders)]
        working = [(one.activity, one) for one in self._involved if one.activity]
        working = [pair for pair in working if pair[0].work_since]
        activity, stuck = min(working, key=lambda pair: pair[0].work_since, default=(None, rank))
        # A sample that is still reading is on its way, and so is a start that is still computing.
        if activity:
            progress: Any = stuck.pid, activity.work_since, activity.work, stuck.bytes_read() >> 16
        else:
            others = unborn if waiting.wait_is_start else []
            progress = int(sum(map(cpu_seconds, [rank.handle, *others])) * 2), len(workers)
        if (waiting.wait_since, progress) != self._progress:
            self._passed()
            self._progress, self._since = (waiting.wait_since, progress), now
            self._cpu = cpu_seconds(stuck.handle)
        seconds = now - self._since
        if seconds < _NOTICED:
            return
        work, sample = (activity.work, activity.sample) if activity else ("", None)
        self._stall = self._stall or Stall(waiting.wait_loader, rank.rank, stuck.pid, work, sample)
        self._stall.seconds = seconds
        self._spinning = cpu_seconds(stuck.handle) - self._cpu > seconds / 4
        if stuck is not rank and stuck.stack_time < self._since and waits_on_own_lock(stuck.pid):
            stuck.ask_for_stack()  # Before it is replaced. It has no sleep for a signal to cut.
        if seconds > _SIGNALLED and not self._signalled:
            self._signalled = True
            if stuck.stack_time < self._since:  # Its own thread cannot get the GIL to dump it.
                stuck.ask_for_stack()
            if stuck is not rank:
                rank.ask_for_stack()

    def raised(self, message: Message) -> None:
        """The wait ended in an exception."""
        if self._stall and message["timed_out"]:
            self._record("timed out")
        elif message["interrupted"]:
            self.end([])

    def end(self, others: list[Traced]) -> None:
        """The process, or the run, ends here."""
        if self.is_stuck:
            self._involved += [one for one in others if one not in self._involved]
            self._record("stuck")
        self._stall = None

    def _has_lasted(self, seconds: float) -> bool:
        """That long, and far longer than any wait that came to an end."""
        stall = self._stall
        return bool(stall and stall.seconds >= max(seconds, 3 * self._longest[stall.loader]))

    def _ended_with_its_worker(self) -> bool:
        stall, waiting = self._stall, self._rank.activity
        if not stall or not self._has_lasted(_UNTIL_ENDED):
            return False
        if not waiting or waiting.wait_since != self._progress[0]:
            return False  # The batch came, or the loop has left.
        return any(one.pid == stall.pid and not is_alive(one.handle) for one in self._involved)

    def _passed(self) -> None:
        stall = self._stall
        if stall:
            warm_up = not self._run.loaders[stall.loader].ranks[stall.rank].loop["wait"]
            if stall.seconds >= _MEMORABLE and self.is_stuck and not warm_up:
                self._record("passed")
            self._longest[stall.loader] = max(self._longest[stall.loader], stall.seconds)
        self._stall, self._progress, self._signalled = None, None, False

    def _record(self, outcome: str) -> None:
        stall, self._stall = self._stall, None
        assert stall
        stall.outcome = outcome
        for one in self._involved:
            if one.stack_time >= self._since - _STUCK or (one.stack and one.pid == stall.pid):
                stall.stacks[one.name] = one.stack
                stall.stack = one.stack if one.pid == stall.pid else stall.stack
        stalls = [*self._run.stalls, stall]
        stalls.sort(key=lambda one: (one.went_on, -one.seconds))
        self._run.stalls = stalls[:_MOST_STALLS]
