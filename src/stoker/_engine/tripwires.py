"""Live views into the global generators, whose first word changes with every draw.

Each is checked against the generator's public state, and is None if the layout is another.
"""

import ctypes
import random
import sys
from typing import Any

import numpy as np
import torch

from stoker._torch_private import twister_address

TORCH_SEED, TORCH_POSITION = 0, 2  # Words of torch's view; the latter is the one that changes.


def _words_at(address: int, count: int = 1, owner: object = None) -> Any:
    memory: Any = (ctypes.c_char * (8 * count)).from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B").cast("Q")


def of_numpy() -> Any:
    engine = getattr(np.random, "get_bit_generator", lambda: None)()
    if type(engine) is not np.random.MT19937:
        return None
    state: Any = engine.state["state"]
    view = _words_at(engine.ctypes.state_address + 4 * 623, owner=engine)
    return view if view[0] == state["pos"] << 32 | int(state["key"][-1]) else None


def of_random() -> Any:
    if sys.implementation.name != "cpython":
        return None
    words = random.getstate()[1]
    view = _words_at(id(getattr(random.getstate, "__self__", random)) + object.__basicsize__)
    return view if view[0] == words[0] << 32 | words[-1] else None


def of_torch() -> Any:
    address = twister_address(torch.default_generator)
    return _words_at(address, TORCH_POSITION + 1) if address else None
