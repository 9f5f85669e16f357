import concurrent.futures
import copy
import gc
import os
import pickle
import random
import resource
import signal
import sys
import threading
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sample_kit import (
    Logged,
    Uneven,
    assert_batch_is_collated,
    assert_same,
    in_child,
    quick,
    random_samples,
)
from torch.utils.data import DataLoader, Dataset, TensorDataset

import stoker
from stoker._datasets.caches import location
from stoker._datasets.caches.store import Store
from stoker._system import memfd

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "scratch"))
    return Logged(tmp_path / "log")


@quick
@given(st.integers(0, 2**32))
def test_samples_and_batches_equal_the_source(seed):
    samples = random_samples(seed)
    if "'>i4'" in repr(samples):  # numpy's own pickle may change the byte order.
        return
    dataset = stoker.cached(samples)
    for _ in range(2):
        assert_same(list(dataset), samples)
    assert_batch_is_collated(dataset, samples, [4, 0, 4, 2])


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_what_workers_read_is_there_for_everyone(source, method):
    dataset = stoker.cached(source)
    assert len(source.reads()) <= 8
    workers = 2 if method == "fork" else 1
    first = list(DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=method))
    assert sorted(source.reads()) == list(range(40))
    assert_same(list(DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")), first)
    assert_same(dataset._stoker_batch([0, 1, 2, 3]), first[0])
    assert source.reads() == []


def test_a_later_run_reuses_a_path(source, tmp_path):
    assert in_child(lambda: source.check(stoker.cached(source, tmp_path / "a" / "cache"))) == 0
    source.reads()
    source.check(stoker.cached(source, tmp_path / "a" / "cache"))
    assert len(source.reads()) <= 8


@pytest.mark.parametrize("free_memory", [1 << 40, 1000])
def test_without_a_path_nothing_is_left(source, tmp_path, monkeypatch, free_memory):
    monkeypatch.setattr(location, "available_memory", lambda: free_memory)
    dataset = stoker.cached(source)
    assert ("memory" in repr(dataset)) == (free_memory > 1000 and memfd.works())
    source.check(dataset)
    source.reads()
    source.check(dataset)
    assert source.reads() == [] and list(tmp_path.glob("scratch/*")) == []
    descriptor = dataset._home.store.file.open().fd
    del dataset
    gc.collect()
    with pytest.raises(OSError):
        os.fstat(descriptor)


@pytest.mark.skipif(sys.platform != "linux", reason="ranks meet through /proc")
def test_ranks_share_a_cache_without_a_path(source, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    context = torch.multiprocessing.get_context("fork")
    barrier = context.Barrier(3)

    def rank(number):
        mine = Logged(tmp_path / f"log{number}", offset=number // 2)  # Rank 2 has other data.
        dataset = stoker.cached(mine)
        for index in range(number % 2, 40, 2):
            dataset[index]
        barrier.wait(60)
        mine.reads()
        mine.check(dataset)
        assert len(mine.reads()) == (20 if number == 2 else 0)

    ranks = [context.Process(target=rank, args=(number,)) for number in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert [path.name for path in tmp_path.glob("scratch/*/*")] == ["lock"]


def test_a_transform_runs_on_every_read_and_damages_nothing():
    table = torch.zeros(5, 2)
    dataset = stoker.cached(TensorDataset(table), transform=lambda row: row[0].add_(torch.rand(2)))
    draws = torch.stack([dataset[3] for _ in range(50)])
    assert draws.max() < 1 and len(draws.unique()) > 50 and not table.any()
    assert dataset._stoker_batch([3]) is NotImplemented


def test_past_the_limit_the_rest_comes_from_the_source(source, tmp_path):
    source.width = 2500
    dataset = stoker.cached(source, tmp_path / "cache", limit="210kB")
    source.check(dataset)
    source.reads()
    source.check(dataset)
    assert source.reads() == list(range(20, 40))
    assert sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) <= 210_000


@pytest.mark.parametrize(("room", "kept"), [(210_000, 20), (1000, 0)])
def test_a_full_disk_keeps_what_is_there(source, tmp_path, room, kept):
    source.width = 2500

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.warns(stoker.StokerWarning, match="File too large"):
            dataset = stoker.cached(source, tmp_path / "cache")
            source.check(dataset)
        source.reads()
        source.check(dataset)
        assert source.reads() == list(range(kept, 40))

    assert in_child(fill) == 0


def test_a_writer_killed_in_mid_entry_costs_one_read(source, tmp_path):
    def die():
        dataset = stoker.cached(source, tmp_path / "cache")
        for index in range(30):
            dataset[index]
        write = os.pwrite
        os.pwrite = lambda fd, data, at: write(fd, data[:9], at) and os.kill(os.getpid(), 9)
        dataset[30]

    assert in_child(die) == -signal.SIGKILL
    dataset = stoker.cached(source, tmp_path / "cache")
    source.reads()
    source.check(dataset)
    assert source.reads() == list(range(30, 40))


@pytest.mark.parametrize("while_open", [False, True])
def test_damage_anywhere_costs_only_reads(source, tmp_path, while_open):
    warnings.filterwarnings("ignore", "The cache in")
    rng, file = random.Random(0), tmp_path / "cache" / location.FILE_NAME
    for _ in range(40):
        file.unlink(missing_ok=True)
        dataset = stoker.cached(source, file.parent)
        source.check(dataset)
        source.check(dataset)
        at = rng.choice([rng.randrange(600), rng.randrange(4096, file.stat().st_size)])
        with file.open("r+b") as damaged:
            damaged.seek(at)
            damaged.truncate() if rng.random() < 0.3 else damaged.write(rng.randbytes(8))
        source.check(dataset if while_open else stoker.cached(source, file.parent))
    dataset = stoker.cached(source, file.parent)
    source.check(dataset)
    source.reads()
    source.check(dataset)
    assert source.reads() == []


def test_many_threads_and_processes_fill_one_store(tmp_path):
    source = Logged(tmp_path / "log", length=600)
    dataset = stoker.cached(source)

    def fill(first):
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            list(pool.map(dataset.__getitem__, range(first, 600, 2)))

    child = torch.multiprocessing.get_context("fork").Process(target=fill, args=(1,))
    child.start()
    fill(0)
    child.join(120)
    assert len(source.reads()) <= 608
    source.check(dataset)
    assert source.reads() == []


def test_an_ordinary_pickle_finds_the_store_or_makes_its_own(source):
    dataset = stoker.cached(source)
    source.check(dataset)
    sent = pickle.dumps(dataset)
    if sys.platform == "linux":
        source.reads()
        source.check(pickle.loads(sent))
        source.check(copy.deepcopy(dataset))
        assert source.reads() == []
    del dataset
    gc.collect()
    elsewhere = pickle.loads(sent)
    source.check(elsewhere)
    source.reads()
    source.check(elsewhere)
    assert source.reads() == []


def test_handles_that_open_on_first_use_stay_closed_in_this_process():
    class Lazy(Dataset):
        def __init__(self):
            self.handle, self.by_name = None, {}

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.handle = self.by_name["file"] = os.getpid()
            return index

    lazy = Lazy()
    stoker.cached(torch.utils.data.Subset(lazy, range(10)))
    assert (lazy.handle, lazy.by_name) == (None, {})


def test_what_cannot_be_cached_is_passed_through():
    class Local:
        value = 3

    assert isinstance(stoker.cached([Local()])[0], Local)
    lock = threading.Lock()
    with pytest.warns(stoker.StokerWarning, match="cannot be pickled"):
        assert stoker.cached([lock])[0] is lock
    with pytest.warns(stoker.StokerWarning, match="no integer"):
        assert stoker.cached({"a": 1})["a"] == 1


def test_a_cache_of_another_version_is_replaced(source, tmp_path):
    source.check(stoker.cached(source, tmp_path))
    with (tmp_path / location.FILE_NAME).open("r+b") as file:
        file.write(b"STOKERCA\3")
    with pytest.warns(stoker.StokerWarning, match="format version 3"):
        dataset = stoker.cached(source, tmp_path)
    source.check(dataset)
    assert Store.load(dataset._home.store.file).label["length"] == 40


def test_bad_arguments_are_named(source, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(stoker.StokerError, match="is a file"):
        stoker.cached(source, tmp_path / "file")
    with pytest.raises(stoker.StokerError, match="local folder"):
        stoker.cached(source, "s3://bucket/cache")
    with pytest.raises(stoker.StokerError, match="__len__"):
        stoker.cached(iter(source))
    with pytest.raises(ValueError, match="lots"):
        stoker.cached(source, limit="lots")
    with pytest.raises(IndexError):
        stoker.cached(source)[40]


def test_the_loaders_seeding_between_threaded_batches_costs_no_second_read(tmp_path):
    source = Uneven(tmp_path / "log", length=16)
    dataset = stoker.cached(source)
    dataset[0]
    source.reads()
    list(stoker.DataLoader(dataset, 2, num_workers=1, threads=4))
    assert sorted(source.reads()) == list(range(1, 16))


@pytest.mark.parametrize(("workers", "threads"), [(0, 4), (2, 1), (2, 4)])
def test_under_stokers_loader_each_sample_is_read_once(source, workers, threads):
    expected = list(DataLoader(source, 8))
    dataset = stoker.cached(source)
    source.reads()
    with stoker.DataLoader(dataset, 8, num_workers=workers, threads=threads) as loader:
        for _ in range(2):
            assert_same(list(loader), expected)
    assert sorted(source.reads()) == list(range(40))
