"""The flips, `ToDtype` and `Normalize` that end a recipe for 8-bit tensors, done in one pass."""

import functools
import sys
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms.functional import pil_to_tensor

from stoker._speedups.libraries.pillow import images, tensors
from stoker._speedups.libraries.torch.state import (
    calls_are_redirected,
    is_customised,
    is_plain_tensor,
)
from stoker._speedups.libraries.torchvision import geometry, steps
from stoker._speedups.libraries.torchvision.draws import DRAWS, global_draws
from stoker._speedups.libraries.torchvision.steps import POINTWISE, V2
from stoker._speedups.pixels.plans import Stored, noise
from stoker._speedups.runtime.watches import Calls, CodeWatch

_AXES: dict[Any, int] = {geometry.MIRROR: -1, geometry.UPEND: -2}
_ANY_PLAN = Stored(noise(3, 2, 3))  # A flip's shortcut shows on it what was drawn.


class Ending(NamedTuple):
    """Some flips, and then steps that replace each value by another."""

    flips: tuple[geometry.Shortcut, ...]
    attributes: tuple[tuple[str, ...], ...]  # Of each of those steps.
    is_v2: bool
    watch: CodeWatch


@functools.lru_cache(maxsize=256)
def find(kinds: tuple[type, ...]) -> dict[int, Ending]:
    """The endings among transforms of these classes, by their first position."""
    names, endings = list(map(steps.name_of, kinds)), {}
    for start in range(len(names)):
        flips: Any = tuple(
            takewhile(_AXES.__contains__, map(geometry.SHORTCUTS.get, names[start:]))
        )
        pointwise = list(takewhile(POINTWISE.__contains__, names[start + len(flips) :]))
        if pointwise:
            stop = start + len(flips) + len(pointwise)
            calls = Calls(
                (), (*kinds[start:stop], torch.Tensor), steps.METHODS, kernels=steps.kernels
            )
            is_v2 = all(name.startswith(V2) for name in names[start:stop])
            attributes = tuple(POINTWISE[name] for name in pointwise)
            endings[start] = Ending(flips, attributes, is_v2, CodeWatch(calls, DRAWS))
    return endings


def is_picture(value: Any) -> bool:
    """Whether v2's transforms take it for an image or a video."""
    kinds = sys.modules.get("torchvision.tv_tensors")
    return type(value) is torch.Tensor or (
        kinds is not None and type(value) in (kinds.Image, kinds.Video)
    )


def _is_planar(image: torch.Tensor) -> bool | None:
    """Whether the channels lie one after another; None unless it is plainly a picture or a clip."""
    if image.ndim not in (3, 4) or image.shape[-3] != 3 or min(image.shape) < 2:
        return None
    *frame, channel, row, pixel = image.stride()
    height, width = image.shape[-2:]
    if row < pixel * width or (frame and frame[0] < max(3 * channel, row * height)):
        return None
    if (channel, pixel) == (1, 3):
        return False
    return True if pixel == 1 and channel >= row * height else None


def run(ending: Ending, transforms: Any, value: Any) -> tuple[Any, int]:
    """The result, and how many of `transforms` it has been through, which may be none."""
    kind, flips = type(value), transforms[: len(ending.flips)]
    if not (is_picture(value) if ending.is_v2 else kind is torch.Tensor) or calls_are_redirected():
        return value, 0
    image = value.as_subclass(torch.Tensor)
    if not is_plain_tensor(image, torch.uint8) or (is_planar := _is_planar(image)) is None:
        return value, 0
    if any(map(is_customised, flips)) or (draws := global_draws()) is None:
        return value, 0
    if not (ending.watch.holds() and images.can_defer() and tensors.TO_TENSOR.is_on()):
        return value, 0
    rest = transforms[len(flips) :]
    settings = tuple(takewhile(bool, map(steps.settings_of, rest, ending.attributes)))
    rest = rest[: len(settings)]
    as_given = lambda picture: pil_to_tensor(picture).as_subclass(kind)  # noqa: E731
    table = tensors.table_of([as_given, *rest], (kind, settings), 3)
    if table is None or table.values.dtype is torch.uint8:  # The library might not even copy it.
        return value, 0
    axes: set[int] = set()
    for flip, shortcut in zip(flips, ending.flips, strict=True):
        if (drawn := geometry.apply(shortcut, flip, _ANY_PLAN, draws)) is None:
            image = flip(image)  # The order of flips does not matter.
        elif drawn is not _ANY_PLAN:
            axes ^= {_AXES[shortcut]}

    def by_library() -> Any:
        given = (image.flip([*axes]) if axes else image).as_subclass(kind)
        return functools.reduce(lambda result, step: step(result), rest, given)

    pixels = np.from_dlpack(image)[..., :: -1 if -2 in axes else 1, :: -1 if -1 in axes else 1]
    pixels = pixels.transpose((1, 2, 0) if image.ndim == 3 else (0, 2, 3, 1))
    ours = table._replace(planar=is_planar).apply(pixels)
    return tensors.TO_TENSOR.checked(ours, by_library), len(flips) + len(rest)
