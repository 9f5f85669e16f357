"""What the cache keeps, and how it takes room back."""

import io
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_kit import Cached
from PIL import Image
from speedups_kit import encoded, facts, picture
from xxhash import xxh3_128_digest

from stoker._file_cache import hash_table, migration
from stoker._file_cache.hash_table import HashTable, write_header
from stoker._file_cache.sources import Source
from stoker._speedups.libraries.pillow import cached
from stoker._speedups.runtime import scope
from stoker._system.files import UnnamedFile

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no cache on Windows")


def write_files(folder, count, size, suffix=""):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}{suffix}" for number in range(count)]
    for path in paths:
        path.write_bytes(os.urandom(size))
    return paths


def epoch(cache, paths, read=Path.read_bytes):
    cache.begin_epoch()
    for path in random.sample(paths, len(paths)):
        assert cache.load(read, path) == path.read_bytes()
    return cache.counts()


@pytest.mark.parametrize("is_moved", [False, True])
def test_later_runs_take_back_the_room_of_outdated_files(tmp_path, is_moved):
    for run in range(3):
        for path in tmp_path.glob("data*/*"):
            path.unlink()
        paths = write_files(tmp_path / f"data{run * is_moved}", 100, 10_000)
        cache = Cached(1_500_000, tmp_path / "cache")
        assert (epoch(cache, paths).hits, epoch(cache, paths).hits) == (0, 100)


def test_rewritten_files_and_their_results_give_their_room_back(tmp_path):
    def decode(path):
        return scope.cache().result(scope.cache().source(path), "key", path.read_bytes)

    cache, sizes = Cached(), []
    for _ in range(4):
        sizes.append(epoch(cache, write_files(tmp_path, 50, 2000), decode).bytes)
    assert 200_000 < sizes[0] == sizes[-1]


def test_half_the_room_gives_nearly_half_the_hits(tmp_path):
    paths, cache = write_files(tmp_path, 400, 1000), Cached(200_000, length=400)
    assert [epoch(cache, paths).hits for _ in range(3)] == [0, 185, 185]


@pytest.mark.parametrize("length", [None, 200])
def test_room_goes_to_what_saves_most_time(tmp_path, monkeypatch, length):
    monkeypatch.setattr("stoker._file_cache.client.kind_of", lambda suffix, drive: len(suffix))
    cheap, costly = (write_files(tmp_path, 100, 9, suffix) for suffix in (".raw", ".xz"))
    cache = Cached(1_050_000, length=length)

    def decode(client, path):
        if client.find(source := client.source(path), "key") is None:
            client.keep(source, "key", bytes(10_000), 1e-2 if path in costly else 1e-4)

    for _ in range(2):
        cache.begin_epoch()
        for path in itertools.chain(*zip(costly, cheap, strict=True)) if length else cheap + costly:
            cache.client(lambda client, path=path: decode(client, path))
    kept = [cache.client(lambda c, path=path: c.find(c.source(path), "key")) for path in costly]
    assert sum(map(bool, kept)) >= 95


def by_pillow(image):
    image.save(buffer := io.BytesIO(), "JPEG")
    return Image.open(buffer).convert("RGB").size


def by_opencv(image):
    cv2 = pytest.importorskip("cv2")
    return cv2.imdecode(cv2.imencode(".jpg", np.array(image))[1], 1)


def by_temporary_file(image):
    with tempfile.TemporaryDirectory() as folder:
        image.save(f"{folder}/image.png")
        return [np.array(Image.open(f"{folder}/image.png")) for _ in range(2)]


@pytest.mark.parametrize("compress", [by_pillow, by_opencv, by_temporary_file])
def test_what_an_augmentation_encodes_is_not_kept(compress):
    pytest.importorskip("cv2")
    cache, rng = Cached(), random.Random(0)
    cache.load(time.sleep, 0.02)  # The clock of file times is coarse.
    for _ in range(8):
        cache.load(compress, picture(rng, 32, 32))
    assert cache.counts().bytes == 0


def test_bytes_that_only_later_epochs_bring_are_kept_once_they_come_again():
    cache, rng = Cached(length=1), random.Random(0)
    sizes, images = [], [encoded(picture(rng, 32, 32)) for _ in range(3)]
    for data in (*images, images[2]):
        cache.load(lambda data=data: np.array(Image.open(io.BytesIO(data))))
        sizes.append(cache.counts().bytes)
        cache.begin_epoch()
    assert 0 < sizes[0] == sizes[1] == sizes[2] < sizes[3]


