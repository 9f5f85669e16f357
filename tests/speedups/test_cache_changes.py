"""The cache never gives what a file held before it changed."""

import concurrent.futures
import contextlib
import io
import itertools
import mmap
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cache_kit import Cached
from loader_kit import Calls, everywhere
from PIL import Image
from stream_kit import on_ranks

import stoker
from stoker._file_cache import cached_file, guards, reports, sources, versions
from stoker._speedups.runtime import paths as checks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel's reports are inotify")


def read(path):
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        return type(error)


def write(path, data):
    """Leaves the size and the time as they were, if the new bytes are as many."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    os.utime(path, (1e9, 1e9))


def replace(path, data):
    write(f"{path}.new", data)
    os.replace(f"{path}.new", path)


def relink(link, target):
    os.symlink(target, "link.new")
    os.replace("link.new", link)


def through_new_hard_link():
    os.link("a/b/file", "other/hard")
    write("other/hard", b"new")


def through_closed_map():
    with open("a/b/file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"new"


CHANGES = {
    "write": lambda: write("a/b/file", b"new"),
    "subprocess": lambda: subprocess.run(["cp", "-p", "other/b/file", "a/b/file"], check=True),
    "replace": lambda: replace("a/b/file", b"new"),
    "remove": lambda: os.remove("a/b/file"),
    "truncate": lambda: os.truncate("a/b/file", 1),
    "swap folder": lambda: (os.rename("a/b", "a/c"), os.rename("other/b", "a/b")),
    "swap ancestor": lambda: (os.rename("a", "c"), os.rename("other", "a")),
    "remake folder": lambda: (shutil.rmtree("a"), write("a/b/file", b"new")),
    "relink folder": lambda: relink("folder-link", "other"),
    "relink file": lambda: relink("file-link", "other/b/file"),
    "hard link": through_new_hard_link,
    "map": through_closed_map,
}
SPELLINGS = [
    "a/b/file",
    "./a//b/../b/file",
    "folder-link/b/file",
    "file-link",
    "deep-link/../b/file",
]


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a/b/file", b"old"), write("other/b/file", b"new")
    os.symlink("a", "folder-link"), os.symlink("folder-link/b/file", "file-link")
    os.symlink(tmp_path / "a/b", "deep-link")


@pytest.fixture(params=["files", "folders", "no watches", "no instance"])
def watching(request, monkeypatch):
    """What the kernel has to spare."""
    if request.param == "folders":
        monkeypatch.setattr(guards, "_MOST_FILE_WATCHES", 0)
    elif request.param == "no watches":
        monkeypatch.setattr(guards, "_most_watches", lambda: 4)
    elif request.param == "no instance":
        monkeypatch.setattr(reports, "INotify", lambda **_: os.close(-1))
    return request.param


def filled(*paths, **options):
    cache = Cached(**options)
    for _ in range(3):  # A file that is written just as an epoch begins takes two reads.
        cache.counts()
        for path in paths:
            cache.load(read, path)
    assert cache.counts().hits == len(paths)
    return cache


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_seen_before_the_next_read(watching, change):
    cache = filled(*SPELLINGS)
    CHANGES[change]()
    if (watching, change) == ("folders", "hard link"):
        cache.begin_epoch()  # Only a watch on the file itself shows a name in another folder.
    expected = list(map(read, SPELLINGS))
    assert set(expected) != {b"old"}
    for _ in range(3):
        assert [cache.load(read, path) for path in SPELLINGS] == expected


def test_a_file_that_had_two_names_from_the_start(watching):
    os.link("a/b/file", "other/hard")
    cache = filled("a/b/file")
    write("other/hard", b"new")
    assert cache.load(read, "a/b/file") == b"new"


@pytest.mark.parametrize("is_cached_first", [False, True])
def test_a_map_that_stays_open(is_cached_first):
    np.save("labels.npy", np.zeros(4))
    cache = filled("labels.npy") if is_cached_first else Cached()
    labels = np.load("labels.npy", mmap_mode="r+")
    for value in range(4):
        labels[:] = value
        assert [cache.load(np.load, "labels.npy")[0] for _ in range(3)] == [value] * 3


def test_a_writer_that_is_still_at_work():
    cache = Cached()
    with open("log", "wb", buffering=0) as file:
        for count in range(1, 4):
            file.write(b"x")
            assert [cache.load(read, "log") for _ in range(3)] == [b"x" * count] * 3
    assert cache.counts().bytes == 0


def test_another_reader_costs_no_hit():
    cache = filled("a/b/file")
    assert read("a/b/file") == cache.load(read, "a/b/file") == b"old"
    assert cache.counts().hits == 1


def test_a_change_that_the_full_queue_drops():
    cache = filled("a/b/file", "other/b/file")
    if (most := int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())) > 1 << 17:
        pytest.skip("the queue is too long to fill")
    write("0", b""), write("1", b"")
    for number in range(most + 1):
        os.utime(str(number % 2))
    write("a/b/file", b"new")
    assert (cache.load(read, "a/b/file"), cache.load(read, "other/b/file")) == (b"new", b"new")
    assert cache.counts().hits == 1


def test_a_change_whose_report_a_killed_worker_took():
    cache = filled("a/b/file")
    write("a/b/file", b"new")
    if not (child := os.fork()):
        reports.slot_of = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.load(read, "a/b/file")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert cache.load(read, "a/b/file") == b"new"


def test_a_change_whose_report_another_worker_takes_meanwhile(monkeypatch):
    cache = filled("a/b/file")
    source = cache.client(lambda client: client.source("a/b/file"))
    assert source.is_current() and source.is_current()
    write("a/b/file", b"new")

    def look(*arguments, ioctl=reports.ioctl):
        cache.cache.versions.guards.reports.note()
        return ioctl(*arguments)

    monkeypatch.setattr(reports, "ioctl", look)
    assert not source.is_current()


@pytest.mark.parametrize("watching", ["files", "folders"], indirect=True)
def test_a_map_that_leaves_the_times_as_they_were(monkeypatch, watching):
    """tmpfs does, if a page is read before it is written."""
    monkeypatch.setattr(sources.Stamp, "of", lambda s: sources.Stamp(s.st_size, 1, 1, s.st_ino))
    cache = filled("a/b/file")
    through_closed_map()
    assert cache.load(read, "a/b/file") == b"new"


def test_an_epoch_begins_after_the_main_thread_has_ended(monkeypatch):
    cache = filled("a/b/file", "other/b/file")
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    monkeypatch.setattr(versions, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    cache.begin_epoch()
    assert (cache.load(read, "a/b/file"), cache.counts().hits) == (b"old", 1)


@pytest.mark.parametrize("is_by_descriptor", [False, True])
def test_an_open_file_whose_inode_a_new_file_takes(monkeypatch, is_by_descriptor):
    cache = filled("a/b/file")

    def remake_and_read():
        with open("a/b/file", "rb", 0) as file:
            os.remove("a/b/file"), write("a/b/file", b"newer")
            inode = os.stat("a/b/file").st_ino  # On ext4, it is the same without our help.
            file.source.stamp = file.source.stamp._replace(inode=inode)
            return os.read(file.fileno(), 9) if is_by_descriptor else file.read()

    assert cache.load(remake_and_read) == b"old"


def test_an_open_file_that_is_replaced_just_as_its_descriptor_is_made(monkeypatch):
    cache = filled("a/b/file")

    def open_late(name):
        replace("a/b/file", b"newer")
        return io.FileIO(name)

    def read_descriptor():
        with open("a/b/file", "rb") as file:
            return os.read(file.fileno(), 9)

    monkeypatch.setattr(cached_file, "io", SimpleNamespace(FileIO=open_late))
    assert cache.load(read_descriptor) == b"old"


def test_an_array_that_is_replaced_during_its_check(monkeypatch):
    np.save("array.npy", np.zeros(3)), np.save("next.npy", np.ones(3))
    cache = Cached()
    cache.load(np.load, "array.npy")
    module = sys.modules["stoker._speedups.libraries.numpy"]

    def read_and_replace(file, right=module._read):
        return right(file), os.replace("next.npy", "array.npy")

    monkeypatch.setattr(module, "_read", lambda file: read_and_replace(file)[0])
    monkeypatch.setattr(checks, "CHECKED_EVERY", 1)
    assert not cache.load(np.load, "array.npy").any() and "np.load" not in checks.switched_off


def test_an_epochs_start_finds_what_another_host_wrote():
    paths = [f"many/{number}" for number in range(300)]
    for path in paths:
        write(path, b"old")
    cache = filled(*paths)
    time.sleep(0.02)  # The clock of file times is coarse.
    for path in paths[::3]:
        write(path, b"new")
    cache.cache.versions.guards.reports._inotify.read(timeout=0)  # The kernel would tell of none.
    cache.begin_epoch()
    assert [cache.load(read, path) for path in paths] == list(map(read, paths))
    assert cache.counts().hits == 200


@pytest.mark.parametrize("change", ["write", "replace", "swap folder"])
def test_a_later_run_sees_another_file_of_the_same_size_and_time(change):
    filled("a/b/file", folder="cache")
    CHANGES[change]()
    assert Cached(folder="cache").load(read, "a/b/file") == b"new"


def test_a_later_run_keeps_what_a_faithful_copy_holds():
    filled("a/b/file", folder="cache")
    replace("a/b/file", b"old")
    cache = Cached(folder="cache")
    assert (cache.load(read, "a/b/file"), cache.counts().hits) == (b"old", 1)


@pytest.mark.parametrize("change", ["write", "replace", "remove", "truncate"])
@pytest.mark.parametrize("is_kept_open", [False, True])
def test_an_open_file_reads_as_a_real_one_would(change, is_kept_open):
    cache = filled("a/b/file")

    def change_and_read(file):
        CHANGES[change]()
        if is_kept_open:
            cache.begin_epoch()
        with file:
            return file.read()

    with open("a/b/file", "rb") as real:
        if is_kept_open:
            data = cache.load(change_and_read, cache.load(lambda: open("a/b/file", "rb")))  # noqa: SIM115
        else:
            data = cache.load(lambda: change_and_read(open("a/b/file", "rb")))  # noqa: SIM115
        assert (data, cache.counts().hits) == (real.read(), 1)


@pytest.mark.parametrize("change", ["write", "replace", "swap ancestor", "map"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_source_is_one_version(monkeypatch, watching, change, is_large):
    monkeypatch.setattr(sources, "_FINE_TICK_NS", 0)
    time.sleep(0.02)
    for module in ("versions", "client"):
        monkeypatch.setattr(f"stoker._file_cache.{module}.MOST_FILE_BYTES", 2 if is_large else 9)
    cache = Cached()
    old = cache.client(lambda client: client.source("a/b/file"))
    assert cache.client(lambda client: client.keep(old, "frame", b"of old", 1.0))
    assert cache.client(lambda c: c.find(c.source("a/b/file"), "frame").value()) == b"of old"
    CHANGES[change]()
    assert not cache.client(lambda client: client.keep(old, "next", b"of either", 1.0))
    assert cache.client(lambda client: client.find(old, "frame")) is None
    assert cache.client(lambda client: client.find(client.source("a/b/file"), "frame")) is None


def test_a_file_object_whose_name_is_taken_has_no_source():
    cache = Cached()
    with open("a/b/file", "rb") as file:
        replace("a/b/file", b"new")
        cache.begin_epoch()
        assert cache.client(lambda client: client.source(file)) is None


@everywhere
@pytest.mark.many_cases
def test_workers_see_what_the_loop_writes(load):
    root = os.getcwd()
    dataset = Calls(lambda index: Path(f"{root}/labels/{index}").read_text(), 8)
    loader = load(dataset, cache="auto", persistent_workers=True)
    for epoch in "011":
        if epoch == "0" or read("labels/0") == b"0":
            for index in range(8):
                write(f"new/{index}", epoch.encode())
            shutil.rmtree("labels", ignore_errors=True), os.rename("new", "labels")
        assert [label for batch in loader for label in batch] == [epoch] * 8
    assert loader.stats().cache.hits == 8


def test_a_scratch_file_that_native_code_rewrites(load):
    write_png = pytest.importorskip("torchvision.io").write_png

    def converted(index):
        write_png(torch.full((1, 4, 4), index, dtype=torch.uint8), path := f"{os.getpid()}.png")
        return Image.open(path).getpixel((0, 0))

    assert torch.cat(list(load(Calls(converted, 16), cache="auto"))).tolist() == list(range(16))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_an_image_whose_file_is_closed_raises(format):
    Image.new("RGB", (32, 32)).save("image", format)

    def late():
        Image.open("image").convert("RGB")
        with open("image", "rb") as file:
            image = Image.open(file)
        return image.convert("RGB")

    with pytest.raises(ValueError, match="closed file"):
        late()
    Cached().assert_as_library(late)


def test_ranks_share_the_reports():
    def job(rank, said):
        loader = stoker.DataLoader(Calls(lambda _: read("a/b/file"), 1), None, cache="auto")
        seen = []
        for turn in range(7):
            if turn == 4 == rank + 4:
                write("a/b/file", b"new")
            with contextlib.ExitStack() as stack:
                if turn == 3:  # By now a hit needs no look at the file.
                    patch = stack.enter_context(pytest.MonkeyPatch.context())
                    patch.setattr(versions.Versions, "examine", None)
                seen += list(loader) if turn % 2 == rank else []
            torch.distributed.barrier()
        return seen

    assert on_ranks(2, job) == [[b"old", b"old", b"new", b"new"], [b"old", b"old", b"new"]]
