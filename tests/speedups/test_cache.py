"""`DataLoader(cache=)`: the same batches, without the drive."""

import contextlib
import os
import pathlib
import random
import signal
import sys

import numpy as np
import pytest
import torch
from loader_kit import Calls, assert_same, everywhere
from PIL import Image
from speedups_data import assert_as_stock, image_folder
from speedups_kit import picture, write_folder
from stream_kit import on_ranks

import stoker
from stoker._file_cache.hash_table import HashTable, write_header
from stoker._system.files import UnnamedFile

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no cache on Windows")


def text(path):
    with open(path) as file:
        return file.read()


def opencv(path):
    return pytest.importorskip("cv2").imread(path)


def sound(path):
    return pytest.importorskip("soundfile").read(path)[0]


def write_picture(path, rng):
    picture(random.Random(rng.random()), 40, 30).save(path)


def tensor(path):
    return pytest.importorskip("torchvision.io").read_image(path)


def write_tiff(path, rng):
    picture(random.Random(rng.random()), 40, 30).save(path, compression="tiff_lzw")


def write_sound(path, rng):
    pytest.importorskip("soundfile").write(path, rng.random(500) - 0.5, 8000)


def write_text(path, rng):
    pathlib.Path(path).write_bytes(f"{rng.random()}\r\nend".encode())


KINDS = {
    "open": ("txt", write_text, text),
    "pathlib": ("txt", write_text, lambda path: pathlib.Path(path).read_bytes()),
    "np.load": ("npy", lambda path, rng: np.save(path, rng.random(9000)), np.load),
    "npz": ("npz", lambda path, rng: np.savez(path, a=rng.random(9)), lambda p: np.load(p)["a"]),
    "torch.load": (
        "pt",
        lambda path, rng: torch.save(torch.tensor(rng.random(9)), path),
        torch.load,
    ),
    "jpeg": ("jpg", write_picture, lambda path: np.array(Image.open(path).convert("RGB"))),
    "png": ("png", write_picture, lambda path: np.array(Image.open(path))),
    "webp": ("webp", write_picture, lambda path: np.array(Image.open(path))),
    "tiff": ("tiff", write_tiff, lambda path: np.array(Image.open(path))),
    "torchvision": ("jpg", write_picture, tensor),
    "opencv": ("jpg", write_picture, opencv),
    "soundfile": ("flac", write_sound, sound),
}


def files(folder, kind, count=8):
    suffix, write, read = KINDS[kind]
    (folder := folder / "data").mkdir()
    for number in range(count):
        write(f"{folder}/{number}.{suffix}", np.random.default_rng(number))
    return Calls(lambda index: read(f"{folder}/{index}.{suffix}"), count)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"num_workers": 0, "speedups": False}, {"threads": 3}])
@pytest.mark.many_cases
def test_a_second_epoch_opens_no_file(load, tmp_path, kind, options):
    inotify = pytest.importorskip("inotify_simple")
    dataset = files(tmp_path, kind)
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    loader = load(dataset, cache="auto", **options)
    assert_same(list(loader), expected)
    with inotify.INotify() as observer:
        observer.add_watch(tmp_path / "data", inotify.flags.OPEN)
        assert_same(list(loader), expected)
        assert observer.read(timeout=0) == []
    cache = loader.stats().cache
    assert (cache.hits, cache.misses, cache.bytes > 0) == (8, 8, True)


@everywhere
@pytest.mark.many_cases
def test_augmentations_stay_random_and_the_same(load, tmp_path):
    write_folder(tmp_path, 16)
    loader = load(image_folder(tmp_path), cache="auto")
    assert_as_stock(loader, 3)
    assert loader.stats().cache.pixel_hits == 32


def test_a_full_cache_keeps_what_it_has(load, tmp_path):
    loader = load(files(tmp_path, "np.load", 40), cache=20 * 72_300, shuffle=True)
    list(loader), list(loader), list(loader)
    assert loader.stats().cache.hits == 40
    assert loader.stats().cache.bytes <= 20 * 72_300


def test_a_later_run_checks_each_file(load, tmp_path):
    dataset, path = files(tmp_path, "open"), tmp_path / "cache"
    list(load(dataset, cache_path=path))
    (tmp_path / "data/3.txt").write_text("changed")
    loader = load(dataset, cache_path=path)
    assert_same(list(loader), list(torch.utils.data.DataLoader(dataset, 4)))
    assert (loader.stats().cache.hits, loader.stats().cache.misses) == (7, 1)


