"""The transforms that a table can stand for, and the settings that decide their work."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker._speedups.libraries.torch.state import is_customised
from stoker._speedups.runtime.watches import Entry

V1, V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2"
# Transforms that turn an image into a tensor, and those that then replace each value by another.
# With each are the attributes that decide what it does.
CONVERTERS = {
    f"{V1}.ToTensor": (),
    f"{V1}.PILToTensor": (),
    f"{V2}._deprecated.ToTensor": (),
    f"{V2}._type_conversion.PILToTensor": (),
    f"{V2}._type_conversion.ToImage": (),
    "timm.data.transforms.MaybeToTensor": (),
    "timm.data.transforms.MaybePILToTensor": (),
    "timm.data.transforms.ToTensor": ("dtype",),
}
POINTWISE = {
    f"{V1}.ConvertImageDtype": ("dtype",),
    f"{V1}.Normalize": ("mean", "std", "inplace"),
    f"{V2}._misc.ConvertImageDtype": ("dtype",),
    f"{V2}._misc.Normalize": ("mean", "std", "inplace"),
    f"{V2}._misc.ToDtype": ("dtype", "scale"),
    f"{V2}._type_conversion.ToPureTensor": (),
}
_PLAIN_SETTINGS = frozenset({bool, int, float, torch.dtype, np.float32, np.float64})
METHODS = "__call__ _call_impl _compiled_call_impl forward _transformed_types"


def kernels(function: Any) -> list[Entry]:
    """Where a function of `v2.functional` finds its kernels for a picture."""
    registry = getattr(sys.modules.get(f"{V2}.functional._utils"), "_KERNEL_REGISTRY", {})
    if function not in registry:
        return []
    tv_tensors = sys.modules["torchvision.tv_tensors"]
    kinds = Image.Image, torch.Tensor, tv_tensors.Image, tv_tensors.Video
    return [Entry(registry, function), *(Entry(registry[function], kind) for kind in kinds)]


def name_of(kind: type) -> str:
    """The name under which a class is found, if it is. Any class can call itself anything."""
    is_found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return f"{kind.__module__}.{kind.__qualname__}" if is_found else ""


def settings_of(transform: Any, attributes: tuple[str, ...]) -> Hashable | None:
    """All that decides what a transform does, or None if that is more than plain numbers."""
    if is_customised(transform):
        return None
    settings: list[Any] = [type(transform)]
    for name in attributes:
        value = getattr(transform, name)
        if type(value) not in _PLAIN_SETTINGS:
            if type(value) in (torch.Tensor, np.ndarray) and value.ndim <= 1:
                value = value.tolist()
            value = tuple(value) if type(value) in (list, tuple) else (value,)
            if not _PLAIN_SETTINGS.issuperset(map(type, value)):
                return None
        settings.append(value)
    return tuple(settings)
