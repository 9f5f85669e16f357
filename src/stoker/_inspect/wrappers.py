"""The way from torch's `Subset` and `ConcatDataset` to the dataset inside."""

import bisect
import contextlib
from typing import Any

from stoker._inspect.objects import is_a


def step_inside(dataset: Any, key: Any = None) -> tuple[str, Any, Any] | None:
    """The path to the inner dataset that has `key`, that dataset, and the key there.

    With no `key`, it is the first inner dataset. The result is None if `dataset` is no wrapper.
    """
    if is_a(dataset, "torch.utils.data", "Subset"):
        return ".dataset", dataset.dataset, None if key is None else dataset.indices[key]
    if not is_a(dataset, "torch.utils.data", "ConcatDataset"):
        return None
    part, ends = 0, dataset.cumulative_sizes
    if key is not None:
        key = key + ends[-1] if key < 0 else key
        part = bisect.bisect_right(ends, key)
    return f".datasets[{part}]", dataset.datasets[part], key - ends[part - 1] if part else key


def dataset_name(dataset: Any) -> str:
    """Its class, or that of the dataset inside torch's wrappers, as in "Subset of Photos"."""
    inner = dataset
    with contextlib.suppress(Exception):  # A subclass may have other attributes.
        while step := step_inside(inner):
            inner = step[1]
    name = type(dataset).__name__
    return name if inner is dataset else f"{name} of {type(inner).__name__}"


def shown_dataset(loader: Any) -> Any:
    """The dataset to name in a report. fastai's loader hands torch's engine a stand-in for its."""
    return loader.d.dataset if is_a(loader, "fastai.data.load", "_FakeLoader") else loader.dataset
