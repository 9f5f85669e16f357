"""The walk from a dataset to the objects that it holds, with the path to each.

`breadth_first` is the traversal, and its caller says which parts of an object count. `walk` takes
a sample of all parts, and runs no code of the user's. It samples large containers because touching
an object writes its reference count, and so copies its page in a forked worker.
"""

import functools
import gc
import itertools
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker._inspect.objects import (
    OPAQUE_PACKAGES,
    class_bases,
    class_dict,
    closure,
    fields,
    is_a,
    is_library,
    names_in,
    package_of,
)

ANY = "[*]"  # The step of a path that stands for any element of a container.

_RECORD_FIELDS = 32  # A dict of at most this many entries is a record, whose keys are named.
_NAMED_PARTS = 64  # In a list of at most this many, an object is named by its position.
_MOST_ATTRIBUTES = 256
_MOST_CACHED = 50_000
_DEEPEST = 16
_LEAST_SHARE = 3

_ATOMS = frozenset({str, bytes, int, float, bool, complex, bytearray, range, type(None)})
_CACHE_WRAPPER = type(functools.lru_cache(len))

Path = tuple[str, ...]
# Path step, object, how many objects it stands for. A step with no "." or "[" starts a new path.
_Child = tuple[str, Any, float]


class Reached(NamedTuple):
    """An object, the way to it, and how many objects like it the sample stands for."""

    path: Path
    value: Any
    weight: float = 1.0

    @property
    def name(self) -> str:
        return "".join(self.path)


def breadth_first(
    roots: Iterable[Reached],
    expand: Callable[[Reached], Iterable[Reached]],
    seen: dict[int, Any] | None = None,
) -> Iterator[Reached]:
    """Yield the roots and all that `expand` leads to, each object once and the nearest first."""
    seen = {} if seen is None else seen  # It holds the objects, so that no id is used again.
    queue: deque[Reached] = deque()
    while True:
        for node in roots:
            if id(node.value) not in seen:
                seen[id(node.value)] = node.value
                queue.append(node)
        if not queue:
            return
        yield queue[0]
        roots = expand(queue.popleft())


def walk(
    roots: Mapping[str, Any],
    *,
    budget: int,
    share: int,
    atoms: bool = False,
    others: Mapping[str, Any] | None = None,
    keys: Sequence[Any] = (),
    all_datasets: bool = False,
) -> Iterator[Reached]:
    """Yield about `budget` objects, the nearest first.

    `share` is how many elements of a large container are sampled; nested containers divide it.
    With `keys`, large containers give the elements at those keys instead. Numbers and strings
    are yielded only with `atoms`. `others` are roots for what `roots` do not lead to. With
    `all_datasets`, a container of datasets is never sampled.
    """
    sampler = _PartSampler(share, atoms, keys, all_datasets)
    try:
        for group in (roots, others or {}):
            sampler.most_seen = len(sampler.seen) + budget
            starts = [Reached((name,), value) for name, value in group.items()]
            yield from breadth_first(starts, sampler.expand, sampler.seen)
    finally:
        sampler.readers.clear()  # Its bound methods are a cycle, which would keep a batch alive.


