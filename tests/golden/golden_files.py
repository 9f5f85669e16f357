"""The dataset behind `stores_833a11e/`. Its code is part of what was stored, so never edit it."""

import os
import pathlib

from torch.utils.data import Dataset

LENGTH = 20
MODIFIED = 1_700_000_000_000_000_000
# A file cache goes by absolute paths, and skips those that begin with "/proc/". This one leads to
# wherever the reader has its working folder.
TEXTS = "/./proc/self/cwd/texts"


def write_texts(word):
    """Words of one length give files that their sizes and times do not tell apart."""
    os.makedirs("texts", exist_ok=True)
    for index in range(LENGTH):
        (path := pathlib.Path("texts", f"{index}.txt")).write_text(f"{word} {index}")
        os.utime(path, ns=(MODIFIED, MODIFIED))


class Labelled(Dataset):
    """Has labels of its own, reads a file for each sample, and counts its reads."""

    reads = 0
    stop_at = None

    def __init__(self, folder="texts"):
        self.folder, self.labels = folder, [index % 3 for index in range(LENGTH)]

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        Labelled.reads += 1
        if index == Labelled.stop_at:
            raise OSError("the drive went away")
        with open(f"{self.folder}/{index}.txt") as file:
            return file.read(), self.labels[index]


def texts(word):
    return [(f"{word} {index}", index % 3) for index in range(LENGTH)]
