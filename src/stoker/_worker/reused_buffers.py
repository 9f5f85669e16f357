"""Keeping a batch's samples intact until they are collated, where a dataset reuses a buffer."""

import copy
import time
from collections.abc import Callable
from typing import Any

from stoker._guards.content import hash_of
from stoker._guards.repeats import digest
from stoker._inspect.objects import attributes, is_a, is_library
from stoker._protocol.messages import WorkerSpec
from stoker._transport.layout import snapshot, weigh
from stoker._util.errors import StokerError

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
        self._is_reused = False
        self._next_check = 0.0
        self.begin()

    def begin(self) -> None:
        """Call before a batch. `wants_all` then says whether `see` needs more than its first."""
        self.wants_all = self._repairs and (self._is_reused or self._batches < _BATCHES_COPIED)
        self._first: tuple[int | None] | None = None
        self._copies: list[tuple[Any, Any, int]] = []  # A sample, its copy, and its hash.
        self._nbytes = 0

    def see(self, sample: Any) -> None:
        """Call with a sample as soon as it is loaded."""
        if self._first is None:
            is_due = self.wants_all or time.monotonic() > self._next_check
            self._first = (digest(sample) if is_due else None,)
        if not self.wants_all:
            return
        self._nbytes += weigh(sample)
        if self._nbytes > _MOST_BYTES and not self._has_seen_reuse():
            self.wants_all = False
        else:
            self._copies.append(
                (sample, _copy(sample), 0 if self._is_reused else hash_of(sample)[0])
            )

    def _has_seen_reuse(self) -> bool:
        changed = (hash_of(sample)[0] != before for sample, _, before in self._copies)
        self._is_reused = self._is_reused or any(changed)
        return self._is_reused

    def intact(self, samples: list[Any]) -> list[Any]:
        """The batch's samples as they were when each was loaded."""
        if self._copies and self._has_seen_reuse():
            samples[: len(self._copies)] = [one for _, one, _ in self._copies]
        before = self._first and self._first[0]
        self._batches += len(samples) > 1
        if before is not None and len(samples) > 1:
            self._next_check = time.monotonic() + _PAUSE_SECONDS
            if digest(samples[0]) not in (before, None):
                self._is_reused = True
                if self._repairs:
                    raise StokerError(self._text)
                self._tell("reuse", self._text)
        self.begin()
        return samples


def _copy(value: Any, depth: int = 4) -> Any:
    """As `snapshot`, and also of what only a custom collate accepts."""
    kind = type(value)
    if depth and kind in (list, tuple):
        return kind(_copy(item, depth - 1) for item in value)
    if depth and kind is dict:
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    if kind is bytearray or (is_a(value, "PIL.Image", "Image") and not getattr(value, "tile", 0)):
        return value.copy()
    copied = snapshot(value)
    if copied is value and depth and attributes(value) and not is_library(kind.__module__):
        copied = object.__new__(kind) if kind.__new__ is object.__new__ else copy.copy(value)
        attributes(copied).update(_copy(attributes(value), depth - 1))
    return copied
