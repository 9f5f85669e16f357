"""Finding that two workers of a stream give the same items, before the loop gets any twice."""

import enum
from collections.abc import Sequence

from stoker._guards.repeats import STREAM_DIGESTS, are_same_items, are_varied, repeated_items_text

Hashes = Sequence[int | None]
# By source of a Mix: the hashes of a worker's first items so far, and whether that is all of them.
FirstItems = dict[int, tuple[Hashes, bool]]


class Verdict(enum.Enum):
    """Whether a worker's batch may be delivered."""

    FRESH = enum.auto()
    UNSURE = enum.auto()  # It has items of another worker's, as the shards of healthy data may.
    REPEATED = enum.auto()


class RepeatedItems:
    """One epoch's comparison of the items with which each worker begins."""

    def __init__(self) -> None:
        self.text = ""  # Of the error, once there is a repeat.
        self.source = 0  # That it is in.
        self._items: dict[int, FirstItems] = {}
        self._delivering: set[int] = set()
        self._cleared: set[tuple[int, int, int]] = set()  # A source, and two of its workers.
        self._verdicts: dict[int, Verdict] = {}  # They hold until there is more to go by.

    def add(self, worker: int, items: FirstItems) -> None:
        self._items[worker] = items
        self._verdicts.clear()

    def judge(self, worker: int, can_wait: bool) -> Verdict:
        """Call before each of the worker's batches. UNSURE asks for more items, if `can_wait`."""
        if worker not in self._verdicts:
            verdicts = [
                self._compare(source, worker, other, can_wait)
                for other in self._delivering - {worker}
                for source in self._items.get(worker, {}).keys() & self._items.get(other, {}).keys()
            ]
            verdict = max(verdicts, key=lambda one: one.value, default=Verdict.FRESH)
            if verdict is Verdict.UNSURE:
                return verdict
            if verdict is Verdict.FRESH and worker not in self._delivering:
                self._delivering.add(worker)
                self._verdicts.clear()
            self._verdicts[worker] = verdict
        return self._verdicts[worker]

    def _compare(self, source: int, worker: int, other: int, can_wait: bool) -> Verdict:
        pair = source, min(worker, other), max(worker, other)
        if pair in self._cleared:
            return Verdict.FRESH
        (mine, has_all), (theirs, other_has_all) = (self._items[w][source] for w in (worker, other))
        if not (has_all and other_has_all):
            if not (set(mine) & set(theirs)) - {None}:
                return Verdict.FRESH
            if can_wait and _may_be_varied(mine) and _may_be_varied(theirs):
                return Verdict.UNSURE
            mine, theirs = mine[: len(theirs)], theirs[: len(mine)]
        if not (are_varied(mine) and are_same_items(mine, theirs)):
            self._cleared.add(pair)
            return Verdict.FRESH
        self.text, self.source = repeated_items_text(worker, other), source
        return Verdict.REPEATED


def _may_be_varied(hashes: Hashes) -> bool:
    """Whether they would be, if all that are still to come were new."""
    return are_varied([*hashes, *range(STREAM_DIGESTS - len(hashes))])
