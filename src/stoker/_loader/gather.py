"""`loader.gather`: all ranks' per-sample values in the sampler's order, with no repeats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stoker._guards.repeats import digest
from stoker._sampling.passes import REPEAT, PassLog, Places
from stoker._system.host import has_joined
from stoker._transport.serialization import SerializedBatch, deserialize, serialize
from stoker._util.errors import StokerError, warn


def gather(log: PassLog | None, values: Any) -> Any:
    if not has_joined():
        return _alone(log, values)
    try:
        share: Any = _share(log, values)
    except Exception as error:  # Every rank must reach the collective, or the others would hang.
        share = str(error)
    shares: list[Any] = [None] * dist.get_world_size()
    with torch.inference_mode(False):  # gloo fills its tensors from a thread that is outside it.
        dist.all_gather_object(shares, share)
    for rank, one in enumerate(shares):
        if isinstance(one, str):
            raise StokerError(f"gather failed on rank {rank}: {one}")
    passes = [found for found, _ in shares if len(found.places)]
    filled = [deserialize(theirs) for found, theirs in shares if len(found.places)]
    return _select(filled, _choose(passes, filled), values) if filled else values


def _choose(passes: list[Places], filled: list[Any]) -> np.ndarray:
    """The rows to return, of all ranks' values laid end to end."""
    places = np.concatenate([one.places for one in passes])
    # Ranks that share a place in the sampler, as under tensor parallelism, have the same places.
    unique, chosen = np.unique(places, return_index=True)
    chosen = chosen[unique != REPEAT]
    keys = [one.keys for one in passes if one.keys is not None]
    if len(keys) < len(passes) or _read_different_data(passes, filled):
        return chosen
    all_keys = np.concatenate(keys)
    kept = all_keys[chosen] == REPEAT
    kept[np.unique(all_keys[chosen], return_index=True)[1]] = True
    chosen = chosen[kept]
    if all(one.may_be_blocks for one in passes):
        by_rank = np.sort(chosen)
        ranks = np.repeat(np.arange(len(keys)), [len(one) for one in keys])[by_rank]
        if np.all((np.diff(all_keys[by_rank]) > 0) | (np.diff(ranks) > 0)):
            return chosen[np.argsort(all_keys[chosen], kind="stable")]
    return chosen


def _read_different_data(passes: list[Places], filled: list[Any]) -> bool:
    """Unsharded ranks use the same indices for one dataset, and for a dataset each."""
    if len(passes) < 2 or any(one.whole is None for one in passes):
        return False
    if len({one.whole for one in passes}) > 1:
        return True
    marks = set()
    for one, values in zip(passes, filled, strict=True):
        assert one.keys is not None
        marks.add(digest(_select([values], np.argsort(one.keys, kind="stable"), None)))
    if len(marks) > 1:
        warn(
            "This loader has no DistributedSampler, and the ranks' values differ for the same "
            "indices, so gather takes each rank to have a dataset of its own and keeps them all. "
            "If the ranks read one dataset, shard it with a DistributedSampler."
        )
    return len(marks) > 1


def _alone(log: PassLog | None, values: Any) -> Any:
    """Only a substitute batch makes one process's values differ from its input."""
    if log is None or not log.has_substitutes():
        return values
    positions = log.positions()
    _check_length(values, len(positions), "values")
    return _select([values], np.flatnonzero(positions != REPEAT), values)


def _share(log: PassLog | None, values: Any) -> tuple[Places, SerializedBatch]:
    """The places of this rank's values, and those values as they are sent."""
    if log is None:
        raise StokerError("there is no record of a pass over this loader; call gather after one")
    if log.too_long:
        raise StokerError("the pass was too long to keep a record of its samples")
    found = log.places()
    _check_length(values, len(found.places), "values")
    values = dict(values) if isinstance(values, Mapping) else values
    return found, serialize(values, leaves_host=True)[0]


def _check_length(values: Any, count: int, name: str) -> None:
    if isinstance(values, Mapping):
        for key, column in values.items():
            _check_length(column, count, f"{name}[{key!r}]")
        return
    sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not (sequence or getattr(values, "ndim", 0) > 0):
        raise StokerError(
            f"{name} must be a tensor with a row per sample, a dict of such tensors or a list, "
            f"not a {type(values).__name__} of one value"
        )
    if len(values) != count:
        raise StokerError(
            f"{name} has {len(values)} entries, but the last pass delivered {count} samples; "
            "give one value per sample, in the order that they came"
        )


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
