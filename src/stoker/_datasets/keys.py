"""Which datasets take indices, and indices checked the way a list checks them."""

import operator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
    return isinstance(dataset, IterableDataset) or not indexed


def position(key: Any, length: int) -> int:
    index = operator.index(key)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {length:,} samples")
    return index + length if index < 0 else index


def positions(keys: Any, length: int) -> np.ndarray | None:
    """A batch of keys as positions, or None if a key needs a closer look."""
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64)
    except (TypeError, OverflowError):
        return None
    if not len(indices) or indices.min() < 0 or indices.max() >= length:
        return None
    return indices
