"""The hook on the image processors of transformers, which first make a tensor of each image."""

import functools
from typing import Any

import torch
from PIL import Image
from transformers import image_processing_backends

from stoker._speedups.libraries.pillow import tensors
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch, has_own_methods


@functools.lru_cache(maxsize=64)
def _watch(kind: type) -> CodeWatch:
    classes = kind, Image.Image, torch.Tensor
    return CodeWatch(Calls((_PROCESS_IMAGE,), classes, inside=("transformers.image_", "PIL.")))


def _process_image(
    self: Any, image: Any, do_convert_rgb: Any, input_data_format: Any, kwargs: Any
) -> Any:
    """The image as a tensor. The library does not look at the other settings in `kwargs`."""
    if not isinstance(image, Image.Image) or image.mode != "RGB" or "transparency" in image.info:
        return NotImplemented
    if (
        not (do_convert_rgb is None or type(do_convert_rgb) is bool)
        or input_data_format is not None
    ):
        return NotImplemented
    kind: type = type(self)
    if has_own_methods(self) or not _watch(kind).holds():
        return NotImplemented
    step = functools.partial(_PROCESS_IMAGE, self, do_convert_rgb=do_convert_rgb, **kwargs)
    return tensors.convert(image, [step], (kind, do_convert_rgb), None)


_PROCESS_IMAGE: Any = hooks.hook(
    image_processing_backends, "TorchvisionBackend.process_image", _process_image
)
