"""A rank's share of an epoch, or of what is left of it, as torch's samplers would deal it."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from stoker._order import samplers
from stoker._order.generators import draw_seed

_PIECE = 1 << 14


def deal(items: Any, sampler: Any) -> Any:
    """This rank's share of a list or an array, evened out as a `DistributedSampler` does it."""
    if not isinstance(sampler, DistributedSampler):
        return items
    world = sampler.num_replicas
    if sampler.drop_last:
        return items[sampler.rank : len(items) - len(items) % world : world]
    share = items[sampler.rank :: world]
    if len(share) * world >= len(items):
        return share
    padding = items[(len(share) * world + sampler.rank) % len(items)]
    return np.append(share, padding) if isinstance(share, np.ndarray) else [*share, padding]


def remainder(
    sampler: Any, consumed: int, skip: int, rearrange: Callable[[np.ndarray], np.ndarray] | None
) -> Iterator[Any]:
    """This rank's indices, once all ranks have `consumed` some and then this one `skip` more.

    Like torch's samplers, it draws nothing before the first pull.
    """
    return itertools.chain.from_iterable(_pieces(sampler, consumed, skip, rearrange))


def _pieces(
    sampler: Any, consumed: int, skip: int, rearrange: Callable[[np.ndarray], np.ndarray] | None
) -> Iterator[list[Any]]:
    length = samplers.covered_length(sampler)
    if length is None:
        yield deal(_shared_order(sampler)[consumed:], sampler)[skip:]
        return
    # An array, since making a list of millions takes most of torch's own time.
    order = _permutation(sampler, length)
    share = deal((rearrange(order) if rearrange else order)[consumed:], sampler)
    for start in range(skip, len(share), _PIECE):
        yield share[start : start + _PIECE].tolist()
    if isinstance(sampler, RandomSampler) and sampler.generator is not None:
        _permutation(sampler, length)  # torch's draws a second one, and discards it.


def _shared_order(sampler: DistributedSampler[Any]) -> list[Any]:
    """The order that a sampler which `deals_in_turn` deals out."""
    alone = copy.copy(sampler)
    alone.rank, alone.num_replicas = 0, 1
    alone.num_samples = alone.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return list(alone)


def _permutation(sampler: Any, length: int) -> np.ndarray:
    if not samplers.shuffles(sampler):
        return np.arange(length)
    if isinstance(sampler, DistributedSampler):
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
    elif (generator := sampler.generator) is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    return torch.randperm(length, generator=generator, device="cpu").numpy()
