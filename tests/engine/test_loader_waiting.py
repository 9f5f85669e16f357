"""Timeouts, stall reports and out-of-order delivery."""

import ctypes
import itertools
import shlex
import threading
import time

import pytest
from loader_kit import (
    Calls,
    Numbers,
    also_without_any_fork,
    both_platforms,
    everywhere,
    flat,
    printed,
    under,
    wait_until,
    worker_id,
)
from torch.utils.data import IterableDataset

pytestmark = pytest.mark.usefixtures("reports")
STUCK = 7_654_322
AROUND = range(STUCK - 6, STUCK + 6)


def wait_for_storage(release):
    wait_until(release.exists)


def wait_in_c_holding_the_gil(release):
    # PyDLL keeps the GIL during the call, so no Python thread can run.
    wait = f"for n in $(seq 600); do test -e {shlex.quote(str(release))} && break; sleep 0.1; done"
    ctypes.PyDLL(None).system(wait.encode())


class Blocks(Numbers):
    def __init__(self, release, wait=wait_for_storage):
        super().__init__()
        self.release, self.wait = release, wait

    def __getitem__(self, index):
        if index == STUCK:
            self.wait(self.release)
        return index


def release_once_reported(reports, release):
    """Frees the stuck sample a while after the first report, leaving time for a second."""

    def run():
        wait_until(lambda: reports.said(str(STUCK)))
        time.sleep(0.7)
        release.touch()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


@everywhere
@pytest.mark.many_cases
def test_a_timeout_names_the_sample_and_line_and_loses_nothing(load, tmp_path):
    loader = load(Blocks(tmp_path / "release"), sampler=AROUND, timeout=1)
    batches, delivered, text = iter(loader), [], ""
    for _ in range(30):  # On a busy machine, starting the workers may time out too.
        try:
            delivered.append(next(batches))
        except RuntimeError as error:
            assert "DataLoader timed out after 1 seconds" in str(error)
            text = printed(error)
            if delivered and "wait_for_storage" in text:
                break
    assert str(STUCK) in text and "wait_for_storage" in text
    loader.timeout = 0
    (tmp_path / "release").touch()
    for _ in range(30):
        try:
            delivered.extend(batches)
            break
        except RuntimeError as error:
            assert "timed out" in str(error)
    assert flat(delivered) == list(AROUND)


def test_a_timeout_does_not_count_the_trainers_pauses(load):
    batches = iter(load(range(400), timeout=2))
    first = next(batches)
    time.sleep(2.2)
    assert flat([first, *batches]) == list(range(400))


@also_without_any_fork
@pytest.mark.many_cases
def test_a_stall_is_reported_once_and_the_sample_is_not_killed(
    load, reports, monkeypatch, tmp_path
):
    monkeypatch.setenv("STOKER_STALL_SECONDS", "0.5")
    loader = load(Blocks(tmp_path / "release"), sampler=AROUND)
    batches = iter(loader)
    thread = release_once_reported(reports, tmp_path / "release")
    assert flat(batches) == list(AROUND)
    thread.join()
    assert "wait_for_storage" in reports.one_warning(str(STUCK))
    assert loader.stats().restarts == 0


@under("fork", "nofork")
def test_a_stall_in_c_code_is_reported_with_its_stack(
    load, reports, monkeypatch, tmp_path, request
):
    monkeypatch.setenv("STOKER_STALL_SECONDS", "0.5")
    thread = release_once_reported(reports, release := tmp_path / "release")
    assert flat(load(Blocks(release, wait_in_c_holding_the_gil), sampler=AROUND)) == list(AROUND)
    thread.join()
    report = reports.one_warning(str(STUCK))
    # Without Linux's signals, a thread writes the stack, and it needs the GIL.
    assert "wait_in_c_holding_the_gil" in report or "nofork" in request.node.name


@pytest.mark.parametrize("where", ["stream", "collate_fn", "worker_init_fn", "threads"])
@pytest.mark.many_cases
def test_a_stall_anywhere_in_a_worker_is_reported(load, reports, monkeypatch, where):
    monkeypatch.setenv("STOKER_STALL_SECONDS", "0.3")

    def slow_step(value):
        time.sleep(1.5)
        return value

    class Stream(IterableDataset):
        def __iter__(self):
            yield slow_step(0)

    dataset = {"stream": Stream(), "threads": Calls(slow_step, 2)}.get(where, range(1))
    options = {where: 2 if where == "threads" else slow_step} if where != "stream" else {}
    assert len(list(load(dataset, num_workers=1, **options))) == 1
    reports.one_warning("slow_step")


def test_the_trainers_own_pauses_are_no_stall(load, reports, monkeypatch):
    monkeypatch.setenv("STOKER_STALL_SECONDS", "2")
    batches = iter(load(range(400)))
    first = next(batches)
    time.sleep(2.3)
    assert flat([first, *batches]) == list(range(400))
    assert not reports.said()


@both_platforms
def test_out_of_order_delivery_gives_new_work_only_to_free_workers(load, tmp_path):
    def sample(index):
        if index == 0:
            wait_for_storage(tmp_path / "release")
        return index, worker_id()

    batches = iter(load(Calls(sample, 10), batch_size=None, prefetch_factor=2, in_order=False))
    assert list(itertools.islice(batches, 8)) == [[n, 1] for n in (1, 3, 4, 5, 6, 7, 8, 9)]
    (tmp_path / "release").touch()
    assert list(batches) == [[0, 0], [2, 0]]


def test_an_out_of_order_stream_passes_a_slow_worker(load, tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            if worker_id() == 0:
                wait_for_storage(tmp_path / "release")
            yield from range(10 * worker_id(), 10 * worker_id() + 5)

    batches = iter(load(Stream(), batch_size=None, in_order=False))
    assert list(itertools.islice(batches, 5)) == list(range(10, 15))
    (tmp_path / "release").touch()
    assert list(batches) == list(range(5))


@everywhere
def test_out_of_order_delivery_loses_nothing(load):
    loader = load(range(999), in_order=False, num_workers=3, persistent_workers=True)
    next(iter(loader))
    assert sorted(flat(loader)) == list(range(999))


def test_a_ready_batch_is_not_held_back_by_a_later_slow_one(load, tmp_path):
    def sample(index):
        if index == 600:
            wait_until((tmp_path / "release").exists, 10)
            return int((tmp_path / "release").exists())
        return 1

    batches = iter(load(Calls(sample, 1000), batch_size=1))
    assert len(list(itertools.islice(batches, 600))) == 600
    (tmp_path / "release").touch()
    assert flat(batches) == [1] * 400
