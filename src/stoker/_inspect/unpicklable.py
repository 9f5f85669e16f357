"""A search for the part of an object that a pickler refuses."""

import contextlib
import functools
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stoker._inspect.objects import closure, fields, is_a

_SEARCH_SECONDS = 10


def item_path(path: str, key: Any) -> str:
    return f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key!r}]"


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, "h5py", "HLObject"):  # A file is a mapping, but what it holds is not at fault.
        return
    if isinstance(value, Mapping):
        yield from ((item_path(path, key), item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{path}[{number}]", item) for number, item in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield f"{path}.__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{n}", getattr(value, n)) for n in ("func", "args", "keywords"))
    elif isinstance(value, types.FunctionType):
        yield from ((f"{path} -> closure variable {n}", item) for n, item in closure(value))
        for name in value.__code__.co_names:
            if name in value.__globals__:
                yield f"{path} -> global {name}", value.__globals__[name]
    elif not isinstance(value, types.ModuleType):
        yield from ((f"{path}.{n}", item) for n, item in _attributes(value).items())
        if not isinstance(value, type):
            yield path, type(value)


def _attributes(value: Any) -> dict[str, Any]:
    if not isinstance(value, type):
        # What `__getstate__` leaves out is not at fault.
        with contextlib.suppress(Exception):
            if isinstance(state := value.__getstate__(), dict):
                return state
    return dict(vars(value) if isinstance(value, type) else fields(value))


def find_unpicklable(path: str, value: Any, dump: Callable[[Any], object]) -> tuple[str, Any]:
    """The path of the innermost part of `value` that `dump` refuses, and that part."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    visited = {id(value): value}

    def descend(path: str, value: Any) -> tuple[str, Any] | None:
        """None means that the refusal came only through a cycle."""
        through_cycle = False
        for part_path, part in _parts(path, value):
            if time.monotonic() > deadline:
                break
            if not refuses(dump, part):
                continue
            if id(part) in visited:
                through_cycle = True
                continue
            visited[id(part)] = part
            if found := descend(part_path, part):
                return found
            through_cycle = True
        return None if through_cycle else (path, value)

    return descend(path, value) or (path, value)


def refuses(dump: Callable[[Any], object], value: Any) -> bool:
    try:
        dump(value)
    except Exception:
        return True
    return False
