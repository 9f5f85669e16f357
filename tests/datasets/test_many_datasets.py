"""Thousands of datasets work under an ordinary limit on open files."""

import gc
import os
import pickle
import resource
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from sample_kit import Logged, in_child
from torch.utils.data import ConcatDataset, DataLoader, Subset

import stoker
from stoker._datasets import shared
from stoker._datasets.caches import location
from stoker._system import files

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Pair:
    """Two numbers. Reads are noted from when PAIR_LOG names a file."""

    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if log := os.environ.get("PAIR_LOG"):
            Logged(log)[self.first + index]
        return self.first + index


def limit_open_files():
    """To fewer than the datasets need if each holds one."""
    limit = psutil.Process().num_fds() + 400
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


@pytest.mark.slow
def test_ten_thousand_records_and_windows(monkeypatch):
    monkeypatch.setattr(shared, "_SHARE_FROM", 1)  # Or they would need 2.6 GB to be shared.

    def run():
        limit_open_files()
        parts = [stoker.Records([n]) for n in range(9_000)]
        parts += [stoker.Windows(np.array([n], "f4"), 1) for n in range(9_000, 10_000)]
        for method in ("fork", "spawn"):
            options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": list}
            [batch] = stoker.DataLoader(ConcatDataset(parts), 10_000, **options)
            assert list(map(int, batch)) == list(range(10_000))

    assert in_child(run) == 0


@pytest.mark.slow
def test_many_caches_keep_their_own_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    log, expected = Logged(tmp_path / "log", width=1), list(range(1200))

    def cache(n):  # In memory, on the disk and at a path, in turn.
        monkeypatch.setattr(location, "available_memory", lambda: 1 if n % 3 else 1 << 40)
        return stoker.cached(Pair(2 * n), tmp_path / str(n) if n % 3 == 2 else None)

    def run():
        limit_open_files()
        dataset = ConcatDataset(map(cache, range(600)))
        os.environ["PAIR_LOG"] = str(log.log)
        assert torch.cat(list(stoker.DataLoader(dataset, 7, num_workers=2))).tolist() == expected
        assert sorted(log.reads()) == expected
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": list}
        assert list(DataLoader(dataset, 1200, **options)) == [expected]
        if sys.platform == "linux":
            assert list(pickle.loads(pickle.dumps(dataset))) == expected
        assert log.reads() == []

    assert in_child(run) == 0


def test_caches_in_one_file_each_have_their_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ALONE_UP_TO", 0)
    sources = [Logged(tmp_path / f"log{n}", 4, n, width=2500) for n in range(16)]
    caches = [stoker.cached(source, limit="30kB") for source in sources]
    assert len({id(cache._home.store.file) for cache in caches}) < 16
    for source, cache in zip(sources, caches, strict=True):
        source.check(cache)
        source.reads()
        source.check(cache)
        assert source.reads() == [2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="ranks meet through /proc")
def test_ranks_meet_in_caches_that_share_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    context = torch.multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def rank(number):
        sources = [Logged(tmp_path / f"log{number}", length=2, offset=n) for n in range(60)]
        caches = list(map(stoker.cached, sources))
        list(DataLoader(ConcatDataset(Subset(cache, [number]) for cache in caches)))
        barrier.wait(60)
        sources[0].reads()
        for source, cache in zip(sources, caches, strict=True):
            source.check(cache)
        assert sources[0].reads() == []

    ranks = [context.Process(target=rank, args=(number,)) for number in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0]


def test_a_cache_whose_file_was_closed_and_replaced_keeps_its_samples(tmp_path):
    first, second = Logged(tmp_path / "log"), Logged(tmp_path / "log", offset=1)
    old = stoker.cached(first, tmp_path / "cache")
    first.check(old)
    files.NamedFile._open.clear()
    with pytest.warns(stoker.StokerWarning, match="stale"):
        new = stoker.cached(second, tmp_path / "cache")
    second.check(new)
    with pytest.warns(stoker.StokerWarning, match="its file was replaced"):
        first.check(old)
    second.check(new)


def test_a_forked_child_and_a_nested_build_do_not_write_over_others(monkeypatch):
    monkeypatch.setattr(shared, "_SHARE_FROM", 1)
    gc.collect()
    before = psutil.Process().num_fds()
    kept = [stoker.Records([n]) for n in range(200)]
    size = os.fstat(kept[-1]._block._store.file.open().fd).st_size
    assert in_child(lambda: [stoker.Records(["child"]) for _ in range(3)]) == 0
    assert os.fstat(kept[-1]._block._store.file.open().fd).st_size == size

    def pieces():
        for letter in b"abc":
            kept.append(stoker.Records([len(kept)]))
            yield bytes([letter])

    assert shared.Block.of(pieces()).view == b"abc"
    assert [records[0] for records in kept] == list(range(203))
    kept.clear()
    assert psutil.Process().num_fds() <= before


def test_a_cache_that_outlasts_stokers_modules_ends_quietly(tmp_path):
    script = "import os, stoker, sys; os.cache = stoker.cached([1], sys.argv[1])"
    script += "; sys.modules_kept = list(sys.modules.values())"  # Python then empties each one.
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
