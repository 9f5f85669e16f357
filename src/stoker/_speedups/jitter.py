"""The hooks on torchvision's colour jitter. Its other steps reach Pillow's hooks by themselves."""

from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms import _functional_pil, functional, transforms

from stoker._speedups import hooks, native, scope
from stoker._speedups.draws import Trial
from stoker._speedups.operations import Operation, as_image
from stoker._speedups.paths import FastPath
from stoker._speedups.plans import noise
from stoker._speedups.torch_state import is_customised

_STEPS = ("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue")


def _shift_hue(rgb: np.ndarray, factor: float) -> np.ndarray:
    return native.shift_hue(rgb, int(factor * 255))


HUE = Operation(
    "hue",
    _shift_hue,
    _functional_pil.adjust_hue,
    lambda: [(noise(3, 64, 64), 0.1), (noise(3, 64, 64, seed=1), -0.37)],
    is_costly=True,
    keeps_info=False,
)


def _adjust_hue(img: Any, hue_factor: Any) -> Any:
    is_plain = isinstance(img, Image.Image) and img.mode == "RGB" and isinstance(hue_factor, float)
    return HUE((img,), hue_factor) if is_plain and abs(hue_factor) <= 0.5 else NotImplemented


def _jitter(transform: Any, image: Image.Image) -> Image.Image:
    """The library walks through the order as a tensor, which takes as long as the pixels do."""
    ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
    order, *factors = transform.get_params(*ranges)
    for step in order.tolist():
        if factors[step] is not None:
            image = getattr(functional, _STEPS[step])(image, factors[step])
    return image


def _self_test() -> bool:
    transform, image = transforms.ColorJitter(0.4, 0.4, 0.4, 0.2), as_image(noise(3, 5, 7))
    for seed in range(2):
        with Trial(seed):
            ours = _jitter(transform, image)
        with Trial(seed):
            if transform(image) != ours:
                return False
    return True


JITTER = FastPath("colour jitter", "torchvision", _self_test)


def _forward(self: Any, img: Any) -> Any:
    if type(self) is not transforms.ColorJitter or not isinstance(img, Image.Image):
        return NotImplemented
    if is_customised(self) or not JITTER.is_on():
        return NotImplemented
    scope.take(JITTER.name)
    return _jitter(self, img)


hooks.hook(_functional_pil, "adjust_hue", _adjust_hue)
hooks.hook(transforms, "ColorJitter.forward", _forward)
