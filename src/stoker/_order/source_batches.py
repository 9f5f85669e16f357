"""The batches of a `Mix` with `batch_sizes`: one source each, the same on every rank."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from stoker._order.generators import draw_seed
from stoker._order.mix import Mix
from stoker._order.samplers import deal, shuffles
from stoker._order.seeds import mix as mix_seeds


class SourceBatches:
    """A batch sampler that takes rank, seed, epoch and shuffling from the loader's sampler."""

    def __init__(self, mix: Mix, index_sampler: Any) -> None:
        batched = type(index_sampler) is BatchSampler
        self.sampler = index_sampler.sampler if batched else index_sampler
        kind = type(self.sampler)
        plain = kind in (SequentialSampler, RandomSampler, DistributedSampler)
        if kind is RandomSampler:
            plain = not self.sampler.replacement and len(self.sampler) == len(mix)
        if not plain:
            raise ValueError(
                "a Mix with batch_sizes makes its own batches, so it cannot follow this "
                f"{kind.__name__}. Use shuffle=, or a SequentialSampler, a RandomSampler without "
                "replacement or a DistributedSampler."
            )
        assert mix._batch_sizes is not None
        self._mix = mix
        self._sizes = mix._batch_sizes
        self._drop_last = batched and index_sampler.drop_last
        sharded = kind is DistributedSampler
        self._rank = self.sampler.rank if sharded else 0
        self._world = self.sampler.num_replicas if sharded else 1
        self._drop_uneven = sharded and self.sampler.drop_last

    def _steps(self, source: int, used: int, world: int) -> int:
        whole, rest = divmod(max(0, self._mix._counts[source] - used), self._sizes[source] * world)
        rows = rest // world if self._drop_uneven else -(-rest // world)
        return whole + (rows == self._sizes[source] if self._drop_last else rows > 0)

    def __len__(self) -> int:
        return sum(self._steps(source, 0, self._world) for source in range(len(self._sizes)))

    def __iter__(self) -> Iterator[list[int]]:
        return self.after(())

    def after(self, deals: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
        """What is left of the epoch once other world sizes took these (world, steps)."""
        seed = self._seed()
        used = [0] * len(self._sizes)
        for world, steps in deals:
            for source in self._schedule(seed, used, world)[:steps]:
                used[source] += self._sizes[source] * world
        orders: dict[int, torch.Tensor] = {}
        for source in self._schedule(seed, used, self._world):
            if source not in orders:
                count = self._mix._counts[source]
                orders[source] = _order(count, seed, source) + self._mix._starts[source]
            start = used[source]
            used[source] += self._sizes[source] * self._world
            step = orders[source][start : used[source]].tolist()
            yield deal(step, self._rank, self._world, self._drop_uneven)

    def _seed(self) -> int | None:
        if not shuffles(self.sampler):
            return None
        if isinstance(self.sampler, DistributedSampler):
            return mix_seeds(self.sampler.seed, self.sampler.epoch)
        return draw_seed(self.sampler.generator)

    def _schedule(self, seed: int | None, used: list[int], world: int) -> list[int]:
        """The source of each step."""
        steps = [s for s, done in enumerate(used) for _ in range(self._steps(s, done, world))]
        return [steps[at] for at in _order(len(steps), seed, -1).tolist()]


def _order(count: int, seed: int | None, purpose: int) -> torch.Tensor:
    if seed is None:
        return torch.arange(count, device="cpu")
    generator = torch.Generator().manual_seed(mix_seeds(seed, purpose))
    return torch.randperm(count, generator=generator, device="cpu")


def index_sampler_for(dataset: Any, index_sampler: Any) -> Any:
    if isinstance(dataset, Mix) and dataset._batch_sizes is not None:
        return SourceBatches(dataset, index_sampler)
    return index_sampler
