"""Keeping a batch's samples intact until they are collated, where a dataset reuses a buffer."""

import time
from collections.abc import Callable
from typing import Any

from stoker._protocol.messages import WorkerSpec
from stoker._transport.layout import weigh
from stoker._util.errors import StokerError
from stoker._worker.sample_copy import SampleCopy

_BATCHES_COPIED = 2
_MOST_BYTES = 256 << 20  # That are copied in a batch before any reuse has shown.
_PAUSE_SECONDS = 0.002  # Between two checks, which quicker batches would notice.
_REUSED = (
    "A sample changed while the rest of its batch was loading: {name} reuses the same buffer "
    "for several samples, so the collate function sees them overwritten. Return a new object, "
    "or a .clone() or .copy(), for each sample."
)


class ReusedBuffers:
    """It copies each sample of the first batches, and of all batches if one of those has changed.

    Otherwise it goes on checking first samples, and raises if a reuse begins only later.
    """

    def __init__(self, spec: WorkerSpec, tell: Callable[[str, Any], None]) -> None:
        self._text = _REUSED.format(name=type(spec.dataset).__name__)
        self._repairs, self._tell = spec.repairs, tell
        self._batches = 0
        self._is_reused = self._is_told = False
        self._next_check = 0.0
        self.begin()

    def begin(self) -> None:
        """Call before a batch. `wants_all` then says whether `see` needs more than its first."""
        self.wants_all = self._copies_all()
        self._first: SampleCopy | None = None
        self._copies: list[SampleCopy] = []
        self._nbytes = 0

    def _copies_all(self) -> bool:
        return self._repairs and (self._is_reused or self._batches < _BATCHES_COPIED)

    def is_resting(self) -> bool:
        """Whether the next batch needs no call here at all."""
        return not self._copies_all() and time.monotonic() <= self._next_check

    def see(self, sample: Any) -> None:
        """Call with a sample as soon as it is loaded."""
        if self.wants_all:
            self._nbytes += weigh(sample)
            self.wants_all = (
                self._nbytes < _MOST_BYTES or len(self._copies) < 2 or self._has_reuse()
            )
            self._copies += [SampleCopy(sample)] if self.wants_all else []
        elif (now := time.monotonic()) > self._next_check:
            self._next_check = now + _PAUSE_SECONDS
            self._first = SampleCopy(sample, only_to_check=True)

    def _has_reuse(self) -> bool:
        self._is_reused = self._is_reused or not all(one.is_intact() for one in self._copies)
        return self._is_reused

    def intact(self, samples: list[Any], keys: Any = None) -> list[Any]:
        """The batch's samples as they were when each was loaded."""
        if self._copies and self._has_reuse():
            if not self._is_told:
                self._is_told = True
                self._tell("repaired", "samples shared a buffer")
            samples[: len(self._copies)] = [one.restored() for one in self._copies]
        self._batches += len(samples) > 1
        first = self._first
        self.begin()
        if first is not None and not first.is_intact():
            self._is_reused = True
            if not self._repairs:
                self._tell("reuse", self._text)
            elif not _is_drawn_twice(samples, keys):
                raise StokerError(self._text)
        return samples


def _is_drawn_twice(samples: list[Any], keys: Any) -> bool:
    """Whether the first sample is a row of the dataset that has come again, and no buffer."""
    if type(keys) is list and type(keys[0]) is int and keys.count(keys[0]) > 1:
        return True
    return 1 < sum(sample is samples[0] for sample in samples) <= len(samples) // 2
