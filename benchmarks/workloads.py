"""Data-loading jobs, written the way PyTorch users write them, flaws included.

Nothing here imports stoker: these are the unmodified datasets that it has to serve.
`build(name)` makes a job's files on first use, and returns its dataset.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, Dataset

from benchmarks import fields, recipes
from benchmarks.files import IMAGENET_FILES, folder_of
from benchmarks.recipes import MEAN, STD


class Documents(Dataset):
    """Scanned pages listed in a metadata.jsonl. Leaks: each row keeps its decoded page."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with open(folder / "metadata.jsonl", encoding="utf-8") as lines:
            self.rows = [json.loads(line) for line in lines]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = self.rows[index]
        row["page"] = Image.open(self.folder / row["file_name"])
        pixels = np.array(row["page"].convert("RGB").reduce(2))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, torch.tensor(row["tokens"])


class TensorFiles(Dataset):
    """One 3x320x320 float image per .pt file; an epoch visits each file several times."""

    def __init__(self, folder: Path, length: int = 8192) -> None:
        self.paths = sorted(folder.glob("*.pt"))
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.load(self.paths[index % len(self.paths)]), index


class Features(Dataset):
    """Question answering over two small .npy files per sample.

    `latency` is slept before each file is opened: a simulated network drive.
    """

    def __init__(self, folder: Path, latency: float = 0.0) -> None:
        self.folder = folder
        self.latency = latency
        self.lines = (folder / "questions.tsv").read_text(encoding="utf-8").splitlines()

    def __len__(self) -> int:
        return len(self.lines)

    def read(self, name: str) -> torch.Tensor:
        if self.latency:
            time.sleep(self.latency)
        return torch.tensor(np.load(self.folder / name).squeeze())

    def __getitem__(self, index: int) -> tuple[str, str, torch.Tensor, torch.Tensor, int]:
        key, question, picture, answer = self.lines[index].split("\t")
        audio, image = self.read(f"audio/{key}.npy"), self.read(f"image/{picture}.npy")
        return key, question, audio, image, int(answer)


class Clips(Dataset):
    """Whole 150-frame validation sequences, stored as a folder of JPEG frames each."""

    def __init__(self, folder: Path, length: int = 37) -> None:
        self.clips = [sorted(clip.glob("*.jpg")) for clip in sorted(folder.glob("clip*"))]
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        frames = [np.asarray(Image.open(path)) for path in self.clips[index % len(self.clips)]]
        return {"frames": torch.from_numpy(np.stack(frames)), "index": index}


class Windows(Dataset):
    """Sliding windows over a price table, kept as a list of DataFrame slices."""

    def __init__(self, count: int = 15_368, width: int = 60) -> None:
        import pandas as pd

        table = pd.DataFrame(np.random.default_rng(0).random((count + width, 9)))
        self.windows = [(table[i : i + width], table.iat[i + width, 0]) for i in range(count)]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window, target = self.windows[index]
        sequence = torch.tensor(window.to_numpy(), dtype=torch.float32)
        return {"sequence": sequence, "target": torch.tensor(target).float()}


class Photos(Dataset):
    """ImageNet-style training: JPEG, random crop to 224, random flip, normalise."""

    def __init__(self, folder: Path, length: int = 4096) -> None:
        self.paths = sorted(folder.glob("*/*.jpg"))
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index % len(self.paths)]
        image = Image.open(path).convert("RGB")
        scale, x, y, flip = torch.rand(4).tolist()
        side = int(min(image.size) * (0.3 + 0.7 * scale))
        left, top = int(x * (image.width - side)), int(y * (image.height - side))
        image = image.crop((left, top, left + side, top + side))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        if flip < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div(255).sub(0.45).div(0.225), int(path.parent.name)


class Tiles(Dataset):
    """CIFAR-style: 32x32 pictures held in one array, each made a Pillow image for its transform."""

    def __init__(self, length: int = 20_000) -> None:
        from torchvision import transforms as T

        self.data = np.random.default_rng(0).integers(0, 256, (length, 32, 32, 3), dtype=np.uint8)
        steps = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor()]
        self.transform = T.Compose([*steps, T.Normalize(MEAN, STD)])

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.data[index])), index % 10


class Reviews(Dataset):
    """Text classification over token ids that were computed beforehand."""

    def __init__(self, count: int = 32_768) -> None:
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(4.0, 0.7, count).clip(4, 512).astype(int)
        self.tokens = [rng.integers(1, 30_000, length).tolist() for length in lengths]
        self.labels = rng.integers(0, 5, count).tolist()

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": torch.tensor(self.tokens[index]), "label": self.labels[index]}


def pad_reviews(samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    input_ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != 0).long(),
        "token_type_ids": torch.zeros_like(input_ids),
        "labels": torch.tensor([sample["label"] for sample in samples]),
    }


