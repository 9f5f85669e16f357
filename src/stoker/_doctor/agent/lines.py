"""Finds the user's line that stores, assigns or uses the object at a path."""

import dis
import re
import sys
import time
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stoker._doctor.agent.places import Place, caller, definition, is_own, own_frame
from stoker._inspect.footprint import user_globals
from stoker._inspect.objects import attributes
from stoker._inspect.walk import ANY, Path, walk
from stoker._system.memory import anonymous_bytes, release_free_heap

_STORING_OPERATIONS = {"STORE_SUBSCR", "STORE_ATTR", "STORE_GLOBAL"}
_STORING_METHODS = {"append", "appendleft", "extend", "add", "insert", "setdefault", "update"}
_LOADING = "__getitem__", "__getitems__", "__iter__", "__next__"
_CONTAINERS = (list, dict, set, bytearray)


def last_name(path: Sequence[str]) -> str:
    """Return the attribute, key or global in which a path ends."""
    for step in reversed(path):
        if step.startswith('["'):
            return step[2:-2]
        if re.fullmatch(r"\w+", name := step.rpartition(".")[2]) and not name.isdigit():
            return name
    return ""


class _Line(NamedTuple):
    """A line of code, by what its instructions do and name."""

    place: Place
    operations: set[str]
    words: set[str]  # Its names and strings.
    numbers: set[int]

    def stores(self) -> bool:
        return bool(self.operations & _STORING_OPERATIONS or self.words & _STORING_METHODS)


def _mentions(codes: Iterable[types.CodeType], name: str) -> Iterator[_Line]:
    """Yield the lines whose instructions refer to `name`."""
    for code in codes:
        lines: dict[int | None, _Line] = {}
        numbers = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
        for one in dis.get_instructions(code):
            if at := numbers.get(one.offset):
                line = lines.setdefault(at, _Line((code.co_filename, at), set(), set(), set()))
                line.operations.add(one.opname)
                if type(one.argval) is str:
                    line.words.add(one.argval)
                elif type(one.argval) is int and re.search("CONST|INT", one.opname):
                    line.numbers.add(one.argval)
        yield from (line for line in lines.values() if name in line.words)


def _own_code(values: Iterable[Any]) -> list[types.CodeType]:
    codes = [value.__code__ for value in values if type(value) is types.FunctionType]
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is types.CodeType]
    return [code for code in codes if is_own(code.co_filename)]


def assignment(holders: list[Any], path: Path) -> Place | None:
    """Return the line on which one of the objects along a path was given its attribute."""
    bases = (base for holder in reversed(holders) for base in type(holder).__mro__)
    codes = _own_code(member for base in bases for member in vars(base).values())
    names = (last_name(path[:depth]) for depth in range(len(path), 1, -1))
    return next((one.place for n in names for one in _mentions(codes, n) if one.stores()), None)


def _loading_code(roots: Mapping[str, Any]) -> list[types.CodeType]:
    """The user's functions, beginning with those that run for every sample."""
    codes = _own_code(node.value for node in walk(roots, budget=1000, share=3))
    return sorted(codes, key=lambda code: (code.co_name not in _LOADING, code.co_name == "__len__"))


def size_limits(roots: Mapping[str, Any], name: str) -> Iterator[int]:
    """Yield the numbers with which loading code compares `len()` of the container `name`."""
    values = [node.value for node in walk(roots, budget=1000, share=3)]
    holders = list(map(attributes, values[:200]))
    for function in (one for one in values if type(one) is types.FunctionType):
        for line in _mentions(_own_code([function]), name):
            if "len" in line.words and "COMPARE_OP" in line.operations:
                named = (s.get(w) for w in line.words for s in (*holders, function.__globals__))
                yield from (n for n in (*line.numbers, *named) if type(n) is int and n > 1)


