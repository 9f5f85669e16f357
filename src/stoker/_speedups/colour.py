"""The hooks on Pillow's changes of colour: grey, blends, tables and the enhancers."""

from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from stoker._speedups import hooks, native, pillow, scope
from stoker._speedups.operations import Operation, as_image, pixels_of
from stoker._speedups.paths import FastPath
from stoker._speedups.plans import CHANNELS, noise

_MOST_ALPHA = 1e6


def _every_pair() -> list[tuple[Any, ...]]:
    """At these factors, a Pillow that fuses its multiplication and addition rounds otherwise."""
    rows = np.arange(256, dtype=np.uint8).repeat(256).reshape(256, 256, 1)
    return [(rows, rows.swapaxes(0, 1).copy(), alpha) for alpha in (0.7, 1.3, -0.1)]


def _mean_grey(pixels: np.ndarray) -> np.ndarray:
    grey = native.grey(pixels) if pixels.shape[2] == 3 else pixels
    return np.full(pixels.shape, int(int(grey.sum(dtype=np.uint64)) / grey.size + 0.5), np.uint8)


def _examples() -> list[tuple[np.ndarray]]:
    return [(noise(1),), (noise(3),)]


GREY = Operation("grey", native.grey, lambda image: image.convert("L"), lambda: [(noise(3),)])
BLEND = Operation("blend", native.blend, Image.blend, _every_pair)
TABLE = Operation(
    "table",
    native.replace_values,
    lambda image, tables: image.point(list(tables)),
    lambda: [(noise(count), noise(count, 16, 16).tobytes()) for count in (1, 3)],
)
# An enhancer blends the image with a second one, which these two make.
BLACK = Operation(
    "brightness",
    lambda pixels: np.zeros(pixels.shape, np.uint8),
    lambda image: ImageEnhance.Brightness(image).degenerate,
    _examples,
    keeps_info=False,
)
MEAN_GREY = Operation(
    "contrast",
    _mean_grey,
    lambda image: ImageEnhance.Contrast(image).degenerate,
    _examples,
    keeps_info=False,
)
HISTOGRAM = FastPath(
    "histogram",
    "Pillow",
    lambda: all(native.histogram(one) == as_image(one).histogram() for (one,) in _examples()),
)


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
    if (pixels := pixels_of(self)) is None or not HISTOGRAM.is_on():
        return NotImplemented
    scope.take(HISTOGRAM.name)
    return native.histogram(pixels)


def _start(enhancer: Any, image: Any, operation: Operation) -> Any:
    if not isinstance(image, Image.Image) or (made := operation((image,))) is NotImplemented:
        return NotImplemented
    enhancer.image, enhancer.degenerate = image, made
    return None


pillow.CONVERSIONS["RGB", "L"] = lambda image: GREY((image,))
hooks.hook(Image, "blend", _blend)
hooks.hook(Image, "Image.point", _point)
hooks.hook(Image, "Image.histogram", _histogram)
hooks.hook(ImageEnhance, "Brightness.__init__", lambda self, image: _start(self, image, BLACK))
hooks.hook(ImageEnhance, "Contrast.__init__", lambda self, image: _start(self, image, MEAN_GREY))
