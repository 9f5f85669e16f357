"""nibabel's and h5py's compressed arrays, by the fast inflater and through the cache."""

import gzip
import os
import random
import shutil
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from cache_kit import Cached
from speedups_kit import damaged, outcome, same_with_speedups

from stoker._speedups.runtime import paths

nibabel, h5py = pytest.importorskip("nibabel"), pytest.importorskip("h5py")
needs_cache = pytest.mark.skipif(sys.platform == "win32", reason="there is no cache on Windows")


def values(rng, shape, dtype):
    return np.random.default_rng(rng.getrandbits(32)).integers(0, 99, shape).astype(dtype)


def any_index(rng, shape):
    def one(length):
        ends = [rng.choice([None, rng.randint(-length - 2, length + 2)]) for _ in "ab"]
        rows = sorted(rng.sample(range(length), min(3, length)))
        odd = rng.choice([length, ..., None, True, 1.0, slice(None, None, -1), rows[::-1], rows])
        usual = [rng.randrange(-length, length), np.int64(0), slice(None), slice(*ends), rows]
        return rng.choice([*usual, *usual[:4], slice(*ends, rng.randint(1, 9)), odd])

    index = [one(length) for length in shape[: rng.randint(0, len(shape) + 1)]]
    if rng.random() < 0.2:
        index.insert(rng.randint(0, len(index)), ...)
    return index[0] if len(index) == 1 else tuple(index)


def any_scan(rng, folder):
    shape = [rng.randint(1, 24) for _ in range(rng.randint(2, 4))]
    header = nibabel.Nifti1Header(endianness=rng.choice("<>"))
    header.set_data_dtype(rng.choice(["u1", "i2", "f4", "c8"]))
    data = values(rng, shape, rng.choice(["u1", "f4"])) / rng.choice([1, 7])
    plain, kind = nibabel.Nifti1Image(data, np.eye(4), header).to_bytes(), rng.randrange(9)
    cut = rng.randrange(len(plain))
    packed = [
        gzip.compress(plain[:cut], 1) + gzip.compress(plain[cut:], 1),
        gzip.compress(plain[:cut], 1),
        gzip.compress(plain + b"more", 1) + rng.choice([b"", b"\0\0", b"rubbish"]),
        *[damaged(rng, gzip.compress(plain, 1, mtime=0))] * 2,
        *[gzip.compress(plain, rng.randrange(4))] * 4,
    ][kind]
    (path := folder / f"{rng.getrandbits(32)}.nii.gz").write_bytes(packed)
    index, dtype = any_index(rng, shape), rng.choice([np.float32, np.float64])
    return [
        lambda: nibabel.load(path).dataobj[index],
        lambda: nibabel.load(path).get_fdata(dtype=dtype),
        lambda: np.asanyarray(nibabel.load(path).dataobj),
    ]


def test_any_scan(tmp_path):
    taken = []
    for seed in range(60):
        for read in any_scan(random.Random(seed), tmp_path):
            taken += same_with_speedups(read, seed)
    assert taken.count("gzip volume") > 40 and "damaged or unusual gzip file" in taken


@needs_cache
@pytest.mark.parametrize("speedups", [False, True])
def test_any_scan_through_the_cache(tmp_path, speedups):
    cache = Cached(speedups=speedups)
    for seed in range(100, 130):
        reads = any_scan(random.Random(seed), tmp_path)
        cache.begin_epoch()
        for read in reads:
            cache.assert_as_library(read, seed)
    assert cache.counts().pixel_hits > 40


def peak_of(function):
    tracemalloc.start()
    try:
        same_with_speedups(function)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_scan_that_inflates_to_more_than_its_header_says(tmp_path):
    plain = nibabel.Nifti1Image(np.ones((9, 9, 9), "u1"), np.eye(4)).to_bytes()
    (path := tmp_path / "scan.nii.gz").write_bytes(gzip.compress(plain + bytes(40 << 20), 1))
    same_with_speedups(read := lambda: nibabel.load(path).get_fdata())
    assert peak_of(read) < 4 << 20


