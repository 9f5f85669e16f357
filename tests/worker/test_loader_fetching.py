"""How keys reach the dataset, and samples reach `collate_fn`."""

import random

import numpy as np
import pytest
import torch
from loader_kit import (
    MB,
    Calls,
    Numbers,
    assert_same,
    both_platforms,
    everywhere,
    flat,
    identity,
    pid,
    rows,
)
from torch.utils import data
from torch.utils.data import DataLoader as Stock

import stoker

any_workers = pytest.mark.parametrize("workers", [0, 2])


class Batched(Numbers):
    def __getitems__(self, indices):
        return {"asked": indices}


class BatchedRows(Numbers):
    def __getitems__(self, indices):
        return [torch.full((self.width,), 100 * len(indices) + index) for index in indices]


class NotBatched(Numbers):
    __getitems__ = None


class Negated(data.Subset):
    def __getitem__(self, index):
        return -super().__getitem__(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Shifted(data.ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) + 1000


class Refilled(Numbers):
    def __init__(self, buffer):
        super().__init__()
        self.buffer = buffer

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer


@any_workers
def test_getitems_gets_the_index_batch_as_the_sampler_made_it(load, workers):
    batches = [(1, 2), [3], np.array([4, 5]), torch.tensor([6]), range(3), []]
    loader = load(Batched(), batch_sampler=batches, collate_fn=identity, num_workers=workers)
    assert_same(list(loader), [{"asked": batch} for batch in batches])


@any_workers
def test_a_falsy_getitems_is_ignored(load, workers):
    assert rows(load(NotBatched(), num_workers=workers)) == list(range(32))


def test_big_batches_stay_whole_for_getitems_and_a_custom_collate(load):
    assert rows(load(BatchedRows(16, 3 * MB // 8), batch_size=8)) == list(range(800, 816))
    dataset = Calls(lambda _: (torch.zeros(3 * MB, dtype=torch.uint8), pid()), 16)
    loader = load(dataset, batch_size=8, collate_fn=lambda batch: [s[1] - pid() for s in batch])
    assert list(loader) == [[0] * 8] * 2


def test_samples_are_fetched_in_index_order(load, tally):
    order = random.Random(0).sample(range(32), 32)
    list(load(Calls(tally.add), sampler=order, num_workers=1))
    assert tally.numbers() == order


@everywhere
def test_keys_of_any_type_in_batches_of_any_size(load):
    batches = [["a"], [("b", 1), frozenset([2]), None], [2**70, -1, 1.5, True], [np.int32(3)]]
    loader = load(Calls(repr), batch_sampler=batches)
    assert list(loader) == [[repr(key) for key in batch] for batch in batches]


@any_workers
def test_without_batching_each_sampler_item_is_one_key(load, workers):
    def sample(key):
        return np.array(key), (np.float32(1), 2, 3.5), "text", {"bytes": b"x"}, np.array(["a"])

    options = {"batch_size": None, "sampler": [[1, 2], 3, (4,)]}
    expected = list(Stock(Calls(sample), **options))
    assert_same(list(load(Calls(sample), num_workers=workers, **options)), expected)
    bare = load(Calls(identity), collate_fn=repr, num_workers=workers, **options)
    assert list(bare) == ["[1, 2]", "3", "(4,)"]


@any_workers
@pytest.mark.parametrize(
    "dataset",
    [
        data.Subset(Numbers(), [5, 3, 3, -1, 9]),
        data.Subset(Numbers(), torch.tensor([5, 3, 9])),
        data.Subset(data.Subset(BatchedRows(), range(4, 30)), np.arange(10)),
        data.ConcatDataset(
            [Numbers(3), Numbers(0), data.Subset(Numbers(), [7, 8]), BatchedRows(6)]
        ),
        data.StackDataset(Numbers(9), BatchedRows(9)),
        data.StackDataset(image=Numbers(9), label=range(9)),
        data.Subset(data.StackDataset(Numbers(9), range(9)), [8, 0, 2]),
        data.TensorDataset(torch.arange(18.0).view(9, 2), torch.arange(9)),
        Negated(Numbers(), range(9)),
        Shifted([Numbers(3), Numbers(6)]),
        torch.arange(18).view(9, 2),
        np.arange(18).reshape(9, 2),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
@pytest.mark.many_cases
def test_torchs_own_wrappers_give_stocks_batches(load, workers, dataset):
    assert_same(list(load(dataset, num_workers=workers)), list(Stock(dataset, 4)))


def test_negative_and_out_of_range_indices_in_a_concat_dataset(load):
    dataset = data.ConcatDataset([range(3), range(10, 13)])
    assert flat(load(dataset, sampler=[-1, -6, 3])) == [12, 0, 10]
    with pytest.raises(IndexError):
        list(load(dataset, sampler=[6]))


@both_platforms
@pytest.mark.parametrize("buffer", [torch.zeros(4), np.zeros(4), torch.zeros(50_000)], ids=len)
def test_a_reused_buffer_gives_right_rows_under_the_default_collate(load, buffer):
    assert rows(load(Refilled(buffer))) == list(range(32))


@pytest.mark.parametrize("buffer", [torch.zeros(4), np.zeros(4)], ids=["tensor", "array"])
def test_a_reused_buffer_only_warns_with_repairs_off(load, reports, buffer):
    list(load(Refilled(buffer), collate_fn=list, repair=False))
    reports.one_warning("reus|same (tensor|buffer|memory|array)")


def test_a_constant_or_views_of_one_table_are_no_reused_buffer(load):
    table, mask = torch.arange(64).view(32, 2), torch.ones(3)
    loader = load(
        Calls(lambda index: (table[index], mask)),
        sampler=[0, 0, *range(30)],
        collate_fn=lambda samples: data.default_collate(samples),
    )
    assert_same(torch.cat([batch[0] for batch in loader]), table[[0, 0, *range(30)]])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("join", [stoker.Mix, data.ConcatDataset])
@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy, data.TensorDataset])
def test_small_rows_of_several_arrays_come_as_from_torch(workers, join, kind):
    rows = torch.arange(300.0).reshape(100, 3)
    sources = [kind(rows[:40]), data.Subset(kind(rows), range(99, 39, -1))]
    order = torch.randperm(100).tolist()
    ours = stoker.DataLoader(join(sources), 7, sampler=order, num_workers=workers)
    theirs = data.DataLoader(data.ConcatDataset(sources), 7, sampler=order)
    assert_same(list(ours), list(theirs))


def test_a_bad_index_among_small_rows_is_named():
    dataset = data.Subset(torch.zeros(4, 2), [0, 1, 9])
    with pytest.raises(IndexError, match=r"sample 2 \(index 9"):
        list(stoker.DataLoader(dataset, 3, num_workers=1))
