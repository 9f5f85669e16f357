"""The states of random generators, as values that are cheap to take and to compare."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Generators = Mapping[str, Any]
States = dict[str, Any]
# The two modules answer to the same calls as the generators that they hide.
GLOBALS: Generators = {"torch": torch.default_generator, "numpy": np.random, "random": random}
TORCH_GLOBAL: Generators = {"torch": torch.default_generator}
# The generator behind each module's functions, by that module's name.
GLOBAL_INSTANCES: Generators = {
    "random": random._inst,  # type: ignore[attr-defined]
    "numpy.random": np.random.mtrand._rand,
    "torch": torch.default_generator,
}
NUMPY_GLOBAL = GLOBAL_INSTANCES["numpy.random"]
PYTHON_GLOBAL = GLOBAL_INSTANCES["random"]  # Its `gauss_next` is a held normal draw.
_KINDS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
_WORDS_AT_ONCE = 1 << 15


def is_private(value: Any) -> bool:
    """Whether it is a generator with a state of its own."""
    shared = value is torch.default_generator or issubclass(type(value), random.SystemRandom)
    return issubclass(type(value), _KINDS) and not shared


def is_global(value: Any) -> bool:
    return any(value is generator for generator in GLOBAL_INSTANCES.values())


def state_of(generator: Any) -> Any:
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


def checksum(state: Any) -> int:
    """A number that is equal for equal states, in any process."""
    return zlib.crc32(repr(state).encode())


def leads_to(start: Any, later: Any, most_words: int = _WORDS_AT_ONCE) -> bool:
    """Whether draws alone, with no seeding, took a generator from one state to the other."""
    if isinstance(start, bytes):
        return torch_seed(start) == torch_seed(later)
    engine, upcoming = _engine_in(start), _engine_in(later).random_raw(2)
    words = engine.random_raw(1)
    for _ in range(0, most_words, _WORDS_AT_ONCE):
        words = np.append(words[-1], engine.random_raw(_WORDS_AT_ONCE))
        if (words[1:][words[:-1] == upcoming[0]] == upcoming[1]).any():
            return True
    return False


def _engine_in(state: Any) -> Any:
    if isinstance(state, tuple):  # Python's generator is numpy's MT19937.
        state = {"bit_generator": "MT19937", "state": {"key": state[1][:-1], "pos": state[1][-1]}}
    copy = getattr(np.random, state["bit_generator"])(0)
    copy.state = _thawed(state)
    return copy


def capture(generators: Generators) -> States:
    return {name: state_of(generator) for name, generator in generators.items()}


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
