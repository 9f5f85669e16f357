"""Popular image recipes as their libraries spell them, each over a folder of JPEG files."""

from __future__ import annotations

import random
import tarfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageFilter, ImageOps

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def image_folder(folder: Path, transform: Any, length: int | None = None) -> Any:
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(str(folder), transform)
    dataset.samples = dataset.samples[:length]
    return dataset


def imagenet_transform(train: bool) -> Any:
    from torchvision import transforms as T

    if train:
        steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    else:
        steps = [T.Resize(256), T.CenterCrop(224)]
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


def timm_transform(auto_augment: str | None = None, size: int = 224) -> Any:
    """What timm's training script builds by default: colour jitter, unless there is a policy."""
    from timm.data import create_transform

    return create_transform(
        size, is_training=True, auto_augment=auto_augment, interpolation="random"
    )


class TenCrops:
    """DINO's views of an image: two large crops and eight small, each with its own colours."""

    def __init__(self) -> None:
        from torchvision import transforms as T

        self.crops = [
            T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC)
            for size, scale in [(224, (0.4, 1.0))] * 2 + [(96, (0.05, 0.4))] * 8
        ]
        self.blurs = [1.0, 0.1] + [0.5] * 8
        jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
        self.colours = T.Compose([T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.2)])
        self.finish = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])

    def __call__(self, image: Image.Image) -> list[Any]:
        views = []
        for crop, blur in zip(self.crops, self.blurs, strict=True):
            view = self.colours(crop(image))
            if random.random() < blur:
                view = view.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))
            if len(views) == 1 and random.random() < 0.2:
                view = ImageOps.solarize(view)
            views.append(self.finish(view))
        return views


def hugging_face(folder: Path, length: int) -> Any:
    """An Arrow table of JPEG bytes, read through the image processor of a ViT."""
    import datasets
    from transformers import ViTImageProcessor

    paths = sorted(folder.glob("*/*"))[:length]
    images = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    table = datasets.Dataset.from_dict({"image": images, "label": list(range(len(paths)))})
    processor = ViTImageProcessor()

    def transform(rows: dict[str, list[Any]]) -> dict[str, Any]:
        pixels = processor([image.convert("RGB") for image in rows["image"]], return_tensors="pt")
        return {"pixel_values": pixels["pixel_values"], "labels": rows["label"]}

    return table.cast_column("image", datasets.Image()).with_transform(transform)


def write_shards(source: Path, target: Path, count: int = 12) -> None:
    paths = sorted(source.glob("*/*"))
    for shard in range(count):
        with tarfile.open(target / f"{shard:02}.tar", "w") as archive:
            for path in paths[shard::count]:
                archive.add(path, f"{path.stem}.jpg")


def web_dataset(shards: Path, length: int) -> Any:
    import webdataset

    paths = sorted(map(str, shards.glob("*.tar")))
    stream = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(100).decode("pil")
    stream = stream.to_tuple("jpg", "__key__").map_tuple(imagenet_transform(True), int)
    return stream.with_length(length, silent=True)
