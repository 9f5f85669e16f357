"""The `imagenet` jobs rewritten with OpenCV, on torch's loader."""

from __future__ import annotations

import math
import random
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.workloads import MEAN, STD, is_for_training


def _random_crop(image: np.ndarray) -> np.ndarray:
    height, width, _ = image.shape
    for _ in range(10):
        area = height * width * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            top, left = random.randint(0, height - down), random.randint(0, width - across)
            return image[top : top + down, left : left + across]
    return image


def _centre(image: np.ndarray) -> np.ndarray:
    height, width, _ = image.shape
    side = min(height, width) * 224 // 256
    top, left = (height - side) // 2, (width - side) // 2
    return image[top : top + side, left : left + side]


class Pictures(Dataset):
    """An ImageFolder's files, normalised through a look-up table."""

    def __init__(self, samples: list[tuple[str, int]], train: bool) -> None:
        self.samples, self.train = samples, train
        values = np.arange(256)[:, None] / 255
        self.tables = np.ascontiguousarray(((values - MEAN) / STD).T, np.float32)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        image = cv2.resize(_random_crop(image) if self.train else _centre(image), (224, 224))
        if self.train and random.random() < 0.5:
            image = cv2.flip(image, 1)
        result = np.empty((3, 224, 224), np.float32)
        for plane, table, target in zip(cv2.split(image), self.tables, result, strict=True):
            cv2.LUT(plane, table, target)
        return torch.from_numpy(result), label


def make_loader(dataset: Any, **options: Any) -> DataLoader:
    cv2.setNumThreads(0)
    return DataLoader(Pictures(dataset.samples, is_for_training(dataset)), **options)
