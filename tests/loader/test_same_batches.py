"""Programs made of ordinary parts give the same batches on stoker's loader and on torch's."""

import contextlib
import functools
import itertools
import os
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from loader_kit import assert_same
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LENGTH, SIDE = 48, 64
PROGRAMS = int(os.environ.get("STOKER_TEST_PROGRAMS", "90"))
SCRIPT_GLOBALS = {}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    roots = [tmp_path_factory.mktemp("pictures") for _ in range(2)]
    rng = np.random.default_rng(0)
    for root, number in itertools.product(roots, range(LENGTH)):
        (folder := root / str(number % 3)).mkdir(exist_ok=True)
        pixels = rng.integers(0, 256, (110, 140, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.{'jpg' if number % 4 else 'png'}")
    return roots


class Wrapped(data.Dataset):
    def __init__(self, inner, function):
        self.inner, self.function = inner, function

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.function(self, index)


class Sharded(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        info = data.get_worker_info()
        return itertools.islice(self.make(), info.id if info else 0, 60, info and info.num_workers)


def in_attribute(dataset, index):
    dataset.mean = 0.9 * getattr(dataset, "mean", torch.zeros(2)) + index
    return dataset.inner[index], dataset.mean


def in_class(dataset, index):
    type(dataset).count += 1
    return dataset.inner[index], dataset.count


def in_global(dataset, index):
    SCRIPT_GLOBALS["last"], last = index, SCRIPT_GLOBALS.get("last", -1)
    return dataset.inner[index], last


def in_closure():
    setting = np.float64(0)

    def load(dataset, index):
        nonlocal setting
        setting = np.float64(index) if index % 8 == 0 else setting
        return dataset.inner[index], float(setting)

    return load


def keeps_the_last(dataset, index):
    sample = dataset.inner[index]
    dataset.last, last = sample, getattr(dataset, "last", sample)
    return sample, last


def slow(dataset, index):
    time.sleep(0.12 if index == 17 else 0)
    return dataset.inner[index]


def large(dataset, index):
    return dataset.inner[index], torch.full((1 << 19,), float(index))


def remembered(dataset):
    kind = type(dataset)
    dataset.__class__ = type(
        "Remembered", (kind,), {"__getitem__": functools.cache(kind.__getitem__)}
    )
    return dataset


class Program:
    """A dataset, a loader's options and some patches, all of which follow from a seed."""

    def __init__(self, seed, folders):
        self.rng, self.folders, self.parts = random.Random(seed), folders, []
        rng = self.rng
        workers = rng.choice([0, 1, 2, 2, 3])
        self.options = {"batch_size": rng.choice([4, 8, 11]), "num_workers": workers}
        if workers:
            self.options["multiprocessing_context"] = "fork"
            self.options["persistent_workers"] = rng.random() < 0.3
        # Only these draw the same values as torch's loader does.
        self.extra = {"seeding": "worker"} if workers and rng.random() < 0.2 else {}
        self.may_draw = not workers or bool(self.extra)
        self.dataset = self.wrapped(rng.choice([0, 1, 2, 3]))
        if rng.random() < 0.25:
            self.dataset = self.streamed(self.dataset)
        else:
            self.options["shuffle"] = rng.random() < 0.5
        self.breaks_after = rng.choice([None, None, 2])
        self.patches = [self.pick(PATCHES) for _ in range(2)]
        if self.options.get("persistent_workers"):
            self.patches[1] = self.patches[0]

    def pick(self, choices):
        self.parts.append(name := self.rng.choice(list(choices)))
        return choices[name]

    def folder(self):
        fixed = [[T.Resize(72), T.CenterCrop(SIDE)], [T.CenterCrop(SIDE)]]
        drawn = [[T.RandomResizedCrop(SIDE), T.RandomHorizontalFlip()], [T.RandomCrop(SIDE)]]
        steps = [*self.rng.choice(drawn if self.may_draw else fixed), T.ToTensor()]
        steps += [T.Normalize([0.5] * 3, [0.2] * 3)] * self.rng.randrange(2)
        return ImageFolder(self.rng.choice(self.folders), T.Compose(steps))

    def wrapped(self, depth):
        if not depth:
            tensors = functools.partial(data.TensorDataset, torch.arange(LENGTH))
            return self.pick({"folder": self.folder, "pictures": self.folder, "tensors": tensors})()
        inner, half = self.wrapped(depth - 1), range(LENGTH // 2)
        counted = type("Counted", (Wrapped,), {"count": 0})
        wrappers = {
            "Subset": lambda: data.Subset(inner, self.rng.choices(range(LENGTH), k=LENGTH)),
            "Concat": lambda: data.Subset(inner, half) + data.Subset(inner, half[::-1]),
            "Stack": lambda: data.StackDataset(inner, self.folder()),
            "state in an attribute": lambda: Wrapped(inner, in_attribute),
            "state in a class": lambda: counted(inner, in_class),
            "state in a global": lambda: Wrapped(inner, in_global),
            "state in a closure": lambda: Wrapped(inner, in_closure()),
            "kept sample": lambda: Wrapped(inner, keeps_the_last),
            "lru_cache": lambda: inner if isinstance(inner, data.Subset) else remembered(inner),
            "slow": lambda: Wrapped(Wrapped(inner, in_attribute), slow),
            "large": lambda: Wrapped(Wrapped(inner, in_closure()), large),
        }
        return self.pick(wrappers)()

    def streamed(self, inner):
        other, indices = self.folder(), range(LENGTH)
        makers = {
            "zip": lambda: zip(other, map(inner.__getitem__, indices), strict=True),
            "map": lambda: map(inner.__getitem__, indices),
        }
        return Sharded(self.pick(makers))

    def run(self, make, **extra):
        SCRIPT_GLOBALS.clear()
        torch.manual_seed(0)
        loader, epochs = make(self.dataset, **self.options, **extra), []
        for patch, stop in zip(self.patches, (self.breaks_after, None), strict=True):
            with patch():
                epochs.append([shrunk(batch) for batch in itertools.islice(loader, stop)])
        return epochs, torch.rand(1)


def shrunk(batch):
    """With a copy of what is checked, so that the loader can use the batch's memory again."""
    if isinstance(batch, list):
        return list(map(shrunk, batch))
    return batch[:, :: 1 << 12].clone() if batch.shape[-1] == 1 << 19 else batch.clone()


def patched(owner, name, change):
    function = getattr(owner, name)
    replacement = functools.wraps(function)(lambda *given, **more: change(function, *given, **more))
    return lambda: mock.patch.object(
        owner, name, staticmethod(replacement) if name == "get_params" else replacement
    )


PATCHES = {
    **dict.fromkeys(["no patch", "none", "nothing"], contextlib.nullcontext),
    "F.normalize": patched(F, "normalize", lambda normalize, *given: 2 * normalize(*given)),
    "F.resize": patched(
        F, "resize", lambda resize, one, *a, **k: resize(one.reduce(1 + (one.width > 99)), *a, **k)
    ),
    "get_params": patched(
        T.RandomCrop,
        "get_params",
        lambda draw, one, size: (0, 0, *size) if one.width > 99 else draw(one, size),
    ),
    "TensorDataset": patched(data.TensorDataset, "__getitem__", lambda get, *a: (-get(*a)[0],)),
}


@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.many_cases
def test_a_program_gives_torchs_batches(folders, seed):
    expected = Program(seed, folders).run(data.DataLoader)
    program = Program(seed, folders)
    described = f"{program.parts} {program.options} {program.extra}: result"
    assert_same(program.run(stoker.DataLoader, **program.extra), expected, described)
