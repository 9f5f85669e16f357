"""A guard for changes to a dataset of which persistent workers already have their copies.

What `set_epoch` did is carried to them. Any other change is reported, unless they see it too.
"""

import contextlib
import copy
import functools
import inspect
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from stoker._guards.repeats import digest
from stoker._inspect.objects import fields, is_library, names_in
from stoker._inspect.walk import Path, Reached, breadth_first
from stoker._rng import generators

_MOST_OBJECTS = 500  # Beside datasets and whatever has `set_epoch`, which are all looked at.
_MOST_MARKS = 2000
_MOST_ITEMS = 64
_SCALARS = int, float, str, bytes
_MISSING = object()


class Changes(NamedTuple):
    """The changes to a dataset since its workers started.

    An attribute's path is that of its object, and then its name. A mark is a cheap summary of a
    value, which is equal for equal values in any process.
    """

    epochs: dict[Path, int]  # For `set_epoch`.
    values: dict[Path, bytes]  # Attributes that `set_epoch` has changed, pickled.
    marks: dict[Path, Any]  # Of the attributes that have changed.

    def go_beyond_the_epoch(self) -> bool:
        """Whether `set_epoch` has done more than note its argument."""
        return any("epoch" not in path[-1].lower() for path in self.values)


def _objects(roots: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """The roots and the objects that they hold, nearest first."""
    others = 0

    def is_wanted(value: Any) -> bool:
        return others < _MOST_OBJECTS or _is_data(value)

    def expand(node: Reached) -> Iterator[Reached]:
        nonlocal others
        if not is_wanted(node.value):
            return
        others += not _is_data(node.value)
        for name, held in fields(node.value).copy().items():
            if _is_object(held):
                yield Reached((*node.path, f".{name}"), held)
            yield from (Reached((*node.path, f".{name}[{k!r}]"), item) for k, item in _parts(held))

    starts = [Reached((n,), r.__self__ if inspect.ismethod(r) else r) for n, r in roots.items()]
    return ((path, value) for path, value, _ in breadth_first(starts, expand) if is_wanted(value))


def _is_data(value: Any) -> bool:
    return issubclass(type(value), Dataset) or hasattr(type(value), "set_epoch")


def _is_object(value: Any) -> bool:
    is_code = inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value)
    if is_code or not fields(value):
        return False
    module = type(value).__module__
    return _is_data(value) or callable(value) or not is_library(module) or module == "argparse"


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """The objects in a short list or dict, or in a long one of datasets."""
    if type(value) not in (list, tuple, dict) or not value:
        return []
    keys, items = (value, value.values()) if type(value) is dict else (range(len(value)), value)
    if len(value) > _MOST_ITEMS and not _is_data(next(iter(items))):
        return []
    return [(key, item) for key, item in zip(keys, items, strict=True) if _is_object(item)]


def _mark(value: Any) -> Any:
    """A summary that any process gives equal values. It may miss a change in a large one."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__qualname__", None)
    if _is_object(value):
        return type(value).__name__  # Its attributes have marks of their own.
    if generators.is_private(value):
        return generators.checksum(generators.state_of(value))
    if isinstance(value, np.ndarray):  # It may be mapped from a slow drive.
        return value.shape, digest(np.asarray(value).flat[:1024])
    if isinstance(value, range | set | frozenset):
        return repr(value) if isinstance(value, range) else len(value)
    size = len(value) if type(value) in (list, tuple, dict) else None
    return size, None if _parts(value) else digest(value)


def _epoch_of(value: Any) -> int | None:
    epoch = getattr(value, "epoch", None) if hasattr(type(value), "set_epoch") else None
    return int(epoch) if epoch is not None and hasattr(epoch, "__index__") else None


@functools.lru_cache(256)
def _named_by_set_epoch(kind: type) -> frozenset[str]:
    """The names in the class's `set_epoch`, and in the methods that it calls."""
    names: set[str] = set()
    pending = ["set_epoch"]
    while pending:
        name = pending.pop()
        for method in (vars(base).get(name) for base in kind.__mro__):
            code = inspect.isroutine(method) and getattr(inspect.unwrap(method), "__code__", None)
            new = set(names_in(code) if code else ()) - names
            names |= new
            pending += new
    return frozenset(names)


def _is_setting(owner: Any, name: str, value: Any) -> bool:
    """Generators and private attributes, such as caches, tend to be each process's own."""
    module = type(owner).__module__
    if name.startswith("_"):
        return isinstance(value, _SCALARS) and not is_library(module)
    return not module.startswith("stoker") and not generators.is_private(value)


