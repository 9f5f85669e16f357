"""Finds a random generator that was cloned into every worker, and so repeats its draws."""

import pickle
import random
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker._inspect.walk import Reached, is_a, names_in, walk

GLOBAL_NAMES = ("random", "numpy.random", "torch")

_MOST_GENERATORS = 8
_BATCHES_WATCHED = 8
_DRAWS_SEARCHED = 1 << 15
_SHUFFLING = frozenset({"shuffle", "permutation", "permuted", "randperm", "pop"})


class DrawEvidence(NamedTuple):
    """A generator that a worker drew from, with fingerprints of its states."""

    path: str
    start: int
    later: tuple[int, ...]
    continued: bool  # The later states follow from the first: nobody reseeded it.


class _WatchedGenerator:
    def __init__(self, node: Reached) -> None:
        self.path, self.generator = node.name, node.value
        self.start = _state(self.generator)
        self.prints = [_fingerprint(self.start)]

    def moved(self) -> bool:
        latest = _fingerprint(_state(self.generator))
        if latest in self.prints:
            return False
        self.prints.append(latest)
        return True

    def draws(self) -> DrawEvidence:
        continued = _follows(self.start, _state(self.generator))
        return DrawEvidence(self.path, self.prints[0], tuple(self.prints[1:]), continued)


class GeneratorWatch:
    """Watches the generators on a worker's dataset through its first batches."""

    def __init__(self, roots: Mapping[str, Any], with_globals: bool = False) -> None:
        """`with_globals` adds the global generators, for a loader that seeds them only once."""
        dataset = roots.get("dataset")
        self._stream = is_a(dataset, "torch.utils.data", "IterableDataset")
        self._batches = 0
        try:
            nodes = list(walk(roots, budget=400, share=3))
            found = [node for node in nodes if _is_own_generator(node.value)]
            if found and self._stream:
                found = _without_shuffles(found, nodes)
            if with_globals and not self._stream:
                found = [*_global_generators(), *found]
            self._watched = [_WatchedGenerator(node) for node in found[:_MOST_GENERATORS]]
        except Exception:  # A generator of a kind that gives no state.
            self._watched = []

    def observe(self) -> list[DrawEvidence] | None:
        """Call after every batch. Returns evidence for `RepeatedRandomness`, if there is new."""
        if not self._watched:
            return None
        self._batches += 1
        evidence, watched = [], []
        for one in self._watched:
            try:
                # A stream that does not draw for every batch is ordering its shards.
                if not one.moved() and self._stream:
                    continue
                if len(one.prints) > (3 if self._stream else 2):
                    evidence.append(one.draws())
                elif self._batches < _BATCHES_WATCHED:
                    watched.append(one)
            except Exception:
                continue
        self._watched = watched
        return evidence or None


class RepeatedRandomness:
    """Compares the workers' evidence, and speaks once."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, str], tuple[int, DrawEvidence]] = {}
        self._said = False
        self.path = ""

    def add(
        self, worker_id: int, epoch_number: int, evidence: list[DrawEvidence] | None
    ) -> str | None:
        if self._said:
            return None
        for draws in evidence or ():
            alone = worker_id == 0 and all(worker == 0 for worker, _ in self._seen)
            for (worker, path), (epoch, other) in self._seen.items():
                across_epochs = alone or path in GLOBAL_NAMES
                compared = worker != worker_id or (across_epochs and epoch != epoch_number)
                if path == draws.path and compared and _same_draws(draws, other):
                    self._said, self.path = True, path
                    return _text(path, "every epoch" if worker == worker_id else "every worker")
            self._seen[worker_id, draws.path] = epoch_number, draws
        return None


def _global_generators() -> list[Reached]:
    import numpy as np
    import torch

    found = random.random.__self__, np.random.random_sample.__self__, torch.default_generator  # type: ignore[attr-defined]
    return [Reached((name,), one, 1.0) for name, one in zip(GLOBAL_NAMES, found, strict=True)]


def _text(path: str, where: str) -> str:
    if path in GLOBAL_NAMES:
        return (
            f"worker_init_fn gives the global generator of {path} a fixed seed, so {where} repeats "
            "the same random draws. Leave the seeding to the loader, or derive the seed from "
            "torch.utils.data.get_worker_info().seed, which differs for each worker and epoch."
        )
    return (
        f"The random generator {path} is copied into each worker with the same state, so {where} "
        "repeats the same random draws. Draw from the global generators of torch, numpy or "
        "random, which are seeded for you, or reseed it in worker_init_fn from "
        "torch.utils.data.get_worker_info().seed."
    )


def _same_draws(one: DrawEvidence, other: DrawEvidence) -> bool:
    cloned = one.start == other.start and one.continued and other.continued
    return cloned or one.later == other.later


def _is_own_generator(value: Any) -> bool:
    """Leave out the global generators, which the loader seeds, and those with no state."""
    if issubclass(type(value), random.Random):
        shared = random.random.__self__  # type: ignore[attr-defined]
        return value is not shared and not issubclass(type(value), random.SystemRandom)
    if is_a(value, "numpy.random", "RandomState"):
        return value is not sys.modules["numpy.random"].random_sample.__self__
    if is_a(value, "torch", "Generator"):
        return value is not sys.modules["torch"].default_generator and value.device.type == "cpu"
    return is_a(value, "numpy.random", "Generator")


def _without_shuffles(found: list[Reached], nodes: list[Reached]) -> list[Reached]:
    """Drop a stream's shuffles: its workers must agree on an order before they can divide it."""
    shuffling: set[str] = set()
    for node in nodes:
        if type(node.value) is types.FunctionType:
            names = names_in(node.value.__code__)
            if _SHUFFLING.intersection(names):
                shuffling.update(names)
    return [
        node
        for node in found
        if node.path[-1].rpartition(".")[2] not in shuffling and "shuffl" not in node.name.lower()
    ]


def _state(generator: Any) -> dict[str, Any]:
    """Return the state as a numpy bit generator takes it, or torch's seed and bytes."""
    import numpy as np

    if issubclass(type(generator), random.Random):
        *key, position = random.Random.getstate(generator)[1]
        words = np.array(key, dtype=np.uint32)
        return {"bit_generator": "MT19937", "state": {"key": words, "pos": position}}
    if is_a(generator, "torch", "Generator"):
        return {"seed": generator.initial_seed(), "state": generator.get_state().numpy().tobytes()}
    if is_a(generator, "numpy.random", "RandomState"):
        return dict(np.random.RandomState.get_state(generator, legacy=False))
    return dict(generator.bit_generator.state)


def _fingerprint(state: dict[str, Any]) -> int:
    inner = state["state"]
    values = inner.values() if isinstance(inner, dict) else [inner]
    plain = [value.tobytes() if hasattr(value, "tobytes") else value for value in values]
    return zlib.crc32(pickle.dumps(plain))


def _follows(start: dict[str, Any], later: dict[str, Any]) -> bool:
    """Tell whether drawing from `start` leads to `later`, by replaying both on copies."""
    import numpy as np

    if "seed" in start:
        return start["seed"] == later["seed"]
    copy = getattr(np.random, start["bit_generator"])(0)
    copy.state = later
    upcoming = copy.random_raw(2)
    copy.state = start
    stream = copy.random_raw(_DRAWS_SEARCHED)
    return bool(((stream[:-1] == upcoming[0]) & (stream[1:] == upcoming[1])).any())
