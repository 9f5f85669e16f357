"""The hooks on `torchvision.transforms`. Its work on images reaches Pillow's hooks by itself."""

import functools
from typing import Any

import torch
from PIL import Image
from torchvision.transforms import functional, transforms

from stoker._speedups.libraries.pillow import tensors
from stoker._speedups.libraries.torchvision import compose, folders, geometry, jitter  # noqa: F401
from stoker._speedups.libraries.torchvision.draws import DRAWS, ScalarDraws, global_draws
from stoker._speedups.libraries.torchvision.resized_crops import choose
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch


@functools.cache
def watch_for(function: Any) -> CodeWatch:
    classes = Image.Image, torch.Tensor
    return CodeWatch(Calls((function,), classes, kernels=compose.kernels), DRAWS)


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


hooks.LAST_STEP_FINDERS.append(folders.last_transforms)
hooks.hook(transforms, "Compose.__call__", _compose)
if _GET_PARAMS := hooks.hook(transforms, "RandomResizedCrop.get_params", _get_params):
    geometry.add_resized_crop(
        transforms.RandomResizedCrop,
        lambda self, size, draws: _draw(size, draws, self.scale, self.ratio),
    )
_TO_TENSOR: Any = hooks.hook(functional, "to_tensor", lambda pic: _convert(_TO_TENSOR, pic))
_TO_BYTES: Any = hooks.hook(functional, "pil_to_tensor", lambda pic: _convert(_TO_BYTES, pic))
