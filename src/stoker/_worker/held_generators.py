"""Seeding the generators that a dataset and its transforms hold, which each worker has copied."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from stoker._guards.content import hash_of
from stoker._inspect.objects import fields
from stoker._inspect.walk import Reached, walk
from stoker._protocol.messages import WorkerSpec
from stoker._rng import generators, twisters
from stoker._rng.held import HeldGenerator, held_generator
from stoker._worker.wrappers import innermost

_MOST_OBJECTS = 100_000
_FEW = 8  # Of more generators, each sample seeds only those of its own source.
_SAMPLES_KEPT = 4  # An attribute that stays the same for so many is no note on one sample.
_DISAGREE = (
    "The workers have drawn different values for the attribute {attribute} from {name}, since the "
    "loader seeds that generator for each sample. Set the attribute in __init__, or pass "
    "repair=False."
)
_TABLES = list, tuple, dict, np.ndarray, torch.Tensor


def _walk(roots: Mapping[str, Any]) -> Iterator[Reached]:
    return walk(roots, budget=_MOST_OBJECTS, share=4, all_datasets=True)


def _can_seed(value: Any) -> bool:
    if not generators.is_private(value) or generators.is_global(value):
        return False
    if isinstance(value, torch.Generator):
        return value.device.type == "cpu"
    return twisters.engine_of(value) is not twisters.engine_of(generators.NUMPY_GLOBAL)


def _may_hold_any(spec: WorkerSpec) -> bool:
    return spec.stateless or not spec.is_stateless  # No type that is known to be stateless does.


def holds_generators(spec: WorkerSpec) -> bool:
    return _may_hold_any(spec) and any(_can_seed(node.value) for node in _walk(spec.roots()))


class HeldGenerators:
    """Each is seeded from its own first state and the sample's place, unless the user seeds it."""

    def __init__(self, spec: WorkerSpec, tell: Callable[[str, Any], None]) -> None:
        """It is made before `worker_init_fn` runs."""
        self._dataset = spec.dataset
        self._all: dict[int, HeldGenerator] = {}  # By the id of each generator found.
        self._holders: dict[HeldGenerator, tuple[str, Any]] = {}
        self._by_source: dict[int, list[HeldGenerator]] = {}
        self._salt = b""
        self._tell = tell
        self._seeded: Iterable[HeldGenerator] = ()  # For the sample that is loading.
        self._idle: set[HeldGenerator] = set()  # Those of datasets, until their first draw.
        self._drawn: dict[tuple[str, str], _Drawn] = {}
        if spec.repairs and not spec.is_stream and _may_hold_any(spec):
            self._find(spec.roots())

    def _find(self, roots: Mapping[str, Any]) -> None:
        reached = {}
        for node in _walk(roots):
            reached[node.path] = node.value
            # A long list of generators has one for each sample, and only some are reached.
            if _can_seed(generator := node.value) and node.weight == 1:
                one = self._all[id(generator)] = held_generator(generator)
                self._holders[one] = node.name, (holder := reached.get(node.path[:-1]))
                if hasattr(type(holder), "__getitem__") and fields(holder):
                    self._idle.add(one)

    def seeds_any(self) -> bool:
        return not all(one.is_left_alone for one in self._holders)

    def __bool__(self) -> bool:
        return bool(self._all)

    @contextlib.contextmanager
    def leaving_alone_the_seeded(self) -> Iterator[None]:
        """Around `worker_init_fn`."""
        with contextlib.ExitStack() as stack:
            for one in self._holders:
                stack.enter_context(one.left_alone_if_used())
            yield

    @contextlib.contextmanager
    def following_the_seeded(self) -> Iterator[None]:
        """Around `set_epoch` and other changes, which seed all workers' copies alike."""
        before = {one: generators.state_of(one.generator) for one in self._holders}
        yield
        for one, state in before.items():
            if generators.state_of(one.generator) != state:
                one.take_origin()

    def begin(self, base_seed: int | None, round: int) -> None:
        """With no `base_seed`, new workers repeat the last ones' draws, as on torch's loader."""
        self._salt = f"{base_seed} {round} ".encode()

    def seed(self, position: int, number: int, key: Any = None) -> None:
        """`number` stands for the key or keys. With no `key`, it is for a whole batch."""
        place = b"%b%d %d" % (self._salt, position, number)
        is_routed = key is not None and len(self._holders) > _FEW
        self._seeded = self._of_source(key) if is_routed else self._holders
        number, now = xxhash.xxh3_64_intdigest(place), time.process_time()
        for one in self._seeded:
            one.seed(number, now)

    def _of_source(self, key: Any) -> list[HeldGenerator]:
        source = innermost(self._dataset, key)[1]
        if id(source) not in self._by_source:
            found = (self._all.get(id(node.value)) for node in _walk({"": source}))
            self._by_source[id(source)] = list(filter(None, found))
        return self._by_source[id(source)]

    def load(self, get: Callable[[Any], Any], key: Any) -> Any:
        """`get(key)`, with a watch for a table, such as an order, that a dataset draws only once.

        On torch's loader all workers draw the same table, and here each would draw its own.
        """
        watched = [
            (one, _tables(self._holders[one][1])) for one in self._seeded if one in self._idle
        ]
        sample = get(key)
        for one, before in watched:
            if one.has_drawn():
                self._idle.remove(one)
                name, holder = self._holders[one]
                for attribute, table in _tables(holder).items():
                    number, is_whole = (0, False) if attribute in before else hash_of(table)
                    if is_whole and not one.was_seeded_by_user():
                        self._drawn[name, attribute] = _Drawn(holder, table, number)
        for (name, attribute), drawn in list(self._drawn.items()) if self._drawn else ():
            drawn.samples += 1
            is_kept = fields(drawn.holder).get(attribute) is drawn.table
            if not is_kept or drawn.samples == _SAMPLES_KEPT:
                del self._drawn[name, attribute]
            if is_kept and drawn.samples == _SAMPLES_KEPT:
                text = _DISAGREE.format(name=name, attribute=attribute)
                self._tell("drawn table", (f"{name} {attribute}", drawn.hash, text))
        return sample


@dataclass
class _Drawn:
    """A table that appeared on a dataset with its generator's first draw."""

    holder: Any
    table: Any
    hash: int
    samples: int = 0  # Since then.


def _tables(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in fields(holder).items() if isinstance(value, _TABLES)}
