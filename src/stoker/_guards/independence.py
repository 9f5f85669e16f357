"""Whether a dataset's samples are the same whichever process loads them, and after which others.

Only then may work move between workers, or into the training process. Any doubt counts as a no.
"""

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker._guards.repeats import digest
from stoker._inspect.objects import is_a, is_library, names_in
from stoker._inspect.walk import walk
from stoker._inspect.wrappers import step_inside
from stoker._rng import generators
from stoker._sampling.mix import Mix

_TELLS_PROCESSES_APART = frozenset({"get_worker_info", "getpid", "current_process", "initial_seed"})
# With these, code can use a global generator and leave no trace of that.
_READS_GENERATORS = frozenset({"get_state", "getstate", "get_rng_state", "fork_rng"})
_UNSAFE_NAMES = _TELLS_PROCESSES_APART | _READS_GENERATORS
_CONTAINERS = (list, dict, set)
_KEYS_WATCHED = 4


def looks_independent(roots: Mapping[str, Any]) -> bool:
    """It holds no generator, open file or iterator, and its code does not ask where it runs."""
    for _, value, _ in walk(roots, budget=400, share=3):
        if generators.is_private(value) and not generators.is_global(value):
            return False
        if hasattr(type(value), "__next__"):
            return False
        is_users = type(value) is types.FunctionType and not is_library(value.__module__)
        if is_users and not _UNSAFE_NAMES.isdisjoint(names_in(value.__code__)):
            return False
    return True


class Examination:
    """A look at a dataset before and after a worker's first batch."""

    def __init__(self, roots: Mapping[str, Any], keys: Any) -> None:
        self._roots = roots
        self._keys: list[Any] = []
        self._before: list[Any] | None = None
        self.shares_memory = False  # Whether the batch holds a part of the dataset, uncopied.
        try:
            for key in list(keys[:_KEYS_WATCHED]):
                self._keys += _keys_inside(roots["dataset"], key)
            self._before = self._marks()
        except Exception:
            pass

    def _parts(self) -> Iterator[tuple[Any, Any]]:
        for path, value, _ in walk(self._roots, budget=300, share=4, atoms=True, keys=self._keys):
            yield path, value

    def _marks(self) -> list[Any]:
        return [(path, _mark(value, self._keys)) for path, value in self._parts()]

    def see(self, batch: Any) -> None:
        try:
            held = set(filter(None, (_memory(value) for _, value in self._parts())))
            given = (_memory(node.value) for node in walk({"": batch}, budget=300, share=4))
            self.shares_memory = any(
                start < stop_held and start_held < stop
                for start, stop in filter(None, given)
                for start_held, stop_held in held
            )
        except Exception:
            self.shares_memory = True

    def is_unchanged(self) -> bool:
        try:
            return self._before == self._marks()
        except Exception:
            return False


def _keys_inside(dataset: Any, key: Any) -> Iterator[Any]:
    """A key, and what each wrapper turns it into."""
    while True:
        if type(key) is tuple and isinstance(dataset, Mix):
            dataset, key = dataset._sources[key[0]], key[1]
        yield key
        if (inside := step_inside(dataset, key)) is None:
            return
        _, dataset, key = inside


def _mark(value: Any, keys: Sequence[Any]) -> Any:
    if is_a(value, "torch", "Tensor"):
        return value._version  # A write through any view counts.
    if is_a(value, "numpy", "ndarray"):
        rows = [key for key in keys if type(key) is int and value.ndim and key < len(value)]
        is_in_ram = not is_a(value, "numpy", "memmap")
        return [digest(value[row]) for row in rows], is_in_ram and digest(value)
    if type(value) in (int, float, bool, str):
        return value if value == value else None
    return len(value) if issubclass(type(value), _CONTAINERS) else type(value)


def _memory(value: Any) -> tuple[int, int] | None:
    """The addresses of something that can be written to."""
    if is_a(value, "torch", "Tensor"):
        storage = value.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if is_a(value, "numpy", "ndarray"):
        return value.ctypes.data, value.ctypes.data + value.nbytes
    return (id(value), id(value) + 1) if issubclass(type(value), _CONTAINERS) else None
