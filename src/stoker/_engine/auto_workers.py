"""The choice behind `num_workers="auto"`: a count for each epoch, from the epochs before it.

It is pure: it is told times, and touches no process and no clock.
"""

import math

from stoker._engine.stats import Rates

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
        self.loading_seconds = 0.0  # That workers have spent on the latest epoch.
        # Workers report their vitals now and then, so these cover only a part of that time.
        self.reported_seconds = 0.0
        self.blocked_seconds = 0.0  # Of those, neither computing nor waiting for a core.
        self._seconds: dict[int, float] = {}  # A sample, with the training step.
        self._count: int | None = None  # Of the latest epoch.
        self._epochs = 0

    def choose(self, usual: int, last: Rates, may_use_none: bool) -> int:
        """`usual` suits the cores. `last` is the latest epoch."""
        loading, count = self.loading_seconds, self._count
        blocked_share = self.blocked_seconds / max(self.reported_seconds, 1e-9)
        self.loading_seconds = self.reported_seconds = self.blocked_seconds = 0.0
        if count is None:
            count = usual
        elif last.batches >= _LEAST_BATCHES and last.samples:
            self._seconds[count] = last.elapsed_seconds / last.samples
            self._epochs += 1
            trial = _trial(usual, last, loading, blocked_share) if count else None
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
