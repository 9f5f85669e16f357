"""The self-check of a reader that puts its results together from what the cache has kept."""

from typing import Any

from stoker._speedups.runtime import paths


class CachedPath(paths.FastPath):
    """Its first uses are not compared: each epoch's new workers would decode again for that."""

    def is_due(self) -> bool:
        self._uses += 1
        return not self._uses % paths.CHECKED_EVERY


def are_all_same(ours: Any, theirs: Any) -> bool:
    """Whether two tuples of arrays, tensors and plain values are equal."""
    return len(ours) == len(theirs) and all(map(paths.are_same, ours, theirs))
