"""Random generators' states, as values that `torch.load(weights_only=True)` accepts."""

import base64
import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

States = dict[str, Any]
GLOBAL = torch.default_generator


def capture_globals() -> States:
    """Plain text and numbers, cheap to compare."""
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        numpy_state["state"]["key"] = _text(numpy_state["state"]["key"])
    else:
        numpy_state = _as_lists(numpy_state)
    return {
        "torch": state_of(torch.default_generator),
        "numpy": numpy_state,
        "random": random.getstate(),
    }


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def restore_globals(states: Mapping[str, Any]) -> None:
    if "torch" in states:
        set_state(torch.default_generator, states["torch"])
    if "numpy" in states:
        state = states["numpy"]
        if state["bit_generator"] == "MT19937":
            key = np.frombuffer(base64.b64decode(state["state"]["key"]), np.uint32)
            state = {**state, "state": {**state["state"], "key": key}}
        np.random.set_state(state)
    if "random" in states:
        version, words, gauss = states["random"]
        random.setstate((version, tuple(words), gauss))


def changed(before: States, after: States) -> States:
    """The earlier state of each generator that has moved."""
    return {name: state for name, state in before.items() if state != after[name]}


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    states = capture_globals()
    try:
        yield
    finally:
        restore_globals(states)


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def state_of(generator: torch.Generator) -> str:
    return _text(generator.get_state().numpy())


def set_state(generator: torch.Generator, state: str) -> None:
    generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))


def draw_seed(generator: torch.Generator | None) -> int:
    """One draw, exactly as the stock loader makes it."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
