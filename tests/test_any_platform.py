"""The main promises, with the system's own start method and nothing that only Linux has."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import stoker


class Planes(Dataset):
    """The first process to load sample 9 while the file `fuse` exists dies of it."""

    def __init__(self, fuse=None):
        self.fuse = fuse
        self.offset = torch.zeros(1).share_memory_()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 9 and self.fuse and os.path.exists(self.fuse):
            os.remove(self.fuse)
            os._exit(1)
        return {"plane": self.offset + torch.full((40_000,), index), "name": str(index)}


def shuffled(kind, dataset, **options):
    return kind(dataset, 4, shuffle=True, generator=torch.Generator().manual_seed(0), **options)


def assert_equal(ours, theirs):
    for one, other in zip(list(ours), theirs, strict=True):
        assert one["name"] == other["name"] and torch.equal(one["plane"], other["plane"])


def test_every_epoch_has_torchs_batches():
    dataset = Planes()
    stock = shuffled(DataLoader, dataset)
    with shuffled(stoker.DataLoader, dataset, num_workers=2) as loader:
        for _ in range(3):
            assert_equal(loader, stock)
            dataset.offset += 100


def test_a_workers_death_loses_nothing(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    loader = shuffled(stoker.DataLoader, Planes(fuse), num_workers=1)
    with loader, pytest.warns(stoker.StokerWarning):
        assert_equal(loader, shuffled(DataLoader, Planes()))
    assert loader.stats().restarts == 1


def test_a_state_resumes_with_the_next_batch():
    with shuffled(stoker.DataLoader, Planes(), num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), list(batches)
        loader.load_state_dict(state)
        assert_equal(loader, rest)


def test_stored_samples_reach_workers(tmp_path):
    plain = [Planes()[index] for index in range(24)]
    stoker.pack(plain, tmp_path / "pack", num_workers=0)
    stored = [stoker.Packed(tmp_path / "pack"), stoker.cached(plain), stoker.Records(plain)]
    with stoker.DataLoader(torch.utils.data.ConcatDataset(stored), 4, num_workers=1) as loader:
        for _ in range(2):
            assert_equal(loader, DataLoader(plain * 3, 4))
