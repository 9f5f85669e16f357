"""A guard against a generator that is copied into every worker, and so repeats its draws."""

import contextlib
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker._inspect.objects import is_a, names_in
from stoker._inspect.walk import Reached, walk

GLOBAL_NAMES = ("random", "numpy.random", "torch")

_MOST_GENERATORS = 8
_BATCHES_WATCHED = 8
_SHUFFLING = frozenset({"shuffle", "permutation", "permuted", "randperm", "pop"})


class DrawEvidence(NamedTuple):
    """A generator that a worker drew from, with checksums of its first and later states."""

    path: str
    start: int
    later: tuple[int, ...]
    continued: bool  # The later states follow from the first: nobody reseeded it.


class _WatchedGenerator(NamedTuple):
    """A generator, its first state, and a checksum of each state that it has had."""

    path: str
    generator: Any
    start: Any
    checksums: list[int]


class GeneratorWatch:
    """A worker's watch on its dataset's generators, through the first batches."""

    def __init__(self, roots: Mapping[str, Any], with_globals: bool = False) -> None:
        """`with_globals` adds the global generators, for a loader that seeds them only once."""
        from stoker._rng import generators  # It needs torch, which the doctor's command does not.

        self._stream = is_a(roots.get("dataset"), "torch.utils.data", "IterableDataset")
        self._batches = 0
        self._watched: list[_WatchedGenerator] = []
        nodes = list(walk(roots, budget=400, share=3))
        found = [
            node
            for node in nodes
            if generators.is_private(node.value)
            and not generators.is_global(node.value)
            and not (is_a(node.value, "torch", "Generator") and node.value.device.type != "cpu")
        ]
        if found and self._stream:
            found = _without_shuffles(found, nodes)
        if with_globals and not self._stream:
            found[:0] = [Reached((n,), one) for n, one in generators.GLOBAL_INSTANCES.items()]
        with contextlib.suppress(Exception):  # A generator of a kind that gives no state.
            for node in found[:_MOST_GENERATORS]:
                start = generators.state_of(node.value)
                checksums = [generators.checksum(start)]
                self._watched.append(_WatchedGenerator(node.name, node.value, start, checksums))

    def observe(self) -> list[DrawEvidence] | None:
        """Call after every batch. Returns evidence for `RepeatedRandomness`, if there is new."""
        if not self._watched:
            return None
        from stoker._rng import generators, held

        self._batches += 1
        evidence, watched = [], []
        for one in self._watched:
            if held.is_seeded_by_loader(one.generator):
                continue
            with contextlib.suppress(Exception):
                state, checksums = generators.state_of(one.generator), one.checksums
                if (latest := generators.checksum(state)) not in checksums:
                    checksums.append(latest)
                elif self._stream:  # One that does not draw for every batch orders its shards.
                    continue
                if len(checksums) > (3 if self._stream else 2):
                    later, continued = tuple(checksums[1:]), generators.leads_to(one.start, state)
                    evidence.append(DrawEvidence(one.path, checksums[0], later, continued))
                elif self._batches < _BATCHES_WATCHED:
                    watched.append(one)
        self._watched = watched
        return evidence or None


class RepeatedRandomness:
    """A comparison of the workers' evidence, which gives a warning's text at most once."""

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
