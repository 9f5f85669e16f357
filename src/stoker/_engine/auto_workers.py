"""The choice behind `num_workers="auto"`: a count for each epoch, from the epochs before it.

It is pure: it is told times, and touches no process and no clock.
"""

import copy
import math

from stoker._engine.stats import Rates, WorkerTime

_LEAST_BATCHES = 8  # A shorter pass says little.
# No workers are tried if their time was at most so many times the loop's wait. That time includes
# sending batches and copying the parent's pages, which is much of it where batches are quick.
_WORTH_A_TRIAL, _WORTH_A_TRIAL_IF_QUICK, _QUICK_SECONDS = 1.5, 3.0, 0.008
_NOTABLE_WAIT, _NOTABLY_BLOCKED = 0.1, 0.3
_MOST_WORKERS = 32
_REPEATED_AT = (4, 16, 64, 256)  # Epochs that measure the usual count again. The first was cold.


class AutoWorkers:
    """What a loader's epochs have cost with each count of workers."""

    def __init__(self) -> None:
        self._time_before = WorkerTime()  # As the latest epoch began.
        self._seconds: dict[int, float] = {}  # A sample, with the training step.
        self._count: int | None = None  # Of the latest epoch.
        self._epochs = 0

    def choose(self, usual: int, last: Rates, total: WorkerTime, may_use_none: bool) -> int:
        """`usual` suits the cores. `last` is the latest epoch, and `total` covers all."""
        spent, self._time_before = total.since(self._time_before), copy.copy(total)
        count = self._count
        if count is None:
            count = usual
        elif last.batches >= _LEAST_BATCHES and last.samples:
            self._seconds[count] = last.elapsed_seconds / last.samples
            self._epochs += 1
            trial = _trial(usual, last, spent.loading, spent.blocked_share) if count else None
            if trial is not None and trial not in self._seconds and (trial or may_use_none):
                count = trial
            elif self._epochs in _REPEATED_AT:
                count = usual
            else:
                count = min(self._seconds, key=self._seconds.__getitem__)
        self._count = count if count or may_use_none else usual
        return self._count

    def forget(self) -> None:
        """The next epoch is not one to choose for."""
        self._count = None


def _trial(usual: int, last: Rates, loading_seconds: float, blocked_share: float) -> int | None:
    if last.wait_share > _NOTABLE_WAIT and blocked_share > _NOTABLY_BLOCKED:
        fills_the_cores = usual / max(1e-3, 1 - blocked_share)
        return max(usual, min(_MOST_WORKERS, 1 << math.ceil(math.log2(fills_the_cores))))
    is_quick = loading_seconds < _QUICK_SECONDS * last.batches
    limit = _WORTH_A_TRIAL_IF_QUICK if is_quick else _WORTH_A_TRIAL
    return 0 if loading_seconds < limit * last.wait_seconds else None
