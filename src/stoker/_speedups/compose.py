"""Running a torchvision `Compose`, with its conversion to a tensor and its neighbours fused."""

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
    """A run of transforms that can be done as one: crops and flips, then one table's work."""

    start: int
    converter: int
    shortcuts: tuple[geometry.Shortcut, ...]  # For those ahead of the converter.
    attributes: tuple[tuple[str, ...], ...]  # For the converter and those after it.


@functools.lru_cache(maxsize=256)
def _fusion(kinds: tuple[type, ...]) -> _Fusion | None:
    names = [f"{kind.__module__}.{kind.__qualname__}" for kind in kinds]
    converter = next((at for at, name in enumerate(names) if name in _CONVERTERS), None)
    if converter is None:
        return None
    ahead = list(takewhile(bool, map(geometry.SHORTCUTS.get, reversed(names[:converter]))))
    after = takewhile(_POINTWISE.__contains__, names[converter + 1 :])
    attributes = _CONVERTERS[names[converter]], *(_POINTWISE[name] for name in after)
    return _Fusion(converter - len(ahead), converter, tuple(ahead[::-1]), attributes)  # type: ignore[arg-type]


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
    for transform in transforms[: fusion.start]:
        value = transform(value)
    done = fusion.start
    if isinstance(value, Image.Image):
        value, done = _fused(transforms, fusion, value)
    for transform in transforms[done:]:
        value = transform(value)
    return value


def _fused(transforms: Any, fusion: _Fusion, image: Any) -> tuple[Any, int]:
    """A result, and the position of the first transform that it has not been through."""
    plan = None  # Stands for `image` while it is not None.
    run = transforms[fusion.start : fusion.converter + 1]
    # No code of the user's may see an image in between, whose `info` can differ.
    is_plain = fusion.shortcuts and pillow.CAN_REPLAY and not any(map(is_customised, run))
    draws = global_draws() if is_plain else None
    for transform, shortcut in zip(run, fusion.shortcuts, strict=False):
        result = None
        if draws and (plan := plan or _plain_plan(image)):
            result = geometry.apply(shortcut, transform, plan, draws)
        if result is None:
            image = transform(image if plan is None else deferred.derive(image, plan))
        plan = result
    steps = transforms[fusion.converter :]
    settings = tuple(takewhile(bool, map(_settings, steps, fusion.attributes)))
    if settings and isinstance(image, Image.Image):
        rows = _rows(transforms) if len(settings) == len(steps) else None
        tensor = conversions.convert(plan or image, steps[: len(settings)], settings, rows)
        if tensor is not NotImplemented:
            return tensor, fusion.converter + len(settings)
    return image if plan is None else deferred.derive(image, plan), fusion.converter


def _plain_plan(image: Image.Image) -> Plan | None:
    """The plan of a deferred image on which only its pixels bear."""
    is_plain = type(image) is Image.Image and "transparency" not in image.info
    return deferred.plan_of(image) if is_plain else None


def _rows(transforms: Any) -> scope.FillingBatch | None:
    """The batch, if the result of this `Compose` is sure to go there and nowhere else.

    A tensor in a batch's memory must never reach the user's code, which might keep it.
    """
    sample = scope.current.sample
    if sample is None or sample.rows is None:
        return None
    frame: Any = sys._getframe(
        5
    )  # Above `_fused`, `run`, the hook, and the `Compose` that it is in.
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
