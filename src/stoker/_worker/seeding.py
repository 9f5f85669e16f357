"""Seeding the global generators in a worker."""

import ctypes
import functools
import hashlib
import random
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker._native import native
from stoker._rng import generators, twisters
from stoker._rng.generators import States, capture_globals
from stoker._rng.seeds import key_number, mix
from stoker._transport.segment import address_of
from stoker._util.patching import attribute_set
from stoker._worker.held_generators import HeldGenerators

_LOW_WORD = (1 << 32) - 1
_MASK = (1 << 64) - 1


def seed_as_stock_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    # torch notes the caller's stack for each accelerator, and would read every file in it.
    with attribute_set(sys, "tracebacklimit", 0):
        torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & _LOW_WORD, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


class Seeder:
    """Seeds each sample from the base seed, or from whatever `worker_init_fn` seeded.

    The generators' own seeding costs more than a light sample does, and torch's uses only 32
    bits. So a generator's whole state is written, as the epoch's table of random numbers times a
    64-bit hash of the sample's position and key.
    """

    def __init__(self, base_seed: int, before_init: States | None) -> None:
        self._origins = [hashlib.shake_128(f"{n} {base_seed}".encode()) for n in range(3)]
        if before_init is not None:
            for number, (name, state) in enumerate(capture_globals().items()):
                if state != before_init[name]:
                    self._origins[number] = hashlib.shake_128(f"{number} {state!r}".encode())
        self._initial_seed = seed = torch.initial_seed()
        self._twisters = twisters.of_torch(seed), twisters.of_numpy(), twisters.of_random()
        self._python = generators.PYTHON_GLOBAL
        self._tables = np.zeros((3, twisters.WORDS // 2), np.uint64)
        self._place, self._write_states = _state_writer(self._tables, self._twisters)
        self.begin(0)

    def begin(self, round: int) -> None:
        for table, origin in zip(self._tables, self._origins, strict=True):
            source = origin.copy()
            source.update(f" {round}".encode())
            # Odd, so that no product loses a bit of the hash.
            table[:] = np.frombuffer(source.digest(table.nbytes), "<u8") | np.uint64(1)

    def load(self, get: Callable[[Any], Any], position: int, key: Any) -> Any:
        """`get(key)`, with the draws that belong to this position and key."""
        place = self._place
        place[0] = position
        place[1] = (key if type(key) is int else key_number(key)) & _MASK
        self._write_states()
        self._python.gauss_next = None
        return get(key)

    def seed_batch(self, position: int, keys: object, stage: int) -> None:
        """For `__getitems__` (stage 0) and `collate_fn` (stage 1)."""
        self.load(int, _batch_position(position, stage), key_number(keys))

    def report_initial_seed(self) -> None:
        """Put `torch.initial_seed()` back at the worker's seed, between samples."""
        if torch.initial_seed() != self._initial_seed:
            torch.default_generator.manual_seed(self._initial_seed)


class SeederWithHeld(Seeder):
    """A seeder for a dataset that also holds generators of its own."""

    def __init__(self, base_seed: int, before_init: States | None, held: HeldGenerators) -> None:
        super().__init__(base_seed, before_init)
        self._held = held

    def load(self, get: Callable[[Any], Any], position: int, key: Any) -> Any:
        self._held.seed(position, key_number(key), key)
        return self._held.load(functools.partial(super().load, get, position), key)

    def seed_batch(self, position: int, keys: object, stage: int) -> None:
        position, number = _batch_position(position, stage), key_number(keys)
        self._held.seed(position, number)
        super().load(int, position, number)


def _batch_position(position: int, stage: int) -> int:
    """A position that no sample has."""
    return (-2 - 2 * position - stage) & _MASK


def _state_writer(
    tables: np.ndarray, targets: Sequence[twisters.Twister]
) -> tuple[memoryview, Callable[[], None]]:
    """Room for a sample's position and key, and a function that seeds the targets from them."""
    core, resets = native.core(), [reset for target in targets for reset in target.resets]
    if core is None or any(type(target.words) is not memoryview for target in targets):
        return _numpy_writer(tables, targets, resets)
    # The `Seeding` of _native/core/seed.c.
    fields = [tables.ctypes.data, *(address_of(target.words) for target in targets), len(resets)]
    fields += [number for field, value in resets for number in (address_of(field), value)]
    seeding = bytearray(struct.pack(f"2Q{len(fields)}P", 0, 0, *fields))
    write = ctypes.PYFUNCTYPE(None)(("stoker_seed", core))  # It keeps the GIL.
    write.argtypes = None  # type: ignore[assignment]
    argument = ctypes.byref(ctypes.c_char.from_buffer(seeding))
    return memoryview(seeding)[:16].cast("Q"), functools.partial(write, argument)


def _numpy_writer(
    tables: np.ndarray, targets: Sequence[twisters.Twister], resets: list[tuple[memoryview, int]]
) -> tuple[memoryview, Callable[[], None]]:
    place = memoryview(bytearray(16)).cast("Q")
    flat, factor, half = tables.reshape(-1), np.zeros((), np.uint64), np.array(32, np.uint64)
    pairs, high = np.empty_like(flat), np.empty_like(flat)
    states = pairs.view(np.uint32).reshape(len(targets), -1)
    copies = [(target.words, state.data) for target, state in zip(targets, states, strict=True)]

    def write() -> None:
        factor[()] = mix(place[0], place[1])
        np.multiply(flat, factor, pairs)
        # A product's low bits depend on few bits of the hash.
        np.bitwise_xor(pairs, np.right_shift(pairs, half, high), pairs)
        for words, state in copies:
            words[:] = state
        for field, value in resets:
            field[0] = value

    return place, write
