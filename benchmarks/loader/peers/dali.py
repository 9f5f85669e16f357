"""The `imagenet` jobs rewritten as a DALI pipeline that runs on the CPU, in threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, types

from benchmarks.workloads import MEAN, STD, is_for_training


class Epochs:
    """A pipeline's batches as tensors over its own memory. An epoch may be left midway."""

    def __init__(self, pipeline: Pipeline, batches: int) -> None:
        self.pipeline, self.batches = pipeline, batches

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for _ in range(self.batches):
            yield [torch.from_dlpack(output.as_tensor()) for output in self.pipeline.run()]


def make_loader(dataset: Any, batch_size: int, shuffle: bool, num_workers: int, **_: Any) -> Any:
    paths, labels = map(list, zip(*dataset.samples, strict=True))
    pipeline = Pipeline(batch_size, num_workers, device_id=None, seed=0, exec_dynamic=True)
    with pipeline:
        data, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=shuffle)
        mirror: Any = False
        if is_for_training(dataset):
            image = fn.decoders.image_random_crop(data, random_area=[0.08, 1], num_attempts=10)
            image, mirror = fn.resize(image, size=[224, 224]), fn.random.coin_flip()
        else:
            image = fn.resize(fn.decoders.image(data), resize_shorter=256)
        image = fn.crop_mirror_normalize(
            image,
            crop=[224, 224],
            mirror=mirror,
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            dtype=types.FLOAT,
        )
        pipeline.set_outputs(image, label)
    return Epochs(pipeline, math.ceil(len(paths) / batch_size))
