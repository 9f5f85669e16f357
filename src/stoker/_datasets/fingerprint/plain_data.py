"""Digests of the data that a dataset holds or that its code names, each under its name."""

import argparse
import array
import collections
import contextlib
import dataclasses
import dis
import functools
import itertools
import marshal
import pathlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash
from torch.utils.data import DataLoader

from stoker._datasets.fingerprint import libraries
from stoker._datasets.fingerprint.data_leaves import Leaves
from stoker._datasets.fingerprint.definitions import is_own, reachable
from stoker._datasets.fingerprint.syntax import describe_source
from stoker._inspect.objects import (
    OPAQUE_PACKAGES,
    attributes,
    closure,
    fields,
    names_in,
    nested_code,
    package_of,
)
from stoker._inspect.user_code import is_users_module

MEMO = "a result of "  # How the name of an entry of an `lru_cache` begins.
_MEMOISED = type(functools.cache(len))
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
# Each kind of wrapper around a function, and its attributes that hold something.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    _MEMOISED: ("__wrapped__",),
}
_CODE = (type, types.FunctionType, *_WRAPPERS)
_SWIG = "this"  # The field that holds such a wrapper's native object.
_SHORT = 64  # A longer container gets one digest for all that it holds.
_LONGEST_NAME = 200
# The objects of these packages differ from run to run, and hold no samples.
_MACHINERY = (
    (OPAQUE_PACKAGES | sys.stdlib_module_names) - {"__main__", "collections", "types", "argparse"}
    | {"boto3", "botocore", "fsspec", "s3fs", "requests", "urllib3", "httpx", "filelock", "_pytest"}
) - {"scipy"}
# What stoker's own datasets make their samples from.
_OWN_FIELDS = {
    *("_dataset", "_transform", "_block", "view", "_length", "_stride", "_target", "_span"),
    *("_manifest", "_sources", "_counts", "_stoker_sources", "_shares", "_with_source"),
    *("dataset", "shards", "read", "seed", "shuffle_buffer"),
}
_READING = ("__getitem__", "__getattr__", "__call__", "__iter__", "__next__")
_Named = Iterator[tuple[str, Any]]


