"""The memory of Mersenne Twisters, which all the global generators are.

Writing a state there is far quicker than a call to `seed`. Each layout is checked against the
generator's public state; where it is another, the public calls do the work.
"""

import ctypes
import functools
import random
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._rng.generators import NUMPY_GLOBAL, PYTHON_GLOBAL, state_of
from stoker._util.torch_private import TWISTER_MARK, twister_address

WORDS = 624
# The fields of torch's TWISTER_MARK, in 32-bit words. The initial seed takes the first two.
_LEFT, _NEXT, _STATE, _HOLDS_FLOAT, _HOLDS_DOUBLE = 2, 4, 5, 631, 634
_TORCH_WORDS = -(-TWISTER_MARK.size // 4)


class Twister(NamedTuple):
    """A generator's memory. To seed it, assign to `words[:]` and give each field its value."""

    words: Any
    # Its position in the words, and whether it holds the second of two normal draws.
    resets: Sequence[tuple[memoryview, int]] = ()


class _SeedingWords(NamedTuple):
    """A stand-in for `Twister.words` where the memory cannot be reached."""

    seed: Callable[[np.ndarray], None]

    def __setitem__(self, _: slice, words: memoryview) -> None:
        self.seed(np.asarray(words))


def _words_at(address: int, count: int, owner: object) -> memoryview:
    memory: Any = (ctypes.c_char * (4 * count)).from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B").cast("I")


def _python_words(generator: random.Random) -> memoryview:
    return _words_at(id(generator) + object.__basicsize__, WORDS + 1, generator)


def mark_reader(generator: Any) -> Callable[[], Any]:
    """A function whose value changes with each draw from any generator.

    Of a twister it reads the position and a few words, which is far quicker than `state_of`.
    """
    if isinstance(generator, random.Random):
        return _python_words(generator)[:4].tobytes
    is_torchs = isinstance(generator, torch.Generator) and generator.device.type == "cpu"
    if is_torchs and (address := twister_address(generator)):
        memory = _words_at(address, _TORCH_WORDS, generator)
        return functools.partial(TWISTER_MARK.unpack_from, memory)
    is_quick = generator is NUMPY_GLOBAL or isinstance(generator, np.random.Generator)
    if is_quick and type(engine := engine_of(generator)) is np.random.MT19937:
        return _words_at(engine.ctypes.state_address, WORDS + 1, engine)[-4:].tobytes
    return functools.partial(state_of, generator)


def engine_of(generator: Any) -> Any:
    """The bit generator behind a NumPy generator of either kind, or None."""
    return getattr(generator, "_bit_generator", None)


def of_private(generator: Any) -> Twister | None:
    """A generator's memory, if it is a twister that can be reached. Its words are drawn first."""
    if isinstance(generator, random.Random):
        return _reach_python(generator)
    if not isinstance(generator, torch.Generator):
        return _reach_numpy(generator)
    return _reach_torch(generator, {_LEFT: WORDS, _NEXT: 1})


def of_numpy() -> Twister:
    seeding = _SeedingWords(lambda words: np.random.seed(words[:8]))
    return _reach_numpy(NUMPY_GLOBAL) or Twister(seeding)


def _reach_numpy(generator: Any) -> Twister | None:
    engine = engine_of(generator)
    if type(engine) is not np.random.MT19937 or (offset := _has_gauss_offset()) <= 0:
        return None
    state: Any = engine.state["state"]
    memory = _words_at(engine.ctypes.state_address, WORDS + 1, engine)
    if (memory[0], memory[WORDS]) != (state["key"][0], state["pos"]):
        return None
    resets = [(memory[WORDS:], 0)]
    if isinstance(generator, np.random.RandomState):
        resets.append((_words_at(id(generator) + offset, 1, generator), 0))
    return Twister(memory[:WORDS], resets)


@functools.cache
def _has_gauss_offset() -> int:
    """Where in a `RandomState` the flag lies that says it holds a normal draw, or -1."""
    probe, held = np.random.RandomState(0), 0.123456789
    probe.set_state(("MT19937", np.ones(WORDS, np.uint32), 0, 1, held))
    return ctypes.string_at(id(probe), type(probe).__basicsize__).find(struct.pack("id", 1, held))


def of_random() -> Twister:
    seeding = _SeedingWords(lambda words: random.seed(words[:8].tobytes()))
    return _reach_python(PYTHON_GLOBAL) or Twister(seeding)


def _reach_python(generator: random.Random) -> Twister | None:
    *words, position = random.Random.getstate(generator)[1]
    memory = _python_words(generator)
    is_reached = (memory[0], memory[1]) == (position, words[0])
    return Twister(memory[1:], [(memory, 0)]) if is_reached else None


def _reach_torch(generator: torch.Generator, fields: dict[int, int]) -> Twister | None:
    if not (address := twister_address(generator)):
        return None
    memory = _words_at(address, _TORCH_WORDS, generator)
    fields = fields | {_HOLDS_FLOAT: 0, _HOLDS_DOUBLE: 0}
    resets = [(memory[at:], value) for at, value in fields.items()]
    return Twister(memory[_STATE : _STATE + WORDS], resets)


def of_torch(initial_seed: int) -> Twister:
    """`torch.initial_seed()` goes on returning `initial_seed`."""
    generator = torch.default_generator
    fields = dict(enumerate(struct.unpack("2I", struct.pack("Q", initial_seed))))
    if twister := _reach_torch(generator, fields | {_LEFT: 1, _NEXT: 0}):
        return twister
    state = torch.Generator().manual_seed(initial_seed).get_state()

    def seed(words: np.ndarray) -> None:  # torch.manual_seed would use only 32 bits.
        state.numpy()[24 : 24 + 8 * WORDS].view(np.uint64)[:] = words
        generator.set_state(state)

    return Twister(_SeedingWords(seed))


def can_set_aside() -> bool:
    is_reached = type(of_numpy().words) is type(of_random().words) is memoryview
    return is_reached and bool(twister_address(torch.default_generator))


class SetAside:
    """A context after which the global generators are as before. It takes a few microseconds."""

    def __init__(self) -> None:
        legacy, self._python = NUMPY_GLOBAL, PYTHON_GLOBAL
        engine, generator = legacy._bit_generator, torch.default_generator
        places = (
            _words_at(engine.ctypes.state_address, WORDS + 1, engine),
            _words_at(id(legacy) + _has_gauss_offset(), struct.calcsize("id") // 4, legacy),
            _python_words(self._python),
            _words_at(twister_address(generator), _TORCH_WORDS, generator),
        )
        self._memory = [words.cast("B") for words in places]

    def state(self) -> list[Any]:
        return [*map(memoryview.tobytes, self._memory), self._python.gauss_next]

    def __enter__(self) -> None:
        self._saved = self.state()

    def __exit__(self, *exception: object) -> None:
        self.restore(self._saved)

    def restore(self, state: list[Any]) -> None:
        *saved, self._python.gauss_next = state
        for memory, before in zip(self._memory, saved, strict=True):
            memory[:] = before
