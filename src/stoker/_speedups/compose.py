"""Running a torchvision `Compose`, with its conversion to a tensor and what follows it fused."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from stoker._speedups import conversions, scope
from stoker._speedups.session import Speedups
from stoker._speedups.torch_state import has_forward_hooks

_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"
# Transforms that turn an image into a tensor, and those that then replace each value by another.
# With each are the attributes that decide what it does.
_CONVERTERS = {
    f"{_V1}.ToTensor": (),
    f"{_V1}.PILToTensor": (),
    f"{_V2}._deprecated.ToTensor": (),
    f"{_V2}._type_conversion.PILToTensor": (),
    f"{_V2}._type_conversion.ToImage": (),
    "timm.data.transforms.MaybeToTensor": (),
    "timm.data.transforms.MaybePILToTensor": (),
    "timm.data.transforms.ToTensor": ("dtype",),
}
_POINTWISE = {
    f"{_V1}.ConvertImageDtype": ("dtype",),
    f"{_V1}.Normalize": ("mean", "std", "inplace"),
    f"{_V2}._misc.ConvertImageDtype": ("dtype",),
    f"{_V2}._misc.Normalize": ("mean", "std", "inplace"),
    f"{_V2}._misc.ToDtype": ("dtype", "scale"),
    f"{_V2}._type_conversion.ToPureTensor": (),
}
_PLAIN_SETTINGS = frozenset({bool, int, float, torch.dtype, np.float32, np.float64})
# Code that hands a transform's result on, and neither keeps it nor looks at it.
_PASSES_ON = {Subset.__getitem__.__code__, ConcatDataset.__getitem__.__code__}


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _settings(transform: Any, known: dict[str, Any]) -> Hashable | None:
    """All that decides what a known transform does; None for any other."""
    names = known.get(_name(type(transform)))
    if names is None or "forward" in vars(transform) or has_forward_hooks(transform):
        return None
    settings: list[Any] = [type(transform)]
    for name in names:
        value = getattr(transform, name)
        if type(value) in (torch.Tensor, np.ndarray) and value.ndim <= 1:
            value = value.tolist()
        values = tuple(value) if type(value) in (list, tuple) else (value,)
        if not _PLAIN_SETTINGS.issuperset(map(type, values)):
            return None
        settings.append(values)
    return tuple(settings)


def run(transforms: Any, value: Any) -> Any:
    """What `Compose` makes of one value, or NotImplemented if there is nothing to fuse."""
    if type(transforms) not in (list, tuple):
        return NotImplemented
    if not any(_name(type(transform)) in _CONVERTERS for transform in transforms):
        return NotImplemented
    done = 0
    while done < len(transforms):
        if isinstance(value, Image.Image) and (settings := _fusible(transforms, done)):
            end = done + len(settings)
            rows = _rows() if end == len(transforms) else None
            tensor = conversions.convert(value, transforms[done:end], settings, rows)
            if tensor is not NotImplemented:
                value, done = tensor, end
                continue
        value = transforms[done](value)
        done += 1
    return value


def _fusible(transforms: Any, start: int) -> tuple[Hashable, ...]:
    """The settings of each transform from `start` on that one table can stand for."""
    found: list[Hashable] = []
    for transform in transforms[start:]:
        if (settings := _settings(transform, _POINTWISE if found else _CONVERTERS)) is None:
            break
        found.append(settings)
    return tuple(found)


def _rows() -> scope.Rows | None:
    """The batch, if the result of this `Compose` is sure to go there and nowhere else.

    A tensor in a batch's memory must never reach the user's code, which might keep it.
    """
    sample = scope.current.sample
    if sample is None or sample.rows is None:
        return None
    frame: Any = sys._getframe(4)  # Above `run`, the hook, and the `Compose` that it is in.
    if frame.f_code is not DatasetFolder.__getitem__.__code__:
        return None
    if frame.f_globals is not vars(sys.modules[DatasetFolder.__module__]):
        return None
    while (frame := frame.f_back).f_code in _PASSES_ON:
        pass
    return sample.rows if frame.f_code is Speedups._load.__code__ else None