def any_table(rng, folder):
    shape = rng.choice([(9000,), (70, 300), (9, 40, 50)])
    chunks = tuple(rng.randint(length // 2 + 1, length) for length in shape)
    dtype = rng.choice(["f4", "f4", "f8", "i8", "u2", "f2", "i4", ">f4", "?", "c8"])
    options = {"compression": rng.choice(["gzip"] * 5 + ["lzf", None])}
    options |= {"shuffle": rng.random() < 0.5, "fletcher32": rng.random() < 0.1}
    with h5py.File(path := folder / f"{rng.getrandbits(32)}.h5", "w") as file:
        table = file.create_dataset(
            "table", shape, dtype, chunks=chunks, fillvalue=np.ones((), dtype), **options
        )
        rows = chunks[0] if rng.random() < 0.15 else shape[0]
        table[:rows] = values(rng, (rows, *shape[1:]), dtype)
        if options["compression"] == "gzip" and rng.random() < 0.3:
            corner = (0,) * len(shape)
            table.id.write_direct_chunk(corner, damaged(rng, table.id.read_direct_chunk(corner)[1]))
    indices, room = [any_index(rng, shape) for _ in range(6)], rng.choice([0, 70_000, None])

    def read():
        with h5py.File(path, rdcc_nbytes=room) as file:
            table, results = file["table"], []
            for index in indices:
                try:
                    results += [found := table[index], found.dtype.byteorder]
                except Exception as error:
                    results.append(repr(error))
        return results

    return read


def test_any_table(tmp_path):
    taken = [same_with_speedups(any_table(random.Random(n), tmp_path), n) for n in range(80)]
    assert taken.count({"HDF5 chunk"}) > 15


@needs_cache
@pytest.mark.parametrize("speedups", [False, True])
def test_any_table_through_the_cache(tmp_path, speedups):
    cache = Cached(speedups=speedups)
    for seed in range(100, 140):
        read = any_table(random.Random(seed), tmp_path)
        cache.begin_epoch()
        cache.assert_as_library(read, seed)
        cache.assert_as_library(read, seed)
    assert cache.counts().pixel_hits > 40


def write_table(path, value, **options):
    with h5py.File(path, "w") as file:
        data = np.full((8, 4096), value, "f4")
        file.create_dataset("table", data=data, chunks=(2, 4096), compression="gzip", **options)
    return path


def row(path, mode="r"):
    with h5py.File(path, mode) as file:
        return file["table"][3]


def test_a_chunk_that_inflates_to_more_than_its_size(tmp_path):
    with h5py.File(path := write_table(tmp_path / "file.h5", 1), "r+") as file:
        file["table"].id.write_direct_chunk((2, 0), zlib.compress(bytes(40 << 20), 1))
    same_with_speedups(lambda: row(path))
    assert peak_of(lambda: row(path)) < 4 << 20


def test_a_closed_table_raises(tmp_path):
    path = write_table(tmp_path / "file.h5", 1)

    def late():
        with h5py.File(path, rdcc_nbytes=40_000) as file:
            (table := file["table"])[0]
        return table[0]

    assert same_with_speedups(late) == {"HDF5 chunk"}
    assert outcome(late, True)[0][0][0] == "raised"


@needs_cache
def test_a_table_that_changes(tmp_path):
    path, other = write_table(tmp_path / "file.h5", 1), write_table(tmp_path / "other.h5", 3)
    cache = Cached()
    assert [cache.load(row, path)[0] for _ in range(3)] == [1] * 3 and cache.counts().pixel_hits
    with h5py.File(path, "r+") as file:
        file["table"][3] = 2
        assert cache.load(row, path, "r+")[0] == cache.load(row, path)[0] == 2
    assert [cache.load(row, path)[0] for _ in range(3)] == [2] * 3
    with h5py.File(path) as held:
        assert cache.load(lambda: held["table"][3])[0] == 2
        os.replace(shutil.copy(other, tmp_path / "copy"), path)
        for _ in range(3):
            assert (cache.load(row, path)[0], cache.load(lambda: held["table"][3])[0]) == (3, 2)


def test_a_table_that_another_process_resizes(tmp_path):
    path = write_table(tmp_path / "file.h5", 1)
    with h5py.File(other := shutil.copy(path, tmp_path / "other.h5"), "r+") as file:
        file["table"].resize(6, axis=0)
    versions = path.read_bytes(), other.read_bytes()

    def read():
        path.write_bytes(versions[0])
        with h5py.File(path, locking=False) as file:
            before = (table := file["table"])[:]
            path.write_bytes(versions[1])
            table.refresh()
            return before.shape, table[:-2].shape

    assert read() == ((8, 4096), (4, 4096))
    assert same_with_speedups(read) == {"HDF5 chunk"}


def test_a_scan_that_is_replaced_during_its_check(tmp_path, monkeypatch):
    path, other = tmp_path / "a.nii.gz", tmp_path / "b.nii.gz"
    for value, name in enumerate((path, other)):
        nibabel.save(nibabel.Nifti1Image(np.full((9, 9), value, "u1"), None), name)
    same_with_speedups(read := lambda: nibabel.load(path).get_fdata())
    module = sys.modules["stoker._speedups.libraries.nibabel"]

    def inflate(*given, right=module._inflate):
        return right(*given), os.replace(other, path)

    monkeypatch.setattr(module, "_inflate", lambda *given: inflate(*given)[0])
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1)
    assert outcome(read, True)[0] == outcome(read, False)[0]
    assert "gzip volume" not in paths.switched_off


@pytest.mark.parametrize("name", ["gzip volume", "HDF5 chunk"])
def test_a_wrong_inflater_is_switched_off(tmp_path, monkeypatch, name):
    nibabel.save(nibabel.Nifti1Image(np.ones((9, 9), "u1"), None), scan := tmp_path / "a.nii.gz")
    table = write_table(tmp_path / "file.h5", 1)
    read = (lambda: row(table)) if "HDF5" in name else lambda: nibabel.load(scan).get_fdata()
    assert same_with_speedups(read) == {name}
    module = sys.modules[f"stoker._speedups.libraries.{'h5py' if 'HDF5' in name else 'nibabel'}"]
    owner = getattr(module, "_Chunks", module)
    monkeypatch.setattr(owner, "_inflate", lambda *given, right=owner._inflate: right(*given) * 2)
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1)
    assert outcome(read, True)[0] == outcome(read, False)[0]
    assert name in paths.switched_off


@needs_cache
def test_a_scan_of_many_blocks(tmp_path):
    image = nibabel.Nifti1Image(values(random.Random(0), (90, 80, 70), "i2"), np.eye(4))
    nibabel.save(image, path := tmp_path / "scan.nii.gz")
    cache = Cached()
    cache.assert_as_library(lambda: nibabel.load(path).get_fdata(dtype=np.float32))
    cache.assert_as_library(lambda: nibabel.load(path).dataobj[5:60, 9:70:2, 3:66])
    assert cache.counts().pixel_hits == 3
