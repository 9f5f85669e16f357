"""A worker's watch on itself: its private growth, and the time that it spends blocked."""

import os
import time

from stoker._protocol.messages import Retiring, Vitals
from stoker._system import host
from stoker._system.memory import PrivateGrowth, anonymous_bytes, release_free_heap

_REPORT_SECONDS = 0.25
_REPORT_BYTES = 8 << 20
_LEAST_LEAK = 48 << 20  # Below this, a new worker would soon be just as large.
_LEAST_LEAK_WHEN_FULL = 128 << 20


def seconds_not_blocked() -> float:
    """Computing, here or in a finished subprocess, or waiting for a core."""
    times = os.times()
    seconds = time.process_time() + times.children_user + times.children_system
    try:
        with open("/proc/self/schedstat", "rb", buffering=0) as file:
            return seconds + int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError):
        return seconds


def _host_is_nearly_full() -> bool:
    return host.available_memory() < max(host.memory_limit() // 10, 200 << 20)


class VitalsWatch:
    """The source of a worker's `Vitals` and `Retiring` reports."""

    def __init__(self) -> None:
        self.allowance: int | None = None
        self.growth = PrivateGrowth()
        self._settled: int | None = None  # Growth once the first batch was done.
        self._reported_growth = 0
        self._busy = 0.0
        self._not_blocked = seconds_not_blocked()
        self._next_pressure_check = 0

    def after_task(self, seconds: float, may_retire: bool) -> Vitals | Retiring | None:
        self._busy += seconds
        growth = self.growth.bytes()
        if self._is_too_large(growth):
            before = anonymous_bytes()
            release_free_heap()
            growth -= before - anonymous_bytes()
            leaked = 0 if self._settled is None else growth - self._settled
            if may_retire and leaked > _LEAST_LEAK and (growth > (self.allowance or 0)):
                return Retiring(growth)
        if self._settled is None:
            self._settled = growth
        if self._busy < _REPORT_SECONDS and abs(growth - self._reported_growth) < _REPORT_BYTES:
            return None
        earlier, self._not_blocked = self._not_blocked, seconds_not_blocked()
        vitals = Vitals(growth, self._busy, max(0.0, self._busy - (self._not_blocked - earlier)))
        self._busy, self._reported_growth = 0.0, growth
        return vitals

    def _is_too_large(self, growth: int) -> bool:
        if self.allowance is not None:
            return growth > max(self.allowance, _LEAST_LEAK)
        if growth < max(self._next_pressure_check, (self._settled or 0) + _LEAST_LEAK_WHEN_FULL):
            return False
        self._next_pressure_check = growth + _REPORT_BYTES
        return _host_is_nearly_full()
