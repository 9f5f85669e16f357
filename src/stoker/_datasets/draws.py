"""Noticing that a dataset draws random numbers."""

from __future__ import annotations

import contextlib
import ctypes
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker._datasets.definitions import reachable

_OWN_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MERSENNE_BYTES = 625 * 4  # 624 words and a position


def _numpy_state() -> Any:
    source = np.random.get_bit_generator() if hasattr(np.random, "get_bit_generator") else None
    if type(source) is np.random.MT19937:  # get_state() takes ten times as long.
        return ctypes.string_at(source.ctypes.state_address, _MERSENNE_BYTES)
    return _frozen(np.random.get_state(legacy=False))


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return [_frozen(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _frozen(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _frozen(generator.get_state(legacy=False))
    return generator.getstate()


class Generators:
    """The global generators, and those that a dataset holds or names."""

    def __init__(self, dataset: Any, ignored: frozenset[str] = frozenset()) -> None:
        self._ignored = ignored
        self._own: dict[str, list[Any]] = {}
        for value in reachable(dataset):
            if isinstance(value, _OWN_KINDS) and not isinstance(value, random.SystemRandom):
                self._own.setdefault(f"its own {type(value).__name__}", []).append(value)

    def states(self) -> dict[str, Any]:
        return {
            "torch": _state(torch.default_generator),
            "numpy.random": _numpy_state(),
            "random": random.getstate(),
            **{name: [_state(one) for one in found] for name, found in self._own.items()},
        }

    def moved_since(self, before: dict[str, Any]) -> frozenset[str]:
        now = self.states()
        return frozenset(name for name in now if now[name] != before[name]) - self._ignored


@contextlib.contextmanager
def streams_kept() -> Iterator[None]:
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
