"""The datasets behind `stores/`. Their code is part of what was stored, so never edit it."""

import collections
import dataclasses
import pathlib

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

import stoker

Box = collections.namedtuple("Box", "corner label")
Reading = dataclasses.make_dataclass("Reading", ["values", "box"])
Reading.__module__ = __name__
TABLE = np.arange(60.0).reshape(20, 3)
GROUPS = ["a"] * 8 + ["b"] * 12


class Varied(Dataset):
    """Has a field for each kind of column in a pack, and counts its reads."""

    reads = 0
    stop_at = None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        Varied.reads += 1
        if index == self.stop_at:
            raise OSError("the drive went away")
        return {
            "name": f"n° {index}",
            "numbers": (index, index / 4, index % 2 == 0, None),
            "fixed": torch.full((2, 3), index, dtype=torch.bfloat16),
            "ragged": np.arange(index % 5, dtype=np.int16),
            "ids": list(range(index % 4)),
            "box": Box(torch.tensor([index, 1]), bytes([index])),
            "image": Image.new("RGB", (2, 1), (index, 0, 255)),
            "any": pathlib.Path("a", str(index)) if index % 2 else {2**70, index},
        }


class Readings(Dataset):
    """Its samples are pickled in a cache, with a tensor inside."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return Reading(torch.arange(index), Box(index, "x"))


def name_of(sample):
    return sample["name"]


def rows():
    return [Varied()[index] for index in range(24)]


def windows():
    return stoker.Windows(TABLE, 4, target=[2, 0], horizon=2, stride=2, groups=GROUPS)


def wrapped(pack):
    """Every dataset of stoker's, inside torch's wrappers."""
    sources = [stoker.Records(range(5)), windows(), stoker.Packed(pack, transform=name_of)]
    return ConcatDataset([stoker.Mix(sources), stoker.cached(Subset(Varied(), [3, 1, 2]))])
