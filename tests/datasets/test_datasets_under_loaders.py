"""Each of the four datasets gives, under stoker's loader, what it gives under torch's."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sample_kit import Logged, assert_same
from torch.utils.data import ConcatDataset, DataLoader, random_split

import stoker

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
KINDS = ["cached", "cached in part", "cached, transformed", "Packed", "Packed, transformed"]
KINDS += ["Records", "Windows"]
SETTINGS = {
    "inline": {},
    "threads": {"threads": 3},
    "workers": {"num_workers": 2},
    "persistent threads": {"num_workers": 2, "threads": 3, "persistent_workers": True},
}


def doubled(sample):
    return {"name": sample[0], "x": sample[1].mul_(2)}


def make(kind, folder):
    source = Logged(folder / "log", width=300)
    transform = doubled if kind.endswith("transformed") else None
    if kind.startswith("cached"):
        return stoker.cached(source, transform=transform, limit="30kB" if "part" in kind else None)
    if kind.startswith("Packed"):
        stoker.pack(source, folder / "pack", num_workers=0)
        return stoker.Packed(folder / "pack", transform=transform)
    if kind == "Records":
        return stoker.Records(map(source.sample, range(40)))
    return stoker.Windows(np.arange(150).reshape(50, 3), 5, target=1, groups=[0] * 20 + [1] * 30)


def epochs(loader_class, dataset, **options):
    loader = loader_class(dataset, 7, sampler=[7 * n % len(dataset) for n in range(31)], **options)
    return [list(loader), list(loader)]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.many_cases
def test_batches_equal_those_of_the_stock_loader(kind, setting, tmp_path):
    dataset = make(kind, tmp_path)
    part, _ = random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))
    for one, collate in [(part, None), (dataset, tuple), (ConcatDataset([part, dataset]), None)]:
        ours = epochs(stoker.DataLoader, one, collate_fn=collate, **SETTINGS[setting])
        assert_same(ours, epochs(DataLoader, one, collate_fn=collate))


@pytest.mark.parametrize("kind", ["cached", "Packed", "Windows"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_is_gathered_by_batch(kind, workers, tmp_path, monkeypatch):
    dataset, gathered = make(kind, tmp_path), Logged(tmp_path / "gathered")
    gather = type(dataset)._stoker_batch

    def counted(self, keys):
        if (batch := gather(self, keys)) is not NotImplemented:
            gathered[0]
        return batch

    part, _ = random_split(dataset, [0.8, 0.2])
    monkeypatch.setattr(type(dataset), "_stoker_batch", counted)
    with stoker.DataLoader(part, 8, num_workers=workers, persistent_workers=workers > 0) as loader:
        first = list(loader)
        gathered.reads()
        assert_same(list(loader), first)
    assert len(gathered.reads()) == len(first)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_corrupt_pack_is_named_by_the_loader(setting, tmp_path):
    stoker.pack((torch.full((1 << 16,), n) for n in range(12)), tmp_path / "pack")
    with (tmp_path / "pack" / "shard-00000.arrow").open("r+b") as shard:
        shard.seek(3_500_000)
        shard.write(b"?")
    loader = stoker.DataLoader(stoker.Packed(tmp_path / "pack"), 2, **SETTINGS[setting])
    with loader, pytest.raises(stoker.StokerError, match=r"shard-00000\.arrow is corrupt"):
        list(loader)


NOTEBOOK = """
import collections, os, sys, numpy as np, stoker, torch

Row = collections.namedtuple("Row", "x number")

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = stoker.Records(Row(torch.full((3000,), float(n)), n) for n in range(40))
    def __len__(self):
        return 40
    def __getitem__(self, index):
        with open("log", "a") as log:
            log.write("x")
        return self.rows[index]

def run(dataset, **options):
    batches = list(stoker.DataLoader(dataset, 8, **options))
    assert {type(row) for batch in batches for row in batch[:3]} == {Row}
    return [[row.x.tolist() for row in batch[:3]] + [batch[3].tolist()] for batch in batches]

def others():
    windows = stoker.Windows(np.random.default_rng(0).random((44, 2000)), 5)
    return stoker.pack(Rows(), "pack", num_workers=0), Rows().rows, windows

dataset = torch.utils.data.StackDataset(stoker.cached(Rows()), *others())
os.remove("log")
spawned = [run(dataset, num_workers=1, multiprocessing_context="spawn") for _ in range(2)]
assert spawned == [run(dataset)] * 2
assert os.path.getsize("log") == 40, os.path.getsize("log")
"""


@pytest.mark.slow
def test_spawned_workers_share_all_four_with_a_notebook(tmp_path):
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", NOTEBOOK], cwd=tmp_path, check=True
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["Packed", "Windows", "TensorDataset"])
def test_a_getitems_of_ones_own_is_called(kind, workers, tmp_path):
    table = torch.arange(40.0)
    stoker.pack(iter(table), tmp_path / "pack")
    base, *arguments = {
        "Packed": (stoker.Packed, tmp_path / "pack"),
        "Windows": (stoker.Windows, table, 3),
        "TensorDataset": (torch.utils.data.TensorDataset, table),
    }[kind]

    class Negated(base):
        def __getitems__(self, indices):
            return [-index for index in indices]

    patched = base(*arguments)
    patched.__getitems__ = Negated(*arguments).__getitems__
    for dataset in (Negated(*arguments), patched):
        for one in (dataset, torch.utils.data.Subset(dataset, range(4))):
            with stoker.DataLoader(one, 4, num_workers=workers) as loader:
                assert next(iter(loader)).tolist() == [0, -1, -2, -3]
