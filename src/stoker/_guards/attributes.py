"""The objects that a dataset holds, their attributes, and a hash of each attribute's value."""

import contextlib
import functools
import mmap
import pathlib
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker._guards.content import Hasher, Sink
from stoker._inspect import objects
from stoker._inspect.libraries import is_installed
from stoker._rng import generators

Path = tuple[Any, ...]  # A root's name, and then the names and keys that lead to an object.
STATE = "<state>"  # The one attribute of a random generator.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_ITEMS = 64  # A longer container holds data, unless it holds datasets.
_CONTAINERS = list, tuple, dict, set, frozenset, deque
_PARTS_OF = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}
_HOLD_SETTINGS = frozenset({"argparse", "types", "collections"})  # Of Python's own modules.
_SMALL_VALUES = pathlib.PurePath, range, slice, complex, torch.dtype, torch.device, np.dtype


def members(owner: Any) -> dict[Any, Any]:
    """What an object holds, by name, or a container by key."""
    kind = type(owner)
    if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
        return dict(owner)
    if kind in (list, tuple):
        return dict(enumerate(owner))
    if kind in _PARTS_OF:
        return {name: getattr(owner, name) for name in _PARTS_OF[kind]}
    if kind is types.FunctionType:
        return dict(objects.closure(owner))
    if generators.is_private(owner):
        return {STATE: generators.state_of(owner)}
    if issubclass(kind, type):  # Python itself adds names such as `__slotnames__`.
        named = objects.class_dict(owner).items()
        return {name: one for name, one in named if callable(one) or not name.startswith("__")}
    bases = objects.class_bases(kind)
    classes = {f"<{base.__name__}>": base for base in bases if not is_installed(base.__module__)}
    return objects.fields(owner) | classes


def can_assign(owner: Any) -> bool:
    return owner is not None and type(owner) not in _PARTS_OF


def length(value: Any) -> int | None:
    return len(value) if type(value) in (list, dict, set, deque) else None


def outline(roots: Mapping[str, Any]) -> list[Any] | None:
    """A quick summary of the user's own objects, or None if one of them holds an iterator."""
    found = []
    for _, _, owner in owners(roots):
        kind = owner if isinstance(owner, type) else type(owner)
        if kind is types.FunctionType or not is_installed(kind.__module__):
            for value in members(owner).values():
                if hasattr(type(value), "__next__"):
                    return None
                found.append(value if type(value) in SCALARS else (id(value), length(value)))
    return found


def assign(owner: Any, name: str, value: Any) -> None:
    """Set one of `members(owner)`, with no code of the user's."""
    if type(owner) is types.FunctionType and owner.__closure__:
        owner.__closure__[owner.__code__.co_freevars.index(name)].cell_contents = value
    elif name == STATE:
        generators.restore({name: owner}, {name: value})
    elif issubclass(type(owner), type):
        type.__setattr__(owner, name, value)
    elif type(getattr(type(owner), name, None)) is types.MemberDescriptorType:
        object.__setattr__(owner, name, value)
    else:
        objects.attributes(owner)[name] = value


def find(roots: Mapping[str, Any], path: Path) -> Any:
    """The object at `path`, or None."""
    owner = roots[path[0]]
    for step in path[1:]:
        owner = members(owner).get(step)
    return owner


def owners(roots: Mapping[str, Any]) -> Iterator[tuple[Path, str, Any]]:
    """Each object that has attributes, with its path and the way to show that, nearest first."""
    queue = deque(((name,), name, root) for name, root in roots.items())
    seen: dict[int, Any] = {}
    while queue:
        path, shown, owner = queue.popleft()
        if id(owner) in seen or not is_owner(owner):
            continue
        seen[id(owner)] = owner
        yield path, shown, owner
        for name, held in members(owner).items():
            queue.append(((*path, name), f"{shown}.{name}", held))  # type: ignore[arg-type]
            if _may_hold_owners(held):
                for key, item in members(held).items():
                    queue.append(((*path, name, key), f"{shown}.{name}[{key!r}]", item))  # type: ignore[arg-type]


def _may_hold_owners(value: Any) -> bool:
    if type(value).__module__ not in ("builtins", "collections"):
        return False
    if not (type(value) in (list, tuple) or isinstance(value, dict)) or not value:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    return len(value) <= _MOST_ITEMS or isinstance(first, Dataset)


def is_owner(value: Any) -> bool:
    """Whether its attributes are watched one by one."""
    kind = type(value)
    if kind in _PARTS_OF or kind is types.FunctionType:
        return True
    if generators.is_private(value):
        return not generators.is_global(value)
    if issubclass(kind, type):
        return not is_installed(value.__module__)
    return not issubclass(kind, (*_CONTAINERS, torch.Tensor, np.ndarray)) and _has_settings(value)


def _has_settings(value: Any) -> bool:
    """Whether its attributes say what it is, unlike those of a handle, a lock or a logger."""
    package = objects.package_of(type(value))
    is_pythons = package in objects.PYTHONS_MODULES and package not in _HOLD_SETTINGS
    if is_pythons or package in objects.OPAQUE_PACKAGES:
        return False
    return bool(objects.fields(value)) or not objects.is_library(package)


class AttributeHasher(Hasher):
    """A hash for comparing a value with its earlier self. It runs no code of the user's.

    An object that is watched apart, that cannot be looked into, or that all processes share counts
    by its identity.
    """

    def __init__(self, sink: Sink, apart: Mapping[int, Any]) -> None:
        super().__init__(sink)
        self.kept: list[Any] = []  # Those objects, so that no other gets the same id.
        self.shares_memory = False  # Whether one of them is an array that workers can write to.
        self._apart = apart

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if issubclass(type(value), _SMALL_VALUES):
            return int, (str(value),)
        is_shared = _is_shared(value)
        self.shares_memory |= is_shared and (torch.is_tensor(value) or value.flags.writeable)
        if is_shared or id(value) in self._apart:
            return self._identity(value)
        return super().reducer_override(value)

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        return super().reduce_tensor(tensor) if tensor.is_cpu else self._identity(tensor)

    def reduce_object(self, value: Any) -> Any:
        kind = type(value)
        if objects.is_a(value, "pandas", "DataFrame", "Series"):
            columns = value.items() if value.ndim == 2 else [("", value)]
            return int, (_column(value.index), [(str(name), _column(one)) for name, one in columns])
        if objects.is_a(value, "array", "array"):
            return int, (value.tobytes(),)
        base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
        if base is None and (callable(value) or not _has_settings(value)):
            return self._identity(value)
        items = base and list(dict.items(value) if base is dict else base.__iter__(value))
        return int, (id(kind), items, objects.fields(value))

    def _identity(self, value: Any) -> Any:
        self.kept.append(value)
        return int, (id(value),)


def _column(column: Any) -> np.ndarray:
    """A pandas column's values, or their hashes where NumPy would get new objects each time."""
    from pandas.util import hash_pandas_object

    is_numpys = isinstance(column.dtype, np.dtype)
    return np.asarray(column if is_numpys else hash_pandas_object(column, index=False))


def _is_shared(value: Any) -> bool:
    """Whether it is an array in a file or in shared memory, whose changes every process sees."""
    if not issubclass(type(value), (np.ndarray, torch.Tensor)):
        return False
    while issubclass(type(value), np.ndarray) and value.base is not None:
        value = value.base
    if issubclass(type(value), torch.Tensor):
        with contextlib.suppress(RuntimeError, NotImplementedError):  # It may have no storage.
            return bool(value.is_shared())
    return type(getattr(value, "obj", None) if type(value) is memoryview else value) is mmap.mmap
