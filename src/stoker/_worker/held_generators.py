"""Seeding the generators that a dataset and its transforms hold, which each worker has copied."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stoker._inspect.objects import fields
from stoker._inspect.walk import Reached, walk
from stoker._protocol.messages import WorkerSpec
from stoker._rng import generators, twisters
from stoker._rng.held import HeldGenerator, held_generator
from stoker._util.errors import StokerError
from stoker._worker.wrappers import innermost

_MOST_OBJECTS = 100_000
_FEW = 8  # Of more generators, each sample seeds only those of its own source.
_FIRST_SAMPLES = 8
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

    def __init__(self, spec: WorkerSpec) -> None:
        """It is made before `worker_init_fn` runs."""
        self._dataset = spec.dataset
        self._all: dict[int, HeldGenerator] = {}  # By the id of each generator found.
        self._holders: dict[HeldGenerator, tuple[str, Any]] = {}
        self._by_source: dict[int, list[HeldGenerator]] = {}
        self._salt = b""
        self._samples = 0
        self._built: dict[HeldGenerator, str] = {}  # An attribute that the first sample set.
        if spec.repairs and not spec.is_stream and _may_hold_any(spec):
            self._find(spec.roots())

    def _find(self, roots: Mapping[str, Any]) -> None:
        reached = {}
        for node in _walk(roots):
            reached[node.path] = node.value
            if _can_seed(generator := node.value):
                one = self._all[id(generator)] = held_generator(generator)
                self._holders[one] = node.name, reached.get(node.path[:-1])

    def __bool__(self) -> bool:
        return bool(self._all)

    @contextlib.contextmanager
    def leaving_alone_the_seeded(self) -> Iterator[None]:
        """Around `worker_init_fn`."""
        before = {one: generators.state_of(one.generator) for one in self._holders}
        yield
        for one, state in before.items():
            one.is_left_alone |= generators.state_of(one.generator) != state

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
        for one in self._of_source(key) if is_routed else self._holders:
            one.seed(place)

    def _of_source(self, key: Any) -> list[HeldGenerator]:
        source = innermost(self._dataset, key)[1]
        if id(source) not in self._by_source:
            found = (self._all.get(id(node.value)) for node in _walk({"": source}))
            self._by_source[id(source)] = list(filter(None, found))
        return self._by_source[id(source)]

    def load(self, get: Callable[[Any], Any], key: Any) -> Any:
        """`get(key)`. It raises if a generator serves only to build a table, such as an order.

        On torch's loader all workers build the same table, and here each has drawn its own.
        """
        self._samples += 1
        if self._samples > 1 and not self._built:
            return get(key)
        watched = self._built if self._samples > 1 else self._holders
        before = {one: (generators.state_of(one.generator), self._tables(one)) for one in watched}
        sample = get(key)
        for one, (state, tables) in before.items():
            if generators.state_of(one.generator) == state:
                continue
            self._built.pop(one, None)
            is_ours = self._samples == 1 and not (one.is_left_alone or one.was_seeded_by_user())
            if is_ours and (built := self._tables(one) - tables):
                self._built[one] = min(built)
        if self._samples >= _FIRST_SAMPLES and self._built:
            one, attribute = next(iter(self._built.items()))
            raise StokerError(
                f"{self._holders[one][0]} was drawn from only for a worker's first sample, which "
                f"also set the attribute {attribute}. The loader seeds that generator for each "
                "sample, so the workers would not agree on that attribute. Set it in __init__, or "
                "pass repair=False."
            )
        return sample

    def _tables(self, one: HeldGenerator) -> set[str]:
        """The attributes of the generator's holder that are containers or arrays."""
        attributes = fields(self._holders[one][1]).items()
        return {name for name, value in attributes if isinstance(value, _TABLES)}
