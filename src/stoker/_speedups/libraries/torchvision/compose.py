"""Running a torchvision `Compose`, with its crops, flips and conversion to a tensor fused."""

import functools
import sys
from collections.abc import Hashable
from itertools import compress, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker._speedups.libraries.pillow import deferred, images, tensors
from stoker._speedups.libraries.pillow.state import PLAIN_IMAGES
from stoker._speedups.libraries.torch.state import is_customised
from stoker._speedups.libraries.torchvision import geometry
from stoker._speedups.libraries.torchvision.draws import DRAWS, global_draws
from stoker._speedups.pixels.plans import Plan
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry, has_own_methods
from stoker._transport.rows import RowWriter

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
_METHODS = "__call__ _call_impl _compiled_call_impl forward _transformed_types"


class _Fusion(NamedTuple):
    """The quicker ways through some transforms: crops and flips, and then one table's work."""

    shortcuts: tuple[geometry.Shortcut | None, ...]  # For each one ahead of the converter.
    attributes: tuple[tuple[str, ...], ...]  # For the converter and those after it.
    watch: CodeWatch  # On all that they skip.


def kernels(function: Any) -> list[Entry]:
    """Where a function of `v2.functional` finds its kernels for a picture."""
    registry = getattr(sys.modules.get(f"{_V2}.functional._utils"), "_KERNEL_REGISTRY", {})
    if function not in registry:
        return []
    kinds = Image.Image, torch.Tensor, sys.modules["torchvision.tv_tensors"].Image
    return [Entry(registry, function), *(Entry(registry[function], kind) for kind in kinds)]


def _name(kind: type) -> str:
    """The name under which a class is found, if it is. Any class can call itself anything."""
    is_found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return f"{kind.__module__}.{kind.__qualname__}" if is_found else ""


@functools.lru_cache(maxsize=256)
def _fusion(kinds: tuple[type, ...]) -> _Fusion | None:
    names = list(map(_name, kinds))
    converter = next((at for at, name in enumerate(names) if name in _CONVERTERS), len(names))
    shortcuts = tuple(map(geometry.SHORTCUTS.get, names[:converter]))
    attributes = [_CONVERTERS[name] for name in names[converter : converter + 1]]
    attributes += map(
        _POINTWISE.__getitem__, takewhile(_POINTWISE.__contains__, names[converter + 1 :])
    )
    fused = tuple(compress(kinds, [*shortcuts, *(True for _ in attributes)]))
    if not fused:
        return None
    calls = Calls(classes=(*fused, Image.Image, torch.Tensor), methods=_METHODS, kernels=kernels)
    return _Fusion(shortcuts, tuple(attributes), CodeWatch(calls, DRAWS, *PLAIN_IMAGES.calls))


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
    sample = scope.current.sample
    # Only the sample's first `Compose` can claim its row, even if that one is called again.
    rows = sample.rows if transforms is sample.last_steps else None
    sample.rows = None
    if type(transforms) not in (list, tuple):
        return NotImplemented
    if (fusion := _fusion(tuple(map(type, transforms)))) is None:
        return NotImplemented
    value, done = _fused(transforms, fusion, value, rows)
    for transform in transforms[done:]:
        value = transform(value)
    return value


def _fused(transforms: Any, fusion: _Fusion, value: Any, rows: RowWriter | None) -> tuple[Any, int]:
    """A result, and the position of the first transform that it has not been through."""
    plan = None  # While there is one, `value` only lends its `info` to the image.
    holds = False  # Any transform that is called may patch something, so it is then asked again.
    for transform, shortcut in zip(transforms, fusion.shortcuts, strict=False):
        if shortcut and (given := plan or _plain_plan(value)) and not is_customised(transform):
            draws = global_draws() if (holds := holds or fusion.watch.holds()) else None
            if draws and (result := geometry.apply(shortcut, transform, given, draws)):
                if result is not given:  # Else the library returns the very image.
                    plan, value = result, Image.Image() if geometry.pads(transform) else value
                continue
        value = transform(value if plan is None else deferred.derive(value, plan))
        plan, holds = None, False
    converter = len(fusion.shortcuts)
    steps = transforms[converter:]
    if (
        fusion.attributes
        and isinstance(value, Image.Image)
        and (holds or fusion.watch.holds())
        and (settings := tuple(takewhile(bool, map(_settings, steps, fusion.attributes))))
    ):
        rows = rows if len(settings) == len(steps) else None
        source = plan or _plain_plan(value) or value
        tensor = tensors.convert(source, steps[: len(settings)], settings, rows)
        if tensor is not NotImplemented:
            return tensor, converter + len(settings)
    return value if plan is None else deferred.derive(value, plan), converter


def _plain_plan(value: Any) -> Plan | None:
    """The plan of a deferred image on which only its pixels bear."""
    if type(value) is not Image.Image or "transparency" in value.info or has_own_methods(value):
        return None
    return deferred.plan_of(value) if images.CAN_REPLAY else None
