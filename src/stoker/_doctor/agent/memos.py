"""Notices a cache of the dataset's own that fills in a worker."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from stoker._doctor.agent import lines
from stoker._doctor.agent.places import Place, definition
from stoker._inspect.walk import ANY, walk

_LRU_CACHE = type(functools.lru_cache(len))
_LEAST_ENTRIES = 16


class MemoWatch:
    """The sizes of the dataset's dicts and `lru_cache`s, against those at a worker's start."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        nodes = (node for node in walk(roots, budget=100, share=3) if ANY not in node.path)
        kinds = [node for node in nodes if issubclass(type(node.value), dict | _LRU_CACHE)]
        self._watched = [(node, _size(node.value)) for node in kinds[:32]]
        self._place: Callable[[int], Place | None] = functools.cache(self._find_place)

    def _find_place(self, number: int) -> Place | None:
        node = self._watched[number][0]
        if type(node.value) is _LRU_CACHE:
            return definition(node.value.__wrapped__)
        return lines.lookup_in(self._roots, lines.last_name(node.path))

    def filled(self, loads: int) -> dict[str, Any] | None:
        """One that gains about an entry for each sample."""
        for number, (node, before) in enumerate(self._watched):
            gained = _size(node.value) - before
            if gained >= max(_LEAST_ENTRIES, loads / 2) and (place := self._place(number)):
                return {"path": node.name, "entries": gained, "place": place}
        return None


def _size(value: Any) -> int:
    return value.cache_info().currsize if type(value) is _LRU_CACHE else dict.__len__(value)
