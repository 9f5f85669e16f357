"""The hooks on `torchvision.transforms.v2`, beside those that it shares with the first version."""

import functools
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.v2 import _container, _geometry

from stoker._speedups import compose, geometry, hooks
from stoker._speedups.draws import DRAWS, ScalarDraws, global_draws
from stoker._speedups.resized_crops import Crop, ResizedCrops
from stoker._speedups.watches import Calls, Watch

_NAMES = ("top", "left", "height", "width")
_crops = ResizedCrops()


def _compose(self: Any, inputs: tuple[Any, ...]) -> Any:
    return compose.run(self.transforms, inputs[0]) if len(inputs) == 1 else NotImplemented


def _by_library(transform: Any, image: Any) -> Crop:
    return tuple(map(_MAKE_PARAMS(transform, [image]).get, _NAMES))  # type: ignore[return-value]


def _draw(self: Any, size: tuple[int, int], draws: ScalarDraws | None) -> Any:
    library = functools.partial(_by_library, self)
    return _crops.draw(size, draws, self.scale, self.ratio, library, self._log_ratio.tolist())


def _make_params(self: Any, flat_inputs: list[Any]) -> Any:
    if len(flat_inputs) != 1 or not isinstance(flat_inputs[0], Image.Image):
        return NotImplemented
    if not _WATCH.holds():
        return NotImplemented
    crop = _draw(self, flat_inputs[0].size, global_draws())
    return crop if crop is NotImplemented else dict(zip(_NAMES, crop, strict=True))


hooks.hook(_container, "Compose.forward", _compose)
if _MAKE_PARAMS := hooks.hook(_geometry, "RandomResizedCrop.make_params", _make_params):
    geometry.add_resized_crop(_geometry.RandomResizedCrop, _draw)
_WATCH = Watch(Calls((_MAKE_PARAMS,), (Image.Image, torch.Tensor), kernels=compose.kernels), DRAWS)
