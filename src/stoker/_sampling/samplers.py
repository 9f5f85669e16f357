"""What can be known about a sampler from its class."""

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

from stoker._rng import generators
from stoker._system.host import has_joined
from stoker._util.protocols import DealsBatches, offers

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)


def _is_lightnings_wrapper(sampler: Any) -> bool:
    """It has its own `__iter__`, but leaves the dealing to torch's."""
    named = type(sampler).__name__.endswith("DistributedSamplerWrapper")
    return named and isinstance(sampler, DistributedSampler)


def layers(index_sampler: Any) -> Iterator[Any]:
    """A sampler, then those that it wraps."""
    for _ in range(8):
        if index_sampler is None:
            return
        yield index_sampler
        fields = getattr(index_sampler, "__dict__", {})
        if _is_lightnings_wrapper(index_sampler):
            index_sampler = getattr(fields.get("dataset"), "_sampler", None)
        elif (index_sampler := fields.get("batch_sampler")) is None:
            index_sampler = fields.get("sampler")


def is_torchs_own(sampler: Any) -> bool:
    """Whether it draws only at its first pull and past its end, and keeps no state."""
    return type(sampler) in _TORCH_SAMPLERS or type(sampler) in (list, tuple, range)


def users_own(index_sampler: Any) -> Any:
    """The first layer that is not from torch, a training framework or stoker, if there is one."""
    known = "builtins", "torch", "stoker", "accelerate", "lightning", "lightning_fabric"
    others = (s for s in layers(index_sampler) if type(s).__module__.split(".")[0] not in known)
    return next(others, None)


def is_unsharded(sampler: Any) -> bool:
    """Whether it is known to give every rank the whole dataset."""
    return type(sampler) in (SequentialSampler, RandomSampler, WeightedRandomSampler)


def covered_length(sampler: Any) -> int | None:
    """The n for which it is torch's own, and gives the ranks together each index below n once."""
    if type(sampler) is DistributedSampler:
        return len(sampler.dataset)  # type: ignore[arg-type]
    plain = type(sampler) is SequentialSampler
    if type(sampler) is RandomSampler:
        plain = not sampler.replacement and len(sampler) == len(sampler.data_source)
    return len(sampler) if plain else None


def unbatched(index_sampler: Any) -> Any:
    return index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler


def own_generators(index_sampler: Any) -> dict[str, Any]:
    """The generators among the layers' attributes, by a name that other runs give them too."""
    found: dict[int, tuple[str, Any]] = {}
    for layer in layers(index_sampler):
        for name, value in getattr(layer, "__dict__", {}).items():
            if generators.is_private(value):
                found.setdefault(id(value), (f"{type(layer).__name__}.{name}", value))
    return dict(found.values())


def epoch_owner(index_sampler: Any) -> Any:
    """The layer that `set_epoch` is called on, if there is one."""
    for layer in layers(index_sampler):
        if hasattr(layer, "set_epoch") and hasattr(getattr(layer, "epoch", None), "__index__"):
            return layer
    return None


def sharder(index_sampler: Any) -> DistributedSampler[Any] | None:
    return next((s for s in layers(index_sampler) if isinstance(s, DistributedSampler)), None)


def reshuffler(index_sampler: Any) -> Any:
    """The `DistributedSampler` whose epoch is known to choose the order, and to do nothing else."""
    sampler: Any = sharder(index_sampler)
    kind: Any = type(sampler)
    if sampler is None or sampler is not epoch_owner(index_sampler):
        return None
    is_known = kind.__iter__ is DistributedSampler.__iter__ or hasattr(kind, "_stoker_given_ranks")
    is_known &= kind.set_epoch is DistributedSampler.set_epoch and kind.__hash__ is not None
    return sampler if is_known and sampler.shuffle else None


def is_untold(sampler: Any) -> bool:
    """Whether the script has neither called a `reshuffler`'s `set_epoch` nor assigned its epoch."""
    return vars(sampler).get("_stoker_moved_to", 0) == sampler.epoch


def move_to(sampler: Any, epoch: int) -> None:
    sampler.epoch = sampler._stoker_moved_to = epoch


def batch_dealer(index_sampler: Any) -> Any:
    """Accelerate's layer, which deals whole batches in turn from an order that all ranks share."""
    marks = "process_index", "num_processes", "split_batches"
    return next((s for s in layers(index_sampler) if all(hasattr(s, m) for m in marks)), None)


def deals_in_turn(sampler: Any) -> bool:
    """Whether rank r of n gets places r, r + n, ... of an order that all ranks share."""
    inherited = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return inherited or _is_lightnings_wrapper(sampler)


def deals_itself(sampler: Any) -> bool:
    """Whether it is one of stoker's batch samplers, which can start anywhere in an epoch."""
    return offers(sampler, DealsBatches)


def shuffles(index_sampler: Any) -> bool:
    if (sharding := sharder(index_sampler)) is not None:
        return getattr(sharding, "shuffle", True)
    return not isinstance([*layers(index_sampler)][-1], SequentialSampler | list | tuple | range)


def is_stateful(value: Any) -> bool:
    """Whether it follows torchdata's protocol for resuming."""
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def rank_and_world(index_sampler: Any = None) -> tuple[int, int]:
    sharding: Any = sharder(index_sampler)
    if hasattr(sharding, "rank") and hasattr(sharding, "num_replicas"):
        return int(sharding.rank), int(sharding.num_replicas)
    if has_joined():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)
