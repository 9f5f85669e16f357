import collections
import functools
import glob
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sample_kit import (
    Logged,
    assert_batch_is_collated,
    assert_same,
    in_child,
    quick,
    random_samples,
)
from torch.utils.data import DataLoader, default_collate

import stoker
from stoker._cli import main
from stoker._datasets.packs import draft
from stoker._rng import reseeds

pa = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "SHARD_BYTES", 4000)
    return Logged(tmp_path / "log", length=60, width=100)


class Failing(Logged):
    stop_at, kill = None, False

    def __getitem__(self, index):
        if index == self.stop_at:
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("the drive went away")
        return super().__getitem__(index)


def read_with_arrow(folder):
    files = sorted(glob.glob(f"{folder}/*.arrow"))
    table = pa.concat_tables(pa.ipc.open_file(file).read_all() for file in files)
    table.validate(full=True)
    return table


@quick
@given(st.integers(0, 2**32), st.sampled_from([1, 1 << 20]))
def test_samples_and_batches_equal_the_source(seed, shard_bytes):
    samples = random_samples(seed)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(draft, "SHARD_BYTES", shard_bytes)
        patch.setattr(os, "fsync", lambda fd: None)
        packed = stoker.pack(iter(samples), f"{folder}/pack")
        assert_same(list(packed), samples)
        assert_batch_is_collated(packed, samples, [5, 0, 5, 2])
        assert read_with_arrow(f"{folder}/pack").num_rows == 6


def test_the_loaders_seeding_during_a_read_is_no_draw(tmp_path):
    class Overtaken(Logged):
        def sample(self, index):
            with reseeds.under_way():  # as the worker's main thread does at the next batch
                torch.manual_seed(index + 1)
            return index

    source = Overtaken(tmp_path / "log", length=4)
    assert list(stoker.pack(source, tmp_path / "pack", num_workers=0)) == [0, 1, 2, 3]


def test_workers_write_a_pack_that_workers_read(source, tmp_path):
    state = torch.get_rng_state()
    stoker.pack(source, tmp_path / "pack", num_workers=2, threads=2)
    assert sorted(source.reads()) == list(range(60)) and torch.equal(state, torch.get_rng_state())
    assert sorted(os.listdir(tmp_path)) == ["log", "pack"]
    packed = stoker.Packed(tmp_path / "pack")
    assert len(packed._manifest.shards) > 1
    expected = list(DataLoader(source, 7))
    assert_same(packed._stoker_batch(range(7, 14)), expected[1])
    assert_same(list(DataLoader(packed, 7, num_workers=2)), expected)
    assert_same(list(stoker.DataLoader(packed, 7, num_workers=2)), expected)
    source.check(pickle.loads(pickle.dumps(packed)))
    assert_same(next(iter(stoker.DataLoader(packed, 2, collate_fn=list))), [source[0], source[1]])


def test_samples_are_fresh_and_a_transform_sees_each(source, tmp_path):
    packed = stoker.pack(source, tmp_path / "pack", num_workers=0)
    packed._stoker_batch([3])[2].add_(1)
    packed._stoker_batch([3])[1].add_(1)
    bumped = stoker.Packed(f"file://{tmp_path}/pack", transform=lambda row: row[1].add_(1))
    assert bumped[3][0] == bumped[3][0] == 4 and bumped._stoker_batch([3]) is NotImplemented
    source.check(packed)
    assert packed[-1][2] == 59
    with pytest.raises(IndexError):
        packed[60]


def test_other_libraries_read_the_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "SHARD_BYTES", 1)
    samples = [
        {"text": f"n° {n}", "x": torch.ones(2) * n, "ids": [n] * n, "meta": {"y": n or None}}
        for n in range(5)
    ]
    stoker.pack(samples, tmp_path / "pack", num_workers=0)
    expected = [
        {"text": f"n° {n}", "x": [n, n], "ids": [n] * n, "meta.y": n or None} for n in range(5)
    ]
    assert read_with_arrow(tmp_path / "pack").to_pylist() == expected
    assert pytest.importorskip("polars").read_ipc(f"{tmp_path}/pack/*.arrow").to_dicts() == expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hugging_face = pytest.importorskip("datasets.load")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    files, cache = f"{tmp_path}/pack/*.arrow", str(tmp_path / "hf")
    table = hugging_face.load_dataset("arrow", data_files=files, split="train", cache_dir=cache)
    assert table.to_list() == expected


