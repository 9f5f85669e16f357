"""Sending a shuffle buffer's positions with every batch, at a cost that follows the batch.

In a worker's report, a large buffer is a `Reference` to an entry of the report's `BUFFERS`, which
holds only the slots that have changed. The trainer chains those, and applies them when it must.
"""

import contextlib
import itertools
import threading
from typing import Any, NamedTuple

import numpy as np

from stoker._util.patching import attribute_set

BUFFERS = "stoker buffers"
_SENT_WHOLE = 512  # Positions.
_LINK_BYTES = 256
_keys = itertools.count()
_reporting = threading.local()  # Its `journal` is of the report that this thread is making.


class Reference(NamedTuple):
    """What stands for a buffer in a report."""

    key: int


class Edits(NamedTuple):
    """A buffer's new length, and the positions that some of its slots now hold."""

    length: int
    slots: bytes
    positions: bytes


def noted_in(journal: "Journal | None") -> contextlib.AbstractContextManager[None]:
    """While this lasts, states that are taken refer to the journal's buffers."""
    return attribute_set(_reporting, "journal", journal)


class Journal:
    """The buffers of one report."""

    def __init__(self, last: "Journal | None" = None) -> None:
        """`last` is of the latest report, if the trainer got that."""
        self.buffers: dict[int, bytes | Edits] = {}
        self.known = set(last.buffers if last else ())


class SlotLog:
    """Which slots of one buffer have changed since it was last reported."""

    def __init__(self) -> None:
        self.slots: list[int] | None = None  # None if that is not known.
        self._key = next(_keys)

    def saved(self, positions: Any) -> bytes | Reference:
        """What stands for the array `positions` in a state."""
        journal = getattr(_reporting, "journal", None)
        if journal is None or len(positions) <= _SENT_WHOLE:
            return positions.tobytes()
        if self.slots is None or self._key not in journal.known:
            journal.buffers[self._key] = positions.tobytes()
        else:
            slots = np.array(self.slots, np.int64)
            slots = slots[slots < len(positions)]
            values = np.frombuffer(positions, np.int64)[slots]
            journal.buffers[self._key] = Edits(len(positions), slots.tobytes(), values.tobytes())
        self.slots = []
        return Reference(self._key)


class _Edited:
    """A buffer as an earlier one and the edits since. It never changes, so cursors can share it."""

    def __init__(self, earlier: "bytes | _Edited", edits: Edits) -> None:
        weight = earlier.weight if isinstance(earlier, _Edited) else 0
        if weight > 8 * edits.length:
            earlier, weight = bytes(earlier), 0
        self.earlier, self.edits = earlier, edits
        self.weight: int = weight + 2 * len(edits.slots) + _LINK_BYTES

    def __bytes__(self) -> bytes:
        chain: list[Edits] = []
        link: bytes | _Edited = self
        while isinstance(link, _Edited):
            chain.append(link.edits)
            link = link.earlier
        positions = np.frombuffer(link, np.int64).copy()
        for _, slots, values in reversed(chain):
            positions[np.frombuffer(slots, np.int64)] = np.frombuffer(values, np.int64)
        return positions[: self.edits.length].tobytes()

    def __reduce__(self) -> Any:
        return bytes, (bytes(self),)


def joined(earlier: dict[str, Any] | None, report: dict[str, Any]) -> dict[str, Any]:
    """A report whose buffers no longer need the one before it."""
    if BUFFERS not in report:
        return report
    known = (earlier or {}).get(BUFFERS, {})
    buffers = {
        key: _Edited(known[key], one) if isinstance(one, Edits) else one
        for key, one in report[BUFFERS].items()
    }
    return report | {BUFFERS: buffers}


def settled(report: dict[str, Any] | None) -> Any:
    """The plain state that a `joined` report stands for."""
    if report is None or BUFFERS not in report:
        return report

    def fill(value: Any) -> Any:
        if type(value) is Reference:
            return bytes(report[BUFFERS][value.key])
        if type(value) is dict:
            return {name: fill(item) for name, item in value.items() if name != BUFFERS}
        return list(map(fill, value)) if type(value) is list else value

    return fill(report)
