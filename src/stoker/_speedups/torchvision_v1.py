"""The hooks on `torchvision.transforms`. Its work on images reaches Pillow's hooks by itself."""

import functools
from typing import Any

from PIL import Image
from torchvision.transforms import functional, transforms

from stoker._speedups import compose, conversions, geometry, hooks
from stoker._speedups.draws import ScalarDraws, global_draws
from stoker._speedups.resized_crops import ResizedCrops

_crops = ResizedCrops()


def _compose(self: Any, img: Any) -> Any:
    return compose.run(self.transforms, img)


def _convert(function: Any, image: Any) -> Any:
    is_image = isinstance(image, Image.Image)
    return conversions.convert(image, [function], function, None) if is_image else NotImplemented


def _draw(size: Any, draws: ScalarDraws | None, scale: Any, ratio: Any) -> Any:
    library = functools.partial(_GET_PARAMS, scale=scale, ratio=ratio)
    return _crops.draw(size, draws, scale, ratio, library)


def _get_params(img: Any, scale: Any, ratio: Any) -> Any:
    is_image = isinstance(img, Image.Image)
    return _draw(img.size, global_draws(), scale, ratio) if is_image else NotImplemented


hooks.hook(transforms, "Compose.__call__", _compose)
if _GET_PARAMS := hooks.hook(transforms, "RandomResizedCrop.get_params", _get_params):
    geometry.add_resized_crop(
        transforms.RandomResizedCrop,
        lambda self, size, draws: _draw(size, draws, self.scale, self.ratio),
    )
_TO_TENSOR: Any = hooks.hook(functional, "to_tensor", lambda pic: _convert(_TO_TENSOR, pic))
_TO_BYTES: Any = hooks.hook(functional, "pil_to_tensor", lambda pic: _convert(_TO_BYTES, pic))
