"""A rank's share of an epoch, or of what is left of it, as torch's samplers would deal it."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stoker._rng.generators import draw_seed
from stoker._sampling import samplers

_PIECE = 1 << 14


def deal(items: list[Any], sampler: Any) -> list[Any]:
    """This rank's share, evened out as a `DistributedSampler` does it."""
    share, padding = _share_and_padding(items, sampler)
    return share + padding


def _share_and_padding(items: Any, sampler: Any) -> tuple[Any, Any]:
    """Two slices of a list, an array or a range."""
    if not isinstance(sampler, DistributedSampler):
        return items, items[:0]
    world = sampler.num_replicas
    if sampler.drop_last:
        return items[sampler.rank : len(items) - len(items) % world : world], items[:0]
    share = items[sampler.rank :: world]
    if len(share) * world >= len(items):
        return share, items[:0]
    place = (len(share) * world + sampler.rank) % len(items)
    return share, items[place : place + 1]


def is_large(sampler: Any) -> bool:
    """Whether it is torch's own, and would make a list of so many indices that `whole` pays."""
    kind = type(sampler)
    if kind is RandomSampler:
        listed = 0 if sampler.replacement else len(sampler.data_source)
    elif kind is DistributedSampler:
        listed = len(sampler.dataset)
        if abs(sampler.total_size - listed) >= sampler.num_replicas:
            return False  # The dataset has changed its length, to which torch has its own answer.
    else:
        listed = len(sampler) if kind in (SubsetRandomSampler, WeightedRandomSampler) else 0
    generator = getattr(sampler, "generator", None)
    return listed > _PIECE and (generator is None or generator.device.type == "cpu")


def whole(sampler: Any) -> Iterator[Any]:
    """`iter(sampler)`. One that `is_large` gives the same indices and draws from an array."""
    if not is_large(sampler):
        return iter(sampler)
    if type(sampler) is DistributedSampler:
        return remainder(copy.copy(sampler), 0, 0, None)  # torch's reads its epoch at once.
    return itertools.chain.from_iterable(_drawn(sampler))


def _drawn(sampler: Any) -> Iterator[Iterable[Any]]:
    if type(sampler) is WeightedRandomSampler:
        drawn = torch.multinomial(
            sampler.weights, sampler.num_samples, sampler.replacement, generator=sampler.generator
        )
        yield from _listed(drawn.cpu().numpy())
    elif type(sampler) is SubsetRandomSampler:
        for piece in _listed(_randperm(len(sampler.indices), sampler.generator)):
            yield (sampler.indices[place] for place in piece)
    else:
        length, generator = len(sampler.data_source), _generator_of(sampler)
        laps, rest = divmod(sampler.num_samples, length)
        for _ in range(laps):
            yield from _listed(_randperm(length, generator))
        if rest or sampler.generator is not None:  # torch's draws one more, even to discard it.
            yield from _listed(_randperm(length, generator)[:rest])


def _listed(indices: Any) -> Iterator[Iterable[int]]:
    """An array or a range, as Python's integers, a piece at a time."""
    for start in range(0, len(indices), _PIECE):
        piece = indices[start : start + _PIECE]
        yield piece if isinstance(piece, range) else piece.tolist()


def remainder(
    sampler: Any, consumed: int, skip: int, rearrange: Callable[[np.ndarray], np.ndarray] | None
) -> Iterator[Any]:
    """This rank's indices, once all ranks have `consumed` some and then this one `skip` more.

    Like torch's samplers, it draws nothing before the first pull.
    """
    return itertools.chain.from_iterable(_pieces(sampler, consumed, skip, rearrange))


def _pieces(
    sampler: Any, consumed: int, skip: int, rearrange: Callable[[np.ndarray], np.ndarray] | None
) -> Iterator[Iterable[Any]]:
    length = samplers.covered_length(sampler)
    if length is None:  # It `deals_in_turn`, so as the only rank it gives the shared order.
        alone = copy.copy(sampler)
        alone.rank, alone.num_replicas = 0, 1
        alone.num_samples = alone.total_size = len(sampler.dataset)
        yield deal(list(alone)[consumed:], sampler)[skip:]
        return
    order: Any = range(length)
    if samplers.shuffles(sampler):
        order = _randperm(length, _generator_of(sampler))
        order = rearrange(order.astype(np.int64)) if rearrange else order
    share, padding = _share_and_padding(order[consumed:], sampler)
    yield from _listed(share[skip:])
    yield from _listed(padding[max(0, skip - len(share)) :])
    del order, share, padding
    if isinstance(sampler, RandomSampler) and sampler.generator is not None:
        _randperm(length, sampler.generator)  # torch's draws a second one, and discards it.


def _generator_of(sampler: Any) -> torch.Generator:
    if isinstance(sampler, DistributedSampler):
        return torch.Generator().manual_seed(sampler.seed + sampler.epoch)
    return sampler.generator or torch.Generator().manual_seed(draw_seed(None))


def _randperm(length: int, generator: torch.Generator | None) -> np.ndarray:
    """torch's permutation does not depend on the dtype."""
    dtype = torch.int32 if length < 1 << 31 else torch.int64
    return torch.randperm(length, generator=generator, dtype=dtype, device="cpu").numpy()
