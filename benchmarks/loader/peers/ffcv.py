"""The `imagenet` jobs rewritten for FFCV, which first needs them converted to a file of its own.

Importing FFCV starts threads and sets torch's thread count. So it is imported only in the process
that measures it, whose extra memory then includes that import.
"""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

import numpy as np
from torchvision.datasets import ImageFolder

from benchmarks.files import ROOT
from benchmarks.workloads import MEAN, STD, is_for_training

version("ffcv")  # An ImportError if it is not installed.


def _converted(folder: str, mode: str) -> str:
    """FFCV encodes each picture again, always with subsampled colour, which decodes faster."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    path = ROOT / f"imagenet-{mode}.beton"
    if not path.exists():
        draft = path.with_suffix(".draft")
        fields = {"image": RGBImageField(mode, jpeg_quality=92), "label": IntField()}
        DatasetWriter(str(draft), fields, num_workers=2).from_indexed_dataset(ImageFolder(folder))
        draft.rename(path)
    return str(path)


def make_raw_loader(dataset: Any, **options: Any) -> Any:
    """From a file of decoded pixels."""
    return make_loader(dataset, mode="raw", **options)


def make_loader(
    dataset: Any, batch_size: int, shuffle: bool, num_workers: int, mode: str = "jpg", **_: Any
) -> Any:
    from ffcv.fields.decoders import (
        CenterCropRGBImageDecoder,
        IntDecoder,
        RandomResizedCropRGBImageDecoder,
    )
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    if is_for_training(dataset):
        steps = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    else:
        steps = [CenterCropRGBImageDecoder((224, 224), 224 / 256)]
    normalise = NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
    return Loader(
        _converted(dataset.root, mode),
        batch_size,
        num_workers,
        order=OrderOption.RANDOM if shuffle else OrderOption.SEQUENTIAL,
        drop_last=False,
        pipelines={
            "image": [*steps, normalise, ToTensor(), ToTorchImage()],
            "label": [IntDecoder(), ToTensor()],
        },
    )
