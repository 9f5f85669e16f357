"""From a Pillow image to a normalised tensor, through a table of each channel's 256 values.

The table is what the library's own steps make of those values, so it cannot round differently.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker._native import native
from stoker._speedups.libraries.pillow.images import plan_or_copy
from stoker._speedups.libraries.pillow.rendering import CHANNELS, as_image, render
from stoker._speedups.libraries.torch.state import calls_are_redirected
from stoker._speedups.pixels.plans import Plan, noise
from stoker._speedups.pixels.tables import LookupTable
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath, are_same
from stoker._transport.rows import RowWriter

Steps = Sequence[Callable[[Any], Any]]
_MOST_TABLES = 64


_tables: dict[Hashable, LookupTable | None] = {}


def _by_library(steps: Steps, pixels: np.ndarray) -> Any:
    with scope.libraries_alone():
        value: Any = pixels
        for step in steps:
            value = step(value)
    return value


def _make_table(steps: Steps, channels: int) -> LookupTable | None:
    """The table of some steps; None if they raise, or do more than replace each value."""
    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32, 1).repeat(channels, 2)
    pixels = noise(channels, 7, 37)
    try:
        result = _by_library(steps, ramp)
        expected = _by_library(steps, pixels)
    except Exception:  # It is raised again for the user's own image.
        return None
    if not isinstance(result, torch.Tensor) or result.shape != (channels, 8, 32):
        return None
    if not result.is_cpu or result.requires_grad or result.element_size() > 8:
        return None
    values = result.as_subclass(torch.Tensor).reshape(channels, 256).contiguous()
    table = LookupTable(values, result.stride(0) != 1, type(result))
    if are_same(table.apply(pixels), expected):
        return table
    TO_TENSOR.switch_off()
    return None


def table_of(steps: Steps, settings: Hashable, channels: int) -> LookupTable | None:
    """The table of steps that begin with an array of pixels, made once for their `settings`."""
    key = settings, channels, torch.get_default_dtype()
    if (table := _tables.get(key, NotImplemented)) is NotImplemented:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _make_table(steps, channels)
    return table


def convert(
    image: Image.Image | Plan, steps: Steps, settings: Hashable, rows: RowWriter | None
) -> Any:
    """The tensor that `steps` make of an image, or NotImplemented. `settings` tells steps apart."""
    if not isinstance(image, Plan) and image.mode not in CHANNELS:
        return scope.decline(f"image of mode {image.mode}")
    # torch's strides are arbitrary along a dimension of size 1, and a mode may redirect any call.
    if min(image.size) < 2 or calls_are_redirected() or not TO_TENSOR.is_on():
        return NotImplemented
    if (plan := image if isinstance(image, Plan) else plan_or_copy(image)) is None:
        return NotImplemented
    steps = as_image, *steps
    if (table := table_of(steps, settings, plan.channels)) is None:
        return scope.decline("conversion to a tensor that no table can do")
    pixels = render(plan)
    ours = table.apply(pixels, rows)
    return TO_TENSOR.checked(ours, lambda: _by_library(steps, native.pack(pixels, plan.channels)))


TO_TENSOR = FastPath("to tensor", "torchvision")  # Each table is tested as it is made.
