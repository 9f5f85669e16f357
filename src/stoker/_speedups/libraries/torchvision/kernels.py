"""Quicker kernels for torchvision's work on tensors: `normalize`, `resize` and `gaussian_blur`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker._native import native
from stoker._speedups.libraries.torch.resize import (
    FILTERS,
    MOST_SIDE,
    TENSOR_RESIZE,
    resized,
)
from stoker._speedups.libraries.torch.state import calls_are_redirected, is_plain_tensor
from stoker._speedups.pixels.plans import Stored, Unsupported, noise
from stoker._speedups.pixels.tables import LookupTable
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch

_LEAST_NORMALIZED = 1 << 12  # Values in a plane. Each plane costs a call.
_MOST_KERNEL = 63
_IDENTITY = torch.from_numpy(np.tile(np.arange(256, dtype=np.uint8), (3, 1)))

NORMALIZE = FastPath("normalize", "torchvision")
BLUR = FastPath("tensor blur", "torchvision")


@functools.cache
def _watch(function: Any) -> CodeWatch:
    return CodeWatch(Calls((function,), (torch.Tensor,), inside=("torchvision.", "torch.nn.func")))


def _can_serve(function: Any, path: FastPath) -> bool:
    if native.core() is None or calls_are_redirected():
        return False
    return _watch(function).holds() and path.is_on()


def _for_each_channel(values: Any, count: int) -> list[float] | None:
    if type(values) not in (list, tuple) or len(values) not in (1, count):
        return None
    is_usual = all(type(one) in (int, float) and abs(one) < 1e7 for one in values)
    return list(values) * (count // len(values)) if is_usual else None


def normalize(library: Any, image: Any, mean: Any, std: Any) -> Any:
    """In one pass, where the library makes three."""
    if not (is_plain_tensor(image, torch.float32) and image.ndim >= 3 and image.is_contiguous()):
        return NotImplemented
    channels, count = image.shape[-3], image.shape[-2] * image.shape[-1]
    means, deviations = _for_each_channel(mean, channels), _for_each_channel(std, channels)
    if count < _LEAST_NORMALIZED or min(image.shape) < 2 or not (means and deviations):
        return NotImplemented
    if min(map(abs, deviations)) < 1e-30 or not _can_serve(library, NORMALIZE):
        return NotImplemented
    result = torch.empty_like(image)
    for plane in range(image.numel() // count):
        source, target = (one.data_ptr() + 4 * count * plane for one in (image, result))
        native.normalize(
            source, target, count, means[plane % channels], deviations[plane % channels]
        )
    return NORMALIZE.checked(result, lambda: library(image, mean, std))


def _stays_interleaved(frames: torch.Tensor) -> bool | None:
    """Whether the library's resize gives pixel after pixel; None for an unusual layout."""
    _, _, height, width = frames.shape
    frame, channel, row, pixel = frames.stride()
    if (channel, pixel) == (1, 3) and row >= 3 * width:
        if len(frames) == 1:  # torch then goes by a stride that means nothing.
            return row == 3 * width or frame >= row * height
        return frame >= row * height or None
    return False if pixel == 1 and channel >= row * height >= width * height else None


def resized_pixels(image: torch.Tensor, size: Any, mode: str) -> tuple[np.ndarray, bool] | None:
    """The pixels of 8-bit RGB at a height and width, and whether the library's would be planar."""
    old, (height, width) = image.shape[-2:], size
    if old == (height, width) or not all(
        type(n) is int and 1 < n <= MOST_SIDE for n in (*old, *size)
    ):
        return None
    frames = image.reshape(-1, 3, *old)
    if mode not in FILTERS or (is_interleaved := _stays_interleaved(frames)) is None:
        return None
    if is_interleaved and image.shape[:-3] == (1,):  # Its first stride is anyone's guess.
        return None
    sources = map(Stored, np.from_dlpack(frames).transpose(0, 2, 3, 1))
    try:
        made = [
            resized(one, (width, height), mode).pixels((0, 0, width, height)) for one in sources
        ]
    except Unsupported as error:
        scope.decline(str(error))
        return None
    return made[0] if image.ndim == 3 else np.stack(made), not is_interleaved


def resize(library: Callable[[], Any], function: Any, image: Any, size: Any, mode: str) -> Any:
    """A picture or a clip at the size that `size` gives for its own."""
    if not is_plain_tensor(image, torch.uint8) or image.ndim not in (3, 4):
        return NotImplemented
    if image.shape[-3] != 3 or not image.numel() or not _can_serve(function, TENSOR_RESIZE):
        return NotImplemented
    if (found := resized_pixels(image, size(tuple(image.shape[-2:])), mode)) is None:
        return NotImplemented
    table = LookupTable(_IDENTITY, found[1], torch.Tensor)
    return TENSOR_RESIZE.checked(table.apply(found[0]), library)


def _convolved(planes: np.ndarray, kernel: np.ndarray) -> list[np.ndarray]:
    borders = [(side // 2, side // 2) for side in kernel.shape]
    return [native.convolve(np.pad(plane, borders, "reflect"), kernel) for plane in planes]


@functools.lru_cache(maxsize=64)
def _blur_order(library: Any, weights: Any, size: Any, strides: Any, *state: Any) -> Any:
    """The order in memory of the axes of the library's result, if its sums round as the core's.

    That depends on the processor, and on `state`. `strides` orders the axes of its input.
    """
    pixels = torch.from_numpy(noise(3, size[1] + 40, size[0] + 70)).permute(2, 0, 1).float()
    image = pixels if strides == (1, 2, 0) else pixels.contiguous()
    with scope.libraries_alone():
        sigma = [side / 4 for side in size]
        expected = library(image, list(size), sigma)
        kernel = weights(list(size), sigma, torch.float32, image.device).contiguous().numpy()
    is_same = np.array_equal(_convolved(image.numpy(), kernel), expected.numpy())
    return _axes(expected) if is_same else None


def _axes(image: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(3), key=lambda axis: -image.stride()[axis]))


def blur(library: Any, weights: Any, image: Any, size: Any, sigma: Any) -> Any:
    """The Gaussian blur of an 8-bit RGB picture. `weights` is the library's maker of kernels."""
    if not is_plain_tensor(image, torch.uint8) or image.ndim != 3 or len(image) != 3:
        return NotImplemented
    if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in (size, sigma)):
        return NotImplemented
    if not all(type(one) is float and 1e-3 < one < math.inf for one in sigma):
        return NotImplemented
    if not all(
        type(n) is int and n % 2 and 1 < n <= min(_MOST_KERNEL, *image.shape[1:]) for n in size
    ):
        return NotImplemented
    axes = _axes(image)
    if axes not in ((0, 1, 2), (1, 2, 0)) or not image.permute(axes).is_contiguous():
        return NotImplemented
    if torch.is_autocast_enabled("cpu") or not _can_serve(library, BLUR):
        return NotImplemented
    mkldnn = torch.backends.mkldnn
    state = mkldnn.enabled, getattr(getattr(mkldnn, "conv", None), "fp32_precision", None)
    if (order := _blur_order(library, weights, tuple(size), axes, *state)) is None:
        return scope.decline("blur that torch sums in another order on this processor")
    kernel = weights(size, sigma, torch.float32, image.device).contiguous().numpy()
    result = torch.empty_permuted(image.shape, order, dtype=torch.uint8)
    planes = _convolved(np.from_dlpack(image), kernel)
    result.copy_(torch.from_numpy(np.rint(planes).astype(np.uint8)))
    return BLUR.checked(result, lambda: library(image, size, sigma))
