"""The hooks on `torchvision.transforms.v2`, beside those that it shares with the first version."""

import functools
from typing import Any

from PIL import Image
from torchvision.transforms.v2 import _container, _geometry

from stoker._speedups.libraries.torchvision import compose, geometry, v1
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
    if len(flat_inputs) != 1 or not isinstance(flat_inputs[0], Image.Image):
        return NotImplemented
    if not v1.watch_for(_MAKE_PARAMS).holds():
        return NotImplemented
    crop = _draw(self, flat_inputs[0].size, global_draws())
    return crop if crop is NotImplemented else dict(zip(_NAMES, crop, strict=True))


hooks.hook(_container, "Compose.forward", _compose)
if _MAKE_PARAMS := hooks.hook(_geometry, "RandomResizedCrop.make_params", _make_params):
    geometry.add_resized_crop(_geometry.RandomResizedCrop, _draw)
