"""From pixels to a tensor in one pass, through a table of each channel's 256 values."""

from typing import NamedTuple

import numpy as np
import torch

from stoker._native import native
from stoker._speedups.runtime import scope
from stoker._transport.rows import RowWriter


class LookupTable(NamedTuple):
    """What some steps do to each value of an image."""

    values: torch.Tensor  # For each channel, the result of each 8-bit value.
    planar: bool  # Whether the result lies in memory channel after channel.
    kind: type[torch.Tensor]

    def apply(self, pixels: np.ndarray, rows: RowWriter | None = None) -> torch.Tensor:
        """The tensor of a picture, or of a clip whose frames lie along a first axis."""
        values, planar, kind = self
        *frames, height, width, _ = pixels.shape
        channels, dtype = values.shape[0], values.dtype
        shape, size = (*frames, channels, height, width), channels * height * width
        result = rows.next_row(shape, dtype) if rows and planar and kind is torch.Tensor else None
        if result is None:
            strides = (height * width, width, 1) if planar else (1, width * channels, channels)
            result = torch.empty_strided(shape, (size,) * len(frames) + strides, dtype=dtype)
        else:
            scope.take("straight into the batch")
        tables, item_size, target = values.data_ptr(), dtype.itemsize, result.data_ptr()
        for frame in pixels if frames else (pixels,):
            native.look_up(frame, channels, tables, item_size, planar, target)
            target += size * item_size
        return result if kind is torch.Tensor else result.as_subclass(kind)
