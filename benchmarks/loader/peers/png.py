"""The jobs on PNG files rewritten with pyspng or OpenCV, on torch's loader."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import fields
from benchmarks.recipes import MEAN, STD

Read = Callable[[str], np.ndarray]
_MEAN, _STD = (torch.tensor(values).view(3, 1, 1) * 255 for values in (MEAN, STD))


def _normalized(image: np.ndarray) -> torch.Tensor:
    planes = torch.from_numpy(np.ascontiguousarray(image.transpose(2, 0, 1)))
    return planes.float().sub_(_MEAN).div_(_STD)


def _any_square(image: np.ndarray, side: int) -> tuple[slice, slice]:
    top, left = (random.randint(0, length - side) for length in image.shape[:2])
    return slice(top, top + side), slice(left, left + side)


def _scene(read: Read, path: str) -> tuple[torch.Tensor, torch.Tensor]:
    image, mask = read(path), read(path.replace("scene", "mask"))
    square, step = _any_square(image, 512), random.choice([1, -1])
    mask = mask[square][:, ::step].astype(np.int64)
    return _normalized(image[square][:, ::step]), torch.from_numpy(mask)


def _patch(read: Read, path: str) -> torch.Tensor:
    image = read(path).astype(np.float32) / 255.0
    return torch.from_numpy(image[_any_square(image, 192)].transpose(2, 0, 1))


def _tile(read: Read, path: str) -> torch.Tensor:
    image = cv2.copyMakeBorder(read(path), 4, 4, 4, 4, cv2.BORDER_CONSTANT)
    return _normalized(image[_any_square(image, 32)][:, :: random.choice([1, -1])])


class Rewritten(fields.Files):
    """A job's files, with another decoder."""

    def __init__(self, dataset: Any, read: Read) -> None:
        self.read = read
        self.load = {fields.Segmentation: _scene, fields.SuperResolution: _patch}.get(
            type(dataset), _tile
        )
        paths = getattr(dataset, "paths", None) or [path for path, _ in dataset.samples]
        super().__init__(paths, len(dataset))

    def __getitem__(self, index: int) -> Any:
        return self.load(self.read, self.path(index))


def _by_opencv(path: str) -> np.ndarray:
    image = cv2.imread(path, cv2.IMREAD_UNCHANGED)
    return image[:, :, ::-1] if image.ndim == 3 else image


def make_opencv_loader(dataset: Any, **options: Any) -> DataLoader:
    cv2.setNumThreads(0)
    return DataLoader(Rewritten(dataset, _by_opencv), **options)


def make_pyspng_loader(dataset: Any, **options: Any) -> DataLoader:
    import pyspng

    return DataLoader(
        Rewritten(dataset, lambda path: pyspng.load(Path(path).read_bytes())), **options
    )
