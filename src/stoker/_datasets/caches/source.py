"""The checks on a cache's dataset: whether a sample may be kept, and kept ones still hold."""

import os
import threading
from typing import Any

from stoker._datasets.fingerprint.attribute_watch import AttributeWatch, names_read
from stoker._datasets.fingerprint.code_digest import code_digest
from stoker._datasets.fingerprint.draw_watch import DrawWatch
from stoker._datasets.fingerprint.plain_data import PlainData
from stoker._datasets.fingerprint.probe import ProbeResult, still_gives
from stoker._datasets.fingerprint.sample_digest import sample_digest
from stoker._rng import reseeds

_MOST_SECOND_READS = 64


class SettingsWatch:
    """A watch for an attribute that gets other data than the stored samples were made from.

    One that the code reads may bear on any sample. For any other, the probed samples decide.
    """

    def __init__(self, dataset: Any, probed: ProbeResult, culprit: str = "") -> None:
        self._dataset, self._probed, self._culprit = dataset, probed, ""
        self._inherited = culprit  # A copy does not know the first values, so this one stays.
        self._attributes = AttributeWatch(dataset)
        self._first = [vars(owner).copy() for owner in self._attributes.owners]
        self._digests: dict[tuple[int, str], Any] = {}  # Of first values that were replaced.
        self._replaced: set[tuple[int, str]] = set()

    def culprit(self) -> str:
        """The attribute since whose change the samples are others, if there is one."""
        if not self._attributes.look_the_same():
            if names := self._attributes.changed() - self._probed.restless:
                same = still_gives(self._dataset, self._probed.digests)
                self._culprit = "" if same else self._culprit or min(names)
                self._compare(names)
            self._attributes.accept()
        if self._replaced and (others := {n for _, n in self._replaced} - self._probed.restless):
            return min(others)
        return self._culprit or self._inherited

    def _compare(self, names: frozenset[str]) -> None:
        read = names_read(self._dataset)
        for number, owner in enumerate(self._attributes.owners):
            for name in names:
                key, first = (number, name), self._first[number]
                if key not in self._digests:
                    if first.get(name) is vars(owner).get(name):
                        continue
                    value = first.pop(name, getattr(type(owner), name, None))
                    self._digests[key] = _digests_of(value)
                value = vars(owner).get(name, getattr(type(owner), name, None))
                # Data may be dropped to free its memory, once the cache is full.
                counts = name in read and value is not None
                is_other = counts and _digests_of(value) != self._digests[key]
                (self._replaced.add if is_other else self._replaced.discard)(key)

    def ignore_changes_by_reading(self) -> None:
        """Call after a read: what that changed is a counter or a memo, and not a setting."""
        if not self._attributes.look_the_same():
            self._probed.restless |= self._attributes.changed()

    def __reduce__(self) -> Any:
        return SettingsWatch, (self._dataset, self._probed, self.culprit())


def _digests_of(value: Any) -> Any:
    return PlainData([value]).digests, code_digest(value)  # In a list, every option counts.


class SourceReader:
    """One process's reader of the dataset, which watches the generators during each read."""

    def __init__(self, dataset: Any, self_seeded: frozenset[str]) -> None:
        self.pid = os.getpid()
        self._dataset = dataset
        self._generators = DrawWatch(dataset, self_seeded)
        self._main_thread, self._threaded = threading.main_thread().ident, False
        self._second_reads = 0

    def read(self, index: int, has_transform: bool) -> tuple[Any, bool]:
        """The sample, and whether it is random."""
        self._threaded |= threading.get_ident() != self._main_thread
        if self._threaded and (has_transform or self._second_reads >= _MOST_SECOND_READS):
            # Other threads draw all the time, so the generators would tell nothing.
            return self._dataset[index], False
        mark, before = reseeds.mark(), self._generators.states()
        sample = self._dataset[index]
        moved = self._generators.moved_since(before)
        if not (moved and self._threaded):
            return sample, bool(moved)
        if reseeds.any_since(mark):  # The loader began another batch.
            return sample, False
        # This thread may have drawn or another may have: only the values can tell.
        digest = sample_digest(sample)
        sample = self._dataset[index]
        is_random = sample_digest(sample) != digest
        self._second_reads = 0 if is_random else self._second_reads + 1
        return sample, is_random
