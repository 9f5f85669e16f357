"""The hooks on torchvision's colour jitter. Its other steps reach Pillow's hooks by themselves."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import _functional_pil, functional, transforms

from stoker._native import native
from stoker._speedups.libraries.pillow.operations import Operation
from stoker._speedups.libraries.pillow.rendering import as_image
from stoker._speedups.libraries.torch.state import calls_are_redirected, is_customised
from stoker._speedups.libraries.torchvision.draws import Trial
from stoker._speedups.pixels.plans import noise
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch

_STEPS = ("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue")


def _shift_hue(rgb: np.ndarray, factor: float) -> np.ndarray:
    return native.shift_hue(rgb, int(factor * 255))


HUE = Operation(
    "hue",
    _shift_hue,
    lambda image, factor: _functional_pil.adjust_hue(image, factor),
    lambda: [(noise(3, 64, 64), 0.1), (noise(3, 64, 64, seed=1), -0.37)],
    filler=0,
    is_costly=True,
    keeps_info=False,
)


def _adjust_hue(img: Any, hue_factor: Any) -> Any:
    is_plain = isinstance(img, Image.Image) and img.mode == "RGB" and isinstance(hue_factor, float)
    return HUE((img,), hue_factor) if is_plain and abs(hue_factor) <= 0.5 else NotImplemented


def _jitter(transform: Any, image: Image.Image) -> Image.Image:
    """`ColorJitter.forward`, but with the order as a list. A tensor is slow to walk through."""
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    order, *factors = transform.get_params(*ranges)
    for step in order.tolist():
        if factors[step] is not None:
            image = getattr(functional, _STEPS[step])(image, factors[step])
    return image


def _agrees(transform: Any, seed: int | None) -> bool:
    """Whether the library makes the same of noise, with the same draws."""
    image = as_image(noise(3, 5, 7))
    return Trial(seed).agrees(lambda: _jitter(transform, image), lambda: _FORWARD(transform, image))


def _self_test() -> bool:
    return all(_agrees(transforms.ColorJitter(0.4, 0.4, 0.4, 0.2), seed) for seed in range(2))


JITTER = FastPath("colour jitter", "torchvision", _self_test)


def _forward(self: Any, img: Any) -> Any:
    if type(self) is not transforms.ColorJitter or not isinstance(img, Image.Image):
        return NotImplemented
    if is_customised(self) or calls_are_redirected() or not (_WATCH.holds() and JITTER.is_on()):
        return NotImplemented
    if JITTER.is_due() and not _agrees(self, None):
        JITTER.switch_off()
        return NotImplemented
    scope.take(JITTER.name)
    return _jitter(self, img)


hooks.hook(_functional_pil, "adjust_hue", _adjust_hue)
_FORWARD = hooks.hook(transforms, "ColorJitter.forward", _forward)
_WATCH = CodeWatch(
    Calls(
        (_FORWARD, _jitter), (transforms.ColorJitter, torch.Tensor, Image.Image), "__iter__ __eq__"
    )
)
