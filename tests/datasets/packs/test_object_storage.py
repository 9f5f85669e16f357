import errno
import os
import pickle
import sys
import threading
import time

import psutil
import pytest
import s3_server
import torch
from sample_kit import Logged, assert_same
from torch.utils.data import DataLoader

import stoker
from stoker._cli import main
from stoker._datasets.packs import draft, object_store, reading

pytest.importorskip("pyarrow")
s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
URL = f"s3://{s3_server.BUCKET}/my pack"
SOURCE = Logged(os.devnull, length=240, width=1000)
SHARDS = 12


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": s3_server.KEY,
            "AWS_SECRET_ACCESS_KEY": s3_server.SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": s3_server.HOST,
            "STOKER_CACHE_DIR": str(tmp_path_factory.mktemp("drafts")),
        }.items():
            patch.setenv(name, value)
        patch.setattr(draft, "SHARD_BYTES", 82_500)
        patch.setattr(reading, "_MOST_SAMPLES", 1)
        with s3_server.seaweedfs() as port:
            patch.setenv("AWS_ENDPOINT_URL", f"http://{s3_server.HOST}:{port}")
            assert len(stoker.pack(SOURCE, URL, num_workers=0)._manifest.shards) == SHARDS
            yield port


@pytest.fixture
def relay(port, tmp_path, monkeypatch):
    with s3_server.Relay(port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(object_store, "PAUSES", (0.01,) * 5)
        yield relay
        settle()
        relay.shutdown()


def settle():
    for thread in threading.enumerate():
        if thread.name == "stoker-fetch":
            thread.join(60)


def cached_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("stoker-shards-*/*.*"))


@pytest.mark.slow
def test_each_shard_is_downloaded_once_for_all_workers_and_runs(relay):
    packed = stoker.Packed(URL)
    assert not relay.downloads
    loader = DataLoader(packed, 16, shuffle=True, num_workers=2, persistent_workers=True)
    assert sorted(torch.cat([batch[2] for batch in loader]).tolist()) == list(range(240))
    assert_same(list(stoker.DataLoader(packed, 50, num_workers=1)), list(DataLoader(SOURCE, 50)))
    SOURCE.check(pickle.loads(pickle.dumps(stoker.Packed(URL + "/"))))
    assert list(relay.downloads.values()) == [1] * SHARDS


@pytest.mark.slow
def test_the_next_shards_are_fetched_ahead(relay):
    stoker.Packed(URL)[0]
    settle()
    assert sorted(relay.downloads) == [f"shard-0000{n}.arrow" for n in range(3)]


@pytest.mark.parametrize("order", ["in order", "by shard"])
@pytest.mark.slow
def test_a_pack_larger_than_the_cache_streams_through_it(relay, tmp_path, monkeypatch, order):
    monkeypatch.setenv("STOKER_CACHE_LIMIT", "550kB")
    packed, seen = stoker.Packed(URL), []
    sampler = packed.shard_sampler() if order == "by shard" else None
    for batch in stoker.DataLoader(packed, 4, sampler=sampler):
        seen += batch[2].tolist()
        settle()
        assert cached_bytes(tmp_path) <= 550_000
    assert sorted(seen) == list(range(240)) and (seen == sorted(seen)) == (sampler is None)
    assert list(relay.downloads.values()) == [1] * SHARDS


def test_a_full_shuffle_of_such_a_pack_is_right_and_names_the_remedy(relay, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_LIMIT", "1kB")  # not even one shard
    packed = stoker.Packed(URL)
    with pytest.warns(stoker.StokerWarning, match="shard_sampler"):
        for index in [0, 100, 50, 200] * 4:
            assert_same(packed[index], SOURCE.sample(index))


def test_failed_downloads_are_tried_again(relay, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    relay.faults += ["busy", "flip", "cut"]
    assert_same(stoker.Packed(URL)[239], SOURCE.sample(239))
    assert not relay.faults


@pytest.mark.slow
def test_a_shard_that_stays_corrupt_is_named_and_not_kept(relay, tmp_path):
    relay.faults += ["flip"] * 20
    with pytest.raises(stoker.StokerError, match=f"{URL}/shard-00011.arrow is corrupt"):
        stoker.Packed(URL)[239]
    assert cached_bytes(tmp_path) == 0


def test_a_damaged_or_abandoned_local_copy_is_replaced(relay, tmp_path):
    stoker.Packed(URL)[239]
    [copy] = tmp_path.glob("stoker-shards-*/*.arrow")
    copy.write_bytes(bytes(copy.stat().st_size))
    abandoned = copy.with_name(f"{'0' * 32}-5.part")
    abandoned.touch()
    assert_same(stoker.Packed(URL)[239], SOURCE.sample(239))
    assert not abandoned.exists()


def test_info_and_packing_again_work_on_a_url(relay, capsys):
    assert main(["info", URL]) == 0
    assert capsys.readouterr().out.count(" ok\n") == SHARDS
    assert len(stoker.pack(SOURCE, URL)) == 240


def test_a_missing_pack_and_a_wrong_key_fail_at_once(relay, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("tried again"))
    with pytest.raises(stoker.StokerError, match=r"other/manifest\.json does not exist"):
        stoker.Packed(f"s3://{s3_server.BUCKET}/other")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(stoker.StokerError, match=r"manifest\.json cannot be reached: Permission"):
        stoker.Packed(URL)


@pytest.fixture
def windows_rules(monkeypatch):
    """Windows refuses to remove a file that is mapped."""
    unlink = os.unlink

    def refusing(path, **options):
        if any(mapped.path == path for mapped in psutil.Process().memory_maps()):
            raise PermissionError(errno.EACCES, "The file is in use", path)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refusing)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mappings")
def test_shards_are_let_go_where_mapped_ones_cannot_be_removed(
    relay, tmp_path, monkeypatch, windows_rules
):
    monkeypatch.setenv("STOKER_CACHE_LIMIT", "350kB")
    packed = stoker.Packed(URL)
    for index in range(0, 240, 10):
        assert_same(packed[index], SOURCE.sample(index))
        settle()
        assert cached_bytes(tmp_path) <= 2 * 350_000
    assert list(relay.downloads.values()) == [1] * SHARDS
    del packed
    for copy in tmp_path.glob("stoker-shards-*/*.arrow"):
        copy.write_bytes(bytes(copy.stat().st_size))
    assert_same(stoker.Packed(URL)[239], SOURCE.sample(239))


def test_a_stopped_upload_resumes_and_no_other_object_is_replaced(port, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    url, client = f"s3://{s3_server.BUCKET}/taken", s3fs.S3FileSystem(skip_instance_cache=True)
    source = Logged(os.devnull, length=40, width=1000)
    for name in ("shard-00000.arrow", "shard-00001.arrow"):
        client.pipe(f"{url}/{name}", b"mine")
        with pytest.raises(stoker.StokerError, match=f"{name} exists"):
            stoker.pack(source, url, num_workers=0)
        assert client.cat(f"{url}/{name}") == b"mine"
        client.rm_file(f"{url}/{name}")
    source.check(stoker.pack(source, url, num_workers=0))
