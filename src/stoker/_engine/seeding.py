"""Seeding the global generators in a worker."""

import random
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker._engine import tripwires
from stoker._order.generators import States, capture_globals
from stoker._order.seeds import key_number, mix

_LOW_WORD = (1 << 32) - 1
_TRUSTED_AFTER = 64
_ALL = (True, True, True)  # torch, numpy and random.


def seed_as_stock_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & _LOW_WORD, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


class Seeder:
    """Seeds each sample from the base seed, or from whatever `worker_init_fn` seeded.

    Seeding costs more than a light sample does. So a generator that many samples have left
    alone is only watched, and a sample that does draw from it is loaded again, seeded.
    """

    def __init__(self, base_seed: int, before_init: States | None) -> None:
        self._origins = [base_seed] * 3
        if before_init is not None:
            for number, (name, state) in enumerate(capture_globals().items()):
                if state != before_init[name]:
                    text = repr(state).encode()
                    self._origins[number] = zlib.crc32(text) << 32 | zlib.adler32(text)
        self._initial_seed = torch.initial_seed()
        self._torch_words = tripwires.of_torch()
        torch_wire = self._torch_words and self._torch_words[tripwires.TORCH_POSITION :]
        wires = [torch_wire, tripwires.of_numpy(), tripwires.of_random()]
        self._wires: list[Any] = [wire or [0] for wire in wires]
        self._marks = [0, 0, 0]
        self._drawn_from = [wire is None for wire in wires]  # And so seeded for every sample.
        self._until_trust = _TRUSTED_AFTER
        self._all_idle = False
        self.begin(0)

    def begin(self, round: int) -> None:
        self._salts = [mix(mix(origin, n), round) for n, origin in enumerate(self._origins)]

    def mark(self) -> None:
        """Call before `load`, whenever anything else may have used the generators."""
        self._marks = [wire[0] for wire in self._wires]

    def load(self, get: Callable[[Any], Any], position: int, key: Any) -> Any:
        """`get(key)`, with the draws that belong to this position and key."""
        if not self._all_idle:
            seeded = _ALL if self._until_trust else self._drawn_from
            self._seed(mix(position, key if type(key) is int else key_number(key)), seeded)
            self.mark()
        try:
            sample = get(key)
        except Exception:
            if not self._missed_a_draw():
                raise
        else:
            if self._all_idle:
                first, second, third = self._wires
                if [first[0], second[0], third[0]] == self._marks:
                    return sample
            if not self._missed_a_draw():
                return sample
        return self.load(get, position, key)

    def _missed_a_draw(self) -> bool:
        """Note what the last sample drew from, and say whether any of that was not seeded."""
        missed = False
        for number, wire in enumerate(self._wires):
            if wire[0] != self._marks[number] and not self._drawn_from[number]:
                self._drawn_from[number], missed = True, not self._until_trust
        self._until_trust = max(0, self._until_trust - 1)
        self._all_idle = not self._until_trust and not any(self._drawn_from)
        return missed

    def seed_batch(self, position: int, keys: object, stage: int) -> None:
        """For `__getitems__` (stage 0) and `collate_fn` (stage 1)."""
        self._seed(mix(-2 - 2 * position - stage, key_number(keys)), _ALL)

    def _seed(self, bits: int, which: Sequence[bool]) -> None:
        if which[0]:
            torch.default_generator.manual_seed((bits ^ self._salts[0]) >> 1)
            self.report_initial_seed()
        if which[1]:
            np.random.seed((bits ^ self._salts[1]) >> 32)
        if which[2]:
            random.seed(bits ^ self._salts[2])

    def report_initial_seed(self) -> None:
        """Keep `torch.initial_seed()` at the worker's seed. It has no effect on the stream."""
        if self._torch_words is not None:
            self._torch_words[tripwires.TORCH_SEED] = self._initial_seed
        else:
            state = torch.default_generator.get_state()
            state.numpy().data[:8] = np.uint64(self._initial_seed).tobytes()
            torch.default_generator.set_state(state)
