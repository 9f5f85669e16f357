"""The resized crop, flips, `ToDtype` and `Normalize` that end a recipe for 8-bit tensors, fused."""

import functools
import sys
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._speedups.libraries.pillow import images, tensors
from stoker._speedups.libraries.torch.resize import TENSOR_RESIZE
from stoker._speedups.libraries.torch.state import (
    is_customised,
    is_plain_tensor,
)
from stoker._speedups.libraries.torchvision import geometry, kernels, steps
from stoker._speedups.libraries.torchvision.draws import DRAWS, global_draws
from stoker._speedups.libraries.torchvision.steps import POINTWISE, V2
from stoker._speedups.pixels.plans import Stored, noise
from stoker._speedups.pixels.tables import LookupTable
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.watches import Calls, CodeWatch

_AXES: dict[Any, int] = {geometry.MIRROR: -1, geometry.UPEND: -2}
_CROP = f"{V2}._geometry.RandomResizedCrop"
# A flip shows on these what it has drawn: through its shortcut, or else by itself.
_ANY_PLAN, _ANY_IMAGE = Stored(noise(3, 2, 3)), torch.empty((3, 2, 3), device="cpu")


class Ending(NamedTuple):
    """Any `RandomResizedCrop`, some flips, and then steps that replace each value by another."""

    crops: bool
    flips: tuple[geometry.Shortcut, ...]
    attributes: tuple[tuple[str, ...], ...]  # Of each of those steps.
    is_v2: bool
    watch: CodeWatch


@functools.lru_cache(maxsize=256)
def find(kinds: tuple[type, ...]) -> dict[int, Ending]:
    """The endings among transforms of these classes, by their first position."""
    names, endings = list(map(steps.name_of, kinds)), {}
    for start, name in enumerate(names):
        crops = name == _CROP and name in geometry.SHORTCUTS
        shortcuts = map(geometry.SHORTCUTS.get, names[start + crops :])
        flips: Any = tuple(takewhile(_AXES.__contains__, shortcuts))
        later = takewhile(POINTWISE.__contains__, names[start + crops + len(flips) :])
        if attributes := tuple(map(POINTWISE.__getitem__, later)):
            stop = start + crops + len(flips) + len(attributes)
            classes = *kinds[start:stop], torch.Tensor
            watch = CodeWatch(Calls((), classes, steps.METHODS, kernels=steps.kernels), DRAWS)
            is_v2 = all(name.startswith(V2) for name in names[start:stop])
            endings[start] = Ending(crops, flips, attributes, is_v2, watch)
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
    kind: Any = type(value)
    moves = transforms[: ending.crops + len(ending.flips)]
    if not (is_picture(value) if ending.is_v2 else kind is torch.Tensor):
        return value, 0
    if (draws := global_draws()) is None or any(map(is_customised, moves)):
        return value, 0
    image = value if kind is torch.Tensor else value.as_subclass(torch.Tensor)
    if not is_plain_tensor(image, torch.uint8) or (is_planar := _is_planar(image)) is None:
        return value, 0
    if not (ending.watch.holds() and images.can_defer() and tensors.TO_TENSOR.is_on()):
        return value, 0
    settings = tuple(
        takewhile(bool, map(steps.settings_of, transforms[len(moves) :], ending.attributes))
    )
    rest = transforms[len(moves) : len(moves) + len(settings)]
    table = tensors.table_of([functools.partial(_as_tensor, kind), *rest], (kind, settings), 3)
    if table is None or table.values.dtype is torch.uint8:  # The library might not even copy it.
        return value, 0
    if ending.crops:
        box = moves[0].make_params([value])
        if (found := _resized_crop(moves[0], image, **box)) is None:
            return moves[0].transform(value, box), 1
        pixels, is_planar = found
    else:
        pixels = np.moveaxis(np.from_dlpack(image), -3, -1)
    axes: set[int] = set()
    for flip, shortcut in zip(moves[ending.crops :], ending.flips, strict=True):
        drawn = geometry.apply(shortcut, flip, _ANY_PLAN, draws)
        if flip(_ANY_IMAGE) is not _ANY_IMAGE if drawn is None else drawn is not _ANY_PLAN:
            axes ^= {_AXES[shortcut]}

    def by_library() -> Any:
        given = (moves[0].transform(value, box) if ending.crops else value).as_subclass(
            torch.Tensor
        )
        given = (given.flip([*axes]) if axes else given).as_subclass(kind)
        return functools.reduce(lambda result, step: step(result), rest, given)

    pixels = pixels[..., :: -1 if -2 in axes else 1, :: -1 if -1 in axes else 1, :]
    ours = LookupTable(table.values, is_planar, table.kind).apply(pixels)
    return tensors.TO_TENSOR.checked(ours, by_library), len(moves) + len(rest)


def _as_tensor(kind: Any, pixels: np.ndarray) -> Any:
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()).as_subclass(kind)


def _resized_crop(crop: Any, image: Any, top: int, left: int, height: int, width: int) -> Any:
    mode = getattr(crop.interpolation, "value", crop.interpolation)
    if crop.antialias is not True or not (
        images.are_numbers(crop.size, 2) and TENSOR_RESIZE.is_on()
    ):
        return None
    found = kernels.resized_pixels(
        image[..., top : top + height, left : left + width], crop.size, mode
    )
    if found is not None:
        scope.take(TENSOR_RESIZE.name)
    return found
