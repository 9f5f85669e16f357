"""The hooks on `torchvision.transforms.v2`, beside those that it shares with the first version."""

import functools
from typing import Any

from PIL import Image
from torchvision.transforms.v2 import _container, _geometry, functional

from stoker._speedups.libraries.torchvision import compose, endings, geometry, kernels, v1
from stoker._speedups.libraries.torchvision.draws import ScalarDraws, global_draws
from stoker._speedups.libraries.torchvision.resized_crops import Crop, choose
from stoker._speedups.runtime import hooks

_NAMES = ("top", "left", "height", "width")


def _compose(self: Any, inputs: tuple[Any, ...]) -> Any:
    return compose.run(self.transforms, inputs[0]) if len(inputs) == 1 else NotImplemented


def _by_library(transform: Any, image: Any) -> Crop:
    return tuple(map(_MAKE_PARAMS(transform, [image]).get, _NAMES))  # type: ignore[return-value]


def _draw(self: Any, size: tuple[int, int], draws: ScalarDraws | None) -> Any:
    library = functools.partial(_by_library, self)
    return choose(size, draws, library, self.scale, self.ratio, self._log_ratio.tolist())


def _make_params(self: Any, flat_inputs: list[Any]) -> Any:
    picture: Any = flat_inputs[0] if len(flat_inputs) == 1 else None
    if isinstance(picture, Image.Image):
        size = picture.size
    elif endings.is_picture(picture) and picture.ndim >= 2:
        size = picture.shape[-1], picture.shape[-2]
    else:
        return NotImplemented
    if not v1.watch_for(_MAKE_PARAMS).holds():
        return NotImplemented
    crop = _draw(self, size, global_draws())
    return crop if crop is NotImplemented else dict(zip(_NAMES, crop, strict=True))


def _resize(image: Any, size: Any, interpolation: Any, max_size: Any, antialias: Any) -> Any:
    if antialias is not True or type(interpolation) not in (str, functional.InterpolationMode):
        return NotImplemented
    library = functools.partial(_RESIZE, image, size, interpolation, max_size, antialias)
    new_size = functools.partial(
        _KERNELS._compute_resized_output_size, size=size, max_size=max_size
    )
    mode = getattr(interpolation, "value", interpolation)
    return kernels.resize(library, _RESIZE, image, new_size, mode)


def _normalize(image: Any, mean: Any, std: Any) -> Any:
    return kernels.normalize(_NORMALIZE, image, mean, std)


def _blur(image: Any, kernel_size: Any, sigma: Any) -> Any:
    weights = functional._misc._get_gaussian_kernel2d
    return kernels.blur(_BLUR, weights, image, kernel_size, sigma)


_KERNELS = functional._geometry
_RESIZE = hooks.hook(_KERNELS, "resize_image", _resize)
_NORMALIZE = hooks.hook(functional._misc, "normalize_image", _normalize)
_BLUR = hooks.hook(functional._misc, "gaussian_blur_image", _blur)
hooks.hook(_container, "Compose.forward", _compose)
if _MAKE_PARAMS := hooks.hook(_geometry, "RandomResizedCrop.make_params", _make_params):
    geometry.add_resized_crop(_geometry.RandomResizedCrop, _draw)
