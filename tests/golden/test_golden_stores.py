"""The packs, caches and pickled datasets that commit 9138bd9 wrote open whole."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import golden_datasets as golden
import pytest
import torch
from storage.sample_kit import assert_same

import stoker

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="the pickle's path is in /proc")


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stores"), tmp_path / "stores"))


def whole(dataset):
    return [dataset[index] for index in range(len(dataset))]


def unpickled(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


def assert_read_from_the_store(dataset, expected):
    before = golden.Varied.reads
    assert_same(whole(dataset), expected)
    assert golden.Varied.reads == before


def test_a_pack():
    assert_same(whole(stoker.Packed("pack")), golden.rows())
    assert_read_from_the_store(stoker.pack(golden.Varied(), "pack"), golden.rows())


def test_a_pack_of_stokers_own_datasets():
    dataset = golden.wrapped("pack")
    assert_same(whole(stoker.pack(dataset, "pack-of-wrapped")), whole(dataset))


def test_an_unfinished_pack_resumes():
    before = golden.Varied.reads
    packed = stoker.pack(golden.Varied(), "unfinished", num_workers=0)
    assert golden.Varied.reads - before < 24
    assert_same(whole(packed), golden.rows())
    assert not os.path.exists("unfinished.partial")


def test_a_cache():
    assert_read_from_the_store(stoker.cached(golden.Varied(), "cache"), golden.rows())


def test_a_cache_of_stokers_own_datasets():
    dataset = stoker.cached(golden.wrapped("pack"), "cache-of-wrapped")
    assert_read_from_the_store(dataset, whole(golden.wrapped("pack")))


def test_a_cache_of_pickles():
    size = os.path.getsize("cache-of-pickles/samples.stoker-cache")
    samples = whole(stoker.cached(golden.Readings(), "cache-of-pickles"))
    assert_same(list(map(vars, samples)), list(map(vars, whole(golden.Readings()))))
    assert os.path.getsize("cache-of-pickles/samples.stoker-cache") == size


@needs_proc
@pytest.mark.parametrize("name", ["packed", "cached"])
def test_a_pickled_dataset_finds_its_store(name):
    assert_read_from_the_store(unpickled(name), golden.rows())


def test_a_pickled_cache_without_a_path_starts_anew():
    dataset, names = unpickled("cached-unnamed"), [row["name"] for row in golden.rows()]
    assert whole(dataset) == names
    assert_read_from_the_store(dataset, names)


def test_pickled_records():
    *rows, reading = unpickled("records")
    assert_same(rows, golden.rows())
    assert_same(vars(reading), vars(golden.Readings()[3]))


def test_pickled_windows():
    table, windows = torch.tensor(golden.TABLE).float(), unpickled("windows")
    expected = [(table[at : at + 4], table[at + 5, [2, 0]]) for at in (0, 2, 8, 10, 12, 14)]
    assert_same(whole(windows), expected)
    [batch] = stoker.DataLoader(windows, batch_size=6)
    assert_same(batch, torch.utils.data.default_collate(expected))
