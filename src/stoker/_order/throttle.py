"""Taking a sampler's or a stream's own state after every batch, unless that is dear."""

import time

_DEAR_SECONDS = 0.002
_PAUSE = 20  # Times the cost of one state, so that states take a twentieth of the time at most.


class Throttle:
    def __init__(self) -> None:
        self._started = self._last_cost = self._next = 0.0

    def allows(self) -> bool:
        """Call `taken` after the state that this allows."""
        if self._next and time.monotonic() < self._next:
            return False
        self._started = time.thread_time()
        return True

    def taken(self) -> None:
        latest = time.thread_time() - self._started
        cost, self._last_cost = min(latest, self._last_cost), latest  # Once may be the collector.
        self._next = time.monotonic() + _PAUSE * cost if cost > _DEAR_SECONDS else 0.0
