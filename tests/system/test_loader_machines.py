"""The loader under conda, in containers and sandboxes, on macOS and beside an accelerator."""

import mmap
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import types

import numpy as np
import psutil
import pytest
import torch
from loader_kit import MB, Calls, Numbers, flat, in_child, python, rows

from stoker._backends.local import pool
from stoker._system import memory, stacks
from stoker._system.host import usable_cores
from stoker._transport import linux
from stoker._transport.platform import current_platform, platform_named

IN_A_SMALL_DEV_SHM = """
import os, sys
vars(os).pop("memfd_create", None)  # As in conda's Python.
import torch, stoker

class Images:
    def __len__(self):
        return 32
    def __getitem__(self, index):
        return torch.full((1 << 18,), index, dtype=torch.int32)

def run(dataset, batch_size, **options):
    with stoker.DataLoader(dataset, batch_size, num_workers=2, **options) as loader:
        try:
            return sum(map(len, loader))
        except stoker.StokerError as error:
            return str(error)

options = {"multiprocessing_context": "fork"}
assert run(Images(), 16, **options) == 32
os.environ["STOKER_PLATFORM"] = "portable"
for more in ({}, {"on_error": "skip"}, {"collate_fn": torch.stack}):
    for batch_size in (6, 16):  # No room for the second slot, and none for the first.
        said = run(Images(), batch_size, **options, **more)
        assert "/dev/shm is full" in str(said) and "--shm-size" in said, (more, batch_size, said)
        assert os.listdir("/dev/shm") == [], (more, batch_size)
assert run(range(32), 4, **options) == 32
"""


@pytest.mark.slow
def test_a_small_dev_shm_is_not_used_or_gives_a_clear_error():
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=12m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*unshare, mount]).returncode:
        pytest.skip("cannot mount a /dev/shm of its own")
    command = [*unshare, f'{mount} && exec "$0" -c "$1"', sys.executable, IN_A_SMALL_DEV_SHM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr


ASKS_FOR_CUDA = """
import os, torch

torch.cuda.is_available()

class Data:
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return os.getpid(), torch.cuda._is_in_bad_fork(), os.environ["EPOCH"]

if __name__ == "__main__":
    import stoker

    loader = stoker.DataLoader(Data(), None, num_workers=1, multiprocessing_context="spawn")
    epochs = []
    for os.environ["EPOCH"] in "ab":
        epochs += loader
    worker = epochs[0][0]
    assert epochs == [[worker, False, "a"], [worker, False, "b"]], epochs
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
@pytest.mark.slow
def test_spawned_workers_can_use_cuda_after_the_script_asked_for_it(tmp_path):
    (tmp_path / "train.py").write_text(ASKS_FOR_CUDA)
    python(tmp_path / "train.py")


@pytest.mark.parametrize(
    ("method", "way"),
    [
        ("spawn", pool.StartMethod.SPAWN),
        ("forkserver", pool.StartMethod.FORK_SERVER),
        ("fork", pool.StartMethod.FORK),
    ],
)
def test_macos_forks_only_when_asked_to(monkeypatch, method, way):
    monkeypatch.setattr(pool, "sys", types.SimpleNamespace(platform="darwin"))
    resources = pool.PoolResources(platform_named("portable"))
    assert pool.start_method_for(multiprocessing.get_context(method), resources) is way


def as_on_macos(monkeypatch):
    monkeypatch.setattr(memory, "_LINUX", False)  # psutil has no `private` here either.


def as_on_gvisor(monkeypatch):
    def read(descriptor, count):
        return b" ".join([*os.read(descriptor, count).split()[:2], b"0"])

    monkeypatch.setattr(memory, "os", types.SimpleNamespace(**vars(os) | {"read": read}))


@pytest.mark.parametrize("pretend", [as_on_macos, as_on_gvisor])
def test_a_mapped_file_is_no_leak_where_only_rss_is_told(load, monkeypatch, tmp_path, pretend):
    table = np.memmap(tmp_path / "table", np.uint8, "w+", shape=(60, 2 * MB))
    pretend(monkeypatch)

    def row(index):
        time.sleep(0.005)
        return int(table[index, :: mmap.PAGESIZE].sum())

    loader = load(Calls(row, 60), num_workers=1, memory="50MB")
    assert flat(loader) == [0] * 60
    assert loader.stats().restarts == 0


def test_a_stack_is_asked_for_where_caught_signals_are_not_told(load, reports, monkeypatch):
    def stuck_here(index):
        time.sleep(60)

    monkeypatch.setattr(stacks, "_caught_signals", lambda _: None)
    monkeypatch.setattr(stacks, "STACK_SIGNAL", stacks._IGNORED_BY_DEFAULT)
    monkeypatch.setattr(stacks.request_stack, "__defaults__", (stacks.STACK_SIGNAL,))
    with pytest.raises(RuntimeError, match="in stuck_here"):
        list(load(Calls(stuck_here, 1), num_workers=1, timeout=2))


def test_kept_batches_are_copies_where_no_part_of_a_slot_can_be_freed(load, monkeypatch):
    def run():
        monkeypatch.setattr(linux, "_MADV_REMOVE", -1)
        platform_named.cache_clear()
        loader = load(Numbers(160, 1 << 12))
        kept = list(loader)
        loader.close()
        assert rows(kept) == list(range(160))
        slots = [m for m in psutil.Process().memory_maps(grouped=False) if "stoker" in m.path]
        assert current_platform().most_loans == 8
        assert len([m for m in slots if "memfd" in m.path and m.size > 1 << 17]) <= before + 8

    maps = psutil.Process().memory_maps(grouped=False)
    before = len([m for m in maps if "memfd:stoker" in m.path])
    in_child(run)


BOUND_BY_OPENMP = """
import os
given = os.sched_getaffinity(0)
os.environ["OMP_PROC_BIND"] = "true"
import stoker, torch
from stoker._system.host import usable_cores

def cores_of_worker():
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    [cores] = stoker.DataLoader([0], collate_fn=lambda _: os.sched_getaffinity(0), **options)
    return cores

assert len(os.sched_getaffinity(0)) == 1
assert cores_of_worker() == given and usable_cores() > 1
os.sched_setaffinity(0, {max(given)})  # The script's own choice holds.
assert cores_of_worker() == {max(given)}
"""


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_workers_leave_the_core_that_openmp_bound_the_trainer_to():
    python("-c", BOUND_BY_OPENMP)
