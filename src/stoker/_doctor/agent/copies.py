"""Sees a forked worker copy its parent's pages, and finds the objects that are on them."""

import functools
from collections.abc import Mapping
from typing import Any

from stoker._doctor.agent.lines import last_name, use
from stoker._doctor.agent.places import Place
from stoker._system.memory import PrivateGrowth, anonymous_bytes
from stoker._util.sizes import MB

_NOTABLE = 30 * MB


class CopyOnWriteMeter:
    """Counting copied pages is dear, and is done only where there are many objects to copy."""

    def __init__(self, roots: Mapping[str, Any], path: str, object_bytes: int) -> None:
        self._roots, self._path, self._object_bytes = roots, path, object_bytes
        self._private = PrivateGrowth(rest_ratio=50) if object_bytes > _NOTABLE else None
        self._at_start = anonymous_bytes()

    @functools.cached_property
    def _place(self) -> Place | None:
        return use(self._roots, last_name([self._path]))

    def report(self) -> dict[str, Any]:
        allocated = max(0, anonymous_bytes() - self._at_start)
        private = self._private.bytes() if self._private else allocated
        if private - allocated < _NOTABLE:
            return {"memory": private}
        copies = {"copied": private - allocated, "objects": self._object_bytes}
        return {"memory": private, "copies": copies | {"path": self._path, "place": self._place}}
