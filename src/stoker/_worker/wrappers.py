"""Batch fetches and sample descriptions that see through torch's wrappers and `Mix`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from stoker._inspect.libraries import is_own
from stoker._inspect.wrappers import step_inside
from stoker._sampling.mix import Mix
from stoker._sampling.wrapped_mix import resolved
from stoker._transport.serialization import is_dense
from stoker._util.protocols import FillsBatches, offers

_SMALL_ROW_BYTES = 2048


def _is_plain(dataset: Any, kind: type[Any]) -> bool:
    """Whether a dataset fetches with the very functions that `kind`'s library gave it."""
    if not isinstance(dataset, kind) or "__getitems__" in getattr(dataset, "__dict__", ()):
        return False
    fetchers = _fetchers(kind)
    return _fetchers(type(dataset)) == fetchers and _are_own(fetchers)


def _fetchers(kind: type[Any]) -> tuple[Any, Any]:
    return kind.__getitem__, getattr(kind, "__getitems__", None)


_are_own = functools.lru_cache(64)(is_own)


def fetches_whole_batches(dataset: Any) -> bool:
    """Whether `__getitems__` does more than a loop over `__getitem__`."""
    if _is_plain(dataset, Subset):
        return fetches_whole_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def batch_filler(dataset: Any) -> Callable[[Sequence[Any]], Any] | None:
    """The hook by which stoker's own datasets make a collated batch at once."""
    if _is_plain(dataset, TensorDataset) and all(map(_is_selectable, dataset.tensors)):
        return functools.partial(_select_rows, dataset)
    if not _is_plain(dataset, Subset):
        if not offers(dataset, FillsBatches):
            return None
        owner = next(kind for kind in type(dataset).__mro__ if "_stoker_batch" in vars(kind))
        return dataset._stoker_batch if _is_plain(dataset, owner) else None
    inner = batch_filler(dataset.dataset)
    return inner and (lambda keys: inner([dataset.indices[key] for key in keys]))


def holds_small_rows(dataset: Any) -> bool:
    """Whether samples are small rows of arrays in memory, read by no code of the user's."""
    if _is_plain(dataset, Subset):
        return holds_small_rows(dataset.dataset)
    if type(dataset) is Mix and _is_plain(dataset, Mix):
        return all(map(holds_small_rows, dataset._sources))
    if _is_plain(dataset, ConcatDataset):
        return all(map(holds_small_rows, dataset.datasets))
    if _is_plain(dataset, TensorDataset):
        return all(map(holds_small_rows, dataset.tensors))
    is_array = _is_selectable(dataset) or (type(dataset) is np.ndarray and dataset.dtype != object)
    return is_array and dataset.ndim > 0 and dataset.nbytes <= _SMALL_ROW_BYTES * len(dataset)


def _is_selectable(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and is_dense(tensor) and not tensor.requires_grad


def _select_rows(dataset: TensorDataset, keys: Sequence[Any]) -> Any:
    rows = np.array(keys)
    if rows.dtype != np.int64 or rows.ndim != 1:
        return NotImplemented
    return [
        tensor.index_select(0, torch.from_numpy(rows)).contiguous() for tensor in dataset.tensors
    ]


def show_key(key: Any) -> str:
    if hasattr(key, "tolist") and not getattr(key, "ndim", 0):
        key = key.tolist()
    text = repr(key)
    return text if len(text) <= 120 else text[:117] + "..."


def innermost(dataset: Any, key: Any) -> tuple[str, Any, Any]:
    """The path to the dataset inside the wrappers that has this key, that dataset, and its key."""
    path = "dataset"
    try:
        holder, held = resolved(dataset, key)  # In this epoch.
        while step := _step_inside(dataset, held if dataset is holder else key):
            path, dataset, key = path + step[0], step[1], step[2]
    except Exception:  # The index may be the very thing that is wrong.
        pass
    return path, dataset, key


def describe_sample(dataset: Any, key: Any) -> str:
    """Such as `sample 70 (index 6 of dataset.datasets[2], a Pages)`."""
    path, leaf, inner = innermost(dataset, key)
    if leaf is dataset:
        return f"sample {show_key(key)} of {type(dataset).__name__}"
    where = f"index {show_key(inner)} of {path}, a {type(leaf).__name__}"
    return f"sample {show_key(key)} ({where})"


def _step_inside(dataset: Any, key: Any) -> tuple[str, Any, Any] | None:
    if _is_plain(dataset, Subset) or _is_plain(dataset, ConcatDataset):
        return step_inside(dataset, key)
    if isinstance(dataset, Mix):
        source, inner = key if type(key) is tuple else dataset._locate(key, 0, False)
        return f"'s source {dataset._names[source]!r}", dataset._sources[source], inner
    return None


def describe_batch(keys: Any) -> str:
    if not isinstance(keys, list | tuple):
        return f"the batch {show_key(keys)}"
    shown = ", ".join(map(show_key, keys[:8])) + (", ..." if len(keys) > 8 else "")
    return f"the batch of samples [{shown}]"
