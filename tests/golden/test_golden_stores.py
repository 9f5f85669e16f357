"""The packs, caches and pickled datasets that commit 9138bd9 wrote open whole."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import golden_datasets as golden
import numpy as np
import pytest
import torch
from sample_kit import assert_same

import stoker

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="the pickle's path is in /proc")


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stores"), tmp_path / "stores"))
    for path in Path().rglob("*"):  # A checkout may be writable by others, which would warn.
        path.chmod(0o700)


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


def test_an_unfinished_pack_resumes(capsys):
    packed = stoker.pack(golden.Varied(), "unfinished", num_workers=0)
    assert "15/24" in capsys.readouterr().err.split("\r")[1]  # Where the progress bar began.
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


@pytest.mark.skipif(np.__version__ < "2", reason="its arrays were pickled by NumPy 2")
def test_pickled_records():
    *rows, reading = unpickled("records")
    assert_same(rows, golden.rows())
    assert_same(vars(reading), vars(golden.Readings()[3]))


@needs_proc
def test_other_pickled_objects():
    pytest.importorskip("numpy._core", reason="this NumPy cannot read the pickles of NumPy 2")
    mix = unpickled("objects/mix")
    assert whole(mix) == [0, 1, 2, 3, 10, 11, 12, 13]
    assert torch.cat(list(unpickled("objects/loader"))).tolist() == whole(mix)
    assert [step[1].tolist() for step in unpickled("objects/zip")] == [[0, 1], [2, 3]]
    assert unpickled("objects/stats").samples == 8
    assert_same(whole(unpickled("objects/packed-by-url")), golden.rows())
    expected = stoker.Packed("pack").shard_sampler(seed=3)
    assert list(unpickled("objects/shard-sampler")) == list(expected)


def test_pickled_windows():
    table, windows = torch.tensor(golden.TABLE).float(), unpickled("windows")
    expected = [(table[at : at + 4], table[at + 5, [2, 0]]) for at in (0, 2, 8, 10, 12, 14)]
    assert_same(whole(windows), expected)
    [batch] = stoker.DataLoader(windows, batch_size=6)
    assert_same(batch, torch.utils.data.default_collate(expected))


def test_the_samples_tell_other_code_from_the_same():
    class Edited(golden.Varied):
        def __getitem__(self, index):
            return {**super().__getitem__(index), **({"name": "new"} if index == 2 else {})}

    shutil.copytree("cache", "copy")
    assert_read_from_the_store(stoker.cached(golden.Varied(), "copy"), golden.rows())
    assert_read_from_the_store(stoker.pack(golden.Varied(), "pack"), golden.rows())
    with pytest.warns(stoker.StokerWarning, match="stale"):
        assert stoker.cached(Edited(), "cache")[2]["name"] == "new"
    with pytest.raises(stoker.StokerError, match="sample 2 differs"):
        stoker.pack(Edited(), "pack")


AFTER_A_MOVE = """
import golden_datasets as golden, stoker

assert stoker.cached.__module__ == "stoker._moved.caches.cached"
for name, dataset in [("wrapped", golden.wrapped("pack")), ("pickles", golden.Readings())]:
    for folder in (f"cache-of-{name}", f"new-{name}"):
        cache = stoker.cached(dataset, folder)
        assert cache._home.store.get(list(range(len(dataset))))
        assert repr(cache[3]) == repr(dataset[3])
for folder in ("pack-of-wrapped", "new-pack"):
    stoker.pack(golden.wrapped("pack"), folder)
"""


def test_stores_outlast_a_move_of_stokers_modules(tmp_path):
    whole(stoker.cached(golden.wrapped("pack"), "new-wrapped"))
    whole(stoker.cached(golden.Readings(), "new-pickles"))
    stoker.pack(golden.wrapped("pack"), "new-pack", num_workers=0)
    package = shutil.copytree(Path(stoker.__file__).parent, tmp_path / "stoker")
    (package / "_moved").mkdir()
    for part in ("caches", "packs", "fingerprint"):
        (package / "_datasets" / part).rename(package / "_moved" / part)
    for file in package.rglob("*.py"):  # Its imports follow, and the stored paths stay.
        text = file.read_text("utf-8")
        if (moved := re.sub(r"_datasets(?=\.(caches|packs|fingerprint))", "_moved", text)) != text:
            file.write_text(moved, "utf-8")
    search = os.pathsep.join([str(tmp_path), os.path.dirname(__file__)])
    command = [sys.executable, "-W", "error::UserWarning", "-c", AFTER_A_MOVE]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": search}, check=True)
