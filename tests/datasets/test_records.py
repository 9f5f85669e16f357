import copy
import dataclasses
import os
import pickle
import sys
import threading

import cloudpickle
import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sample_kit import assert_same, quick, random_samples
from torch.utils.data import DataLoader, Dataset

import stoker
from stoker._system import memfd


@quick
@given(st.integers(0, 2**32))
def test_items_come_back_as_they_were(seed):
    samples = random_samples(seed)
    for actual, expected in zip(stoker.Records(iter(samples)), samples, strict=True):
        if "'>i4'" not in repr(expected):  # numpy's own pickle may change the byte order.
            assert_same(actual, expected)


def test_behaves_as_a_read_only_sequence():
    records = stoker.Records({"n": n} for n in range(5))
    assert (len(records), records[-1], records[torch.tensor(1)]) == (5, {"n": 4}, {"n": 1})
    assert records[3:0:-2] == [{"n": 3}, {"n": 1}]
    assert {"n": 2} in records and records.index({"n": 2}) == 2
    with pytest.raises(IndexError):
        records[5]
    with pytest.raises(TypeError):
        records[0] = {}
    assert list(stoker.Records([])) == []


def test_each_read_is_a_fresh_object():
    records = stoker.Records([{"x": torch.zeros(2)}])
    row = records[0]
    row["x"] += 1
    row["page"] = object()
    assert_same(records[0], {"x": torch.zeros(2)})


def test_a_view_is_stored_without_its_base():
    assert len(pickle.dumps(stoker.Records(torch.zeros(100, 10_000)[:, :2]))) < 30_000


def test_rows_of_a_table_become_dicts():
    rows = [{"file name": "a", "n": 1, "x": 0.5}, {"file name": "b", "n": 2**60, "x": 1.0}]
    assert_same(list(stoker.Records(pd.DataFrame(rows, index=[7, 3]))), rows)
    assert list(stoker.Records(pytest.importorskip("polars").DataFrame(rows))) == rows
    with pytest.raises(stoker.StokerError, match="'a' is repeated"):
        stoker.Records(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_an_item_that_cannot_be_stored_is_named():
    with pytest.raises(stoker.StokerError, match=r"item 2.*lock"):
        stoker.Records([0, 1, threading.Lock()])


def test_a_class_without_an_importable_name_is_stored_once():
    @dataclasses.dataclass
    class Row:
        number: int

    records = stoker.Records(map(Row, range(1000)))
    assert records[7] == Row(7)
    sent = cloudpickle.dumps(records)
    assert len(sent) < 100_000 and pickle.loads(sent)[999].number == 999


@pytest.mark.parametrize("has_memfd", [True, False])
def test_large_records_survive_an_ordinary_pickle(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.setattr(memfd, "create", lambda name: None)
        monkeypatch.delattr(os, "pwrite", raising=False)
    rows = [f"{n:0100}" for n in range(50_000)]
    records = stoker.Records(rows)
    assert list(pickle.loads(pickle.dumps(records))) == list(copy.deepcopy(records)) == rows


class Scan(Dataset):
    """One sample: how much private memory this worker has gained by reading every page."""

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return 1

    def __getitem__(self, _):
        before = psutil.Process().memory_full_info().uss
        total = sum(self.records[at][0] for at in range(0, len(self.records), 4))
        return total, psutil.Process().memory_full_info().uss - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory accounts")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_a_worker_shares_the_memory(method):
    records = stoker.Records((n, "x" * 300) for n in range(200_000))
    loader = DataLoader(Scan(records), None, num_workers=1, multiprocessing_context=method)
    [(total, growth)] = loader
    assert total == sum(range(0, 200_000, 4))
    assert growth < 10e6  # of more than 60 MB


def test_descriptors_are_returned():
    before = psutil.Process().num_fds()
    small = [stoker.Records(range(10)) for _ in range(50)]
    for _ in range(20):
        stoker.Records([bytes(1 << 19)])
    assert psutil.Process().num_fds() <= before and len(small[0]) == 10
