"""Sees a forked worker copy its parent's pages, and finds the objects that are on them."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from stoker._doctor.agent.lines import last_name, use
from stoker._doctor.agent.places import Place
from stoker._doctor.agent.state import careful
from stoker._inspect.footprint import payload
from stoker._inspect.objects import attributes, is_a, package_of
from stoker._inspect.walk import ANY, walk
from stoker._system.memory import PrivateGrowth, anonymous_bytes
from stoker._util.sizes import MB

_NOTABLE = 30 * MB
_PAGE = 4096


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


@careful
def object_pages(roots: Mapping[str, Any]) -> tuple[str, int]:
    """Return the container with the most bytes that reading writes to, and those of all.

    Reading an object writes its reference count. The buffer of an array is not written.
    """
    sizes: collections.Counter[str] = collections.Counter()
    for path, value, weight in walk(roots, budget=5000, share=64, atoms=True):
        if boxed := sum(map(_boxed_bytes, _arrays(value))):
            sizes["".join(path[: path.index(ANY)] if ANY in path else path)] += int(weight * boxed)
        if ANY in path and weight > 1:
            plain = type(value).__module__ == "builtins"
            sizes["".join(path[: path.index(ANY)])] += int(
                weight * min(payload(value)[1], _PAGE if plain else 500)
            )
    return max(sizes, key=sizes.__getitem__, default="dataset"), sum(sizes.values())


def _arrays(value: Any) -> list[Any]:
    if package_of(type(value)) == "pandas" and "_mgr" in attributes(value):
        return [getattr(block.values, "_ndarray", block.values) for block in value._mgr.blocks]
    return [value]


def _boxed_bytes(array: Any) -> int:
    """Estimate the objects that an array of dtype object points to."""
    if not is_a(array, "numpy", "ndarray") or array.dtype.kind != "O" or not array.size:
        return 0
    picked = array.flat[:: array.size // 64 | 1]
    distinct = {id(one): min(payload(one)[1], _PAGE) for one in picked}
    return sum(distinct.values()) * array.size // len(picked)
