"""Batch fetches and sample descriptions that see through torch's wrappers and `Mix`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from stoker._inspect.wrappers import step_inside
from stoker._sampling.mix import Mix
from stoker._transport.serialization import is_dense

_SMALL_ROW_BYTES = 2048


def _is_plain(dataset: Any, kind: type[Any]) -> bool:
    """Whether a dataset is a `kind`, or of a subclass that fetches no differently."""
    return (
        isinstance(dataset, kind)
        and type(dataset).__getitem__ is kind.__getitem__
        and getattr(type(dataset), "__getitems__", None) is getattr(kind, "__getitems__", None)
        and "__getitems__" not in getattr(dataset, "__dict__", ())
    )


def fetches_whole_batches(dataset: Any) -> bool:
    """Whether `__getitems__` does more than a loop over `__getitem__`."""
    if _is_plain(dataset, Subset):
        return fetches_whole_batches(dataset.dataset)
    if _is_plain(dataset, StackDataset):
        parts = dataset.datasets
        return any(map(fetches_whole_batches, parts.values() if isinstance(parts, dict) else parts))
    return bool(getattr(dataset, "__getitems__", None))


def batch_filler(dataset: Any) -> Callable[[Sequence[Any]], Any] | None:
    """The hook by which stoker's own datasets make a collated batch at once."""
    if _is_plain(dataset, TensorDataset) and all(map(_is_selectable, dataset.tensors)):
        return functools.partial(_select_rows, dataset)
    if not _is_plain(dataset, Subset):
        # Looked up on the class, since a wrapper that transforms may forward attributes.
        owner = next((k for k in type(dataset).__mro__ if "_stoker_batch" in vars(k)), None)
        return dataset._stoker_batch if owner and _is_plain(dataset, owner) else None
    inner = batch_filler(dataset.dataset)
    return inner and (lambda keys: inner([dataset.indices[key] for key in keys]))


def holds_small_rows(dataset: Any) -> bool:
    """Whether samples are small rows of arrays in memory, read by no code of the user's."""
    if _is_plain(dataset, Subset):
        return holds_small_rows(dataset.dataset)
    if type(dataset) is Mix:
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


def describe_sample(dataset: Any, key: Any) -> str:
    """Such as `sample 70 (index 6 of dataset.datasets[2], a Pages)`."""
    path, leaf, inner = "dataset", dataset, key
    try:
        while step := _step_inside(leaf, inner):
            path, leaf, inner = path + step[0], step[1], step[2]
    except Exception:  # The index may be the very thing that is wrong.
        pass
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
