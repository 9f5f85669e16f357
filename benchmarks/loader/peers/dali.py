"""Jobs on pictures rewritten as DALI pipelines that run on the CPU, in threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, types

from benchmarks import fields
from benchmarks.workloads import MEAN, STD, is_for_training


class Epochs:
    """A pipeline's batches as tensors over its own memory. An epoch may be left midway."""

    def __init__(self, pipeline: Pipeline, batches: int) -> None:
        self.pipeline, self.batches = pipeline, batches

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for _ in range(self.batches):
            yield [torch.from_dlpack(output.as_tensor()) for output in self.pipeline.run()]


def _normalized(image: Any, side: int, **options: Any) -> Any:
    mean, std = ([255 * value for value in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(
        image, crop=[side, side], mean=mean, std=std, dtype=types.FLOAT, **options
    )


def _scenes(paths: list[str], shuffle: bool) -> tuple[Any, Any]:
    masks = [path.replace("scene", "mask") for path in paths]
    scene, mask = (
        fn.readers.file(files=one, shuffle_after_epoch=shuffle)[0] for one in (paths, masks)
    )
    place = {name: fn.random.uniform(range=[0, 1]) for name in ("crop_pos_x", "crop_pos_y")}
    mirror = fn.random.coin_flip()
    mask = fn.crop(fn.decoders.image(mask, output_type=types.GRAY), crop=[512, 512], **place)
    mask = fn.cast(fn.flip(mask, horizontal=mirror), dtype=types.INT64)
    return _normalized(fn.decoders.image(scene), 512, mirror=mirror, **place), mask


def _pictures(dataset: Any, paths: list[str], shuffle: bool) -> tuple[Any, Any]:
    data, label = fn.readers.file(files=paths, shuffle_after_epoch=shuffle)
    if isinstance(dataset, fields.Processor):
        image = fn.resize(
            fn.decoders.image(data), resize_shorter=336, interp_type=types.INTERP_CUBIC
        )
        return _normalized(image, 336), label
    if not (isinstance(dataset, fields.Files) or is_for_training(dataset)):
        return _normalized(fn.resize(fn.decoders.image(data), resize_shorter=256), 224), label
    image = fn.decoders.image_random_crop(data, random_area=[0.08, 1], num_attempts=10)
    image = fn.resize(image, size=[224, 224])
    if isinstance(dataset, fields.Albumentations):
        factors = {name: fn.random.uniform(range=[0.8, 1.2]) for name in ("brightness", "contrast")}
        image = fn.brightness_contrast(image, **factors)
    return _normalized(image, 224, mirror=fn.random.coin_flip()), label


def make_loader(dataset: Any, batch_size: int, shuffle: bool, num_workers: int, **_: Any) -> Any:
    paths = getattr(dataset, "paths", None) or [path for path, _ in dataset.samples]
    pipeline = Pipeline(batch_size, num_workers, device_id=None, seed=0, exec_dynamic=True)
    with pipeline:
        is_scenes = isinstance(dataset, fields.Segmentation)
        pipeline.set_outputs(
            *_scenes(paths, shuffle) if is_scenes else _pictures(dataset, paths, shuffle)
        )
    return Epochs(pipeline, math.ceil(len(dataset) / batch_size))
