"""The datasets and transforms whose behaviour is known: they keep no state, and keep no sample.

That is decided from the top. Every object on the way must be of an exact type from the lists here,
and the libraries' functions must be their own. Anything else is unknown, whatever it looks like.
"""

import enum
import pathlib
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stoker._inspect.libraries import is_installed, is_own, is_unpatched
from stoker._inspect.objects import attributes, class_bases, class_dict

# A dataset's class, by its module: the attributes that it calls, and those that it only indexes.
_PICTURES = ("transform",), ("data", "targets")
_FOLDER = ("transform", "loader"), ("samples",)
_DATASETS: dict[str, dict[str, tuple[tuple[str, ...], tuple[str, ...]]]] = {
    "torch.utils.data.dataset": {
        "TensorDataset": (("tensors",), ()),
        "Subset": (("dataset",), ("indices",)),
        "ConcatDataset": (("datasets",), ("cumulative_sizes",)),
        "StackDataset": (("datasets",), ()),
    },
    "torchvision.datasets.folder": {"ImageFolder": _FOLDER, "DatasetFolder": _FOLDER},
    "torchvision.datasets.cifar": {"CIFAR10": _PICTURES, "CIFAR100": _PICTURES},
    "torchvision.datasets.mnist": {"MNIST": _PICTURES, "FashionMNIST": _PICTURES},
    "stoker": {"Mix": (("_sources",), ()), "Packed": (("_transform",), ()), "Windows": ((), ())},
}
# Every class in these modules is a transform that keeps no state.
_TRANSFORMS = (
    "torchvision.transforms.",
    *("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing"),
)
# What every dataset calls into, and what transforms do besides.
_CORE = "torch", "torch._tensor", "torch.utils.data._utils.collate", "torch.utils.data.dataset"
_BEHIND_TRANSFORMS = "numpy", "numpy.random", "random", "torch.nn.functional"
_BEHIND_PICTURES = ("PIL.", "torchvision.io", "torchvision.tv_tensors", *_TRANSFORMS)
_VALUES = frozenset({type(None), bool, int, float, str, bytes, range, torch.dtype, torch.Size})
_SEQUENCES = frozenset({list, tuple, set, frozenset})
_INDEXED = frozenset({list, tuple, range, np.ndarray, torch.Tensor})
_MOST_OBJECTS = 50_000  # A longer look would cost more than it could gain.


def is_known(*values: Any) -> bool:
    """Whether these datasets, transforms or functions are known. It takes a few milliseconds."""
    pending, seen, kinds = list(values), set(), set()
    while pending:
        value = pending.pop()
        if type(value) in _VALUES or id(value) in seen:
            continue
        seen.add(id(value))
        kinds.add(type(value))
        parts = _parts(value)
        if parts is None or len(seen) + len(pending) + len(parts) > _MOST_OBJECTS:
            return False
        pending += parts
    return _libraries_are_unpatched(kinds)


def _parts(value: Any) -> Any:
    """The values that this one may call or hand on, or None if it is of no known type."""
    kind = type(value)
    if kind in _SEQUENCES:
        return value
    if kind in (dict, OrderedDict):
        return value.values()
    if kind is torch.Tensor:
        return None if value.requires_grad or attributes(value) else ()
    if kind in (np.ndarray, np.memmap):
        return None if value.dtype.hasobject else ()
    if kind is types.FunctionType:
        return () if is_own(value) and not value.__closure__ else None
    module = getattr(kind, "__module__", "")
    if not is_installed(module) or getattr(sys.modules.get(module), kind.__name__, 0) is not kind:
        return None
    if issubclass(kind, (enum.Enum, np.generic, pathlib.PurePath)):
        return ()
    own = attributes(value)
    if module.startswith(_TRANSFORMS) or kind is torch.nn.Sequential:
        return own.values()
    if (roles := _DATASETS.get(module, {}).get(kind.__name__)) is None:
        return None
    called, indexed = roles
    # A label is the dataset's own object, so a transform of it could change it in place.
    if own.get("target_transform") or any(callable(getattr(kind, name, 0)) for name in own):
        return None
    if not _INDEXED.issuperset(type(own.get(name)) for name in indexed):
        return None
    return [own.get(name) for name in called]


def _libraries_are_unpatched(kinds: Iterable[type]) -> bool:
    classes = {base for kind in kinds if _is_listed(kind) for base in class_bases(kind)}
    names = {*_CORE, *(kind.__module__ for kind in classes)} - {"builtins", "typing", "stoker"}
    if any(name.startswith(("torchvision.", "timm.")) for name in names):
        names.update(_BEHIND_TRANSFORMS)
        names.update(name for name in list(sys.modules) if name.startswith(_BEHIND_PICTURES))
    modules = filter(None, map(sys.modules.get, names))
    methods = [open, *(list(class_dict(kind).values()) for kind in classes)]
    is_redirected = torch.overrides.has_torch_function((torch.empty(0, device="cpu"),))
    return not is_redirected and is_own(methods) and all(map(is_unpatched, modules))


def _is_listed(kind: type) -> bool:
    return kind.__module__ in _DATASETS or kind.__module__.startswith(_TRANSFORMS)
