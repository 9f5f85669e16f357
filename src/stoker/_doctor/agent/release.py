"""Times the freeing of large batches from torch's workers.

Unmapping their shared memory can take as long as waiting for them. It happens wherever the loop
drops the batch, and so would pass for a part of the training step.
"""

import functools
import sys
import weakref
from time import monotonic
from typing import Any

from stoker._doctor.agent import state
from stoker._doctor.agent.steps import tensors_in

LARGE_BATCH = 16_000_000

_ALWAYS_TIMED = 8
_THEN_ONE_IN = 16
_MOST_FOLLOWED = 64


class ReleaseTimer:
    """A timer of the freeing of one loader's batches."""

    def __init__(self) -> None:
        self.seconds = 0.0  # Not yet charged to the loader.
        self._followed: dict[int, weakref.ref[Any]] = {}
        self._freed = 0
        self._usual = 0.0

    def follow(self, batch: Any) -> None:
        if (tensors := tensors_in(batch)) and len(self._followed) < _MOST_FOLLOWED:
            largest = max(tensors, key=lambda one: one.numel() * one.element_size())
            freeing = functools.partial(self._freeing, id(largest))
            self._followed[id(largest)] = weakref.ref(largest, freeing)

    def _freeing(self, identity: int, _: object) -> None:
        """Time one freeing. This runs just before it, and the trace function just after."""
        self._followed.pop(identity, None)
        agent, frame = state.current, sys._getframe().f_back
        if not (agent and agent.loop and frame) or agent.calling.loader or sys.gettrace():
            return
        self._freed += 1
        if self._freed > _ALWAYS_TIMED and self._freed % _THEN_ONE_IN:
            self.seconds += self._usual
            return
        frames, started = [frame], monotonic()

        def freed(*_: object) -> None:
            seconds = monotonic() - started
            sys.settrace(None)
            while frames:
                traced = frames.pop()
                traced.f_trace, traced.f_trace_opcodes = None, False
                self.seconds += seconds
                self._usual += (seconds - self._usual) / min(self._freed, _ALWAYS_TIMED)

        frame.f_trace, frame.f_trace_opcodes = freed, True  # type: ignore[assignment]
        sys.settrace(freed)
