"""The demo's pictures: writing made-up ones, finding the user's own, and the dataset over them."""

import os
import random
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets.folder import IMG_EXTENSIONS, ImageFolder, default_loader
from tqdm import tqdm

from stoker import StokerError

SIDE = 224
RECIPE = f"RandomResizedCrop({SIDE}), RandomHorizontalFlip, ToTensor and Normalize"
_SIZES = ((500, 375), (500, 333), (375, 500), (640, 480), (400, 300))


class Selection(NamedTuple):
    """The pictures of a folder that the race uses."""

    paths: list[str]
    found: int
    unreadable: dict[str, str]  # Pillow's error for each file that was tried and left out.
    seconds_each: float  # To read and decode.


class Pictures(ImageFolder):
    """An ImageFolder with the usual training recipe, whose `length` samples cycle through `paths`.

    Only the listing is replaced, so that the files need not lie in a folder for each class.
    """

    def __init__(self, paths: list[str], length: int, seeded: bool = False) -> None:
        self._listing = [(paths[n % len(paths)], n) for n in range(length)]
        steps = [
            transforms.RandomResizedCrop(SIDE),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
        loader = _seed_and_load if seeded else default_loader
        super().__init__("", transforms.Compose(steps), loader=loader)

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        return [], {}

    def make_dataset(self, *arguments: Any, **options: Any) -> list[tuple[str, int]]:
        return self._listing


def _seed_and_load(path: str) -> Image.Image:
    """The crop and flip then follow from the file, whichever loader and worker asks for it."""
    torch.default_generator.manual_seed(zlib.crc32(os.fsencode(path)))
    return default_loader(path)


def write(folder: Path, count: int) -> None:
    """JPEG files of smooth colour plus grain, which compresses about as a photograph does."""
    rng = np.random.default_rng(0)
    for number in tqdm(range(count), "writing pictures", leave=False, disable=None):
        width, height = _SIZES[number % len(_SIZES)]
        coarse = Image.fromarray(rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8))
        smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
        pixels = smooth + rng.integers(-16, 17, (height, width, 1), np.int16)
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        picture.save(folder / f"{number}.jpg", quality=90)


def _find(folder: Path) -> Iterator[str]:
    """As ImageFolder, this follows links. It leaves out hidden files, such as macOS's `._a.jpg`."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in visited
        visited.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        for name in names if is_new else ():
            if name.lower().endswith(IMG_EXTENSIONS) and not name.startswith("."):
                yield os.path.join(parent, name)


def select(folder: Path, most: int, seconds: float) -> Selection:
    """Up to `most` pictures at random, or as many as Pillow can read in about `seconds`."""
    found = sorted(filter(os.path.isfile, _find(folder)))
    if not found:
        raise StokerError(
            f"there are no pictures in {folder} or its subfolders "
            f"(files that end in {', '.join(IMG_EXTENSIONS)})"
        )
    random.Random(0).shuffle(found)
    paths: list[str] = []
    unreadable, spent = {}, 0.0
    for path in found:
        start = time.perf_counter()
        try:
            default_loader(path)
        except Exception as error:
            unreadable[path] = f"{type(error).__name__}: {error}"
            continue
        spent += time.perf_counter() - start
        paths.append(path)
        if len(paths) == most or spent > seconds:
            break
    if not paths:
        raise StokerError(
            f"Pillow can read no picture in {folder}; {found[0]} gives {unreadable[found[0]]}"
        )
    return Selection(paths, len(found), unreadable, spent / len(paths))
