"""Finding that all workers of a stream give the same items, before the loop gets any twice."""

import enum
from typing import NamedTuple

from stoker._guards.repeats import STREAM_DIGESTS, are_same_items, are_varied

Hashes = list[int | None]


class FirstItems(NamedTuple):
    """What one worker's stream has begun with."""

    hashes: dict[int, Hashes]  # By source of a Mix.
    is_final: bool  # No more will be added.
    is_random: bool  # It picks them at random, so that two workers may agree by chance.
    has_ended: bool  # They are all that the stream has.

    def has_all(self, source: int) -> bool:
        return self.is_final or len(self.hashes.get(source, ())) == STREAM_DIGESTS


class Verdict(enum.IntEnum):
    """Whether a worker's batch may be delivered."""

    FRESH = 0
    UNSURE = 1  # It has items of another worker's, as the shards of healthy data may.
    REPEATED = 2


class RepeatedItems:
    """One epoch's comparison of the items with which each worker begins."""

    def __init__(self, workers: int, split_sources: set[int]) -> None:
        self.split_sources = split_sources  # Whose workers have differed, in any epoch.
        self.source = 0  # That is repeated, once one is.
        self._items = dict.fromkeys(range(workers), FirstItems({}, False, False, False))
        self._delivering: set[int] = set()
        self._verdicts: dict[int, Verdict] = {}  # They hold until there is more to go by.

    def add(self, worker: int, items: FirstItems) -> None:
        self._items[worker] = items
        self._verdicts.clear()
        for source in items.hashes.keys() - self.split_sources:
            final = [one for one in self._items.values() if one.has_all(source)]
            if any(_differ(final[0], other, source) for other in final[1:]):
                self.split_sources.add(source)

    def judge(self, worker: int, can_wait: bool) -> Verdict:
        """Call before each of the worker's batches. UNSURE asks for more items, if `can_wait`."""
        if worker not in self._verdicts:
            sources = self._items[worker].hashes.keys() - self.split_sources
            verdicts = (self._compare(source, worker, can_wait) for source in sources)
            if (verdict := max(verdicts, default=Verdict.FRESH)) is Verdict.UNSURE:
                return verdict
            if verdict is Verdict.FRESH and worker not in self._delivering:
                self._delivering.add(worker)
                self._verdicts.clear()
            self._verdicts[worker] = verdict
        return self._verdicts[worker]

    def _compare(self, source: int, worker: int, can_wait: bool) -> Verdict:
        hashes = {number: one.hashes.get(source, []) for number, one in self._items.items()}
        mine = set(hashes[worker]) - {None}
        if all(mine.isdisjoint(hashes[other]) for other in self._delivering - {worker}):
            return Verdict.FRESH
        if not all(map(_may_be_varied, hashes.values())):
            return Verdict.FRESH
        if not all(one.has_all(source) for one in self._items.values()):
            if can_wait:
                return Verdict.UNSURE
            count = min(len(one) for one in hashes.values() if one)
            hashes = {number: one[:count] for number, one in hashes.items() if one}
        is_chance = any(one.is_random and not one.has_ended for one in self._items.values())
        are_same = all(are_same_items(hashes[worker], other) for other in hashes.values())
        if is_chance or not (are_same and are_varied(hashes[worker])):
            return Verdict.FRESH
        self.source = source
        return Verdict.REPEATED


def _differ(one: FirstItems, other: FirstItems, source: int) -> bool:
    return not are_same_items(one.hashes.get(source, []), other.hashes.get(source, []))


def _may_be_varied(hashes: Hashes) -> bool:
    """Whether they would be, if all that are still to come were new."""
    return are_varied([*hashes, *range(STREAM_DIGESTS - len(hashes))])
