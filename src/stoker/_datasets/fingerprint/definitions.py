"""The code and the objects that a dataset's samples come from.

Stored digests depend on exactly what `reachable` finds: to change that is to change their format.
"""

import collections
import functools
import inspect
import os
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import Dataset

from stoker._inspect.objects import closure, names_in
from stoker._inspect.user_code import is_users_module
from stoker._inspect.walk import ANY, Reached, breadth_first

_INERT = (str, bytes, int, float, type(None), types.ModuleType, np.ndarray, os.PathLike)
_DEPTH = 12
_LONGEST_CONTAINER = 64  # A longer one holds the data, not the recipe.


def reachable(dataset: Any) -> list[Any]:
    """List a dataset's attributes, methods and the globals they name, to a bounded depth."""

    def expand(node: Reached) -> list[Reached]:
        parts = _parts(node.value) if len(node.path) < _DEPTH else ()
        path = (*node.path, ANY)
        return [Reached(path, part) for part in parts if not issubclass(type(part), _INERT)]

    return [node.value for node in breadth_first([Reached((), dataset)], expand)]


def digest_of(prints: set[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(sorted(prints)).encode(errors="replace"))


def indices_digest(indices: Any) -> str:
    """A digest of a Subset's indices. A few samples would not tell two folds of a dataset apart."""
    array = np.ascontiguousarray(indices)
    return xxhash.xxh3_128_hexdigest(array.tobytes()) if array.dtype.kind in "iu" else ""


def describe_bytecode(code: types.CodeType | None) -> str:
    return repr(_describe(code))


def _describe(constant: Any) -> Any:
    if isinstance(constant, types.CodeType):
        return constant.co_code, constant.co_names, _describe(constant.co_consts)
    if isinstance(constant, tuple):
        return [_describe(item) for item in constant]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def is_own(definition: Any) -> bool:
    """Whether a class or function is the user's code."""
    return is_users_module(getattr(definition, "__module__", None) or "")


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _function_parts(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is property:
        yield value.fget
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif issubclass(kind, type):
        if is_own(value):
            yield from value.__bases__
            yield from (item for name, item in vars(value).items() if _shapes_samples(name))
    elif kind in (list, tuple, dict, collections.OrderedDict):
        if len(value) <= _LONGEST_CONTAINER:
            yield from list(value.values() if isinstance(value, dict) else value)
        elif kind is list and isinstance(value[0], Dataset):
            yield from value
    elif is_own(kind) or callable(value) or hasattr(kind, "__getitem__"):
        yield kind
        yield inspect.getattr_static(kind, "__call__", None)
        try:
            yield from list(object.__getattribute__(value, "__dict__").values())
        except AttributeError:
            return


def _shapes_samples(name: str) -> bool:
    """Whether a class's member counts. Most special ones vary with how the class was sent here."""
    return not name.startswith("__") or name in ("__init__", "__getitem__", "__call__", "__len__")


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if not is_own(function):
        return
    names = sorted(set(names_in(function.__code__)))
    for name in names:
        value = function.__globals__.get(name)
        yield value
        if isinstance(value, types.ModuleType):  # helpers.load(...)
            members = (vars(value).get(member) for member in names)
            yield from (member for member in members if callable(member) and is_own(member))
    yield from function.__defaults__ or ()
    yield from (item for _, item in closure(function))
