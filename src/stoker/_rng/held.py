"""A generator that a dataset holds, which can be put in a state that follows from its own."""

import contextlib
import hashlib
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from stoker._rng import generators, twisters

_SEARCHES = 64  # After so many long runs of draws with no seeding, the next are taken on trust.
_WORDS_A_SECOND = 5e8  # More than any twister gives.
_HALF = np.uint64(32)


class HeldGenerator:
    """`seed` gives it a state for each sample, until the user's code seeds it."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self._twister = twisters.of_private(generator)
        self._engine: Any = None if self._twister else twisters.engine_of(generator)
        self._given: Any = None  # The twister's words, or the engine's state, as they were seeded.
        self._searches = _SEARCHES
        self._seeded_at = 0.0
        self.is_left_alone = self._twister is self._engine is None
        self.take_origin()

    def take_origin(self) -> None:
        """Derive later seeds from the state that the generator has now."""
        origin = hashlib.shake_128(repr(generators.state_of(self.generator)).encode())
        # Odd, so that no product loses a bit of a sample's number.
        self._table = np.frombuffer(origin.digest(4 * twisters.WORDS), "<u8") | np.uint64(1)
        self._key = self._table[:4].tobytes()
        self._given = None

    @contextlib.contextmanager
    def left_alone_if_used(self) -> Iterator[None]:
        """Also if the block seeds it to the state that it had."""
        words = self._twister.words if self._twister else [0]
        words[0] ^= 1  # A twister that has been seeded never draws on this bit.
        before = generators.state_of(self.generator)
        yield
        if generators.state_of(self.generator) == before:
            words[0] ^= 1
        else:
            self.is_left_alone = True

    def seed(self, number: int, now: float) -> None:
        """`number` has 64 well-stirred bits, and `now` is the process's CPU time."""
        if self.is_left_alone or self.was_seeded_by_user():
            self.is_left_alone = True
        elif self._twister is not None:
            pairs = self._table * np.uint64(number)
            pairs ^= pairs >> _HALF  # A product's low bits depend on few bits of the number.
            self._given, self._seeded_at = pairs.tobytes(), now
            self._twister.words[:] = memoryview(self._given).cast("I")
            for field, value in self._twister.resets:
                field[0] = value
            if isinstance(self.generator, random.Random):
                self.generator.gauss_next = None  # type: ignore[attr-defined]
        else:
            halves = (xxhash.xxh3_128_intdigest(self._key, seed) for seed in (number, number ^ 1))
            self._given = _engine_state(self._engine, *halves)
            if isinstance(self.generator, np.random.RandomState):
                self.generator.set_state(self._given)  # It drops a normal draw that was held back.
            else:
                self._engine.state = self._given

    def has_drawn(self) -> bool:
        """Since `seed`."""
        if self._given is None or self.is_left_alone:
            return False
        if self._twister is None:
            return repr(self._engine.state) != repr(self._given)
        has_moved = any(field[0] != value for field, value in self._twister.resets)
        return has_moved or self._twister.words.tobytes() != self._given

    def was_seeded_by_user(self) -> bool:
        """Whether its state is one that draws alone cannot have led to since `seed`."""
        if self._given is None:
            return False
        if self._twister is None:
            return _stream_of(self._engine.state) != _stream_of(self._given)
        words = self._twister.words.tobytes()
        if words == self._given or not self._searches:
            return False
        self._searches -= 1
        seconds = time.process_time() - self._seeded_at + 0.01  # The clock may be that coarse.
        start, later = (
            {"bit_generator": "MT19937", "state": {"key": np.frombuffer(key, np.uint32), "pos": 0}}
            for key in (self._given, words)
        )
        return not generators.leads_to(start, later, int(seconds * _WORDS_A_SECOND))


# By engine. Several loaders of a Zip may hold one generator, whose first state must count for all.
_held: dict[int, HeldGenerator] = {}


def held_generator(generator: Any) -> HeldGenerator:
    key = id(twisters.engine_of(generator) or generator)
    return _held.get(key) or _held.setdefault(key, HeldGenerator(generator))


def is_seeded_by_loader(generator: Any) -> bool:
    held = _held.get(id(twisters.engine_of(generator) or generator))
    return held is not None and not held.is_left_alone


def _engine_state(engine: Any, first: int, second: int) -> dict[str, Any]:
    if not isinstance(engine, np.random.PCG64 | np.random.PCG64DXSM):
        return dict(type(engine)(first).state)
    state = {"state": first, "inc": second | 1}
    return {"bit_generator": type(engine).__name__, "state": state, "has_uint32": 0, "uinteger": 0}


def _stream_of(state: dict[str, Any]) -> Any:
    """The part of a NumPy engine's state that seeding sets and draws keep."""
    inner = state["state"]
    return inner.get("inc") or list(inner.get("key", ()))
