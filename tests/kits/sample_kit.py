"""Datasets, sample generators and strict comparisons for the tests of stored data."""

import collections
import datetime
import decimal
import os
import pathlib
import random
import time

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from PIL import Image
from torch.utils.data import Dataset, default_collate

quick = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
Pair = collections.namedtuple("Pair", "left right")
TORCH_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
TORCH_DTYPES += [torch.complex64, torch.float8_e4m3fn]
NUMPY_DTYPES = ["f4", "f2", "i2", "u8", "?", "c16", ">i4", "U3", "M8[s]"]


def assert_same(actual, expected):
    """Equal in value, and in type and dtype at every level."""
    if isinstance(expected, Image.Image):
        assert (actual.mode, actual.size) == (expected.mode, expected.size)
        assert actual.tobytes() == expected.tobytes()
        assert actual.getpalette() == expected.getpalette()
        return
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert repr(actual.tolist()) == repr(expected.tolist())
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected or repr(actual) == repr(expected)


def assert_batch_is_collated(dataset, samples, keys):
    """The batch hook gives what the default collate gives, or steps aside, or fails as it does."""
    try:
        expected = default_collate([samples[key] for key in keys])
    except Exception as error:
        try:
            assert dataset._stoker_batch(keys) is NotImplemented
        except type(error):
            pass
        return
    batch = dataset._stoker_batch(keys)
    if batch is not NotImplemented:
        assert_same(batch, expected)


def picture(rng, mode):
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (3, 5, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def _leaf_maker(rng):
    shape = rng.choice([(), (1,), (3,), (2, 3), (0, 2), None])
    dtype, numpy_dtype = rng.choice(TORCH_DTYPES), rng.choice(NUMPY_DTYPES)

    def numbers():
        size = (rng.randrange(3), 2) if shape is None else shape
        return np.random.default_rng(rng.getrandbits(32)).integers(0, 9, size)

    return rng.choice(
        [
            *[lambda: torch.tensor(numbers()).to(dtype)] * 3,
            lambda: torch.tensor(numbers()).transpose(0, -1),
            lambda: np.array(numbers()).astype(numpy_dtype),
            lambda: np.array(rng.randrange(9)).astype(numpy_dtype)[()],
            lambda: rng.randrange(-(2**63), 2**63),
            lambda: rng.choice([1, 2**70]),
            lambda: rng.choice([0.5, -0.0, float("nan"), float("inf")]),
            lambda: rng.random() < 0.5,
            lambda: rng.choice(["", "Où ? 数据", "a\0b"]),
            lambda: rng.choice(["name", "caf\udce9"]),
            lambda: rng.randbytes(rng.randrange(4)),
            lambda: None,
            lambda: [rng.randrange(9) for _ in range(3)],
            lambda: [rng.random() for _ in range(rng.randrange(3))],
            lambda: ["word"] * rng.randrange(3),
            lambda: picture(rng, rng.choice(["RGB", "L", "P", "1", "F"])),
            lambda: rng.choice([1j, pathlib.Path("a/b"), {1, 2}, torch.Size([2]), bytearray(b"x")]),
            lambda: rng.choice([datetime.date(2020, 2, 3), decimal.Decimal("1.10"), (), {}]),
        ]
    )


def sample_maker(rng, depth=2):
    """A function that returns samples which mostly share a structure."""
    if not depth or rng.random() < 0.25:
        usual, other = _leaf_maker(rng), rng.choice([lambda: None, _leaf_maker(rng)])
        odds = rng.choice([0, 0, 0, 0.3])
        return lambda: other() if rng.random() < odds else usual()
    makers = [sample_maker(rng, depth - 1) for _ in range(rng.randint(2, 3))]
    keys = rng.choice([["a", "b", "c"], ["$", "a.shape", "a"], [0, 1, 2], [(1,), None, ""]])
    build = rng.choice(
        [
            tuple,
            list,
            lambda items: Pair(*items[:2]),
            lambda items: dict(zip(keys, items, strict=False)),
            lambda items: collections.OrderedDict(zip(keys, items, strict=False)),
            lambda items: items[: rng.randint(1, 2)],
        ]
    )
    return lambda: build([maker() for maker in makers])


def random_samples(seed, count=6):
    maker = sample_maker(random.Random(seed))
    return [maker() for _ in range(count)]


class Logged(Dataset):
    """Notes each read in a file, so that reads are counted across processes."""

    def __init__(self, log, length=40, offset=0, width=8):
        self.log, self.length, self.offset, self.width = log, length, offset, width

    def __len__(self):
        return self.length

    def sample(self, index):
        return f"q{index}", torch.full((self.width,), float(index + self.offset)), index

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            log.write(f"{index}\n")
        return self.sample(index)

    def reads(self):
        """The indices read since the last call."""
        if not os.path.exists(self.log):
            return []
        with open(self.log, "r+") as log:
            indices = list(map(int, log))
            log.truncate(0)
        return indices

    def check(self, dataset):
        assert len(dataset) == self.length
        for index in range(self.length):
            assert_same(dataset[index], self.sample(index))


def in_child(function, *arguments):
    """Run a function in a forked process, and return its exit code."""
    process = torch.multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join(120)
    return process.exitcode


class Uneven(Logged):
    """Each read of a later batch outlasts those of the first."""

    def __getitem__(self, index):
        time.sleep({0: 0, 1: 0.15, 2: 0.3, 3: 0.3}.get(index, 0.02))
        return super().__getitem__(index)
