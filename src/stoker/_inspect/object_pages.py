"""An estimate of the memory that a forked worker copies by merely reading a dataset's objects."""

import collections
from collections.abc import Mapping
from typing import Any

from stoker._inspect.footprint import payload
from stoker._inspect.objects import attributes, is_a, package_of
from stoker._inspect.walk import ANY, walk

_PAGE = 4096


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
    distinct = {id(one): _with_contents(one) for one in picked}
    return sum(distinct.values()) * array.size // len(picked)


def _with_contents(cell: Any) -> int:
    nodes = walk({"cell": cell}, budget=64, share=8, atoms=True)
    sizes = (
        weight * min(payload(value)[1], _PAGE)
        for _, value, weight in nodes
        if not (type(value) is int and -5 <= value <= 256)  # Python has only one of each of these.
    )
    return int(sum(sizes))
