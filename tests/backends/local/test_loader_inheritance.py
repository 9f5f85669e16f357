"""What a fork hands down: file offsets, held locks, thread pools, cores and fragile handles."""

import contextlib
import gc
import os
import socket
import sqlite3
import threading
import time

import pytest
from loader_kit import Calls, Numbers, both_platforms, flat, in_child, python, wait_until

from stoker import StokerError

LOCK = threading.Lock()


def locked(index):
    with LOCK:
        return index


@contextlib.contextmanager
def lock_held_by_a_thread():
    release = threading.Event()
    thread = threading.Thread(target=lambda: locked_until(release))
    thread.start()
    wait_until(LOCK.locked)
    try:
        yield
    finally:
        release.set()
        thread.join()


def locked_until(release):
    with LOCK:
        release.wait()


@pytest.fixture
def records(tmp_path):
    (tmp_path / "records").write_text("".join(f"{n:015}\n" for n in range(4096)))
    return tmp_path / "records"


@both_platforms
@pytest.mark.parametrize("how", [("rb", 0), ("rb", -1), ("r", -1), ("r+b", 0)], ids=str)
@pytest.mark.many_cases
def test_an_open_file_gets_its_own_offset_in_each_worker(load, reports, records, how):
    def read(index):
        file.seek(16 * 64 * index)
        time.sleep(0.002)  # Makes a race for a shared offset all but certain.
        return int(file.read(16))

    with records.open(*how) as file:
        assert int(file.read(16)) == 0
        assert flat(load(Calls(read, 64))) == list(range(0, 4096, 64))
        assert int(file.read(16)) == 1


def test_a_worker_starts_at_the_offset_that_the_trainer_had_even_in_a_deleted_file(load, records):
    with records.open("rb", 0) as file:
        file.seek(160)
        records.unlink()
        assert flat(load(Calls(lambda _: int(file.read(16)), 8))) == [10, 11, 12, 13] * 2


def test_a_log_that_workers_write_to_keeps_every_line(load, tmp_path):
    with (tmp_path / "log").open("wb", 0) as log:
        list(load(Calls(lambda index: log.write(b"%d\n" % index))))
        log.write(b"32\n")
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(33))


def test_a_worker_that_inherited_a_held_lock_is_replaced(load, reports):
    with lock_held_by_a_thread():
        batches = iter(load(Calls(locked)))
    assert flat(batches) == list(range(32))


@pytest.mark.slow
def test_workers_start_without_forking_when_every_fork_sticks(load, reports):
    loader = load(Calls(locked))
    with lock_held_by_a_thread():
        assert flat(loader) == list(range(32))
        restarts = loader.stats().restarts
        assert flat(loader) == list(range(32))
    assert loader.stats().restarts == restarts
    reports.one_warning("without fork|spawn")


@pytest.mark.slow
def test_every_fork_sticks_and_the_dataset_cannot_be_sent(load, reports):
    dataset = Calls(locked)
    dataset.guard = threading.Lock()
    with (
        lock_held_by_a_thread(),
        pytest.raises(StokerError, match=r"stuck on a lock.*dataset\.guard.*cannot be sent"),
    ):
        flat(load(dataset))
    assert "in locked" in reports.one_warning("It is replaced")


@pytest.mark.parametrize("wait", ["sleep", "own thread", "timed lock"])
@pytest.mark.slow
def test_a_slow_first_sample_is_no_inherited_lock(load, reports, wait):
    def slow(index):
        done = threading.Event()
        if wait == "own thread":
            threading.Timer(3.8, done.set).start()
            done.wait()
        else:
            (time.sleep if wait == "sleep" else done.wait)(3.8)
        return index

    loader = load(Calls(slow, 1), num_workers=1)
    assert flat(loader) == [0]
    assert loader.stats().restarts == 0


@pytest.mark.slow
def test_polars_used_before_the_fork():
    pytest.importorskip("polars")
    program = """
import polars as pl, torch
from stoker import DataLoader

class Groups(torch.utils.data.Dataset):
    def __init__(self):
        self.frame = pl.DataFrame({"key": [n % 8 for n in range(80_000)], "value": 1}).sort("key")
    def __len__(self):
        return 8
    def __getitem__(self, index):
        totals = self.frame.lazy().group_by("key").agg(pl.col("value").sum()).collect()
        return totals.filter(pl.col("key") == index)["value"][0] + index

dataset = Groups()
dataset[0]
loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")
for epoch in range(2):
    assert torch.cat(list(loader)).tolist() == list(range(10_000, 10_008))
"""
    assert python("-c", program).stderr.count("Workers now start without forking") == 1


def open_hdf5(path):
    return pytest.importorskip("h5py").File(path, "w")


@pytest.mark.parametrize(
    "connect",
    [sqlite3.connect, open_hdf5, lambda _: socket.socket(socket.AF_UNIX)],
    ids=["sqlite", "hdf5", "socket"],
)
@pytest.mark.many_cases
def test_an_inherited_handle_that_is_known_to_break_warns_once(load, reports, tmp_path, connect):
    dataset = Numbers()
    with contextlib.closing(connect(tmp_path / "store")) as handle:
        dataset.stores = {"main": handle}
        loader = load(dataset)
        list(loader)
        list(loader)
    reports.one_warning(r"dataset\.stores\[.main.\]")


def test_handles_opened_on_first_use_or_unrelated_to_the_dataset_are_fine(load, tmp_path):
    class Lazy(Numbers):
        connection = None

        def __getitem__(self, index):
            self.connection = self.connection or sqlite3.connect(tmp_path / "store")
            return self.connection.execute("select ?", [index]).fetchone()[0]

    with contextlib.closing(sqlite3.connect(tmp_path / "metrics")), socket.socket(socket.AF_UNIX):
        assert flat(load(Lazy())) == list(range(32))


def test_the_trainers_finalizers_do_not_run_in_workers(load, tally):
    class Garbage:
        def __del__(self):
            tally.add(os.getpid())

    gc.disable()
    try:
        cycle = Garbage()
        cycle.me = cycle
        del cycle
        list(load(Calls(lambda _: gc.collect(), 8)))
    finally:
        gc.enable()
    gc.collect()
    assert tally.numbers() == [os.getpid()]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_that_a_hook_confined_get_the_jobs_cores_back(load):
    def run():
        cores = os.sched_getaffinity(0)
        os.register_at_fork(after_in_child=lambda: os.sched_setaffinity(0, {min(cores)}))
        allowed = Calls(lambda _: os.sched_getaffinity(0), 4)
        assert list(load(allowed, batch_size=None)) == [cores] * 4
        bound = load(
            allowed, batch_size=None, worker_init_fn=lambda _: os.sched_setaffinity(0, {max(cores)})
        )
        assert list(bound) == [{max(cores)}] * 4

    in_child(run)