def test_opened_image_files_keep_their_palette_and_transparency(tmp_path):
    image = Image.linear_gradient("L").convert("RGB").quantize(7)
    image.save(tmp_path / "a.png", transparency=2)
    with Image.open(tmp_path / "a.png") as opened:
        [restored] = stoker.pack(iter([opened]), tmp_path / "pack")
        assert restored.convert("RGBA").tobytes() == opened.convert("RGBA").tobytes()


@pytest.mark.parametrize(
    "value", [object(), len, torch.eye(2).to_sparse(), np.array([None]), np.ma.array([1])]
)
def test_what_cannot_be_stored_is_refused_by_name(tmp_path, value):
    with pytest.raises(stoker.StokerError, match=r"dataset\[0\]\['meta'\]\[1\]\['handle'\]"):
        stoker.pack([{"meta": (0, {"handle": value})}], tmp_path / "pack", num_workers=0)
    assert os.listdir(tmp_path) == []


def test_another_mapping_becomes_a_dict_with_a_warning(tmp_path):
    with pytest.warns(stoker.StokerWarning, match="UserDict"):
        assert_same(stoker.pack(iter([collections.UserDict(a=1)]), tmp_path / "p")[0], {"a": 1})


def test_a_namedtuple_whose_class_is_not_loaded_gets_a_look_alike(tmp_path):
    def write():
        Box = collections.namedtuple("Box", "x y", module="not_imported")
        stoker.pack(iter([Box(1, "a")]), tmp_path / "pack")

    assert in_child(write) == 0
    box = pickle.loads(pickle.dumps(stoker.Packed(tmp_path / "pack")[0]))
    assert (type(box).__name__, box.x, box.y) == ("Box", 1, "a")


def test_reading_never_unpickles(tmp_path, monkeypatch):
    samples = random_samples(5) + random_samples(6)
    stoker.pack(iter(samples), tmp_path / "pack")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_same(list(stoker.Packed(tmp_path / "pack")), samples)


class Killed(Logged):
    """It is told from outside when to die, since a change of its data would count."""

    def sample(self, index):
        if os.environ.get("KILL_AT") == str(index):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().sample(index)


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_pack_is_not_seen_and_resumes(source, tmp_path, exists):
    path, dataset = tmp_path / "pack", Killed(source.log, length=60, width=100)
    if exists:
        path.mkdir()

    def die():
        os.environ["KILL_AT"] = "50"
        stoker.pack(dataset, path, num_workers=0)

    assert in_child(die) == -signal.SIGKILL
    assert path.exists() == exists and not list(path.glob("*.arrow"))
    with pytest.raises(stoker.StokerError, match="unfinished"):
        stoker.Packed(path)
    source.reads()
    source.check(stoker.pack(dataset, path, num_workers=0))
    assert len(source.reads()) <= 8 + 30
    assert {file.suffix for file in path.iterdir()} == {".arrow", ".json", ".jsonl"}
    assert sorted(os.listdir(tmp_path)) == ["log", "pack"]


def test_a_damaged_draft_costs_only_reads(source, tmp_path):
    rng, dataset = random.Random(0), Failing(source.log, length=60, width=10)
    for attempt in range(12):
        dataset.stop_at = 59
        with pytest.raises(OSError, match="went away"):
            stoker.pack(dataset, tmp_path / f"p{attempt}", num_workers=0)
        file = rng.choice(sorted((tmp_path / f"p{attempt}.partial").iterdir()))
        with file.open("r+b") as damaged:
            damaged.seek(rng.randrange(file.stat().st_size + 1))
            damaged.truncate() if attempt % 2 else damaged.write(b"\xff\0\xff\0")
        dataset.stop_at = None
        dataset.check(stoker.pack(dataset, tmp_path / f"p{attempt}", num_workers=0))


def test_a_draft_of_another_dataset_is_not_resumed(source, tmp_path):
    dataset = Failing(source.log)
    dataset.stop_at = 39
    with pytest.raises(OSError, match="went away"):
        stoker.pack(dataset, tmp_path / "pack", num_workers=0)
    dataset.stop_at, dataset.offset = None, 1
    with pytest.warns(stoker.StokerWarning, match="another dataset"):
        dataset.check(stoker.pack(dataset, tmp_path / "pack", num_workers=0))


def test_a_full_disk_is_reported_and_loses_nothing(source, tmp_path):
    def run_out():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        with pytest.raises(stoker.StokerError, match=r"cannot write the pack.*too large"):
            stoker.pack(source, tmp_path / "pack", num_workers=0)

    assert in_child(run_out) == 0
    source.check(stoker.pack(source, tmp_path / "pack", num_workers=0))


