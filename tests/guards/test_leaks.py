import collections
import ctypes
import functools
import mmap
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset

from stoker._guards.leaks import KeptBatches, LeakWatch
from stoker._inspect.walk import walk
from stoker._system.memory import PrivateGrowth
from stoker._util.sizes import MB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
SEEN = {}
LOSSES = []


def forked(function):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()


def blob():
    return b"x" * (4 * MB + len(SEEN) % 2)


class Keeping(Dataset):
    def __init__(self, keep, rows=100):
        self.keep, self.blobs, self.recent = keep, [], collections.deque(maxlen=30)
        self.rows = [{"name": str(n)} for n in range(rows)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.keep(self, index)


@functools.cache
def decode(index):
    return np.ones(4 * MB, np.uint8)


def leak_natively(data, index):
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    ctypes.memset(malloc(4 * MB), 1, 4 * MB)


def store_page(data, index):
    data.rows[index]["page"] = Image.new("RGB", (1000, 1000), 5)


def warnings_from(data, in_worker=True, step=lambda: None):
    def load():
        LeakWatch._TICK = 0
        watch, said = LeakWatch({"dataset": data}, in_worker=in_worker), []
        for index in np.random.default_rng(0).permutation(len(data))[:80].tolist():
            data[index]
            step()
            said.append(watch.check([index]))
        return [text for text in said if text]

    return forked(load)


@pytest.mark.parametrize("in_worker", [True, False])
@pytest.mark.parametrize(
    ("keep", "rows", "named"),
    [
        (lambda data, index: data.blobs.append({"raw": blob()}), 100, "in dataset.blobs."),
        (lambda data, index: SEEN.update({str(index): blob()}), 100, "test_leaks.SEEN."),
        (lambda data, index: decode(index), 100, "decode.<cache>."),
        (store_page, 100, 'dataset.rows[*]["page"].'),
        (store_page, 200_000, 'dataset.rows[*]["page"].'),
    ],
)
@pytest.mark.many_cases
def test_a_leak_is_named_once(keep, rows, named, in_worker):
    (text,) = warnings_from(Keeping(keep, rows), in_worker)
    assert named in text


def test_a_leak_is_named_inside_a_concat_dataset():
    (text,) = warnings_from(ConcatDataset([Keeping(store_page, 10) for _ in range(12)]))
    assert "dataset.datasets[" in text and '].rows[*]["page"]' in text


def test_growth_without_an_owner_is_native():
    (text,) = warnings_from(Keeping(leak_natively))
    assert "native" in text


@pytest.mark.parametrize(
    "keep",
    [
        lambda data, index: data.recent.append(blob()),
        lambda data, index: data.blobs.append(b"x" * (300 * MB if len(data.blobs) == 9 else 1)),
    ],
)
def test_growth_that_levels_off_is_no_leak(keep):
    assert warnings_from(Keeping(keep)) == []


def test_the_loop_is_not_blamed_on_the_dataset():
    data = Keeping(lambda data, index: data.recent.append(blob()))
    assert warnings_from(data, in_worker=False, step=lambda: LOSSES.append(blob())) == []


@pytest.mark.parametrize(("window", "warnings"), [(None, 1), (0, 0), (32, 0)])
def test_only_a_loop_that_keeps_every_batch_is_reported(window, warnings):
    watch, kept, said = KeptBatches(), collections.deque(maxlen=window), 0
    for _ in range(100):
        batch = {"x": torch.empty(40 * MB, dtype=torch.uint8), "y": torch.zeros(8)}
        said += bool(watch.add(batch))
        kept.append(batch)
        LOSSES.append(batch["y"])
    assert said == warnings


def test_samples_that_the_dataset_holds_are_not_kept_batches():
    watch = KeptBatches()
    assert not any(map(watch.add, [torch.empty(2 * MB) for _ in range(100)]))


def test_private_growth_counts_copies_and_not_shared_memory():
    inherited = bytearray(b"x" * 60 * MB)

    def grow():
        growth = PrivateGrowth(rest_ratio=0)
        shared = mmap.mmap(-1, 100 * MB)
        np.frombuffer(shared, np.uint8)[:] = 1
        np.frombuffer(inherited, np.uint8)[:] = 1
        fresh = b"x" * 40 * MB
        return growth.bytes() - len(fresh)

    assert 50 * MB < forked(grow) < 80 * MB


def test_the_walk_runs_no_user_code_and_samples_large_containers():
    called = []

    class Hostile(list):
        __slots__ = ("inner", "unset")
        __class__ = __dict__ = property(called.append)
        __getitem__ = __getattr__ = __iter__ = __len__ = lambda *_: called.append(1)

    hostile = Hostile([[n] for n in range(100_000)])
    hostile.inner = {"self": hostile, "leaf": np.zeros(1)}
    nodes = list(walk({"dataset": hostile}, budget=1000, share=10))
    assert 'dataset.inner["leaf"]' in [node.name for node in nodes]
    assert sum(node.weight for node in nodes if node.name == "dataset[*]") == 100_000
    assert len(nodes) < 40 and not called
