"""Taking a sampler's or a stream's own state after every batch, unless that is dear."""

import time

_DEAR_SECONDS = 0.002
_LONG_RUN_SECONDS = 0.02  # Spent on states in one epoch.
_PAUSE = 20  # Times the cost of one state, so that states take a twentieth of the time at most.


class Throttle:
    """A limit on the share of time that taking states may cost."""

    def __init__(self, dear_in_the_long_run: float = _DEAR_SECONDS) -> None:
        self._dear_in_the_long_run = dear_in_the_long_run
        self._started = self._last_cost = self._next = self._spent = 0.0

    def allows(self) -> bool:
        """Call `taken` after the state that this allows."""
        if self._next and time.monotonic() < self._next:
            return False
        self._started = time.thread_time()
        return True

    def taken(self) -> None:
        latest = time.thread_time() - self._started
        cost, self._last_cost = min(latest, self._last_cost), latest  # Once may be the collector.
        self._spent += cost
        dear = self._dear_in_the_long_run if self._spent > _LONG_RUN_SECONDS else _DEAR_SECONDS
        self._next = time.monotonic() + _PAUSE * cost if cost > dear else 0.0
