"""`loader.gather`: all ranks' per-sample values in the sampler's order, with no repeats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stoker._errors import StokerError
from stoker._order.passes import REPEAT, PassLog
from stoker._transport.parcel import Parcel, pack, unpack


def gather(log: PassLog | None, values: Any) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        return _alone(log, values)
    share: Any
    try:
        share = _share(log, values)
    except Exception as error:  # Every rank must reach the collective, or the others would hang.
        share = str(error)
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, share)
    for rank, one in enumerate(shares):
        if isinstance(one, str):
            raise StokerError(f"gather failed on rank {rank}: {one}")
    places = np.concatenate([one[0] for one in shares])
    chosen = np.argsort(places, kind="stable")
    chosen = chosen[places[chosen] != REPEAT]
    if all(one[1] is not None for one in shares):
        indices = np.concatenate([one[1] for one in shares])[chosen]
        first = np.zeros(len(chosen), bool)
        first[np.unique(indices, return_index=True)[1]] = True
        chosen = chosen[first | (indices == REPEAT)]
    filled = [unpack(one[2]) for one in shares if len(one[0])]
    return _select(filled, chosen, values) if filled else values


def _alone(log: PassLog | None, values: Any) -> Any:
    """Only a substitute batch makes one process's values differ from its input."""
    if log is None or not log.has_substitutes():
        return values
    places = log.places(drop_padding=False)[0]
    _check_length(values, len(places), "values")
    return _select([values], np.flatnonzero(places != REPEAT), values)


def _share(log: PassLog | None, values: Any) -> tuple[np.ndarray, np.ndarray | None, Parcel]:
    if log is None:
        raise StokerError("this loader has not been iterated; call gather after a pass")
    if log.too_long:
        raise StokerError("the pass was too long to keep a record of its samples")
    places, indices = log.places()
    _check_length(values, len(places), "values")
    return places, indices, pack(_on_host(values))[0]


def _check_length(values: Any, count: int, name: str) -> None:
    if isinstance(values, Mapping):
        for key, column in values.items():
            _check_length(column, count, f"{name}[{key!r}]")
        return
    sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not (sequence or getattr(values, "ndim", 0)):
        raise StokerError(
            f"{name} must be a tensor with a row per sample, a dict of such tensors or a list, "
            f"not a {type(values).__name__} of one value"
        )
    if len(values) != count:
        raise StokerError(
            f"{name} has {len(values)} entries, but the last pass delivered {count} samples; "
            "give one value per sample, in the order that they came"
        )


def _on_host(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu()
    if isinstance(values, Mapping):
        return {key: _on_host(item) for key, item in values.items()}
    if type(values) in (list, tuple):
        return type(values)(map(_on_host, values))
    return values


def _select(shares: list[Any], chosen: np.ndarray, like: Any) -> Any:
    """Join the ranks' values and pick rows. Tensors go to the device of `like`."""
    first = shares[0]
    if any(type(share) is not type(first) for share in shares):
        raise StokerError("gather was given values of different types on different ranks")
    if isinstance(first, Mapping):
        if any(share.keys() != first.keys() for share in shares):
            raise StokerError("gather was given dicts with different keys on different ranks")
        own = like if isinstance(like, Mapping) else {}
        return {k: _select([share[k] for share in shares], chosen, own.get(k)) for k in first}
    if isinstance(first, torch.Tensor):
        if len({share.shape[1:] for share in shares}) > 1:
            shapes = [tuple(share.shape) for share in shares]
            raise StokerError(f"the ranks' tensors have shapes {shapes}; gather a list of rows")
        rows = torch.cat(shares)[torch.from_numpy(chosen)]
        return rows.to(like.device) if isinstance(like, torch.Tensor) else rows
    if isinstance(first, np.ndarray):
        return np.concatenate(shares)[chosen]
    joined = [value for share in shares for value in share]
    return [joined[at] for at in chosen.tolist()]