def lookup_in(roots: Mapping[str, Any], name: str) -> Place | None:
    """Return a line that asks whether the container `name` holds something, as one asks a cache."""
    lines = _mentions(_loading_code(roots), name)
    return next((x.place for x in lines if "get" in x.words or "CONTAINS_OP" in x.operations), None)


def use(roots: Mapping[str, Any], name: str) -> Place | None:
    """Return a line that uses `name` while loading."""
    return next((line.place for line in _mentions(_loading_code(roots), name)), None)


def holder_of(kept: Any) -> tuple[str | None, Place]:
    """Return the calling code's variable that holds a part of a batch, and the line that stores."""
    frame = own_frame(sys._getframe())
    if frame and kept is not None:
        variables = {**user_globals(), **frame.f_locals}
        for node in walk(variables, budget=20_000, share=16):
            if node.value is kept and ANY in node.path:
                path = node.path[: node.path.index(ANY)]
                lines = _mentions([frame.f_code], last_name(path))
                later = (x.place for x in lines if x.stores() and x.place[1] >= frame.f_lineno)
                return "".join(path), next(later, caller())
    return None, caller()


class StoreTracer:
    """Steps through a little of the user's code, to see which line makes a path or heap grow."""

    _SECONDS = 0.15

    def __init__(self, roots: Mapping[str, Any], path: Path | None, least_gain: float = 0) -> None:
        """A line must add more than `least_gain` to count, in bytes where there is no `path`."""
        self._path, self._least_gain = path, least_gain
        nodes = walk(roots, budget=30_000, share=256, others=user_globals()) if path else ()
        wanted = general(path or ())
        found = [node for node in nodes if general(node.path) in (wanted, wanted[:-1])]
        self._containers = [
            (base, node.value)
            for node in found
            for base in _CONTAINERS
            if issubclass(type(node.value), base) and general(node.path) == wanted
        ][:64]
        cached = path and path[-1] == ".<cache>" and found
        self._cached = definition(found[0].value.__wrapped__) if cached else None
        self._gains: Counter[Place] = Counter()
        self._ran: set[Place] = set()
        self._codes: dict[types.CodeType, None] = {}
        self._place: Place | None = None
        self._size = 0
        self._end = 0.0

    def start(self) -> None:
        if sys.gettrace() is None:  # A debugger or a coverage tool comes first.
            if self._path is None:
                release_free_heap()  # Or the leak would fill what the last look has left free.
            self._end, self._size = time.thread_time() + self._SECONDS, self._measure()
            sys.settrace(self._on_call)

    def finish(self, roots: Mapping[str, Any]) -> Place | None:
        if self._end:
            sys.settrace(None)
        grew = [place for place, gain in self._gains.most_common(1) if gain > self._least_gain]
        if self._cached or grew or not self._path:
            return self._cached or next(iter(grew), None)
        codes = [*self._codes, *_loading_code(roots)]
        for depth in range(len(self._path), 0, -1):
            lines = list(_mentions(codes, last_name(self._path[:depth])))
            if lines:
                return max(lines, key=lambda line: (line.place in self._ran, line.stores())).place
        return None

    def _measure(self) -> int:
        if self._path is None:
            return anonymous_bytes()
        return sum(base.__len__(container) for base, container in self._containers)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if time.thread_time() > self._end:
            sys.settrace(None)
        elif is_own(frame.f_code.co_filename):
            self._codes[frame.f_code] = None
            return self._on_line
        return None

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        size = self._measure()
        if self._place:
            self._gains[self._place] += size - self._size
        running = frame.f_back if event == "return" else frame
        self._size, self._place = size, None
        if running and is_own(running.f_code.co_filename):
            self._place = running.f_code.co_filename, running.f_lineno
            self._ran.add(self._place)
        if time.thread_time() > self._end:
            sys.settrace(None)
        return self._on_line


def general(path: Path) -> Path:
    """Return a path with each position in a list replaced by "any element"."""
    return tuple(ANY if step[1:-1].isdigit() else step for step in path)
