"""A look-up of a stored namedtuple's class that imports nothing."""

import collections
import functools
import sys
from typing import Any


def namedtuple_class(name: str, fields: tuple[str, ...]) -> type:
    """The loaded class called "module:qualname" that has these fields, or else a look-alike."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    return _unnamed_class(module, qualname, fields)


@functools.lru_cache(maxsize=256)
def _unnamed_class(module: str, qualname: str, fields: tuple[str, ...]) -> type:
    kinds: list[type] = [tuple]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    for kind in reversed(kinds):  # A function may have defined it, and done so often.
        is_named = (kind.__module__, kind.__qualname__) == (module, qualname)
        if is_named and getattr(kind, "_fields", None) == fields:
            return kind

    def reduce(self: Any) -> Any:  # The next process may have the real class, or may not.
        return _rebuild, (f"{module}:{qualname}", fields, tuple(self))

    name = qualname.rpartition(".")[2]
    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__module__": module, "__reduce__": reduce})


def _rebuild(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return tuple.__new__(namedtuple_class(name, fields), items)
