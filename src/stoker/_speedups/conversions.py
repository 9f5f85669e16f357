"""From an image to a normalised tensor in one pass, through a table of each channel's 256 values.

The table is what the library's own steps make of those values, so it cannot round differently.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker._speedups import native, scope
from stoker._speedups.paths import FastPath
from stoker._speedups.pillow import plan_or_copy
from stoker._speedups.plans import CHANNELS, Plan, Stored, noise, render
from stoker._speedups.torch_state import calls_are_redirected

Steps = Sequence[Callable[[Any], Any]]
_MOST_TABLES = 64


class _LookupTable(NamedTuple):
    """What some steps do to an image of one mode."""

    values: torch.Tensor  # For each channel, the result of each 8-bit value.
    planar: bool  # Whether the result lies in memory channel after channel.
    kind: type[torch.Tensor]

    def apply(self, pixels: np.ndarray, rows: scope.FillingBatch | None = None) -> torch.Tensor:
        values, planar, kind = self
        height, width, _ = pixels.shape
        channels, dtype = values.shape[0], values.dtype
        shape = channels, height, width
        result = rows.next_row(shape, dtype) if rows and planar and kind is torch.Tensor else None
        if result is None:
            strides = (height * width, width, 1) if planar else (1, width * channels, channels)
            result = torch.empty_strided(shape, strides, dtype=dtype)
        else:
            scope.take("straight into the batch")
        native.look_up(
            pixels, channels, values.data_ptr(), dtype.itemsize, planar, result.data_ptr()
        )
        return result if kind is torch.Tensor else result.as_subclass(kind)


_tables: dict[Hashable, _LookupTable | None] = {}


def _by_library(steps: Steps, plan: Plan) -> Any:
    with scope.libraries_alone():
        value = plan.replay()
        for step in steps:
            value = step(value)
    return value


def _are_same(ours: torch.Tensor, theirs: Any) -> bool:
    def facts(tensor: torch.Tensor) -> tuple[Any, ...]:
        dense = tensor.as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8)
        return tensor.dtype, tensor.shape, tensor.stride(), dense.numpy().tobytes()

    return type(ours) is type(theirs) and facts(ours) == facts(theirs)


def _make_table(steps: Steps, channels: int) -> _LookupTable | None:
    """None if the steps raise, or do more than replace each value."""
    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32, 1).repeat(channels, 2)
    pixels = noise(channels, 7, 37)
    try:
        result = _by_library(steps, Stored(ramp, ()))
        expected = _by_library(steps, Stored(pixels, ()))
    except Exception:  # It is raised again for the user's own image.
        return None
    if not isinstance(result, torch.Tensor) or result.shape != (channels, 8, 32):
        return None
    if not result.is_cpu or result.requires_grad or result.element_size() > 8:
        return None
    values = result.as_subclass(torch.Tensor).reshape(channels, 256).contiguous()
    table = _LookupTable(values, result.stride(0) != 1, type(result))
    if _are_same(table.apply(pixels), expected):
        return table
    TO_TENSOR.switch_off()
    return None


def convert(
    image: Image.Image | Plan, steps: Steps, settings: Hashable, rows: scope.FillingBatch | None
) -> Any:
    """The tensor that `steps` make of an image, or NotImplemented. `settings` tells steps apart."""
    if image.mode not in CHANNELS:
        return scope.decline(f"image of mode {image.mode}")
    # torch's strides are arbitrary along a dimension of size 1, and a mode may redirect any call.
    if min(image.size) < 2 or calls_are_redirected():
        return NotImplemented
    if not TO_TENSOR.is_on():
        return NotImplemented
    if (plan := image if isinstance(image, Plan) else plan_or_copy(image)) is None:
        return NotImplemented
    key = settings, plan.mode, torch.get_default_dtype()
    table = _tables.get(key, NotImplemented)
    if table is NotImplemented:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _make_table(steps, CHANNELS[plan.mode])
    if table is None:
        return scope.decline("conversion to a tensor that no table can do")
    pixels = render(plan)
    result = table.apply(pixels, rows)
    if TO_TENSOR.is_due():
        expected = _by_library(steps, Stored(native.pack(pixels, CHANNELS[plan.mode]), ()))
        if not _are_same(result, expected):
            TO_TENSOR.switch_off()
            return expected
    scope.take(TO_TENSOR.name)
    return result


TO_TENSOR = FastPath("to tensor", "torchvision")  # Each table is tested as it is made.
