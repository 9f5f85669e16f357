"""A check of whether reading a sample draws random numbers."""

from typing import Any

from stoker._datasets.fingerprint.definitions import reachable
from stoker._rng import generators
from stoker._rng.twisters import mark_reader


class DrawWatch:
    """A watch on the global generators, and on those that a dataset holds or names."""

    def __init__(self, dataset: Any, ignored: frozenset[str] = frozenset()) -> None:
        found = list(generators.GLOBAL_INSTANCES.items())
        for value in reachable(dataset):
            if generators.is_private(value) and not generators.is_global(value):
                found.append((f"its own {type(value).__name__}", value))
        self._names = [name for name, _ in found if name not in ignored]
        self._readers = [mark_reader(one) for name, one in found if name not in ignored]

    def states(self) -> list[Any]:
        return [read() for read in self._readers]

    def moved_since(self, before: list[Any]) -> frozenset[str]:
        now = self.states()
        if now == before:
            return frozenset()
        return frozenset(n for n, a, b in zip(self._names, now, before, strict=True) if a != b)


def drawing(names: frozenset[str]) -> str:
    """The finding, as the end of a sentence that begins with the dataset's name."""
    return f"draws random numbers (from {' and '.join(sorted(names))})"