def _is_new_setting(owner: Any, name: str, value: Any) -> bool:
    """Of the attributes that appear later, most are handles that each process opens for itself."""
    if (default := getattr(type(owner), name, None)) is not None:
        return not hasattr(default, "__get__")  # Or it is a `cached_property`.
    return isinstance(value, _SCALARS) and not name.startswith("_")


class ChangeWatch:
    """The trainer's watch on a dataset's attributes. It is made as the workers start."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._epochs: dict[Path, int] = {}
        self._marks: dict[Path, Any] = {}
        self._carried: dict[Path, Any] = {}  # The values themselves, since a mark may be unsure.
        self._changes = Changes({}, {}, {})
        self._first: set[Path] = set()  # The objects that were there from the start.
        self._compare(is_first=True)

    def look(self) -> Changes | None:
        self._compare(is_first=False)
        return copy.deepcopy(self._changes) if any(self._changes) else None

    def _compare(self, is_first: bool) -> None:
        names: dict[Path, frozenset[str]] = {}
        for path, owner in _objects(self._roots):
            if (epoch := _epoch_of(owner)) is not None:
                if not is_first and epoch != self._epochs.get(path):
                    self._changes.epochs[path] = epoch
                self._epochs[path] = epoch
            named = _named_by_set_epoch(type(owner))  # type: ignore[arg-type]
            outer = names.get(path[:-1], frozenset())
            if path[-1][1:].partition("[")[0] in outer:  # As in `self.schedule.step = epoch`.
                named |= outer
            names[path] = named
            for name, value in fields(owner).copy().items():
                if name in named and not _is_object(value) and not _parts(value):
                    self._compare_carried((*path, name), value, is_first)
                elif (*path, name) in self._marks:
                    if (mark := _mark(value)) != self._marks[(*path, name)]:
                        self._changes.marks[(*path, name)] = self._marks[(*path, name)] = mark
                elif len(self._marks) < _MOST_MARKS and _is_setting(owner, name, value):
                    if is_first:
                        self._marks[(*path, name)] = _mark(value)
                    elif path in self._first and _is_new_setting(owner, name, value):
                        self._changes.marks[(*path, name)] = _mark(value)
                        self._marks[(*path, name)] = _mark(value)
        if is_first:
            self._first = set(names)

    def _compare_carried(self, path: Path, value: Any, is_first: bool) -> None:
        before, mark = self._carried.get(path, _MISSING), _mark(value)
        has_changed = before is not value or mark != self._marks[path]
        self._carried[path], self._marks[path] = value, mark
        if has_changed and not is_first:
            self._changes.marks[path] = mark
            with contextlib.suppress(Exception):  # The workers then report that they lack it.
                self._changes.values[path] = pickle.dumps(value)


def apply(roots: Mapping[str, Any], changes: Changes, applied: Changes | None) -> str | None:
    """A worker's side: take what is new since `applied`, and give a warning about the rest."""
    applied = applied or Changes({}, {}, {})
    owners = dict(_objects(roots))
    for path, epoch in changes.epochs.items():
        is_new = epoch != applied.epochs.get(path)
        if is_new and path in owners and _epoch_of(owners[path]) != epoch:
            owners[path].set_epoch(epoch)
    for path, pickled in changes.values.items():
        if pickled != applied.values.get(path) and path[:-1] in owners:
            _take(owners[path[:-1]], path[-1], pickled)
    owners = dict(_objects(roots))
    for path, mark in changes.marks.items():
        value = fields(owners.get(path[:-1])).get(path[-1], _MISSING)
        if mark != applied.marks.get(path) and (value is _MISSING or _mark(value) != mark):
            return (
                f"{''.join(path[:-1])}.{path[-1]} has changed in the training process, but "
                "persistent workers keep the copy that they started with; only set_epoch reaches "
                "them. Turn persistent_workers off, or call loader.close() after such a change."
            )
    return None


def _take(owner: Any, name: str, pickled: bytes) -> None:
    """An equal value is left alone, since it may be in memory that the trainer shares."""
    with contextlib.suppress(Exception):  # The comparison of marks then reports it.
        value, present = pickle.loads(pickled), fields(owner).get(name)
        is_shared = getattr(present, "is_shared", bool)()
        if not (is_shared and _mark(present) == _mark(value)):
            object.__setattr__(owner, name, value)
