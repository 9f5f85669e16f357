"""Pillow's resize, computed for only the pixels that are kept."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image

from stoker._speedups import native
from stoker._speedups.paths import FastPath
from stoker._speedups.plans import (
    Box,
    Call,
    Costly,
    Plan,
    Step,
    Stored,
    Unsupported,
    is_exact,
    noise,
)

Size = tuple[int, int]
Area = tuple[float, float, float, float]  # As a box, in float32.

RADII = {
    Image.Resampling.BOX: 0.5,
    Image.Resampling.BILINEAR: 1.0,
    Image.Resampling.BICUBIC: 2.0,
    Image.Resampling.LANCZOS: 3.0,
}


def _never(source: Size, size: Size) -> bool:
    return False


def _if_height_shrinks_most(source: Size, size: Size) -> bool:
    return source[1] - size[1] > max(0, 2 * (source[0] - size[0]))


class Resized(Costly, Step):
    """An area of the parent at another size."""

    # Pixels are rounded between the passes, so their order counts. The self-test finds Pillow's.
    goes_vertically_first: Callable[[Size, Size], bool] = staticmethod(_never)

    def __init__(self, parent: Plan, call: Call, size: Size, resample: int, area: Area) -> None:
        super().__init__(parent, call, parent.mode, size)
        self.paths = parent.paths if RESIZE in parent.paths else (*parent.paths, RESIZE)
        self._resample = resample
        self._area = area

    def _axis(self, vertical: bool, first: int, stop: int) -> tuple[native.Axis | None, int, int]:
        """A pass, if one is needed, and the range of the parent that these outputs draw on."""
        start, end = self._area[vertical], self._area[vertical + 2]
        size, input_size = self.size[vertical], self.parent.size[vertical]
        if size == input_size == end and not start:
            return None, first, stop
        scale = (float(np.float32(end - start)) if start else end) / size
        radius = RADII[self._resample] * max(scale, 1.0)  # type: ignore[index]
        low = max(0, int(start + (first + 0.5) * scale - radius + 0.5))
        high = min(input_size, int(start + (stop - 0.5) * scale + radius + 0.5))
        if low >= high:
            raise Unsupported("resize of an unusual box")
        return native.Axis(start, scale, input_size, low, first), low, high

    def filler(self) -> int:
        return 0

    def compute(self, box: Box) -> np.ndarray:
        across, left, right = self._axis(False, box[0], box[2])
        down, top, bottom = self._axis(True, box[1], box[3])
        passes = [(box[2] - box[0], False, across), (box[3] - box[1], True, down)]
        if Resized.goes_vertically_first(self.parent.size, self.size):
            passes.reverse()
        pixels = self.parent.pixels((left, top, right, bottom))
        for count, vertical, axis in passes:
            if axis is not None:
                resized = native.resize(pixels, count, self._resample, vertical, axis)
                if resized is None:
                    raise Unsupported("resize of an unusual box")
                pixels = resized
        return pixels


# Sizes for a source of 41 by 47, on both sides of each known rule for the order of the passes.
_TEST_SIZES = ((36, 36), (36, 37), (50, 46), (50, 47), (50, 61), (13, 11), (41, 9))


def _self_test() -> bool:
    resize = Image.Image.resize
    pixels = noise(3, 47, 41)
    colour, grey = Stored(pixels, ()), Stored(pixels[:, :, :1].copy(), ())
    whole, part = (0.0, 0.0, 41.0, 47.0), (1.5, 2.25, 39.0, 40.5)
    cases = [(colour, size, Image.Resampling.BILINEAR, whole) for size in _TEST_SIZES]
    cases += [(colour, (23, 58), resample, part) for resample in RADII]
    cases += [(grey, (35, 19), resample, whole) for resample in RADII]
    for rule in (_if_height_shrinks_most, _never):
        Resized.goes_vertically_first = staticmethod(rule)
        if all(
            is_exact(
                Resized(
                    source,
                    functools.partial(resize, size=size, resample=resample, box=area),
                    *(size, resample, area),
                )
            )
            for source, size, resample, area in cases
        ):
            return True
    return False


RESIZE = FastPath("resize", "Pillow", _self_test)
