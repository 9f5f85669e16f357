"""The hooks on `torchvision.transforms`. Its work on images reaches Pillow's hooks by itself."""

import functools
from typing import Any

import torch
from PIL import Image
from torchvision.transforms import _functional_tensor, functional, transforms

from stoker._speedups.libraries.pillow import tensors
from stoker._speedups.libraries.torchvision import (  # noqa: F401
    compose,
    folders,
    geometry,
    jitter,
    kernels,
    loaders,
    steps,
)
from stoker._speedups.libraries.torchvision.draws import DRAWS, ScalarDraws, global_draws
from stoker._speedups.libraries.torchvision.resized_crops import choose
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch


@functools.cache
def watch_for(function: Any) -> CodeWatch:
    classes = Image.Image, torch.Tensor
    return CodeWatch(Calls((function,), classes, kernels=steps.kernels), DRAWS)


def _compose(self: Any, img: Any) -> Any:
    return compose.run(self.transforms, img)


def _convert(function: Any, image: Any) -> Any:
    is_fit = isinstance(image, Image.Image) and watch_for(function).holds()
    return tensors.convert(image, [function], function, None) if is_fit else NotImplemented


def _draw(size: Any, draws: ScalarDraws | None, scale: Any, ratio: Any) -> Any:
    library = functools.partial(_GET_PARAMS, scale=scale, ratio=ratio)
    return choose(size, draws, library, scale, ratio)


def _get_params(img: Any, scale: Any, ratio: Any) -> Any:
    is_fit = isinstance(img, Image.Image) and watch_for(_GET_PARAMS).holds()
    return _draw(img.size, global_draws(), scale, ratio) if is_fit else NotImplemented


def _normalize(tensor: Any, mean: Any, std: Any) -> Any:
    return kernels.normalize(_NORMALIZE, tensor, mean, std)


def _blur(img: Any, kernel_size: Any, sigma: Any) -> Any:
    return kernels.blur(_BLUR, _functional_tensor._get_gaussian_kernel2d, img, kernel_size, sigma)


_NORMALIZE = hooks.hook(_functional_tensor, "normalize", _normalize)
_BLUR = hooks.hook(_functional_tensor, "gaussian_blur", _blur)
hooks.LAST_STEP_FINDERS.append(folders.last_transforms)
hooks.hook(transforms, "Compose.__call__", _compose)
if _GET_PARAMS := hooks.hook(transforms, "RandomResizedCrop.get_params", _get_params):
    geometry.add_resized_crop(
        transforms.RandomResizedCrop,
        lambda self, size, draws: _draw(size, draws, self.scale, self.ratio),
    )
_TO_TENSOR: Any = hooks.hook(functional, "to_tensor", lambda pic: _convert(_TO_TENSOR, pic))
_TO_BYTES: Any = hooks.hook(functional, "pil_to_tensor", lambda pic: _convert(_TO_BYTES, pic))
