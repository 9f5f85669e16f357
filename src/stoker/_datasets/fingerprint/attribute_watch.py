"""A check of whether a dataset, or a transform that it holds, has a new attribute value."""

import dis
import itertools
import types
from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset

from stoker._datasets.fingerprint.definitions import reachable
from stoker._inspect.objects import class_bases, class_dict, nested_code

_MOST_OWNERS = 16  # Each costs every read a fraction of a microsecond.
_SMALL = (bool, int, float, str, tuple)


class AttributeWatch:
    """A watch on the attributes of a dataset and of its transforms.

    It compares identities, so it is quick whatever the values are, and keeps no large one alive.
    """

    def __init__(self, dataset: Any) -> None:
        parts = (part for part in reachable(dataset) if _has_settings(part, dataset))
        self.owners = list(itertools.islice(parts, _MOST_OWNERS))
        self.accept()

    def accept(self) -> None:
        """Take the attributes as they are now for the usual ones."""
        copies = [vars(owner).copy() for owner in self.owners]
        # A value that stays alive cannot pass its id on to a later one.
        self._held = [v for one in copies for v in one.values() if type(v) in _SMALL or callable(v)]
        self._marks = _marks(copies)
        self._ids = [id(value) for one in copies for value in one.values()]
        self._live = [vars(owner).values() for owner in self.owners]

    def look_the_same(self) -> bool:
        try:
            return list(map(id, itertools.chain.from_iterable(self._live))) == self._ids
        except RuntimeError:  # Another thread is adding one.
            return False

    def changed(self) -> frozenset[str]:
        """The names that have another value, or a container of another length."""
        now = _marks(vars(owner).copy() for owner in self.owners)
        return frozenset(mark[1] for mark in now ^ self._marks)


def names_read(dataset: Any) -> set[str]:
    """The attributes that the code of a dataset and of its parts loads, or names in a string."""
    parts = reachable(dataset)
    classes = {base for part in parts for base in class_bases(type(part))}
    members = [*parts, *(member for base in classes for member in class_dict(base).values())]
    functions = [member.fget if type(member) is property else member for member in members]
    codes = {one.__code__ for one in functions if type(one) is types.FunctionType}
    return {
        step.argval
        for code in itertools.chain.from_iterable(map(nested_code, codes))
        for step in dis.get_instructions(code)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and type(step.argval) is str
    }


def _has_settings(part: Any, dataset: Any) -> bool:
    kind = type(part)
    is_transform = callable(part) and kind.__module__ != "builtins"
    try:
        matters = part is dataset or issubclass(kind, Dataset) or is_transform
        return matters and type(vars(part)) is dict
    except Exception:  # It has slots, or a `__getattr__` that raises something of its own.
        return False


def _marks(owners: Iterable[dict[str, Any]]) -> set[tuple[int, str, int, int]]:
    return {
        (number, name, id(value), len(value) if issubclass(type(value), list | dict | set) else 0)
        for number, attributes in enumerate(owners)
        for name, value in attributes.items()
    }
