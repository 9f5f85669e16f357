"""The box that `RandomResizedCrop` chooses, from the same draws in fewer calls."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image

from stoker._speedups import scope
from stoker._speedups.draws import ScalarDraws, Trial
from stoker._speedups.paths import FastPath

Crop = tuple[int, int, int, int]  # Top, left, height and width.
_ATTEMPTS = 10
# Shapes on which few attempts fail, and all do.
_TEST_SIZES = ((500, 375), (33, 47), (2, 900), (900, 2))
_MOST_TESTED = 64  # Ranges that change all the time are not worth a test each.


class _Ranges(NamedTuple):
    """The ranges that a crop's area and aspect ratio are drawn from."""

    scale: tuple[float, ...]  # The share of the area.
    ratio: tuple[float, ...]  # Of the sides.
    logarithms: tuple[float, ...]  # Of `ratio`.


@functools.lru_cache(maxsize=_MOST_TESTED)
def _logarithms(ratio: tuple[float, ...]) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _draw(size: tuple[int, int], ranges: _Ranges, draws: ScalarDraws) -> Crop:
    (width, height), (scale, ratio, logarithms) = size, ranges
    for _ in range(_ATTEMPTS):
        area = width * height * draws.uniform(*scale)
        aspect = draws.log_uniform(*logarithms)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return draws.up_to(height - down), draws.up_to(width - across), down, across
    across, down = size  # The centre, with the nearest ratio that is allowed.
    if width / height < ratio[0]:
        down = round(width / ratio[0])
    elif width / height > ratio[1]:
        across = round(height * ratio[1])
    return (height - down) // 2, (width - across) // 2, down, across


def _agrees(library: Callable[[Any], Crop], size: tuple[int, int], ranges: _Ranges) -> bool:
    trial = Trial()
    with scope.libraries_alone(), trial:
        expected = library(Image.new("1", size, None))
    return _draw(size, ranges, trial.draws) == expected and trial.drew_alike()


class ResizedCrops:
    """The fast path for one version of the transform."""

    def __init__(self) -> None:
        self._path = FastPath("random crop", "torchvision")
        self._tested: set[_Ranges] = set()

    def draw(
        self,
        size: tuple[int, int],
        draws: ScalarDraws | None,
        scale: Any,
        ratio: Any,
        library: Callable[[Any], Crop],
        logarithms: Any = None,
    ) -> Any:
        """What `library` would give for an image of this size, or NotImplemented."""
        if not (draws and _is_range(scale) and _is_range(ratio)):
            return NotImplemented
        scale, ratio = tuple(scale), tuple(ratio)
        if not (min(size) and ratio[0] and self._path.is_on()):
            return NotImplemented
        sizes = [size] if self._path.is_due() else []
        ranges = _Ranges(scale, ratio, tuple(logarithms or _logarithms(ratio)))
        if ranges not in self._tested:
            if len(self._tested) >= _MOST_TESTED:
                return NotImplemented
            sizes += _TEST_SIZES
        if not all(_agrees(library, each, ranges) for each in sizes):
            self._path.switch_off()
            return NotImplemented
        self._tested.add(ranges)
        scope.take(self._path.name)
        return _draw(size, ranges, draws)


def _is_range(pair: Any) -> bool:
    if type(pair) not in (tuple, list) or len(pair) != 2:
        return False
    low, high = pair
    return type(low) in (int, float) and type(high) in (int, float) and 0 <= low <= high < 1e6
