"""What can be known about a sampler from its class."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)


def layers(index_sampler: Any) -> Iterator[Any]:
    """A sampler, then those that it wraps."""
    for _ in range(4):
        if index_sampler is None:
            return
        yield index_sampler
        fields = getattr(index_sampler, "__dict__", {})
        index_sampler = fields.get("sampler", fields.get("batch_sampler"))


def is_torchs_own(sampler: Any) -> bool:
    """Whether it draws only at its first pull and past its end, and keeps no state."""
    return type(sampler) in _TORCH_SAMPLERS or type(sampler) in (list, tuple, range)


def unbatched(index_sampler: Any) -> Any:
    return index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler


def own_generator(index_sampler: Any) -> torch.Generator | None:
    for layer in layers(index_sampler):
        generator = getattr(layer, "generator", None)
        if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
            return generator
    return None


def epoch_keeper(index_sampler: Any) -> Any:
    """The layer that `set_epoch` is called on, if there is one."""
    for layer in layers(index_sampler):
        if hasattr(layer, "set_epoch") and isinstance(getattr(layer, "epoch", None), int):
            return layer
    return None


def sharder(index_sampler: Any) -> DistributedSampler[Any] | None:
    return next((s for s in layers(index_sampler) if isinstance(s, DistributedSampler)), None)


def shuffles(index_sampler: Any) -> bool:
    if (sharding := sharder(index_sampler)) is not None:
        return sharding.shuffle
    return not isinstance([*layers(index_sampler)][-1], SequentialSampler | list | tuple | range)


def is_stateful(value: Any) -> bool:
    """Whether it follows torchdata's protocol for resuming."""
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def rank_and_world(index_sampler: Any = None) -> tuple[int, int]:
    if (sharding := sharder(index_sampler)) is not None:
        return sharding.rank, sharding.num_replicas
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)


def deal(items: Any, rank: int, world: int, drop_last: bool) -> list[int]:
    """One rank's share of `items`, evened out as `DistributedSampler` does it."""
    items = list(items)
    if drop_last:
        del items[len(items) - len(items) % world :]
    elif missing := -len(items) % world:
        items += (items[:missing] * missing)[:missing]
    return items[rank::world]


def deal_remainder(sampler: DistributedSampler[Any], consumed: int) -> list[int]:
    """This rank's share of an epoch whose first `consumed` samples, over all ranks, are done."""
    alone = copy.copy(sampler)
    alone.rank, alone.num_replicas = 0, 1
    alone.num_samples = alone.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return deal(list(alone)[consumed:], sampler.rank, sampler.num_replicas, sampler.drop_last)