@pytest.mark.parametrize("on_disk", [False, True])
def test_results_keep_their_layout(tmp_path, on_disk):
    cube, cache = (
        np.arange(24_000).reshape(20, 30, 40),
        Cached(folder=tmp_path if on_disk else None),
    )
    values = [b"", b"abc", cube, cube.T, cube.astype(">f4"), np.array(1j), np.zeros((0, 3))]
    values += [torch.tensor(cube).permute(2, 0, 1), torch.ones(3, dtype=torch.bfloat16)]

    def check(client):
        source = client.source(b"source")
        for key, value in enumerate(values):
            assert client.keep(source, key, value, 1.0, {"key": key})
            kept = client.find(source, key)
            assert (facts(kept.value())[:4], kept.meta) == (facts(value)[:4], {"key": key})
            assert facts(kept.value())[-1] == facts(value)[-1]
        assert np.array_equal(client.find(source, 3).rows(5, 9, axis=2), cube.T[:, :, 5:9])
        assert not client.keep(source, "list", [1], 1.0)

    cache.client(check)


def test_pixels_that_vanish_under_a_deferred_image_are_decoded(tmp_path):
    picture(random.Random(0), 64, 48).save(path := tmp_path / "image.jpg")
    cache = Cached()
    cache.begin_epoch()

    def crop(lose):
        image = Image.open(path).crop((5, 9, 40, 30))
        for table in cache.cache.entries if lose else ():
            list(map(table.discard, table.entries()))
        return image.tobytes()

    assert (
        cache.load(crop, False) == cache.load(crop, False) == cache.load(crop, True) == crop(False)
    )
    assert cache.counts().pixel_hits


@pytest.mark.parametrize("on_disk", [False, True])
def test_readers_and_kills_during_compaction(on_disk):
    write_header(file := UnnamedFile.in_memory())
    table, keys = HashTable(file, on_disk), [os.urandom(16) for _ in range(60)]
    for _ in range(5):
        if not (child := os.fork()):
            while True:
                for key in random.sample(keys, 20):
                    table.discard(entry) if (entry := table.find(key)) else None
                    table.add(key, b"", key * (key[0] * 20 + 1))
                table.compact()
        found = []
        try:
            while len(found) < 1000:
                if (entry := table.find(key := random.choice(keys))) and (
                    data := table.read(entry)
                ):
                    found.append(data == key * (key[0] * 20 + 1))
        finally:
            os.kill(child, signal.SIGKILL), os.waitpid(child, 0)
        assert all(found)
    for entry in list(table.entries()):
        table.discard(entry)
    table.compact()
    assert table.used() == 0


def of_version_1(folder):
    (path := folder / "files.stoker-cache").touch(0o600)
    file = UnnamedFile(os.open(path, os.O_RDWR))
    file.open().write_at(
        0, hash_table._HEADER.pack(b"STOKERFC", 1, b"").ljust(4096 + (8 << 18), b"\0")
    )
    return HashTable(file, True, version=1)


@pytest.mark.parametrize("data", [b"old", b"new"])
def test_a_file_in_a_cache_of_version_1_is_used_if_it_is_the_same(tmp_path, data):
    (path := tmp_path / "file").write_bytes(data)
    label = migration._FILE.pack(xxh3_128_digest(b"old"), path.stat().st_mtime_ns)
    of_version_1(tmp_path).add(xxh3_128_digest(bytes(path)), label, b"old")
    cache = Cached(folder=tmp_path)
    assert (cache.load(path.read_bytes), cache.counts().hits) == (data, data == b"old")


def test_the_pixels_in_a_cache_of_version_1_are_used(tmp_path):
    cv2 = pytest.importorskip("cv2")
    data = encoded(picture(random.Random(0), 8, 4), "PNG")
    source = Source(xxh3_128_digest(data), 0)
    older, marked = of_version_1(tmp_path), bytes(range(96))
    key = source.key(("imdecode", 1, (cv2.__version__, cv2.__file__)))
    older.add(key, migration._ARRAY.pack(b"|u1", 4, 8, 3), marked)
    older.add(source.key(cached._key_of(Image.open(io.BytesIO(data)), "Pillow")), b"", marked)
    cache = Cached(folder=tmp_path, speedups=False)
    assert cache.load(lambda: cv2.imdecode(np.frombuffer(data, np.uint8), 1)).tobytes() == marked
    assert cache.load(lambda: Image.open(io.BytesIO(data)).tobytes()) == marked
