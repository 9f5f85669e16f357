"""A worker is replaced only if the new one loads what the old one did."""

import itertools
import os
import random
import signal

import numpy as np
import pytest
import torch
from loader_kit import Numbers, all_end, die, first_time, flat, outcomes, printed, under

import stoker

pytestmark = pytest.mark.usefixtures("reports")


class Fatal(Numbers):
    """Sample 21 kills the first worker that loads it."""

    def __init__(self, marker):
        super().__init__()
        self.marker, self.records, self.cache = marker, None, {}

    def __getitem__(self, index):
        if index == 21 and first_time(self.marker):
            die()
        return self.read(index)


class Cursor(Fatal):
    def read(self, index):
        self.records = self.records or itertools.count()
        return next(self.records)


class SparseCursor(Cursor):
    """Its samples differ in one element of many."""

    def read(self, index):
        sample = np.zeros(100_000, np.int32)
        sample[12_345] = super().read(index)
        return sample


class BatchCursor(Cursor):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Caches(Fatal):
    def read(self, index):
        self.cache[index] = torch.rand(()).item(), np.random.randn(), random.random()
        return torch.tensor([index, *self.cache[index]])


class BatchCaches(Caches):
    __getitems__ = BatchCursor.__getitems__


@under("fork", "spawn")
@pytest.mark.parametrize("kind", [Cursor, SparseCursor, BatchCursor])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"seeding": "worker"}], ids=str)
@pytest.mark.many_cases
def test_a_lost_cursor_raises_before_any_record_repeats(load, tmp_path, kind, options):
    records = []
    with pytest.raises(stoker.StokerError, match="stateless=True") as caught:
        for batch in load(kind(tmp_path / "died"), num_workers=1, **options):
            records += batch.reshape(4, -1).sum(1).tolist()
    assert records == list(range(20)) and "19" in printed(caught.value)


def test_a_cursor_that_is_lost_between_epochs_raises(load, tmp_path):
    (marker := tmp_path / "died").touch()
    loader = load(Cursor(marker), num_workers=1, persistent_workers=True)
    list(batches := iter(loader))
    os.kill(worker := batches._workers[0].pid, signal.SIGKILL)
    assert all_end([worker])
    with pytest.raises(stoker.StokerError, match="sample 31"):
        next(iter(loader))


@pytest.mark.parametrize("kind", [Caches, BatchCaches])
@pytest.mark.parametrize("options", [{}, {"seeding": "worker"}, {"batch_size": None}], ids=str)
def test_a_state_that_no_sample_shows_is_no_obstacle(load, tmp_path, kind, options):
    loader = load(kind(tmp_path / "died"), **options)
    assert flat(batch.view(-1, 4)[:, 0] for batch in loader) == list(range(32))
    assert loader.stats().restarts == 1


def test_a_dataset_that_is_said_to_be_stateless_is_not_checked(load, tmp_path):
    class Stamped(Fatal):
        def read(self, index):
            return index, os.getpid()

    batches = outcomes(load(Stamped(tmp_path / "died"), stateless=True))
    assert flat(indices for indices, _ in batches) == list(range(32))
