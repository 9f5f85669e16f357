"""Running a torchvision `Compose`, with its crops, flips and conversion to a tensor fused."""

import functools
import sys
from collections.abc import Hashable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from stoker._speedups import conversions, deferred, geometry, pillow, scope
from stoker._speedups.draws import global_draws
from stoker._speedups.plans import Plan
from stoker._speedups.session import Speedups
from stoker._speedups.torch_state import is_customised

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


class _Fusion(NamedTuple):
    """The quicker ways through some transforms: crops and flips, and then one table's work."""

    shortcuts: tuple[geometry.Shortcut | None, ...]  # For each one ahead of the converter.
    attributes: tuple[tuple[str, ...], ...]  # For the converter and those after it.


@functools.lru_cache(maxsize=256)
def _fusion(kinds: tuple[type, ...]) -> _Fusion | None:
    names = [f"{kind.__module__}.{kind.__qualname__}" for kind in kinds]
    converter = next((at for at, name in enumerate(names) if name in _CONVERTERS), len(names))
    shortcuts = tuple(map(geometry.SHORTCUTS.get, names[:converter]))
    if converter == len(names):
        return _Fusion(shortcuts, ()) if any(shortcuts) else None
    after = takewhile(_POINTWISE.__contains__, names[converter + 1 :])
    return _Fusion(shortcuts, (_CONVERTERS[names[converter]], *(_POINTWISE[n] for n in after)))


def _settings(transform: Any, attributes: tuple[str, ...]) -> Hashable | None:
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


def run(transforms: Any, value: Any) -> Any:
    """What `Compose` makes of one value, or NotImplemented if there is nothing to fuse."""
    if type(transforms) not in (list, tuple):
        return NotImplemented
    if (fusion := _fusion(tuple(map(type, transforms)))) is None:
        return NotImplemented
    value, done = _fused(transforms, fusion, value)
    for transform in transforms[done:]:
        value = transform(value)
    return value


def _fused(transforms: Any, fusion: _Fusion, value: Any) -> tuple[Any, int]:
    """A result, and the position of the first transform that it has not been through."""
    plan = None  # While there is one, `value` only lends its `info` to the image.
    for transform, shortcut in zip(transforms, fusion.shortcuts, strict=False):
        if shortcut and (given := plan or _plain_plan(value)) and not is_customised(transform):
            draws = global_draws()
            if draws and (result := geometry.apply(shortcut, transform, given, draws)):
                if result is not given:  # Else the library returns the very image.
                    plan, value = result, Image.Image() if geometry.pads(transform) else value
                continue
        plan, value = None, transform(value if plan is None else deferred.derive(value, plan))
    converter = len(fusion.shortcuts)
    steps = transforms[converter:]
    if isinstance(value, Image.Image) and (
        settings := tuple(takewhile(bool, map(_settings, steps, fusion.attributes)))
    ):
        rows = _rows(transforms) if len(settings) == len(steps) else None
        tensor = conversions.convert(plan or value, steps[: len(settings)], settings, rows)
        if tensor is not NotImplemented:
            return tensor, converter + len(settings)
    return value if plan is None else deferred.derive(value, plan), converter


def _plain_plan(value: Any) -> Plan | None:
    """The plan of a deferred image on which only its pixels bear."""
    is_plain = type(value) is Image.Image and "transparency" not in value.info
    return deferred.plan_of(value) if is_plain and pillow.CAN_REPLAY else None


def _rows(transforms: Any) -> scope.FillingBatch | None:
    """The batch, if the result of this `Compose` is sure to go there and nowhere else.

    A tensor in a batch's memory must never reach the user's code, which might keep it.
    """
    sample = scope.current.sample
    if sample is None or sample.rows is None:
        return None
    # Above `_fused`, `run`, the hook, and the `Compose` that it is in.
    frame: Any = sys._getframe(5)
    if frame.f_code is not DatasetFolder.__getitem__.__code__:
        return None
    if frame.f_globals is not vars(sys.modules[DatasetFolder.__module__]):
        return None
    folder = frame.f_locals["self"]
    users = folder.transform, folder.loader, folder.target_transform
    if [getattr(user, "transforms", None) is transforms for user in users] != [True, False, False]:
        return None
    while (frame := frame.f_back).f_code in _PASSES_ON:
        pass
    return sample.rows if frame.f_code is Speedups._load.__code__ else None