@pytest.mark.parametrize("name", [".", "files.stoker-cache"])
def test_a_cache_that_others_can_write_is_not_used(load, tmp_path, name):
    dataset, path = files(tmp_path, "open"), tmp_path / "cache"
    expected = list(load(dataset, cache_path=path))
    (path / name).chmod(0o777)
    with pytest.warns(stoker.StokerWarning, match="without its cache.*every user can write"):
        loader = load(dataset, cache_path=path)
        assert list(loader) == expected
    assert not (loader.stats().cache and loader.stats().cache.hits)


def test_a_file_that_loading_writes_is_read_anew(load, tmp_path):
    (path := tmp_path / "count").write_text("0")

    def count(_):
        path.write_text(str(value := int(text(path)) + 1))
        return value

    loader = load(Calls(count, 4), cache="auto", num_workers=1)
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("seed", range(6))
def test_damage_costs_only_reads(load, reports, tmp_path, seed):
    dataset, rng = files(tmp_path, ["np.load", "jpeg"][seed % 2]), np.random.default_rng(seed)
    expected = list(load(dataset, cache_path=tmp_path / "cache", num_workers=0))
    for file in (tmp_path / "cache").iterdir():
        if data := bytearray(file.read_bytes()):
            for at in rng.choice(np.flatnonzero(np.frombuffer(data, np.uint8)), 2):
                data[at] ^= 1 << rng.integers(8)
            file.write_bytes(data[: len(data) - 5000 * (seed > 3)])
    loader = load(dataset, cache_path=tmp_path / "cache", num_workers=0)
    assert_same([list(loader), list(loader)], [expected, expected])


def test_a_full_disk_costs_only_reads(load, tmp_path):
    resource = pytest.importorskip("resource")

    def fill_disk(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (400_000, 400_000)
        )  # Room for one entry in each table.

    dataset = files(tmp_path, "np.load", 12)
    loader = load(dataset, cache_path=tmp_path / "cache", worker_init_fn=fill_disk)
    assert_same([list(loader), list(loader)], [list(torch.utils.data.DataLoader(dataset, 4))] * 2)
    assert 0 < loader.stats().cache.hits <= 8


def test_killed_writers_leave_only_whole_entries():
    write_header(file := UnnamedFile.in_memory())
    table, keys = HashTable(file, on_disk=True), [os.urandom(16) for _ in range(3000)]
    for run in range(8):
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            for key in keys[run::8]:
                table.add(key, b"", key * 2000)
            os._exit(0)
        os.waitpid(child, 0)
    found = {key: entry for key in keys if (entry := table.find(key))}
    assert found
    assert all(table.read(entry, 0, entry.size) == key * 2000 for key, entry in found.items())


def test_killed_workers_change_no_batch(load, reports, tmp_path):
    source = files(tmp_path, "jpeg", 24)

    def sample(index):
        image = source[index]
        with contextlib.suppress(FileExistsError):
            if index % 8 == 5 and torch.utils.data.get_worker_info():
                os.mkdir(tmp_path / f"killed at {index}")
                os.kill(os.getpid(), signal.SIGKILL)
        return image

    loader = load(Calls(sample, 24), cache="auto", stateless=True)
    assert_same([list(loader), list(loader)], [list(torch.utils.data.DataLoader(source, 4))] * 2)
    assert loader.stats().cache.pixel_hits >= 24


def test_large_files_and_maps_pass_through(load, tmp_path):
    np.save(large := tmp_path / "large.npy", np.arange(3_000_000))
    loader = load(
        Calls(lambda i: np.load(large, mmap_mode="r")[i] + np.load(large)[i], 4), cache="auto"
    )
    assert [batch.tolist() for batch in loader] == [[0, 2, 4, 6]]
    assert loader.stats().cache.bytes == 0


@pytest.mark.skipif(sys.platform != "linux", reason="ranks meet through /proc")
def test_the_ranks_of_a_host_share_one_copy(tmp_path):
    dataset = files(tmp_path, "open")

    def job(rank, said):
        loader = stoker.DataLoader(dataset, 4, cache="auto")
        for turn in range(2):
            if turn == rank:
                list(loader)
            torch.distributed.barrier()
        return loader.stats().cache.hits

    assert on_ranks(2, job) == [0, 8]


@pytest.mark.parametrize("options", [{"cache": "lots"}, {"cache": True}, {"cache_path": "s3://b"}])
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match="cache"):
        stoker.DataLoader(range(4), **options)


def test_cached_forwards_attributes(tmp_path):
    write_folder(tmp_path, 4)
    with pytest.warns(stoker.StokerWarning, match="cache="):
        dataset = stoker.cached(
            folder := pytest.importorskip("torchvision").datasets.ImageFolder(
                tmp_path, lambda image: torch.rand(1)
            )
        )
    assert dataset.classes == folder.classes
