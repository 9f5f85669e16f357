"""The states of random generators, as values that are cheap to take and to compare."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Generators = Mapping[str, Any]
States = dict[str, Any]
# The two modules answer to the same calls as the generators that they hide.
GLOBALS: Generators = {"torch": torch.default_generator, "numpy": np.random, "random": random}
TORCH_GLOBAL: Generators = {"torch": torch.default_generator}


def is_private(value: Any) -> bool:
    """Whether it is a generator with a state of its own."""
    kinds = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
    shared = value is torch.default_generator or isinstance(value, random.SystemRandom)
    return isinstance(value, kinds) and not shared


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _frozen(generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return _frozen(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _thawed(state)
    elif generator is random or isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    else:
        generator.set_state(_thawed(state))


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return [value.tobytes(), value.dtype.str] if isinstance(value, np.ndarray) else value


def _thawed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return np.frombuffer(value[0], value[1]).copy() if isinstance(value, list) else value


def capture(generators: Generators) -> States:
    return {name: _state_of(generator) for name, generator in generators.items()}


def capture_globals() -> States:
    return capture(GLOBALS)


def restore(generators: Generators, states: States) -> None:
    for name, state in states.items():
        if name in generators:
            _set_state(generators[name], state)


def changed(before: States, after: States) -> States:
    """The earlier state of each generator that has moved."""
    return {name: state for name, state in before.items() if state != after[name]}


@contextlib.contextmanager
def preserved(generators: Generators) -> Iterator[None]:
    states = capture(generators)
    try:
        yield
    finally:
        restore(generators, states)


def globals_preserved() -> contextlib.AbstractContextManager[None]:
    return preserved(GLOBALS)


@contextlib.contextmanager
def borrowed(states: States) -> Iterator[None]:
    """Put some global generators in these states for a while."""
    with preserved({name: GLOBALS[name] for name in states}):
        restore(GLOBALS, states)
        yield


def draw_seed(generator: torch.Generator | None) -> int:
    """One draw, exactly as the stock loader makes it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def torch_seed(state: bytes) -> int:
    """The `initial_seed()` of a torch generator in this state."""
    return int.from_bytes(state[:8], sys.byteorder)
