"""Whether the hooks save more time than they take, which on tiny samples they may not.

They change no result, so the two ways can simply be timed against each other.
"""

from collections.abc import Iterable

# Any other path saves calls, and not only work on pixels, so it pays however small the sample.
_MAY_NOT_PAY = frozenset({"deferred image", "jpeg", "resize", "to tensor"})
_LIGHT_SECONDS = 1e-3  # On a longer sample, the hooks' own cost hardly shows.
_FIRST_SECONDS, _LATER_SECONDS = 0.5, 10.0  # Of loading, ahead of a trial.
_TURN_SECONDS = 0.01
_LOSSES = 4  # The hooks must lose so many pairs of turns in a row.


class Payoff:
    """A choice for the next batch. A trial alternates short turns with and without the hooks."""

    def __init__(self) -> None:
        self.uses_hooks = True
        self._turn_seconds = _FIRST_SECONDS
        self._seconds, self._samples = 0.0, 0
        self._hooked_cost = 0.0  # Seconds a sample, in the trial's last turn with the hooks.
        self._losses = 0

    def add(self, seconds: float, samples: int) -> None:
        """Count a batch that was loaded as `uses_hooks` said."""
        self._seconds += seconds
        self._samples += samples
        cost = self._seconds / self._samples
        if not self.uses_hooks and seconds > _LIGHT_SECONDS * samples:
            self._begin(True, _LATER_SECONDS)
        elif self._seconds < self._turn_seconds:
            return
        elif cost > _LIGHT_SECONDS:
            self._begin(True, _LATER_SECONDS)
        elif self._turn_seconds != _TURN_SECONDS:
            self._losses = 0
            self._begin(True, _TURN_SECONDS)
        elif self.uses_hooks:
            self._hooked_cost = cost
            self._begin(False, _TURN_SECONDS)
        elif cost >= self._hooked_cost:
            self._begin(True, _LATER_SECONDS)
        else:
            self._losses += 1
            is_decided = self._losses == _LOSSES
            self._begin(not is_decided, _LATER_SECONDS if is_decided else _TURN_SECONDS)

    def on_taken(self, paths: Iterable[str]) -> None:
        """Put the trial off if its outcome is certain, since a turn without the hooks is slow."""
        if not _MAY_NOT_PAY.issuperset(paths):
            self._begin(True, _FIRST_SECONDS)

    def _begin(self, uses_hooks: bool, seconds: float) -> None:
        self.uses_hooks, self._turn_seconds = uses_hooks, seconds
        self._seconds, self._samples = 0.0, 0
