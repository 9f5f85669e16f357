"""Marking the last sample of each batch, so that a worker's replacement can be checked."""

from collections.abc import Callable
from typing import Any

from stoker._guards.content import hash_of
from stoker._rng import twisters
from stoker._sampling.throttle import Throttle


class SampleMarks:
    """One worker's latest mark. Where hashing is dear, some batches go without one."""

    def __init__(self) -> None:
        self._throttle = Throttle()
        self._aside = twisters.SetAside() if twisters.can_set_aside() else None
        self._draws: Any = None
        self._mark: tuple[int, int, Any] | None = None

    def note_draws(self) -> None:
        """Call ahead of a sample that is not seeded by its place."""
        self._draws = self._aside.state() if self._aside else ()

    def load_unseeded(self, get: Callable[[Any], Any], position: int, key: Any) -> Any:
        self.note_draws()
        return get(key)

    def note(self, row: int, sample: Any) -> None:
        if self._throttle.allows():
            self._mark = row, hash_of(sample)[0], self._draws
            self._throttle.taken()

    def take(self) -> tuple[int, int, Any] | None:
        mark, self._mark = self._mark, None
        return mark
