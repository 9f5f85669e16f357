"""Noticing that a dataset draws random numbers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stoker._datasets.fingerprint.definitions import reachable
from stoker._util.torch_private import TWISTER_MARK, twister_address

_OWN_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Enough of a Mersenne Twister to change with every draw: its position, and a few of its words.
_PYTHON_MARK = struct.Struct("=4I")
_NUMPY_MARK = struct.Struct(f"={621 * 4}x4I")


def _state_reader(generator: Any) -> Callable[[], Any]:
    """A function whose value changes with each draw.

    Two states are taken for every sample that a cache stores. The official ways to a Mersenne
    Twister's state cost as much as storing the sample does, so its memory is read instead.
    """
    if isinstance(generator, torch.Generator):
        if generator.device.type == "cpu" and (address := twister_address(generator)):
            return _memory_reader(generator, address, TWISTER_MARK)
        return lambda: generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        if sys.implementation.name != "cpython":
            return lambda: random.Random.getstate(generator)
        return _memory_reader(generator, id(generator) + object.__basicsize__, _PYTHON_MARK)
    if isinstance(generator, np.random.RandomState):
        return lambda: _frozen(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    if type(bits) is np.random.MT19937:
        return _memory_reader(bits, bits.ctypes.state_address, _NUMPY_MARK)
    return lambda: _frozen(bits.state)


def _memory_reader(owner: Any, address: int, mark: struct.Struct) -> Callable[[], Any]:
    memory: Any = (ctypes.c_char * mark.size).from_address(address)
    memory.owner = owner
    return functools.partial(mark.unpack, memory)


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return [_frozen(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class DrawWatch:
    """The global generators, and those that a dataset holds or names."""

    def __init__(self, dataset: Any, ignored: frozenset[str] = frozenset()) -> None:
        found: list[tuple[str, Any]] = [
            ("torch", torch.default_generator),
            ("numpy.random", getattr(np.random, "get_bit_generator", _numpy_global)()),
            ("random", random.random.__self__),  # type: ignore[attr-defined]
        ]
        shared = [id(_numpy_global()), *(id(generator) for _, generator in found)]
        for value in reachable(dataset):
            if issubclass(type(value), _OWN_KINDS) and id(value) not in shared:
                found.append((f"its own {type(value).__name__}", value))
        self._names = [name for name, _ in found if name not in ignored]
        self._readers = [_state_reader(one) for name, one in found if name not in ignored]

    def states(self) -> list[Any]:
        return [read() for read in self._readers]

    def moved_since(self, before: list[Any]) -> frozenset[str]:
        now = self.states()
        if now == before:
            return frozenset()
        return frozenset(n for n, a, b in zip(self._names, now, before, strict=True) if a != b)


def _numpy_global() -> Any:
    return np.random.random_sample.__self__  # type: ignore[attr-defined]


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    """Leave the caller's global random streams as they were."""
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def drawing(names: frozenset[str]) -> str:
    return f"draws random numbers (from {' and '.join(sorted(names))})"
