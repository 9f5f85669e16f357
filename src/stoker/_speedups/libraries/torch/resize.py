"""torch's resize of 8-bit pixels with antialiasing, as a plan."""

import functools

import numpy as np
import torch
from torch.nn.functional import interpolate

from stoker._native import native
from stoker._speedups.pixels.checks import Renderer
from stoker._speedups.pixels.plans import Plan, Size, Stored, noise
from stoker._speedups.pixels.resize import Resized
from stoker._speedups.runtime.paths import FastPath

FILTERS = {"bilinear": 2, "bicubic": 3}  # torch's name, and the native core's number.
MOST_SIDE = 1 << 15


def _by_torch(pixels: np.ndarray, size: Size, mode: str) -> np.ndarray:
    batch = torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None]
    made = interpolate(batch, size[::-1], mode=mode, align_corners=False, antialias=True)
    return made[0].permute(1, 2, 0).contiguous().numpy()


def resized(plan: Plan, size: Size, mode: str) -> Plan:
    """The plan at another size. Its `call` works on arrays."""
    call = functools.partial(_by_torch, size=size, mode=mode)
    made = Resized(plan, call, size, FILTERS[mode], (0, 0, *plan.size), down_first=False)
    made.has_short_weights, made.paths = True, (*plan.paths, TENSOR_RESIZE)
    return made


def _replay(plan: Plan) -> np.ndarray:
    if plan.parent is None:
        return native.pack(plan.pixels((0, 0, *plan.size)), plan.channels)
    return plan.call(_replay(plan.parent))


RENDERER = Renderer(_replay, lambda: True)  # For plans that begin with an array.


def _self_test() -> bool:
    source, sizes = Stored(noise(3, 47, 41)), ((36, 37), (50, 47), (13, 11), (41, 94))
    return all(RENDERER.is_exact(resized(source, size, mode)) for size in sizes for mode in FILTERS)


TENSOR_RESIZE = FastPath("tensor resize", "torch", _self_test)
