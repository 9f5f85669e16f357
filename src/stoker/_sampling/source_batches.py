"""How a `Mix` follows a sampler, and its batches of one source each under `batch_sizes`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from stoker._rng.generators import draw_seed
from stoker._rng.seeds import mix as mix_seeds
from stoker._sampling import samplers
from stoker._sampling.buckets import Buckets
from stoker._sampling.mix import Mix
from stoker._sampling.rank_shares import deal
from stoker._sampling.wrapped_mix import wrapped_mixes
from stoker._util.errors import warn

_INDIFFERENT = (SequentialSampler, RandomSampler, DistributedSampler, BatchSampler)
# Their samplers shuffle, shard or pass on indices, and never look at a sample.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torchdata")


class SourceBatches:
    """A batch sampler that takes rank, seed, epoch and shuffling from the loader's sampler."""

    def __init__(self, mix: Mix, index_sampler: Any) -> None:
        self.sampler = samplers.unbatched(index_sampler)
        if samplers.covered_length(self.sampler) != len(mix):
            raise ValueError(
                "a Mix with batch_sizes makes its own batches, so it cannot follow this "
                f"{type(self.sampler).__name__}. Use shuffle=, or a SequentialSampler, a "
                "RandomSampler without replacement or a DistributedSampler over the whole Mix."
            )
        assert mix._batch_sizes is not None
        self._mix = mix
        self._sizes = mix._batch_sizes
        self._drop_last = type(index_sampler) is BatchSampler and index_sampler.drop_last
        sharded = isinstance(self.sampler, DistributedSampler)
        self._world = self.sampler.num_replicas if sharded else 1
        self._drop_uneven = sharded and self.sampler.drop_last

    def _steps(self, source: int, used: int, world: int) -> int:
        whole, rest = divmod(max(0, self._mix._counts[source] - used), self._sizes[source] * world)
        rows = rest // world if self._drop_uneven else -(-rest // world)
        return whole + (rows == self._sizes[source] if self._drop_last else rows > 0)

    def __len__(self) -> int:
        return sum(self._steps(source, 0, self._world) for source in range(len(self._sizes)))

    def __iter__(self) -> Iterator[list[int]]:
        return self._stoker_batches(getattr(self.sampler, "epoch", 0))

    def _stoker_batches(
        self, epoch: int, deals: Sequence[Sequence[int]] = (), skip: int = 0
    ) -> Iterator[list[int]]:
        """The epoch after other world sizes took their `deals`, and this one `skip` steps."""
        seed = self._seed()
        used = [0] * len(self._sizes)
        for world, steps, _ in deals:
            self._use(used, self._schedule(seed, used, world)[:steps], world)
        schedule = self._schedule(seed, used, self._world)
        self._use(used, schedule[:skip], self._world)
        orders: dict[int, np.ndarray] = {}
        for source in schedule[skip:].tolist():
            if source not in orders:
                places = _order(self._mix._counts[source], seed, source)
                orders[source] = self._mix._lap_by_lap(source, places, epoch)
            start = used[source]
            used[source] += self._sizes[source] * self._world
            step = orders[source][start : used[source]] + self._mix._starts[source]
            yield deal(step.tolist(), self.sampler)

    def _use(self, used: list[int], schedule: np.ndarray, world: int) -> None:
        for source, steps in enumerate(np.bincount(schedule).tolist()):
            used[source] += steps * self._sizes[source] * world

    def _seed(self) -> int | None:
        if not samplers.shuffles(self.sampler):
            return None
        if isinstance(self.sampler, DistributedSampler):
            return mix_seeds(int(self.sampler.seed), int(self.sampler.epoch))
        return draw_seed(self.sampler.generator)

    def _schedule(self, seed: int | None, used: list[int], world: int) -> np.ndarray:
        """The source of each step."""
        steps = [self._steps(source, done, world) for source, done in enumerate(used)]
        return np.repeat(np.arange(len(steps)), steps)[_order(sum(steps), seed, -1)]


def _order(count: int, seed: int | None, purpose: int) -> np.ndarray:
    if seed is None:
        return np.arange(count)
    generator = torch.Generator().manual_seed(mix_seeds(seed, purpose))
    return torch.randperm(count, generator=generator, device="cpu").numpy()


def index_sampler_for(dataset: Any, index_sampler: Any) -> Any:
    if isinstance(index_sampler, Buckets):
        index_sampler._stoker_bind(dataset)
    if not isinstance(dataset, Mix) or dataset._batch_sizes is None:
        return index_sampler
    if any(isinstance(layer, SourceBatches) for layer in samplers.layers(index_sampler)):
        return index_sampler
    return SourceBatches(dataset, index_sampler)


def chosen_sampler(index_sampler: Any) -> Any:
    """The sampler that the user chose, inside torch's batching or a Mix's."""
    if isinstance(index_sampler, SourceBatches):
        return index_sampler.sampler
    return samplers.unbatched(index_sampler)


def mix_moves_on(dataset: Any, index_sampler: Any) -> bool:
    """Whether it is a Mix, or wraps one, whose indices may stand for other samples in each epoch.

    They may not under a sampler that could know a length, a weight or a split for each index.
    """
    wrapped = wrapped_mixes(dataset)
    if any(mix._batch_sizes for mix in wrapped):
        warn(
            "This Mix is inside a wrapper such as Subset, so its batch_sizes have no effect. Give "
            "the Mix itself to stoker.DataLoader, and split or wrap its sources instead."
        )
    if not (mixes := [dataset] if isinstance(dataset, Mix) else wrapped):
        return False
    for layer in samplers.layers(index_sampler):
        if not _is_indifferent(layer, len(dataset)):
            mixes[0]._warn_of_fixed_indices(type(layer).__name__)
            return False
    return True


def _is_indifferent(layer: Any, length: int) -> bool:
    if isinstance(layer, Buckets):
        return layer._mix is not None
    if isinstance(layer, range):
        return layer == range(length)
    owner = next((kind for kind in type(layer).__mro__ if "__iter__" in vars(kind)), object)
    return owner in (*_INDIFFERENT, SourceBatches) or owner.__module__.split(".")[0] in _FRAMEWORKS
