"""Seeding the global generators in a worker."""

import ctypes
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker._order.generators import States, capture_globals
from stoker._order.seeds import key_number, mix

_LOW_WORD = (1 << 32) - 1
_TRUSTED_AFTER = 64
_seed_torch = torch.default_generator.manual_seed


def seed_as_stock_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & _LOW_WORD, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def _words_at(address: int, owner: object = None) -> Any:
    memory: Any = (ctypes.c_char * 8).from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B").cast("Q")


def _numpy_tripwire() -> Any:
    """A live view of numpy's global generator that changes with every draw, if there is one."""
    engine = getattr(np.random, "get_bit_generator", lambda: None)()
    if type(engine) is not np.random.MT19937:
        return None
    state: Any = engine.state["state"]
    view = _words_at(engine.ctypes.state_address + 4 * 623, engine)
    return view if view[0] == state["pos"] << 32 | int(state["key"][-1]) else None


def _random_tripwire() -> Any:
    if sys.implementation.name != "cpython":
        return None
    words = random.getstate()[1]
    view = _words_at(id(getattr(random.getstate, "__self__", random)) + object.__basicsize__)
    return view if view[0] == words[0] << 32 | words[-1] else None


class Seeder:
    """Seeds each sample from the base seed, or from whatever `worker_init_fn` seeded.

    Seeding numpy and `random` costs more than a light sample does. So once many samples have
    left them alone they are only watched, and a sample that does draw is loaded again, seeded.
    """

    def __init__(self, base_seed: int, before_init: States | None) -> None:
        self._origins = [base_seed] * 3
        self._initial_seed: bytes | None = None
        if before_init is not None:
            for number, (name, state) in enumerate(capture_globals().items()):
                if state != before_init[name]:
                    text = repr(state).encode()
                    self._origins[number] = zlib.crc32(text) << 32 | zlib.adler32(text)
            self._initial_seed = np.uint64(torch.initial_seed()).tobytes()
        self._numpy_wire, self._random_wire = _numpy_tripwire(), _random_tripwire()
        self._watching = self._numpy_wire is not None and self._random_wire is not None
        self._untouched = 0
        self.begin(0)

    def begin(self, round: int) -> None:
        self._torch, self._numpy, self._random = (
            mix(mix(origin, number), round) for number, origin in enumerate(self._origins)
        )

    def load(self, get: Callable[[Any], Any], position: int, key: Any) -> Any:
        """`get(key)`, with the draws that belong to this position and key."""
        bits = mix(position, key if type(key) is int else key_number(key))
        if not self._watching:
            self._seed(bits)
            return get(key)
        trusted = self._untouched >= _TRUSTED_AFTER
        if trusted and self._initial_seed is None:
            _seed_torch((bits ^ self._torch) >> 1)
        else:
            self._seed(bits, torch_only=trusted)
        numpy_wire, random_wire = self._numpy_wire, self._random_wire
        numpy_mark, random_mark = numpy_wire[0], random_wire[0]
        self._untouched += 1
        try:
            sample = get(key)
        except Exception:
            self._watching = numpy_wire[0] == numpy_mark and random_wire[0] == random_mark
            if self._watching or not trusted:
                raise
        else:
            self._watching = numpy_wire[0] == numpy_mark and random_wire[0] == random_mark
            if self._watching or not trusted:
                return sample
        return self.load(get, position, key)

    def seed_batch(self, position: int, keys: object, stage: int) -> None:
        """For `__getitems__` (stage 0) and `collate_fn` (stage 1)."""
        self._seed(mix(-2 - 2 * position - stage, key_number(keys)))

    def _seed(self, bits: int, torch_only: bool = False) -> None:
        generator = torch.default_generator
        generator.manual_seed((bits ^ self._torch) >> 1)
        if not torch_only:
            np.random.seed((bits ^ self._numpy) >> 32)
            random.seed(bits ^ self._random)
        if self._initial_seed is not None:
            # The state begins with the seed to report, which has no effect on the stream.
            state = generator.get_state()
            state.numpy().data[:8] = self._initial_seed
            generator.set_state(state)
