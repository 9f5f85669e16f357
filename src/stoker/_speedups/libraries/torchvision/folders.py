"""The `Compose` whose result goes to the batch and nowhere else, found from the dataset down.

A tensor in a batch's memory must never reach the user's code, which might keep it.
"""

import functools
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from stoker._inspect.wrappers import step_inside
from stoker._speedups.libraries.torch.state import is_customised
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry

_FOLDERS = "torchvision.datasets.folder"
_COMPOSES = "torchvision.transforms.transforms", "torchvision.transforms.v2._container"
_INDICES = (list, tuple, range, np.ndarray, torch.Tensor)


def last_transforms(dataset: Any, key: Any) -> Any:
    """The list of transforms that `dataset[key]` runs first, and whose result it only hands on.

    It is None unless the libraries' own code alone runs before that `Compose`, and sees its result.
    """
    if (folders := sys.modules.get(_FOLDERS)) is None:
        return None
    while type(dataset) is ConcatDataset or (
        type(dataset) is Subset and type(dataset.indices) in _INDICES
    ):
        try:
            _, dataset, key = step_inside(dataset, key)  # type: ignore[misc]
        except Exception:  # The dataset raises it again.
            return None
    if type(dataset) not in (folders.ImageFolder, folders.DatasetFolder):
        return None
    loader, compose = dataset.loader, dataset.transform
    if loader is not folders.default_loader and loader is not folders.pil_loader:
        return None
    if type(compose) not in [getattr(sys.modules.get(name), "Compose", None) for name in _COMPOSES]:
        return None
    if type(dataset.samples) is not list or is_customised(compose):
        return None
    kinds: tuple[type, type] = type(dataset), type(compose)
    return compose.transforms if _watch(*kinds).holds() else None


@functools.lru_cache(maxsize=16)
def _watch(folder: type, compose: type) -> CodeWatch:
    loaders = (
        Entry(vars(sys.modules[_FOLDERS]), name) for name in ("default_loader", "pil_loader")
    )
    return CodeWatch(
        Calls((), (folder, Subset, ConcatDataset), "__getitem__", tuple(loaders), (_FOLDERS,)),
        Calls((), (compose,), "__call__ _call_impl _compiled_call_impl forward", (), ()),
    )
