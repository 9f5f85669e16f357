"""The `imagenet` jobs rewritten as a DALI pipeline that runs on the CPU, in threads."""

from __future__ import annotations

from typing import Any

from nvidia.dali import Pipeline, fn, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy
from workloads import MEAN, STD, is_for_training


def make_loader(dataset: Any, batch_size: int, shuffle: bool, num_workers: int, **_: Any) -> Any:
    paths, labels = map(list, zip(*dataset.samples, strict=True))
    pipeline = Pipeline(batch_size, num_workers, device_id=None, seed=0)
    with pipeline:
        data, label = fn.readers.file(
            files=paths, labels=labels, shuffle_after_epoch=shuffle, name="files"
        )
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
    return DALIGenericIterator(
        pipeline,
        ["image", "label"],
        reader_name="files",
        auto_reset=True,
        last_batch_policy=LastBatchPolicy.PARTIAL,
    )
