"""The one sleeping thread that looks at epochs under way, while the loop's own may be stuck.

It is ended before a fork, and the next batch restarts it.
"""

import atexit
import os
import threading
import weakref
from typing import Protocol

from stoker._util.interrupts import INTERRUPTS

_LONGEST_TICK = 1.0


class Watched(Protocol):
    """Something to look at a few times within `limit` seconds."""

    limit: float

    def look(self, waited: float) -> None: ...


def add(watch: Watched) -> None:
    _watches.add(watch)


def keep_running() -> None:
    if not _watchdogs:
        try:
            _Watchdog().start()
        except RuntimeError as error:  # Ctrl-C can make `start` release a lock that it has lost.
            if isinstance(error.__context__, INTERRUPTS):
                raise error.__context__ from None
            raise


def remove(watch: Watched) -> None:
    _watches.discard(watch)
    if not _watches:
        _stop()


class _Watchdog(threading.Thread):
    """The thread that looks at every watched loader in turn."""

    def __init__(self) -> None:
        super().__init__(name="stoker stalls", daemon=True)
        self.is_over = threading.Event()
        _watchdogs.append(self)

    def run(self) -> None:
        # Ticks are counted, not read off a clock, so that a suspended process has not stalled.
        while not self.is_over.wait(tick := _tick()):
            _look_at_all(tick)


def _look_at_all(waited: float) -> None:
    for watch in _all_watches():
        watch.look(waited)


def _all_watches() -> list[Watched]:
    try:
        return list(_watches)
    except RuntimeError:  # The loop has just begun an epoch.
        return []


def _tick() -> float:
    return max(0.01, min([_LONGEST_TICK, *(watch.limit / 4 for watch in _all_watches())]))


def _stop() -> None:
    while _watchdogs:
        watchdog = _watchdogs.pop()
        watchdog.is_over.set()
        if watchdog.is_alive() and watchdog is not threading.current_thread():
            watchdog.join(_LONGEST_TICK)


_watches: "weakref.WeakSet[Watched]" = weakref.WeakSet()
_watchdogs: list[_Watchdog] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop, after_in_child=_watches.clear)
atexit.register(_stop)  # Python aborts if it ends a thread that is inside torch's store.
