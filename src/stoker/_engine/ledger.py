"""All that a loader remembers from one epoch to the next."""

import os
import time
import weakref
from collections.abc import Hashable
from typing import Any

from stoker._engine.guards import Guards
from stoker._engine.notices import Notices
from stoker._engine.stats import Stats
from stoker._order.continuation import Continuation
from stoker._order.passes import PassLog
from stoker._order.position import Position


class Ledger:
    def __init__(self, owner: int = 0) -> None:
        self.owner = owner, os.getpid()
        self.stats = Stats()
        self.waiting_since: float | None = None
        self.notices = Notices()
        self.guards = Guards(self.notices)
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_begun = False  # Whether `iter()` was ever called.
        self.position: Position | None = None
        self.log: PassLog | None = None
        self.loaded_state: dict[str, Any] | None = None  # Takes effect at the next `iter()`.
        self.continuation = Continuation({})
        self.is_reseeded = False  # The script seeds the generator alike before every epoch.
        self.split_bytes: int | None = None  # The size of last epoch's batches, if they were split.
        self.reserve = 0  # Further split batches that it took to keep the workers busy.
        self.skipped_before: set[Hashable] = set()
        self.warmth: dict[str, Any] = {}  # By back end: what makes the next epoch start fast.
        weakref.finalize(self, _close_all, self.warmth, os.getpid()).atexit = False

    def waited(self) -> float:
        """Seconds inside `next()`, with the call that is under way."""
        now = time.perf_counter()
        return self.stats.wait_seconds + now - (self.waiting_since or now)

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        _close_all(self.warmth, self.owner[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a loader starts with nothing remembered.


def _close_all(warmth: dict[str, Any], pid: int) -> None:
    while warmth and pid == os.getpid():
        warmth.popitem()[1].close()


def ledger_of(owner: object) -> Ledger:
    """Made on first use, and not through `__setattr__`, whose calls Lightning replays."""
    ledger = vars(owner).get("_ledger")
    if ledger is None or ledger.owner != (id(owner), os.getpid()):
        inherited, ledger = ledger, Ledger(id(owner))
        if inherited is not None and inherited.owner[0] == id(owner):
            ledger.loaded_state = inherited.loaded_state  # Loaded before the ranks were forked.
            ledger.continuation = inherited.continuation
        vars(owner)["_ledger"] = ledger
    return ledger
