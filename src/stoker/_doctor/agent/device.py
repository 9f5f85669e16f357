"""Measures for how much of a wait the CUDA device had nothing to do."""

import sys
from collections import deque
from typing import Any

from stoker._doctor.trace import Tally

_MOST_PENDING = 64


class DeviceIdleTimer:
    """A pair of events around each wait. Nothing is synchronised.

    The first event completes when the device runs out of queued work, and the second no earlier
    than the wait's end. So the time between them is the part of the wait that it was idle for.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[Any, Any, float]] = deque(maxlen=_MOST_PENDING)

    def mark(self) -> Any:
        """None unless the script itself has started CUDA."""
        cuda = sys.modules["torch"].cuda
        if not cuda.is_initialized() or cuda.is_current_stream_capturing():
            return None
        (event := cuda.Event(enable_timing=True)).record()
        return event

    def add(self, first: Any, waited: float, totals: Tally) -> None:
        if (second := self.mark()) is not None:
            self._pending.append((first, second, waited))
        while self._pending and self._pending[0][1].query():
            first, second, waited = self._pending.popleft()
            idle = min(waited, first.elapsed_time(second) / 1000)
            totals.add({"device_wait": waited, "device_idle": idle})
