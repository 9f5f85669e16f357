"""Resizes in integer arithmetic, computed for only the pixels that are kept."""

import numpy as np

from stoker._native import native
from stoker._speedups.pixels.plans import Box, Call, Costly, Plan, Size, Step, Unsupported

Area = tuple[float, float, float, float]  # As a box, in float32.
RADII = {4: 0.5, 2: 1.0, 3: 2.0, 1: 3.0}  # Of the core's filters: box, bilinear, bicubic, Lanczos.


class Resized(Costly, Step):
    """An area of the parent at another size.

    Pixels are rounded between the passes, so `down_first` must give their order in the library.
    """

    has_short_weights = False  # Of 16 bits, as torch's are.

    def __init__(
        self, parent: Plan, call: Call, size: Size, resample: int, area: Area, down_first: bool
    ) -> None:
        super().__init__(parent, call, parent.channels, size)
        self._resample, self._area, self._down_first = resample, area, down_first

    def _axis(self, vertical: bool, first: int, stop: int) -> tuple[native.Axis | None, int, int]:
        """A pass, if one is needed, and the range of the parent that these outputs draw on."""
        start, end = self._area[vertical], self._area[vertical + 2]
        size, input_size = self.size[vertical], self.parent.size[vertical]
        if size == input_size == end and not start:
            return None, first, stop
        scale = (float(np.float32(end - start)) if start else end) / size
        radius = RADII[self._resample] * max(scale, 1.0)
        low = max(0, int(start + (first + 0.5) * scale - radius + 0.5))
        high = min(input_size, int(start + (stop - 0.5) * scale + radius + 0.5))
        if low >= high:
            raise Unsupported("resize of an unusual box")
        short = size if self.has_short_weights else 0
        return native.Axis(start, scale, input_size, low, first, short), low, high

    def compute(self, box: Box) -> np.ndarray:
        across, left, right = self._axis(False, box[0], box[2])
        down, top, bottom = self._axis(True, box[1], box[3])
        passes = [(box[2] - box[0], False, across), (box[3] - box[1], True, down)]
        if self._down_first:
            passes.reverse()
        pixels = self.parent.pixels((left, top, right, bottom))
        for count, vertical, axis in passes:
            if axis is not None:
                resized = native.resize(pixels, count, self._resample, vertical, axis)
                if resized is None:
                    raise Unsupported("resize of an unusual box")
                pixels = resized
        return pixels


class Reduced(Costly, Step):
    """The means of the parent's blocks of `across` by `down` pixels."""

    def __init__(self, parent: Plan, call: Call, across: int, down: int) -> None:
        size = -(-parent.size[0] // across), -(-parent.size[1] // down)
        super().__init__(parent, call, parent.channels, size)
        self._factors = across, down

    def compute(self, box: Box) -> np.ndarray:
        (across, down), (width, height) = self._factors, self.parent.size
        right, bottom = min(width, box[2] * across), min(height, box[3] * down)
        pixels = self.parent.pixels((box[0] * across, box[1] * down, right, bottom))
        return native.reduce(pixels, across, down)