class PlainData:
    """One look at a dataset's attributes, and at the globals and closures that its code uses."""

    def __init__(self, dataset: Any) -> None:
        self.digests: dict[str, str] = {}
        self.tables: set[str] = set()  # The names of long lists of records.
        self.texts: list[list[str]] = []  # All strings, in the runs in which they were found.
        self.lone_texts: dict[str, str] = {}  # Each string or path that has a name of its own.
        self.literals: set[str] = set()  # The strings in the code.
        self._names: set[str] = set()  # The names in the code.
        self.imports: set[str] = set()  # What the code imports inside its functions.
        self.uses_libraries = False  # Whether it names code that may open files unseen.
        self._modules: dict[str, types.ModuleType] = {}
        self._in_code_digest = set(map(id, reachable(dataset)))
        self._leaves = Leaves()
        self.held_files = self._leaves.files
        self._opened: dict[int, Any] = {}  # It holds the objects, so that no id is used again.
        self._done: dict[int, tuple[Any, str]] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        self._options: list[tuple[str, str, Any]] = []
        self._queue = collections.deque([("dataset", dataset)])
        followed: set[str] = set()
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            words = self._names | self.literals
            for name, module in sorted(self._modules.items()):  # project.config.LABELS
                for key in sorted(words.intersection(members := vars(module))):
                    if not key.startswith("__") and (whole := f"{name}.{key}") not in followed:
                        followed.add(whole)
                        self._queue.append((whole, members[key]))
        self.not_imported = self.imports - sys.modules.keys()
        # A script's options hold much that has no bearing on samples, such as a learning rate.
        for name, key, value in self._options:
            if words & {key, "getattr", "vars", "__dict__", "asdict"}:
                self.digests[name] = self._digest(value)

    def _visit(self, name: str, value: Any) -> None:
        if issubclass(type(value), types.ModuleType):
            module = attributes(value).get("__name__", "")
            self.uses_libraries |= libraries.is_foreign_module(module)
            if is_users_module(module):
                self._modules[module] = value
            return
        self._note_code(value)
        if name in self.digests:  # Two modules may use one name.
            self._repeats[name] += 1
            name += f" ({self._repeats[name] + 1})"
        if id(value) in self._opened:
            return
        parts = self._parts(name, value)
        if parts is None:
            if id(value) not in self._done:
                self._done[id(value)] = value, self._digest(value)
            self.digests[name] = self._done[id(value)][1]
            if type(value) is str or issubclass(type(value), pathlib.PurePath):
                self.lone_texts[name] = str(value)
            elif type(value) in (list, dict) and len(value) > _SHORT:
                first = next(iter(value.values() if type(value) is dict else value))
                if type(first) in (list, dict) or _fields_of(first):
                    self.tables.add(name)
        else:
            self._opened[id(value)] = value
            self._queue += parts

    def _note_code(self, value: Any) -> None:
        is_code = issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType)
        self.uses_libraries |= libraries.is_foreign(value if is_code else type(value))

    def _parts(self, name: str, value: Any) -> list[tuple[str, Any]] | None:
        """Return the parts that get digests of their own, or None if the whole value gets one."""
        kind = type(value)
        if issubclass(kind, _CODE):
            return list(self._used_by(name, value))
        if kind in _ATOMS or len(name) > _LONGEST_NAME:
            return None
        if kind in (list, tuple, dict, collections.OrderedDict):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            has_plain_keys = len(keys) <= _SHORT and {str, int}.issuperset(map(type, keys))
            if not has_plain_keys or name.count("[") > 1:
                return None
            if kind in (list, tuple) and _ATOMS.issuperset(map(type, value)):
                return None
            self.digests[name] = self._digest(keys)
            return [(f"{name}[{key!r}]", value[key]) for key in keys]
        if issubclass(kind, (*_SEQUENCES, dict)) or not (found := _fields_of(value)):
            return None
        if Leaves.takes(value) or _SWIG in found:
            return None
        self.digests[name] = self._digest(kind)
        is_options = issubclass(kind, argparse.Namespace | types.SimpleNamespace) or (
            dataclasses.is_dataclass(kind) and not hasattr(kind, "__getitem__")
        )
        parts = []
        for key, item in list(found.items()):
            if is_options and type(item) in _ATOMS and "[" not in name:
                self._options.append((f"{name}.{key}", key, item))
            else:
                parts.append((f"{name}.{key}", item))
        return parts

    def _used_by(self, name: str, value: Any) -> _Named:
        kind = type(value)
        if kind is types.FunctionType:
            is_apart = is_own(value) and id(value) not in self._in_code_digest
            source = describe_source(value.__code__).encode() if is_apart else b""
            self.digests[name] = self._digest((value.__name__, source))
            if (wrapped := getattr(value, "__wrapped__", None)) is not None:
                yield name, wrapped
            if is_own(value):
                yield from self._variables(value)
        elif not issubclass(kind, type):
            keys = next(keys for base, keys in _WRAPPERS.items() if issubclass(kind, base))
            yield from ((f"{name}.{key}", getattr(value, key)) for key in keys)
            if kind is _MEMOISED and is_own(value):  # It may hold a file that was read earlier.
                for digest in map(self._digest, libraries.remembered(value)):
                    self.digests[f"{MEMO}{_name_of(value)} ({digest})"] = digest
        elif is_own(value):
            yield from ((base.__name__, base) for base in value.__bases__)
            for key, item in list(vars(value).items()):
                if not key.startswith(("__", "_abc_")) or key in _READING:
                    yield f"{value.__name__}.{key}", item

    def _variables(self, function: types.FunctionType) -> _Named:
        codes, names = list(nested_code(function.__code__)), names_in(function.__code__)
        self._names.update(names)
        self.literals.update(c for code in codes for c in code.co_consts if type(c) is str)
        steps = [step for code in codes for step in dis.get_instructions(code)]
        for name in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            if name in function.__globals__ and not name.startswith("__"):
                yield name, function.__globals__[name]
        for name in libraries.imports(steps, function.__globals__.get("__package__")):
            self.imports.add(name)
            if name in sys.modules:
                yield name, sys.modules[name]
        if function.__defaults__ or function.__kwdefaults__:
            yield f"{function.__name__}.defaults", (function.__defaults__, function.__kwdefaults__)
        yield from closure(function)

    def _digest(self, value: Any) -> str:
        """Hash all that a value holds. For speed, each level's values of one type go at once."""
        hasher, columns = xxhash.xxh3_64(), collections.deque([[value]])
        seen: dict[int, tuple[int, Any]] = {}
        while columns:
            values = columns.popleft()
            kinds = {kind: number for number, kind in enumerate(dict.fromkeys(map(type, values)))}
            if len(kinds) > 1:
                hasher.update(_numbers(map(kinds.get, map(type, values))))
                columns += [[one for one in values if type(one) is kind] for kind in kinds]
            elif kinds:
                with contextlib.suppress(Exception):  # A closed file, or a tensor without data.
                    for piece in self._pieces(type(values[0]), values, seen):
                        (columns.append if type(piece) is list else hasher.update)(piece)
        return hasher.hexdigest()

    def _pieces(self, kind: Any, values: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
        """Bytes for the digest, and lists of the values that these hold."""
        self._note_code(values[0])
        if kind in _ATOMS:
            if kind is str:
                self.texts.append(values)
            yield from (
                marshal.dumps(values[at : at + 256], 2) for at in range(0, len(values), 256)
            )
        elif issubclass(kind, _CODE):
            self._queue += [(_name_of(one), one) for one in {id(v): v for v in values}.values()]
            yield " ".join(map(_name_of, values)).encode()
        elif Leaves.takes(values[0]):
            yield from itertools.chain.from_iterable(map(self._leaves.pieces, values))
        else:
            if kind is not tuple:  # Others may be shared by every record, or lead in a circle.
                count, known = len(seen), self._opened
                yield _numbers(seen.setdefault(id(one), (len(seen), one))[0] for one in values)
                fresh = itertools.islice(reversed(seen.values()), len(seen) - count)
                values = [one for _, one in fresh if id(one) not in known][::-1]
            yield from self._contents(kind, values)

    def _contents(self, kind: Any, values: list[Any]) -> Iterator[Any]:
        flat = itertools.chain.from_iterable
        base: Any = next((one for one in (dict, *_SEQUENCES) if issubclass(kind, one)), None)
        if base is not None:
            yield _numbers(map(base.__len__, values))
            is_set = base in (set, frozenset)  # Their order differs from run to run.
            yield list(flat(sorted(v, key=repr) if is_set else base.__iter__(v) for v in values))
            if base is dict:
                yield list(flat(map(dict.values, values)))
        if kind is not base and values:
            yield [kind]
            yield (found := list(map(_fields_of, values)))
            is_native = not kind.__dictoffset__ and package_of(kind) not in _MACHINERY
            if package_of(kind) == "pyarrow" or (is_native and base is None and not found[0]):
                self._leaves.note_opaque(kind)
            is_shut = base is None and (not found[0] or _SWIG in found[0])
            if is_shut and package_of(kind) not in _MACHINERY - {"builtins"}:
                yield from map(libraries.native_state, values if libraries.is_foreign(kind) else ())


def _fields_of(value: Any) -> dict[str, Any]:
    package = package_of(kind := type(value))
    if package in _MACHINERY or issubclass(kind, DataLoader):
        return {}
    if package == "stoker":
        return {key: item for key, item in fields(value).items() if key in _OWN_FIELDS}
    return libraries.tokenizer_fields(value) if package == "tokenizers" else fields(value)


def _name_of(code: Any) -> str:
    return getattr(code, "__name__", type(code).__name__)


def _numbers(numbers: Any) -> bytes:
    return array.array("q", numbers).tobytes()
