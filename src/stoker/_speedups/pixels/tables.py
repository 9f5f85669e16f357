"""From pixels to a tensor in one pass, through a table of each channel's 256 values."""

from typing import Any, NamedTuple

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
        height, width = pixels.shape[-3:-1]
        channels, dtype = values.shape[0], values.dtype
        shape: tuple[int, ...] = channels, height, width
        strides: tuple[int, ...] = (
            (height * width, width, 1) if planar else (1, width * channels, channels)
        )
        tables, item_size = values.data_ptr(), dtype.itemsize
        if pixels.ndim == 4:
            size = channels * height * width
            result: Any = torch.empty_strided((len(pixels), *shape), (size, *strides), dtype=dtype)
            for number, frame in enumerate(pixels):
                target = result.data_ptr() + number * size * item_size
                native.look_up(frame, channels, tables, item_size, planar, target)
        else:
            result = (
                rows.next_row(shape, dtype) if rows and planar and kind is torch.Tensor else None
            )
            if result is None:
                result = torch.empty_strided(shape, strides, dtype=dtype)
            else:
                scope.take("straight into the batch")
            native.look_up(pixels, channels, tables, item_size, planar, result.data_ptr())
        return result if kind is torch.Tensor else result.as_subclass(kind)