def test_packing_again_does_nothing_and_nothing_is_overwritten(source, tmp_path):
    stoker.pack(source, tmp_path / "pack", num_workers=0)
    source.reads()
    source.check(stoker.pack(source, tmp_path / "pack"))
    assert len(source.reads()) <= 8
    with pytest.raises(stoker.StokerError, match=r"another dataset.*sample 0"):
        stoker.pack(Logged(source.log, 60, offset=1, width=100), tmp_path / "pack")
    (tmp_path / "mine.partial").mkdir()
    (tmp_path / "mine.partial" / "notes.txt").write_text("keep")
    for path in (tmp_path, source.log, tmp_path / "mine"):
        with pytest.raises(stoker.StokerError, match=r"not a pack|something else"):
            stoker.pack(source, path)
    source.check(stoker.Packed(tmp_path / "pack"))
    assert (tmp_path / "mine.partial" / "notes.txt").read_text() == "keep"


def test_ranks_that_pack_at_once_read_the_dataset_once(source, tmp_path):
    def rank():
        source.check(stoker.pack(source, tmp_path / "pack", num_workers=0))

    ranks = [torch.multiprocessing.get_context("fork").Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert len(source.reads()) <= 60 + 2 * 8


def test_a_random_dataset_warns(tmp_path):
    class Noisy(Logged):
        def sample(self, index):
            return torch.rand(2)

    with pytest.warns(stoker.StokerWarning, match="draws random numbers"):
        stoker.pack(Noisy(tmp_path / "log"), tmp_path / "pack", num_workers=0)


def test_an_empty_dataset_and_a_reused_buffer(tmp_path):
    assert list(stoker.pack([], tmp_path / "empty")) == []
    buffer = torch.zeros(1)
    packed = stoker.pack((buffer.fill_(n) for n in range(9)), tmp_path / "reused")
    assert_same(default_collate(list(packed)), torch.arange(9.0)[:, None])


def test_open_shards_hold_no_descriptors(source, tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "SHARD_BYTES", 1)
    packed = stoker.pack(source, tmp_path / "pack", num_workers=0)
    before = psutil.Process().num_fds()
    source.check(packed)
    assert psutil.Process().num_fds() <= before


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="reads Linux's list of mappings")
def test_a_pack_larger_than_memory_is_not_read_around(source, tmp_path):
    packed = stoker.pack(source, tmp_path / "pack", num_workers=0)
    packed._shards()._outgrows_memory = True
    source.check(packed)
    with open("/proc/self/smaps") as mappings:
        flags = mappings.read().split(str(tmp_path))[1].split("VmFlags:")[1].splitlines()[0]
    assert "rr" in flags.split()


def test_a_spawned_worker_and_a_pickled_copy_read_a_large_pack(tmp_path):
    packed = stoker.pack((torch.full((1 << 18,), n) for n in range(10)), tmp_path / "pack")
    loader = stoker.DataLoader(packed, 5, num_workers=1, multiprocessing_context="spawn")
    assert [batch[:, -1].tolist() for batch in loader] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert not packed._shards().locate(0)[0].unchecked  # The worker's checks count here too.
    assert pickle.loads(pickle.dumps(packed))[9][0] == 9


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x, 1), lambda x: {"a": x}])
@pytest.mark.many_cases
def test_nesting_comes_back_up_to_its_limit_and_is_refused_beyond(tmp_path, wrap):
    def nested(depth):
        return functools.reduce(lambda inner, _: wrap(inner), range(depth), torch.ones(1))

    for samples in ([nested(100)], [nested(100), None]):
        for _ in range(2):
            packed = stoker.pack(iter(samples), tmp_path / f"p{len(samples)}")
            assert_same(list(packed), samples)
    for depth in (101, 400, 5000):
        with pytest.raises(stoker.StokerError, match=r"dataset\[0\].*more than 100 levels"):
            stoker.pack([nested(depth)], tmp_path / "deep", num_workers=0)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_path_that_is_not_utf8(source, tmp_path, capsys):
    path = os.fsencode(tmp_path) + b"/caf\xe9"
    source.check(stoker.pack(source, path, num_workers=0))
    source.check(stoker.Packed(Path(os.fsdecode(path)).as_uri()))
    assert main(["info", os.fsdecode(path)]) == 0 and "caf" in capsys.readouterr().out
    for _ in range(2):
        source.check(stoker.cached(source, path + b"-cache"))
