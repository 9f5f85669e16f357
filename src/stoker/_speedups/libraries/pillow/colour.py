"""The hooks on Pillow's changes of colour: modes, blends, tables and the enhancers."""

import functools
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from stoker._native import native
from stoker._speedups.libraries.pillow import deferred, images
from stoker._speedups.libraries.pillow.operations import Operation, stored_plan
from stoker._speedups.libraries.pillow.rendering import CHANNELS, array_of, as_image, core_like
from stoker._speedups.pixels.plans import Converted, noise
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch

_MOST_ALPHA = 1e6
_CONVERSIONS = {("1", "L"), ("P", "L"), *((mode, "RGB") for mode in ("1", "L", "P", "RGBA"))}


def _every_pair() -> list[tuple[Any, ...]]:
    """All pairs of values, at factors where a fused multiply-add would round otherwise."""
    rows = np.arange(256, dtype=np.uint8).repeat(256).reshape(256, 256, 1)
    return [(rows, rows.swapaxes(0, 1).copy(), alpha) for alpha in (0.7, 1.3, -0.1)]


def _mean_grey(pixels: np.ndarray) -> np.ndarray:
    grey = native.grey(pixels) if pixels.shape[2] == 3 else pixels
    return np.full(pixels.shape, int(int(grey.sum(dtype=np.uint64)) / grey.size + 0.5), np.uint8)


def _blended_filler(first: int, second: int, alpha: float) -> int:
    return int(native.blend(np.full(1, first, np.uint8), np.full(1, second, np.uint8), alpha)[0])


def _examples() -> list[tuple[np.ndarray]]:
    return [(noise(1),), (noise(3),)]


GREY = Operation("grey", native.grey, lambda image: image.convert("L"), lambda: [(noise(3),)])
BLEND = Operation(
    "blend", native.blend, lambda *given: Image.blend(*given), _every_pair, filler=_blended_filler
)
TABLE = Operation(
    "table",
    native.replace_values,
    lambda image, tables: image.point(list(tables)),
    lambda: [(noise(count), noise(count, 16, 16).tobytes()) for count in (1, 3)],
    filler=0,
)
# An enhancer blends the image with a second one, which these two make.
BLACK = Operation(
    "brightness",
    lambda pixels: np.zeros(pixels.shape, np.uint8),
    lambda image: ImageEnhance.Brightness(image).degenerate,
    _examples,
    filler=0,
    keeps_info=False,
)
MEAN_GREY = Operation(
    "contrast",
    _mean_grey,
    lambda image: ImageEnhance.Contrast(image).degenerate,
    _examples,
    methods="__getattr__ _getmean _getsum _getcount",  # Of `ImageStat.Stat` in Pillow 10.
    keeps_info=False,
)
HISTOGRAM = FastPath(
    "histogram",
    "Pillow",
    lambda: all(native.histogram(one) == as_image(one).histogram() for (one,) in _examples()),
)
_HISTOGRAM_CALLS = CodeWatch(Calls(classes=(Image.Image,), methods="histogram"))


def _convert(self: Image.Image, mode: Any) -> Any:
    if type(mode) is not str or "transparency" in self.info:
        return NotImplemented
    if (self.mode, mode) == ("RGB", "L"):
        return GREY((self,))
    if mode != self.mode and (self.mode, mode) not in _CONVERSIONS:
        return scope.decline(f"image of mode {mode if self.mode in CHANNELS else self.mode}")
    if (plan := images.plan_for(self)) is None:
        return NotImplemented
    if mode != self.mode:
        tables = _tables(plan.blank, mode) if self.mode in ("1", "P") else b""
        plan = Converted(plan, functools.partial(_CONVERT, mode=mode), CHANNELS[mode], tables)
    return deferred.derive(self, plan)


def _tables(blank: Any, mode: str) -> bytes:
    """For each channel, what Pillow's conversion makes of the 256 values of such an image."""
    ramp = core_like(blank, np.arange(256, dtype=np.uint8).reshape(1, 256, 1))
    with scope.libraries_alone():
        return array_of(_CONVERT(Image.Image()._new(ramp), mode))[0].T.tobytes()


def _blend(im1: Any, im2: Any, alpha: Any) -> Any:
    if not (isinstance(im1, Image.Image) and isinstance(im2, Image.Image)):
        return NotImplemented
    if not (isinstance(alpha, int | float) and abs(alpha) < _MOST_ALPHA):
        return NotImplemented
    is_alike = (im1.mode, im1.size) == (im2.mode, im2.size)
    return BLEND((im1, im2), alpha) if is_alike else NotImplemented


def _point(self: Image.Image, lut: Any) -> Any:
    if type(lut) not in (list, tuple) or len(lut) != 256 * CHANNELS.get(self.mode, -1):
        return NotImplemented
    try:
        tables = bytes(lut)
    except (TypeError, ValueError):  # Pillow rounds and clips such entries.
        return NotImplemented
    return TABLE((self,), tables)


def _histogram(self: Image.Image) -> Any:
    if (plan := stored_plan(self)) is None or not (_HISTOGRAM_CALLS.holds() and HISTOGRAM.is_on()):
        return NotImplemented
    return HISTOGRAM.checked(native.histogram(plan.array), lambda: as_image(plan.array).histogram())


def _start(enhancer: Any, image: Any, operation: Operation) -> Any:
    if not isinstance(image, Image.Image) or (made := operation((image,))) is NotImplemented:
        return NotImplemented
    enhancer.image, enhancer.degenerate = image, made
    return None


_CONVERT = hooks.hook(Image, "Image.convert", _convert)
hooks.hook(Image, "blend", _blend)
hooks.hook(Image, "Image.point", _point)
hooks.hook(Image, "Image.histogram", _histogram)
hooks.hook(ImageEnhance, "Brightness.__init__", lambda self, image: _start(self, image, BLACK))
hooks.hook(ImageEnhance, "Contrast.__init__", lambda self, image: _start(self, image, MEAN_GREY))
