"""The global generators as a run that was never stopped would have them.

Each epoch is seeded from the global generators, as with torch's loader. A restarted script has
seeded them anew, so its later epochs would repeat the first ones. They are the script's, and not
the loader's to set. So the loader draws from their saved states instead, and moves those on by as
many words as the script has drawn from the real ones.
"""

import contextlib
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker._rng import generators
from stoker._rng.generators import GLOBALS, States

_NEAR, _FAR = 1 << 18, 1 << 26  # Words that are searched: a millisecond's worth, and 0.3 seconds'.
_LARGEST_DRAW = 1 << 20
_MARK_WORDS = 4
_WORD = 4


def _draw(name: str, count: int) -> bytes:
    """The next 32-bit words of a global generator."""
    if name == "torch":
        return torch.empty(count, dtype=torch.int32, device="cpu").random_().numpy().tobytes()
    if name == "numpy":
        return np.random.randint(0, 1 << 32, count, np.uint32).tobytes()
    return random.randbytes(_WORD * count)


def _current(name: str) -> Any:
    return generators.state_of(GLOBALS[name])


def _advanced(name: str, state: Any, words: int) -> Any:
    with generators.borrowed({name: state}):
        for start in range(0, words, _LARGEST_DRAW):
            _draw(name, min(_LARGEST_DRAW, words - start))
        return _current(name)


def _seed_of(name: str, state: Any) -> int | None:
    """Only torch's generator remembers its seed."""
    return generators.torch_seed(state) if name == "torch" else None


def _distance(name: str, start: Any, end: Any, most: int) -> int | None:
    """The words that lead from one state to the other, if about `most` or fewer do."""
    if _seed_of(name, start) != _seed_of(name, end):
        return None
    with generators.borrowed({name: end}):
        mark = _draw(name, _MARK_WORDS)
        generators.restore(GLOBALS, {name: start})
        passed, count, words = 0, 256, b""
        while passed <= most:
            words += _draw(name, count)
            if (found := words.find(mark)) >= 0:
                return passed + found // _WORD
            passed += len(words) // _WORD - _MARK_WORDS
            words, count = words[-_WORD * _MARK_WORDS :], min(2 * count, _LARGEST_DRAW)
    return None


class _SavedGenerator:
    """The saved state of one global generator, kept in step with the script's draws.

    Loaders that were saved together share it.
    """

    def __init__(self, name: str, state: Any) -> None:
        self.name = name
        self.state = state  # None once the script has set the real generator, which then counts.
        self.seen = _current(name)  # The real one's state at the same moment.
        self.has_begun = self.is_in_force = False

    def begin(self) -> None:
        """Draws since the state was loaded are the new start's, such as a model's first weights."""
        if self.has_begun:
            return
        self.has_begun, name, now = True, self.name, _current(self.name)
        if now == self.seen or self.state is None:
            return
        if _distance(name, self.state, now, _NEAR) is not None:
            self.state = None  # The script has restored it.
        elif _seed_of(name, self.seen) != _seed_of(name, now) == _seed_of(name, self.state):
            self.seen = now  # The script has only now seeded it.
        else:
            self.catch_up(counts=False)

    def catch_up(self, counts: bool = True) -> bool:
        """Follow the script's draws, and say whether the loader is to draw from `state`."""
        name, now = self.name, _current(self.name)
        if self.state in (None, now):
            self.state = None
            return False
        if now == self.seen:
            return True
        if _seed_of(name, now) != _seed_of(name, self.seen):
            return False  # Perhaps only for a while, as under `fork_rng`.
        words = _distance(name, self.seen, now, _FAR)
        if words is None and self._may_be_reseeded(now):
            self.state = None
            return False
        if words and counts:
            self.state = _advanced(name, self.state, words)
        self.seen = now
        return True

    def _may_be_reseeded(self, now: Any) -> bool:
        """Whether the script may have seeded it, as opposed to drawing too much to count."""
        if (seed := _seed_of(self.name, now)) is None:
            return True
        fresh = generators.state_of(torch.Generator().manual_seed(seed))
        return _distance(self.name, fresh, now, _NEAR) is not None

    def enter(self) -> bool:
        if self.state is None or self.is_in_force or not self.catch_up():
            return False
        self.is_in_force = True
        generators.restore(GLOBALS, {self.name: self.state})
        return True

    def leave(self) -> bool:
        """Put the real generator back, moved on as far as the loader has drawn, if it has."""
        name, after, self.is_in_force = self.name, _current(self.name), False
        drew = after != self.state
        if drew:
            if (words := _distance(name, self.state, after, _FAR)) is None:
                self.state = None  # A sampler has seeded it, as it would have in the unbroken run.
                return True
            self.state, self.seen = after, _advanced(name, self.seen, words)
        generators.restore(GLOBALS, {name: self.seen})
        return drew


_latest: "weakref.WeakValueDictionary[str, _SavedGenerator]" = weakref.WeakValueDictionary()


def _shared(name: str, state: Any) -> _SavedGenerator:
    known, new = _latest.get(name), _SavedGenerator(name, state)
    if known is None or known.has_begun or (known.state, known.seen) != (state, new.seen):
        known = _latest[name] = new
    return known


class Continuation:
    """The generator states that a resumed loader draws from, in place of the global ones.

    With nothing `saved`, the loader draws from the global ones.
    """

    def __init__(self, saved: States) -> None:
        self.draws = 0  # Times that something was drawn while it was in force.
        self._generators = [_shared(n, one) for n, one in saved.items() if one != _current(n)]
        self._first: list[Any] | None = None

    def __bool__(self) -> bool:
        return any(generator.state is not None for generator in self._generators)

    def begin(self) -> None:
        """At an `iter()` that takes up the loaded state. A second one draws the same again."""
        for generator in self._generators:
            generator.begin()
        self.catch_up()
        if self._first is None:
            self._first = [generator.state for generator in self._generators]
        for generator, state in zip(self._generators, self._first, strict=True):
            generator.state = generator.state and state

    def catch_up(self) -> None:
        for generator in self._generators:
            if generator.state is not None and not generator.is_in_force:
                generator.catch_up()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        entered = [generator for generator in self._generators if generator.enter()]
        try:
            yield
        finally:
            self.draws += sum([generator.leave() for generator in entered])
