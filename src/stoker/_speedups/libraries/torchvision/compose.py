"""Running a torchvision `Compose`, with its crops, flips and conversion to a tensor fused."""

import functools
from itertools import compress, takewhile
from typing import Any, NamedTuple

import torch
from PIL import Image

from stoker._speedups.libraries.pillow import deferred, resizing, tensors
from stoker._speedups.libraries.pillow.state import PLAIN_IMAGES
from stoker._speedups.libraries.torch.state import is_customised
from stoker._speedups.libraries.torchvision import endings, geometry
from stoker._speedups.libraries.torchvision.draws import DRAWS, global_draws
from stoker._speedups.libraries.torchvision.steps import (
    CONVERTERS,
    METHODS,
    POINTWISE,
    kernels,
    name_of,
    settings_of,
)
from stoker._speedups.pixels.plans import Plan
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.watches import Calls, CodeWatch, has_own_methods
from stoker._transport.rows import RowWriter


class _Fusion(NamedTuple):
    """The quicker ways through some transforms: crops and flips, and then one table's work."""

    shortcuts: tuple[geometry.Shortcut | None, ...]  # For each one ahead of the converter.
    attributes: tuple[tuple[str, ...], ...]  # For the converter and those after it.
    watch: CodeWatch  # On all that they skip.


@functools.lru_cache(maxsize=256)
def _fusion(kinds: tuple[type, ...]) -> _Fusion | None:
    names = list(map(name_of, kinds))
    converter = next((at for at, name in enumerate(names) if name in CONVERTERS), len(names))
    shortcuts = tuple(map(geometry.SHORTCUTS.get, names[:converter]))
    attributes = [CONVERTERS[name] for name in names[converter : converter + 1]]
    attributes += map(
        POINTWISE.__getitem__, takewhile(POINTWISE.__contains__, names[converter + 1 :])
    )
    fused = tuple(compress(kinds, [*shortcuts, *(True for _ in attributes)]))
    if not fused:
        return None
    calls = Calls(classes=(*fused, Image.Image, torch.Tensor), methods=METHODS, kernels=kernels)
    return _Fusion(shortcuts, tuple(attributes), CodeWatch(calls, DRAWS, *PLAIN_IMAGES.calls))


def run(transforms: Any, value: Any) -> Any:
    """What `Compose` makes of one value, or NotImplemented if there is nothing to fuse."""
    sample = scope.current.sample
    # Only the sample's first `Compose` can claim its row, even if that one is called again.
    rows = sample.rows if transforms is sample.last_steps else None
    sample.rows = None
    if type(transforms) not in (list, tuple):
        return NotImplemented
    kinds, done = tuple(map(type, transforms)), 0
    if type(value) is Image.Image or not isinstance(value, torch.Tensor):
        if (fusion := _fusion(kinds)) is None:
            return NotImplemented
        value, done = _fused(transforms, fusion, value, rows)
    elif not endings.find(kinds):
        return NotImplemented
    while done < len(transforms):
        ending = endings.find(kinds).get(done)
        value, count = endings.run(ending, transforms[done:], value) if ending else (value, 0)
        if not count:
            value = transforms[done](value)
        done += count or 1
    return value


def _fused(transforms: Any, fusion: _Fusion, value: Any, rows: RowWriter | None) -> tuple[Any, int]:
    """A result, and the position of the first transform that it has not been through."""
    plan = None  # While there is one, `value` only lends its `info` to the image.
    draws = None  # Any transform that is called may patch something, so it is then asked again.
    for transform, shortcut in zip(transforms, fusion.shortcuts, strict=False):
        if shortcut and (given := plan or _plain_plan(value)) and not is_customised(transform):
            draws = draws or (global_draws() if fusion.watch.holds() else None)
            if draws and (result := geometry.apply(shortcut, transform, given, draws)):
                if result is not given:  # Else the library returns the very image.
                    plan, value = result, Image.Image() if geometry.pads(transform) else value
                continue
        value = transform(value if plan is None else deferred.derive(value, plan))
        plan = draws = None
    converter = len(fusion.shortcuts)
    steps = transforms[converter:]
    if (
        fusion.attributes
        and isinstance(value, Image.Image)
        and (draws or fusion.watch.holds())
        and (settings := tuple(takewhile(bool, map(settings_of, steps, fusion.attributes))))
    ):
        rows = rows if len(settings) == len(steps) else None
        source = plan or _plain_plan(value) or value
        tensor = tensors.convert(source, steps[: len(settings)], settings, rows)
        if tensor is not NotImplemented:
            return tensor, converter + len(settings)
    return value if plan is None else deferred.derive(value, plan), converter


def _plain_plan(value: Any) -> Plan | None:
    """The plan of a deferred grey or RGB image on which only its pixels bear."""
    if type(value) is not Image.Image or "transparency" in value.info or has_own_methods(value):
        return None
    plan = deferred.plan_of(value) if resizing.CAN_REPLAY else None
    return plan if plan is not None and plan.blank is None else None
