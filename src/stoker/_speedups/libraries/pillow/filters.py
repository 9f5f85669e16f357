"""The hooks on Pillow's blurs and its affine transform."""

from typing import Any

from PIL import Image, ImageFilter

from stoker._native import native
from stoker._speedups.libraries.pillow import images
from stoker._speedups.libraries.pillow.operations import Operation
from stoker._speedups.libraries.pillow.rendering import CHANNELS
from stoker._speedups.pixels.plans import noise
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.watches import has_own_methods

_RESAMPLINGS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
_SMOOTH_KERNEL = ((3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1))
_LEAST_SIGMA = 1e-3
_MOST_PIXELS = 1 << 22  # The transform works on a copy with 16 bytes for each.


def _transform_examples() -> list[tuple[Any, ...]]:
    """Transforms by tenths. Many results are near a whole number, where other rounding shows."""
    matrices = (1, 0.1, -2.3, 0, 1, 0.7), (0.8, -0.6, 9, 0.6, 0.8, -5.1)
    return [
        (noise(channels, 40, 50), (53, 38), matrix, resample, (7,) * channels)
        for channels, matrix in zip((3, 1), matrices, strict=True)
        for resample in _RESAMPLINGS
    ]


BLUR = Operation(
    "blur",
    native.blur,
    lambda image, sigma: image.filter(ImageFilter.GaussianBlur(sigma)),
    lambda: [(noise(3), 0.3), (noise(3), 1.7), (noise(1), 2), (noise(1), 23.1)],
    filler=lambda filler, sigma: filler,
    is_costly=True,
)
SMOOTH = Operation(
    "sharpness",
    native.smooth,
    lambda image: image.filter(ImageFilter.SMOOTH),
    lambda: [(noise(1),), (noise(3),)],
    filler=lambda filler: None if filler else 0,  # Pillow copies the border, and clears the rest.
    is_costly=True,
)
AFFINE = Operation(
    "affine",
    native.affine,
    lambda image, size, matrix, resample, fill: image.transform(
        size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill
    ),
    _transform_examples,
    is_costly=True,
)


def _filter(self: Image.Image, filter: Any) -> Any:
    if filter is ImageFilter.SMOOTH and filter.filterargs == _SMOOTH_KERNEL:
        return SMOOTH((self,))
    if type(filter) is not ImageFilter.GaussianBlur or not isinstance(filter.radius, int | float):
        return scope.decline("filter other than a Gaussian blur with one radius")
    is_usual = _LEAST_SIGMA <= filter.radius <= native.MOST_SIGMA and not has_own_methods(filter)
    return BLUR((self,), filter.radius) if is_usual else NotImplemented


def _transform(
    self: Image.Image, size: Any, method: Any, data: Any, resample: Any, fillcolor: Any
) -> Any:
    if not (isinstance(method, int) and isinstance(resample, int)):
        return NotImplemented
    if method != Image.Transform.AFFINE or resample not in _RESAMPLINGS:
        return scope.decline("transform other than a bilinear or bicubic affine one")
    if type(data) not in (list, tuple) or len(data) != 6:
        return NotImplemented
    if not all(isinstance(one, int | float) and abs(one) < 1e9 for one in data):
        return NotImplemented
    if not (images.are_numbers(size, 2) and images.is_usual(size)):
        return NotImplemented
    fill = images.colour_of(self.mode, 0 if fillcolor is None else fillcolor)
    if fill is None or self.width * self.height > _MOST_PIXELS:
        return NotImplemented
    fill = (fill * 3)[: CHANNELS[self.mode]]
    filler = 255 if type(fillcolor) is tuple else 0
    return AFFINE((self,), tuple(size), tuple(data), resample, fill, filler=filler)


hooks.hook(Image, "Image.filter", _filter)
hooks.hook(Image, "Image.transform", _transform)
