"""The packs, caches and pickled datasets that commit 833a11e wrote open whole."""

import lzma
import os
import pickle
import shutil
import sys
from pathlib import Path

import golden_datasets as golden
import golden_files as files
import pytest
from sample_kit import assert_same

import stoker

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="the stored paths are in /proc")


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    stored = Path(__file__).with_name("stores_833a11e")
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stores"))
    for path in Path().rglob("*"):  # As that commit left them under the usual umask.
        path.chmod(0o755 if path.is_dir() else 0o644)
    files.write_texts("old")


def reads():
    return golden.Varied.reads + files.Labelled.reads


def assert_read_from_the_store(dataset, expected):
    before = reads()
    assert_same([dataset[index] for index in range(len(dataset))], expected)
    assert reads() == before


def test_packs():
    assert_read_from_the_store(stoker.Packed("pack"), golden.rows())
    assert_read_from_the_store(stoker.pack(golden.Varied(), "pack"), golden.rows())
    assert_read_from_the_store(stoker.pack(files.Labelled(), "pack-of-files"), files.texts("old"))


def test_an_unfinished_pack_resumes():
    before = reads()
    packed = stoker.pack(files.Labelled(), "unfinished", num_workers=0)
    assert reads() - before < files.LENGTH
    assert_read_from_the_store(packed, files.texts("old"))
    assert not os.path.exists("unfinished.partial")


def test_caches():
    for _ in range(2):  # The first call may bring a store up to date.
        assert_read_from_the_store(stoker.cached(golden.Varied(), "cache"), golden.rows())
        dataset = stoker.cached(files.Labelled(), "cache-of-files")
        assert_read_from_the_store(dataset, files.texts("old"))


@needs_proc
@pytest.mark.parametrize("name", ["packed", "cached"])
def test_a_pickled_dataset_finds_its_store(name):
    assert_read_from_the_store(pickle.loads(Path(f"{name}.pickle").read_bytes()), golden.rows())


@needs_proc
def test_a_file_cache_serves_every_file():
    os.mkdir("file-cache", 0o755)
    table = Path("file-cache/files.stoker-cache")
    table.write_bytes(lzma.decompress(Path("files.stoker-cache.xz").read_bytes()))
    table.chmod(0o600)
    files.write_texts("old")
    loader = stoker.DataLoader(files.Labelled(files.TEXTS), None, cache_path="file-cache")
    assert list(map(tuple, loader)) == files.texts("old")
    assert (loader.stats().cache.hits, loader.stats().cache.misses) == (files.LENGTH, 0)


@pytest.mark.parametrize("change", ["label", "file"])
def test_stores_notice_what_changes_after_their_first_opening(change):
    stoker.cached(files.Labelled(), "cache-of-files")
    stoker.pack(files.Labelled(), "pack-of-files")
    dataset = files.Labelled()
    if change == "label":
        dataset.labels[5] = 9
    else:
        Path("texts/5.txt").write_text("corrected")
    with pytest.warns(stoker.StokerWarning, match=r"stale.*(labels|5\.txt) has changed"):
        assert stoker.cached(dataset, "cache-of-files")[5] == dataset[5]
    with pytest.raises(stoker.StokerError, match="sample 5 differs"):
        stoker.pack(dataset, "pack-of-files", num_workers=0)