class _PartSampler:
    """The state of one `walk`, which picks the parts of each object to go on to."""

    def __init__(self, share: int, atoms: bool, keys: Sequence[Any], all_datasets: bool) -> None:
        self.share, self.atoms, self.keys, self.all_datasets = share, atoms, keys, all_datasets
        self.seen: dict[int, Any] = {}
        self.most_seen = 0
        self.shares: dict[int, int] = {}  # How many elements to sample, by the container's id.
        self.readers: dict[int, Callable[[Any, int], list[_Child]] | None] = {}

    def expand(self, node: Reached) -> Iterator[Reached]:
        if len(self.seen) >= self.most_seen or len(node.path) >= _DEEPEST:
            return
        share = self.shares.get(id(node.value), self.share)
        try:
            reader = self.reader(node.value)
            children = reader(node.value, share) if reader else []
        except Exception:  # Changed by another thread, or an object that defies inspection.
            return
        sampled = sum(step == ANY or step[1:2].isdigit() for step, _, _ in children)
        share = max(_LEAST_SHARE, min(share, 4 * share // max(1, sampled)))
        for step, child, weight in children:
            if child is None or id(child) in self.seen or (not self.atoms and _is_atom(child)):
                continue
            self.shares[id(child)] = share
            if step[0] in ".[":
                yield Reached((*node.path, step), child, node.weight * weight)
            else:
                yield Reached((step,), child)

    def reader(self, value: Any) -> Callable[[Any, int], list[_Child]] | None:
        key = id(type(value))
        if key not in self.readers:
            self.readers[key] = self.choose_reader(value)
        return self.readers[key]

    def choose_reader(self, value: Any) -> Callable[[Any, int], list[_Child]] | None:
        kind = type(value)
        if _is_atom(value) or issubclass(kind, types.ModuleType):
            return None
        if issubclass(kind, type):
            return _class_members
        if issubclass(kind, dict):
            return self.entries
        if issubclass(kind, (list, tuple, deque)):
            return self.elements
        if issubclass(kind, (set, frozenset)):
            return _members
        if issubclass(kind, (types.FunctionType, types.MethodType, functools.partial)):
            return _captured
        if kind is types.BuiltinMethodType:
            return _receiver
        if kind is _CACHE_WRAPPER:
            return _cached
        opaque = package_of(kind) in OPAQUE_PACKAGES or is_a(value, "torch", "Tensor")
        return None if opaque or is_a(value, "torch.optim", "Optimizer") else _fields

    def elements(self, value: Any, share: int) -> list[_Child]:
        base: Any = next(base for base in (list, tuple, deque) if issubclass(type(value), base))
        length = base.__len__(value)
        positions: Sequence[int] = range(length)
        if length and self.is_taken_whole(base.__getitem__(value, 0)):
            share = length
        if length > max(share, 8) and not (
            length <= _NAMED_PARTS and self.is_part(base.__getitem__(value, 0))
        ):
            positions = [key for key in self.keys if type(key) is int and 0 <= key < length]
            positions = positions or _spread(length, share)
        picked = [base.__getitem__(value, position) for position in positions]
        has_parts = length <= _NAMED_PARTS and any(map(self.is_part, picked[:8]))
        if has_parts or (base is tuple and length <= 8):
            children = [(f"[{at}]", item, 1.0) for at, item in zip(positions, picked, strict=True)]
        else:
            children = _weighted(picked, length)
        return children if type(value) is base else children + _fields(value, share)

    def entries(self, value: Any, share: int) -> list[_Child]:
        length, items = dict.__len__(value), dict.items(value)
        if length <= _RECORD_FIELDS or self.is_taken_whole(next(iter(items))[1]):
            children = [
                (f'["{key[:60]}"]' if type(key) is str else ANY, item, 1.0) for key, item in items
            ]
        elif found := [key for key in self.keys if dict.__contains__(value, key)]:
            children = _weighted([dict.__getitem__(value, key) for key in found], length)
        else:
            # Only the ends of a dict can be reached without touching every entry between.
            half = min(length // 2, max(2, share // 2))
            ends = [*itertools.islice(items, half), *itertools.islice(reversed(items), half)]
            children = _weighted([item for _, item in ends], length)
            children += _weighted([key for key, _ in ends], length)
        return children if type(value) is dict else children + _fields(value, share)

    def is_taken_whole(self, first: Any) -> bool:
        return self.all_datasets and is_a(first, "torch.utils.data", "Dataset")

    def is_part(self, value: Any) -> bool:
        """Tell a dataset or a transform from a piece of data."""
        return self.reader(value) in (_fields, _captured)


def _is_atom(value: Any) -> bool:
    return type(type(value)) is type and type(value) in _ATOMS


def _spread(length: int, count: int) -> list[int]:
    """Pick one position from each of `count` equal runs, out of step with periodic data."""
    return [int((n + (n * 0.6180339887) % 1) * length / count) for n in range(count)]


def _weighted(picked: list[Any], length: int) -> list[_Child]:
    """Let each sampled element stand for its part of the container, unless it is repeated."""
    counts = Counter(map(id, picked))
    return [(ANY, item, length / len(picked) if counts[id(item)] == 1 else 1.0) for item in picked]


def _members(value: Any, share: int) -> list[_Child]:
    base: Any = set if issubclass(type(value), set) else frozenset
    return _weighted(list(itertools.islice(base.__iter__(value), share)), base.__len__(value))


def _fields(value: Any, share: int) -> list[_Child]:
    children: list[_Child] = []
    is_module = is_a(value, "torch.nn", "Module")
    for name, item in itertools.islice(fields(value).items(), _MOST_ATTRIBUTES):
        if is_module and name == "_modules":
            children += [(f".{key}", part, 1.0) for key, part in item.items()]
        elif not (is_module and type(name) is str and "_hooks" in name):
            children.append((f".{name}" if type(name) is str else ANY, item, 1.0))
    for base in class_bases(type(value))[:-1]:
        if not is_library(class_dict(base).get("__module__")):
            children.append((base.__name__, base, 1.0))
    return children


def _class_members(kind: type, share: int) -> list[_Child]:
    members = class_dict(kind)
    if is_library(members.get("__module__")):
        return []
    children: list[_Child] = []
    for name, member in members.items():
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        elif type(member) is property:
            member = member.fget
        # What only the constructor mentions is not used while loading.
        if name != "__init__" and (type(member) is not dict or not name.startswith("__")):
            children.append((f".{name}", member, 1.0))
    return children


def _captured(function: Any, share: int) -> list[_Child]:
    """List what a callable can reach: only the globals that its code mentions count."""
    if type(function) is types.MethodType:
        return [(".__self__", function.__self__, 1.0), (".__func__", function.__func__, 1.0)]
    if type(function) is not types.FunctionType:
        return [(f".{name}", getattr(function, name), 1.0) for name in ("func", "args", "keywords")]
    code, scope = function.__code__, function.__globals__
    children = [(f".<closure>.{name}", item, 1.0) for name, item in closure(function)]
    module = scope.get("__name__")
    if is_library(module):
        return children
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, item in (defaults | (function.__kwdefaults__ or {})).items():
        children.append((f".<default>.{name}", item, 1.0))
    children += [(f".{name}", item, 1.0) for name, item in function.__dict__.items()]
    names = dict.fromkeys(names_in(code))
    prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
    for name in names:
        item = scope.get(name)
        if type(item) is not types.ModuleType:
            children.append((prefix + name, item, 1.0))
        elif not is_library(item.__name__):
            children += [(f"{item.__name__}.{key}", vars(item).get(key), 1.0) for key in names]
    return children


def _receiver(method: Any, share: int) -> list[_Child]:
    return [(".__self__", method.__self__, 1.0)]


def _cached(function: Any, share: int) -> list[_Child]:
    """List the results that a `functools.lru_cache` holds, which no attribute exposes."""
    children: list[_Child] = [(".__wrapped__", function.__wrapped__, 1.0)]
    info = function.cache_info()
    if info.maxsize is not None and info.currsize > _MOST_CACHED:
        return children
    held = [item for item in gc.get_referents(function) if item is not function.__dict__]
    if info.maxsize is None:
        return children + [(".<cache>", item, 1.0) for item in held if type(item) is dict]
    return [*children, (".<cache>", [item for item in held if not callable(item)], 1.0)]
