"""The objects of a loader that choose this rank's share of the data by themselves."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from stoker._inspect.objects import attributes
from stoker._inspect.walk import Reached, breadth_first
from stoker._sampling import samplers
from stoker._sampling.mix import Mix
from stoker._util.protocols import SplitsByRank, offers

_MOST_PARTS = 256


def splitters(dataset: Any, index_sampler: Any) -> list[Any]:
    """Its `Stream`, Mix of streams, `Buckets` or shard sampler, also inside wrappers."""
    parts = breadth_first([Reached((), dataset)], _streams_inside)
    return list(filter(_splits, (*(one.value for one in parts), *samplers.layers(index_sampler))))


def mover(dataset: Any, index_sampler: Any) -> Any:
    """The object of stoker's whose order differs by epoch, if it can be a key."""
    found = next(iter(splitters(dataset, index_sampler)), dataset)
    is_ours = _splits(found) or isinstance(found, Mix)
    return found if is_ours and type(found).__hash__ is object.__hash__ else None


def _splits(value: Any) -> bool:
    return offers(value, SplitsByRank)


def _streams_inside(node: Reached) -> Iterator[Reached]:
    if not issubclass(type(node.value), IterableDataset) or _splits(node.value):
        return
    for value in attributes(node.value).values():
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_PARTS:
            parts = value.values() if type(value) is dict else value
            yield from (Reached((), part) for part in parts)
        yield Reached((), value)


def tell_ranks(loader: Any, rank: int, num_replicas: int) -> None:
    """Pass a framework's data-parallel ranks on to whatever the user has not given any."""
    for index_sampler in (getattr(loader, name, None) for name in ("sampler", "batch_sampler")):
        for one in splitters(getattr(loader, "dataset", None), index_sampler):
            if one._stoker_given_ranks is None:
                one._stoker_given_ranks = rank, num_replicas


def name_of(splitter: Any) -> str:
    name = type(splitter).__name__
    return {"StreamMix": "Mix of streams", "ShardSampler": "shard sampler"}.get(name, name)
