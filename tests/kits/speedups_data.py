"""Picture datasets as people write them. Spawned workers and Ray's actors can import this."""

import os
import zlib

import numpy as np
import torch
from PIL import Image
from speedups_kit import MEAN, STD, facts
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

IMAGE_PATHS = {"deferred image", "jpeg", "resize", "to tensor"}
IN_PLACE = "straight into the batch"


def recipe(is_random=True, side=64):
    """At this side a sample is large enough to be written straight into its batch."""
    if is_random:
        steps = [transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()]
    else:
        steps = [transforms.Resize(side + 5), transforms.CenterCrop(side)]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def seed_and_load(path):
    """Gives a sample the same draws under torch's loader and stoker's."""
    torch.default_generator.manual_seed(zlib.crc32(os.path.basename(path).encode()))
    return default_loader(path)


def draw_for_label(label):
    """Runs after the recipe, so it shows where that has left the generator."""
    return label + torch.rand(1)


def image_folder(folder):
    return ImageFolder(str(folder), recipe(), draw_for_label, seed_and_load)


class Files(Dataset):
    """Sample `i` is `read` of the i-th picture's path."""

    def __init__(self, folder, read):
        self.paths, self.read = sorted(folder.glob("*/*.JPEG")), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


class Stream(IterableDataset):
    """Holds an opened picture across a `yield`."""

    def __init__(self, folder):
        self.paths, self.recipe = sorted(folder.glob("*/*.JPEG")), recipe()

    def __iter__(self):
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            image = Image.open(path).convert("RGB")
            yield self.recipe(image), torch.rand(1)
            yield self.recipe(image), torch.rand(1)


def thumbnail(path):
    return np.array(Image.open(path).convert("RGB").resize((20, 20)))


def epochs(loader, count=2):
    """All of the batches' facts, read only once every batch has been delivered."""
    torch.manual_seed(0)
    return facts([batch for _ in range(count) for batch in loader])


def assert_as_stock(loader, count=2):
    """Assert that it gives what torch's loader does, and return the paths that it took."""
    options = {name: getattr(loader, name) for name in ("batch_size", "collate_fn")}
    options["num_workers"] = loader.num_workers * isinstance(loader.dataset, IterableDataset)
    ours = epochs(loader, count)
    is_same = ours == epochs(torch.utils.data.DataLoader(loader.dataset, **options), count)
    assert ours[1] and is_same  # pytest would take minutes to show a difference in pixels.
    return loader.stats().speedups
