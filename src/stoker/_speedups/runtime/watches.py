"""Whether all the functions that a fast path skips are still the libraries' own.

They are found by following each name in the libraries' code, so no list has to match a version.
That gives some dictionary entries, and each use of the path compares those with what they held.
"""

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stoker._inspect.libraries import is_installed, is_own
from stoker._native import native
from stoker._speedups.runtime import scope
from stoker._util.patching import unwrapped

_MOST_SNAPSHOTS = 4  # The fast paths and the cache's readers can each be in or out.
_IMMUTABLE = 1 << 8  # The flag of a class that is written in C, and cannot be patched.
_HELD: dict[type, str] = {
    **dict.fromkeys((staticmethod, classmethod), "__func__"),
    **{property: "fget", functools.cached_property: "func"},
}
_STAND_INS = (functools.partial, functools.partialmethod, types.MethodType, types.SimpleNamespace)

plain_codes: dict[types.FunctionType, types.CodeType] = {}  # Of the functions that have a hook.
# What each entry held when it was first accepted, and so when the paths checked themselves.
_first_seen: dict[tuple[int, Any], tuple[dict[Any, Any], type, Any]] = {}


class Entry(NamedTuple):
    """A key in the dictionary of a module, of a class, or of a registry."""

    holder: dict[Any, Any]
    key: Any
    owner: type | None = None

    def read(self) -> Any:
        return self.holder.get(self.key, native.ABSENT)

    def is_patch(self, held: Any) -> bool:
        """Whether what was read here is anything but the library's own."""
        if held is native.ABSENT:
            return (id(self.holder), self.key) in _first_seen and self.owner is None
        value = unwrapped(held)
        inner = _inner(value)
        if first := _first_seen.get((id(self.holder), self.key)):
            is_same = first[1] is type(value) and first[2] is inner
            return not is_same or (type(inner) is types.FunctionType and not is_own(inner))
        if type(value) is types.ModuleType:
            return not is_own(vars(value).get("__getattr__"))
        if type(value) is dict:  # A registry, of which the entries that count are visited.
            return False
        is_known = issubclass(type(inner), type) or is_installed(type(inner).__module__)
        return type(inner) in _STAND_INS or not (is_known and is_own(inner))

    def __str__(self) -> str:
        name = self.owner.__name__ if self.owner else self.holder.get("__name__")
        return f"{name}.{self.key}" if name else "a registered kernel or codec"


def _inner(value: Any) -> Any:
    return getattr(value, _HELD[type(value)]) if type(value) in _HELD else value


class Calls(NamedTuple):
    """Where some skipped work begins, and how far its calls are followed."""

    functions: tuple[Any, ...] = ()
    classes: tuple[type, ...] = ()  # Of the objects that the code handles.
    methods: str = ""  # That are called on those, beside any that the code names.
    entries: tuple[Entry, ...] = ()
    # The modules whose code is read. A function from elsewhere only has to be the library's own.
    inside: tuple[str, ...] = ("PIL.", "torchvision.", "timm.")
    kernels: Callable[[Any], Iterable[Entry]] = lambda function: ()  # That a function hands on to.
    unreached: tuple[str, ...] = ()  # Functions that the code names, but never calls on this path.


class _Replaced(Exception):
    """The error that ends a walk. Its argument is the entry."""


