"""torchvision's random crops and flips, done on a plan with the same draws.

On a small image, the layers of Python between a transform and Pillow cost more than its pixels.
A shortcut returns None, before it draws, for a setting that it leaves to the library. It returns
the plan that it was given only where the library would return the image that it was given.
"""

import copy
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, pil_modes_mapping

from stoker._speedups.libraries.pillow import images, resizing
from stoker._speedups.libraries.pillow.rendering import array_of, as_image, replay
from stoker._speedups.libraries.pillow.resize import RESIZE
from stoker._speedups.libraries.torchvision.draws import ScalarDraws, Trial
from stoker._speedups.pixels.plans import Padded, Plan, Stored, noise
from stoker._speedups.pixels.resize import RADII
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath

Shortcut = Callable[[Any, Plan, ScalarDraws], Plan | None]
Chooser = Callable[[Any, tuple[int, int], ScalarDraws], Any]
_NAMED_MODES = {mode.value: mode for mode in InterpolationMode}
_TEST_SEEDS = range(4)
_LONGEST_TEST_SIDE = 96  # Where a transform takes any size. A photograph's would take long.

GEOMETRY = FastPath("crops and flips", "torchvision")
_tested: set[tuple[type, Any]] = set()  # With the mode of padding.
_unused_draws = Trial(0).draws


def _flip(method: Image.Transpose, transform: Any, plan: Plan, draws: ScalarDraws) -> Plan | None:
    if type(transform.p) not in (int, float) or not 0 <= transform.p <= 1:
        return None
    flips = draws.uniform() < ctypes.c_float(transform.p).value  # torch compares in float32.
    return images.transposed(plan, method) if flips else plan


def pads(transform: Any) -> bool:
    """Whether a transform that has a shortcut pads its image, which drops the image's `info`."""
    return vars(transform).get("padding") is not None


def _padded(transform: Any, plan: Plan, border: Any) -> Plan | None:
    """The plan with a border at the left, top, right and bottom, if the crop then fits in it."""
    if not images.are_numbers(transform.size, 2) or not images.are_numbers(border, 4):
        return None
    (height, width), fill = transform.size, transform.fill
    size = plan.size[0] + border[0] + border[2], plan.size[1] + border[1] + border[3]
    if not (0 < width <= size[0] and 0 < height <= size[1] and images.is_usual(size)):
        return None
    if not pads(transform):
        return plan
    if min(border) < 0 or not any(border) or type(fill) is not int or not 0 <= fill <= 255:
        return None
    if transform.padding_mode == "constant":
        return images.expanded(plan, tuple(border), (fill,) * plan.channels)
    if (mode := transform.padding_mode) not in ("edge", "reflect", "symmetric"):
        return None
    widths = tuple(border[1::2]), tuple(border[::2]), (0, 0)
    return Padded(plan, lambda image: as_image(np.pad(array_of(image), widths, mode)), border, mode)


def _crop_v1(transform: Any, plan: Plan, draws: ScalarDraws) -> Plan | None:
    border = 0 if transform.padding is None else transform.padding
    padded = _padded(transform, plan, (border,) * 4 if type(border) is int else border)
    if padded is None:
        return None
    height, width = transform.size
    top = left = 0
    if padded.size != (width, height):
        top, left = draws.up_to(padded.size[1] - height), draws.up_to(padded.size[0] - width)
    return images.cropped(padded, (left, top, left + width, top + height))


def _crop_v2(transform: Any, plan: Plan, draws: ScalarDraws) -> Plan | None:
    left, right, top, bottom = transform.padding or (0, 0, 0, 0)
    padded = _padded(transform, plan, (left, top, right, bottom))
    if padded is None or transform._fill != {"others": transform.fill}:
        return None
    height, width = transform.size
    if padded.size == (width, height):  # The library then does not crop.
        return None
    top = draws.up_to(padded.size[1] - height) if padded.size[1] > height else 0
    left = draws.up_to(padded.size[0] - width) if padded.size[0] > width else 0
    return images.cropped(padded, (left, top, left + width, top + height))


def _resized_crop(choose: Chooser, transform: Any, plan: Plan, draws: ScalarDraws) -> Plan | None:
    size, ratio, mode = transform.size, transform.ratio, transform.interpolation
    resample = pil_modes_mapping.get(_NAMED_MODES.get(mode, mode))
    if resample not in RADII or transform.antialias is False or not RESIZE.is_on():
        return None
    if not (images.are_numbers(size, 2) and images.is_usual(size) and images.is_usual(plan.size)):
        return None
    # Other ratios can give an empty crop, or one so tall that Pillow resizes it in two calls.
    if type(ratio) not in (tuple, list) or len(ratio) != 2 or not 0.05 <= ratio[0] <= 1 <= ratio[1]:
        return None
    if (crop := choose(transform, plan.size, draws)) is NotImplemented:
        return None
    top, left, height, width = crop
    plan = images.cropped(plan, (left, top, left + width, top + height))
    return resizing.resized(plan, (size[1], size[0]), resample)


def add_resized_crop(kind: type, choose: Chooser) -> None:
    """Give a `RandomResizedCrop` a shortcut. `choose` gives its box, or NotImplemented."""
    SHORTCUTS[f"{kind.__module__}.{kind.__qualname__}"] = functools.partial(_resized_crop, choose)


_V1, _V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2._geometry"
MIRROR = functools.partial(_flip, Image.Transpose.FLIP_LEFT_RIGHT)
UPEND = functools.partial(_flip, Image.Transpose.FLIP_TOP_BOTTOM)
SHORTCUTS: dict[str, Shortcut] = {
    f"{_V1}.RandomCrop": _crop_v1,
    f"{_V2}.RandomCrop": _crop_v2,
    **{f"{module}.RandomHorizontalFlip": MIRROR for module in (_V1, _V2)},
    **{f"{module}.RandomVerticalFlip": UPEND for module in (_V1, _V2)},
}


def _agrees(shortcut: Shortcut, transform: Any, plan: Plan, seed: int | None) -> bool:
    """Whether the library makes the same of noise in the plan's place."""
    width, height = plan.size
    if getattr(shortcut, "func", None) is _resized_crop:
        width, height = min(width, _LONGEST_TEST_SIDE), min(height, _LONGEST_TEST_SIDE)
    made_up = Stored(noise(plan.channels, height, width))
    trial = Trial(seed)
    if seed is not None and "p" in vars(transform):  # A flip must show both of its outcomes.
        (transform := copy.copy(transform)).p = 0.5
    with scope.libraries_alone():
        if (ours := shortcut(transform, made_up, trial.draws)) is None:
            return True
    return trial.agrees(lambda: replay(ours), lambda: transform(replay(made_up)))


def apply(shortcut: Shortcut, transform: Any, plan: Plan, draws: ScalarDraws) -> Plan | None:
    """The plan of what `transform` would return, or None if it must be called."""
    if not GEOMETRY.is_on():
        return None
    seeds: list[int | None] = [None] if GEOMETRY.is_due() else []
    if (kind := (type(transform), vars(transform).get("padding_mode"))) not in _tested:
        if shortcut(transform, plan, _unused_draws) is None:  # Or each sample would pay for a test.
            return None
        seeds += _TEST_SEEDS
    if seeds and not all(_agrees(shortcut, transform, plan, seed) for seed in seeds):
        GEOMETRY.switch_off()
        return None
    if (result := shortcut(transform, plan, draws)) is not None:
        _tested.add(kind)
        scope.take(GEOMETRY.name)
    return result
