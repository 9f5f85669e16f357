"""The bytes that loaders may hold in batches in flight and in their workers' growth."""

import os
import time

from stoker._system import host
from stoker._util.sizes import parse_bytes

_AUTO_SHARE = 0.5  # Of the memory that is free; the rest is left to the model and the page cache.
_REVIEW_SECONDS = 5


class Budget:
    """A limit, and what each account is charged against it."""

    def __init__(self, limit: int, automatic: bool = False) -> None:
        self.limit = limit
        self.automatic = automatic
        self.used = 0

    def room(self) -> int:
        return self.limit - self.used


class Account:
    """One user's part of a budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.charged = 0

    def charge(self, nbytes: int) -> None:
        self.budget.used += nbytes - self.charged
        self.charged = nbytes


_automatic: dict[int, tuple[Budget, float]] = {}


def budget_for(memory: int | str) -> Budget:
    """All "auto" loaders of a process get the same budget, sized anew as epochs start."""
    if memory != "auto":
        return Budget(parse_bytes(memory))
    budget, reviewed = _automatic.get(os.getpid(), (Budget(0, automatic=True), None))
    if reviewed is None or time.monotonic() - reviewed > _REVIEW_SECONDS:
        free = min(host.available_memory() + budget.used, host.memory_limit())
        budget.limit = int(_AUTO_SHARE * free / host.ranks_on_host())
        _automatic[os.getpid()] = budget, time.monotonic()
    return budget