class Objects(Dataset):
    """Detection in torchvision's format: images of two shapes, each with 1 to 20 boxes.

    The images are JPEG files, or .npy files that were decoded and halved beforehand.
    """

    def __init__(self, paths: list[Path], length: int) -> None:
        rng = np.random.default_rng(0)
        self.paths = paths
        self.boxes = [rng.uniform(1, 90, (n, 4)).tolist() for n in rng.integers(1, 21, length)]
        self.labels = [rng.integers(1, 81, len(boxes)).tolist() for boxes in self.boxes]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        path = self.paths[index % len(self.paths)]
        pixels = np.load(path) if path.suffix == ".npy" else np.array(Image.open(path))
        boxes = torch.tensor(self.boxes[index])
        area = boxes[:, 2] * boxes[:, 3]
        boxes[:, 2:] += boxes[:, :2]
        target = {
            "boxes": boxes,
            "labels": torch.tensor(self.labels[index]),
            "image_id": torch.tensor([index]),
            "area": area,
            "iscrowd": torch.zeros(len(boxes), dtype=torch.int64),
        }
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255, target


def keep_ragged(samples: list[tuple[Any, ...]]) -> tuple[tuple[Any, ...], ...]:
    return tuple(zip(*samples, strict=True))


class Recordings(Dataset):
    """The mean spectrum of a recording. One in twenty is a hundred times as long as the rest."""

    def __init__(self, count: int = 4096) -> None:
        rng = np.random.default_rng(0)
        self.seconds = np.where(rng.random(count) < 0.05, 100, 1).tolist()
        self.frames = rng.standard_normal((32, 1024))

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        seconds = self.seconds[index]
        power = sum(np.abs(np.fft.rfft(self.frames)).mean(0) for _ in range(seconds))
        return torch.tensor(power / seconds, dtype=torch.float32), index


def is_for_training(dataset: Any) -> bool:
    """Which of `imagenet_transform`'s two recipes a peer has to rebuild."""
    return type(dataset.transform.transforms[0]).__name__ == "RandomResizedCrop"


def document_sets() -> list[Documents]:
    """21 datasets of different sizes."""
    return [Documents(p) for p in sorted(folder_of("documents").glob("set*"))]


def _detection() -> Objects:
    return Objects(sorted(folder_of("decoded").glob("*.npy")), 2048)


def _detection_jpeg() -> Objects:
    return Objects(sorted(folder_of("photos").glob("*/*.jpg")), 1024)


def _imagenet() -> Path:
    return folder_of("imagenet")


def _images(transform: Any, length: int | None = None) -> Dataset:
    return recipes.image_folder(_imagenet(), transform, length)


def _web_dataset() -> Dataset:
    shards = folder_of("shards", lambda folder, _: recipes.write_shards(_imagenet(), folder))
    return recipes.web_dataset(shards, IMAGENET_FILES)


# name -> (dataset factory, batch size)
JOBS: dict[str, tuple[Callable[[], Dataset], int]] = {
    "documents": (lambda: ConcatDataset(document_sets()), 8),
    "tensors": (lambda: TensorFiles(folder_of("tensors")), 256),
    "features": (lambda: Features(folder_of("features")), 256),
    "features-slow": (lambda: Features(folder_of("features"), 0.005), 256),
    "clips": (lambda: Clips(folder_of("clips")), 4),
    "windows": (Windows, 8),
    "photos": (lambda: Photos(folder_of("photos")), 64),
    "imagenet": (lambda: _images(recipes.imagenet_transform(train=True)), 64),
    "imagenet-val": (lambda: _images(recipes.imagenet_transform(train=False)), 64),
    "timm": (lambda: _images(recipes.timm_transform(), 1536), 64),
    "timm-randaugment": (lambda: _images(recipes.timm_transform("rand-m9-mstd0.5"), 1536), 64),
    "dino": (lambda: _images(recipes.TenCrops(), 384), 16),
    "hugging-face": (lambda: recipes.hugging_face(_imagenet(), 1536), 64),
    "webdataset": (_web_dataset, 64),
    "cifar": (Tiles, 128),
    "text": (Reviews, 32),
    "detection": (_detection, 16),
    "detection-jpeg": (_detection_jpeg, 16),
    "uneven": (Recordings, 16),
    "cifar-png": (lambda: recipes.image_folder(folder_of("tiles"), Tiles(1).transform), 128),
    **fields.JOBS,
}

# The jobs that bring a `collate_fn` of their own.
COLLATE: dict[str, Callable[[list[Any]], Any]] = {
    "text": pad_reviews,
    "detection": keep_ragged,
    "detection-jpeg": keep_ragged,
    "padded": fields.pad,
}


def build(name: str) -> Dataset:
    return JOBS[name][0]()
