"""The box that `RandomResizedCrop` chooses, from the same draws in fewer calls."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from stoker._speedups.libraries.torchvision.draws import ScalarDraws, Trial
from stoker._speedups.pixels.plans import Size
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath

Crop = tuple[int, int, int, int]  # Top, left, height and width.
# Of a crop's share of the area, of the ratio of its sides, and of that ratio's logarithm.
_Ranges = tuple[tuple[float, ...], ...]
_ATTEMPTS = 10
# Shapes on which few attempts fail, and all do.
_TEST_SIZES = ((500, 375), (33, 47), (2, 900), (900, 2))
_MOST_TESTED = 64  # Ranges that change all the time are not worth a test each.

_PATH = FastPath("random crop", "torchvision")
_tested: set[tuple[Any, _Ranges]] = set()  # With the library's function, of either version.


@functools.lru_cache(maxsize=_MOST_TESTED)
def _logarithms(ratio: tuple[float, ...]) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _draw(size: Size, ranges: _Ranges, draws: ScalarDraws) -> Crop:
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


def _agrees(library: Callable[[Any], Crop], size: Size, ranges: _Ranges) -> bool:
    trial, image = Trial(), Image.new("1", size, None)
    return trial.agrees(lambda: _draw(size, ranges, trial.draws), lambda: library(image))


def choose(size: Size, draws: Any, library: Any, scale: Any, ratio: Any, logs: Any = None) -> Any:
    """What the partial function `library` would give for such an image, or NotImplemented."""
    is_usual = draws and _is_range(scale) and _is_range(ratio) and min(size) and ratio[0]
    if not (is_usual and _PATH.is_on()):
        return NotImplemented
    sizes = [size] if _PATH.is_due() else []
    ranges = tuple(scale), (ratio := tuple(ratio)), tuple(logs or _logarithms(ratio))
    if (key := (library.func, ranges)) not in _tested:
        if len(_tested) >= _MOST_TESTED:
            return NotImplemented
        sizes += _TEST_SIZES
    if not all(_agrees(library, each, ranges) for each in sizes):
        _PATH.switch_off()
        return NotImplemented
    _tested.add(key)
    scope.take(_PATH.name)
    return _draw(size, ranges, draws)


def _is_range(pair: Any) -> bool:
    if type(pair) not in (tuple, list) or len(pair) != 2:
        return False
    low, high = pair
    return type(low) in (int, float) and type(high) in (int, float) and 0 <= low <= high < 1e6