class _Walk:
    """All the entries and functions that some calls can reach. It errs towards more."""

    def __init__(self, calls: Calls) -> None:
        self.entries: dict[tuple[int, Any], tuple[dict[Any, Any], Any, Any]] = {}  # With the value.
        self.functions: set[types.FunctionType] = set()
        self._calls, self._told = calls, set(calls.methods.split())
        self._classes, self._names = list(calls.classes), set(self._told)
        self._codes = [self._code_of(function) for function in calls.functions]
        for entry in calls.entries:
            self._visit(entry, True)
        waiting: dict[type, set[str]] = {}  # Each class's names that no code has used yet.
        while True:
            while self._codes:
                self._read(*self._codes.pop())
            for kind in self._classes:
                if kind not in waiting:
                    waiting[kind] = self._told.union(*map(vars, kind.__mro__))
                for name in waiting[kind] & self._names:
                    waiting[kind].remove(name)
                    self._look_up(kind, name)
            if not self._codes:
                return

    def _code_of(self, function: Any) -> tuple[types.CodeType, dict[str, Any]]:
        self.functions.add(function)
        return plain_codes.get(function, function.__code__), function.__globals__

    def _read(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._codes += [(one, namespace) for one in code.co_consts if type(one) is types.CodeType]
        names = [name for name in code.co_names if not name.endswith("__")]
        self._names.update(names)
        holders = [namespace]  # And then each module that the code reaches, but for Python's own.
        for holder in holders:
            for name in holder.keys() & names:
                if name == "open" and holder is not namespace:
                    continue  # The built-in is meant, and some packages do patch `Image.open`.
                value = self._visit(Entry(holder, name))
                if _is_outside_module(value) and all(vars(value) is not one for one in holders):
                    holders.append(vars(value))

    def _look_up(self, kind: type, name: str) -> None:
        """Visit an attribute, what it reaches by `super`, and its absence from classes between."""
        homes = [base for base in kind.__mro__ if name in vars(base)]
        found = next((base for base in homes if not _calls_super(vars(base)[name])), object)
        is_told = name in self._told and kind in self._calls.classes
        is_wanted = is_told or any(_is_code(vars(base)[name]) for base in homes[:1])
        for base in kind.__mro__[: kind.__mro__.index(found) + 1]:
            if not base.__flags__ & _IMMUTABLE:
                # Behind the proxy that `vars` gives is the class's real dictionary.
                self._visit(Entry(gc.get_referents(vars(base))[0], name, base), is_wanted)

    def _visit(self, entry: Entry, is_wanted: bool = False) -> Any:
        """Note an entry and follow it. Plain data, which may change, counts only if wanted."""
        held = entry.read()  # Only once, since another thread may be patching it.
        place, value = (id(entry.holder), entry.key), unwrapped(held)
        if place in self.entries:
            return unwrapped(self.entries[place][2])
        if entry.is_patch(held):
            raise _Replaced(entry)
        if is_wanted or _is_code(value):
            self.entries[place] = entry.holder, entry.key, held
            if held is not native.ABSENT:
                _first_seen[place] = entry.holder, type(value), _inner(value)
                self._follow(_inner(value))
        return value

    def _follow(self, value: Any) -> None:
        inside = self._calls.inside
        if type(value) is types.FunctionType and value not in self.functions:
            self.functions.add(value)
            is_inside = value.__globals__.get("__name__", "").startswith(inside)
            if is_inside and value.__name__ not in self._calls.unreached:
                self._codes.append(self._code_of(value))
                for entry in self._calls.kernels(value):
                    self._visit(entry, True)
            self._follow(vars(value).get("__wrapped__"))
        elif isinstance(value, type) and value.__module__.startswith(inside):
            if value not in self._classes:
                self._classes.append(value)
            for name in ("__new__", "__init__", "__enter__", "__exit__"):
                self._look_up(value, name)


def _calls_super(value: Any) -> bool:
    code = getattr(_inner(unwrapped(value)), "__code__", None) if _is_code(value) else None
    return type(code) is types.CodeType and "super" in code.co_names


def _is_outside_module(value: Any) -> bool:
    is_module = type(value) is types.ModuleType
    return is_module and value.__name__.partition(".")[0] not in sys.stdlib_module_names


def _is_code(value: Any) -> bool:
    return callable(value) or type(value) in _HELD or type(value) is types.ModuleType


class CodeWatch:
    """A watch on all that some calls can reach."""

    def __init__(self, *calls: Calls) -> None:
        self.calls = calls
        self._snapshots: list[Callable[[], Any]] = [lambda: False]  # The latest comes first.
        self._suspects: dict[tuple[int, Any], Entry] = {}

    def holds(self) -> bool:
        """Whether nothing is patched at this moment. If it is, the current sample notes what."""
        return self._snapshots[0]() or self._examine()

    def _examine(self) -> bool:
        # A patch may come and go with each sample, so neither change may take a walk.
        entry = next((one for one in [*self._suspects.values()] if one.is_patch(one.read())), None)
        if entry is None:
            try:
                found = next((one for one in self._snapshots if one()), None) or self._walk()
            except _Replaced as replaced:
                entry = replaced.args[0]
                self._suspects[id(entry.holder), entry.key] = entry
            else:
                others = [one for one in self._snapshots if one is not found]
                self._snapshots = [found, *others][:_MOST_SNAPSHOTS]
                return True
        scope.decline(f"{entry} has been replaced")
        return False

    def _walk(self) -> Callable[[], Any]:
        walks = list(map(_Walk, self.calls))
        entries = {place: entry for walk in walks for place, entry in walk.entries.items()}
        return native.snapshot(entries.values(), set().union(*(one.functions for one in walks)))


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> frozenset[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    names = (name for name, value in members if callable(value) or type(value) is classmethod)
    return frozenset({*names, "_compiled_call_impl", "_transformed_types"})


def has_own_methods(instance: Any) -> bool:
    """Whether an object holds a method that hides its class's."""
    return not _methods(type(instance)).isdisjoint(vars(instance))  # type: ignore[arg-type]
