"""What a loader leaves with its `Stream`, `Buckets` or `Mix`, for a new loader to go on from."""

import weakref
from typing import Any

from stoker._checkpoint.position import Position


class Handover:
    """One pass. It must not refer to the object that it is left with, which would then stay."""

    def __init__(self, position: Position, notes: Any) -> None:
        self.notes, self._live, self._kept = notes, weakref.ref(position), position.detached()

    def position(self) -> Position:
        live = self._live()
        return self._kept if live is None else live


handovers: "weakref.WeakKeyDictionary[Any, Handover]" = weakref.WeakKeyDictionary()
