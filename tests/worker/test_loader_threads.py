"""`threads=`: concurrent `__getitem__` calls for datasets that wait."""

import threading
import time
import weakref

import pytest
import torch
from loader_kit import (
    MB,
    Calls,
    Numbers,
    Shards,
    die,
    everywhere,
    first_time,
    flat,
    outcomes,
    rows,
    wait_until,
    worker_id,
)

from stoker._engine import watchdog

any_workers = pytest.mark.parametrize("workers", [0, 2])


class Meeting(Numbers):
    """Its first samples return only once `party` calls are under way in their process."""

    def __init__(self, party, length):
        super().__init__(length)
        self.party, self.inside, self.most = party, [], 0

    def __getitem__(self, index):
        self.inside.append(index)
        self.most = max(self.most, len(self.inside))
        wait_until(lambda: self.most >= self.party)
        self.party = 0
        self.inside.remove(index)
        return index, self.most


@everywhere
def test_as_many_calls_as_threads_run_at_once(load):
    batches = list(load(Meeting(4, 64), batch_size=8, threads=4))
    assert flat(indices for indices, _ in batches) == list(range(64))
    assert max(flat(most for _, most in batches)) == 4


def test_threads_work_without_workers(load):
    batches = list(load(Meeting(4, 64), batch_size=8, threads=4, num_workers=0))
    assert max(flat(most for _, most in batches)) == 4


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.slow
def test_threads_are_used_when_batches_are_smaller(load, batch_size):
    batches = list(load(Meeting(8, 64), batch_size=batch_size, threads=8, num_workers=1))
    assert int(torch.as_tensor(batches[-1][1]).max()) == 8


@any_workers
def test_threads_are_opt_in(load, workers):
    dataset = Calls(lambda _: threading.current_thread() is threading.main_thread())
    assert all(flat(load(dataset, num_workers=workers)))


@any_workers
@pytest.mark.parametrize("width", [4, 3 * MB // 8], ids=["whole", "split"])
@pytest.mark.parametrize("collate", [None, torch.stack], ids=["default", "custom"])
@pytest.mark.many_cases
def test_rows_keep_their_order_whichever_call_ends_first(load, workers, width, collate):
    dataset = Calls(lambda i: time.sleep(0.002 * (-i % 8)) or torch.full((width,), i), 29)
    loader = load(dataset, batch_size=8, threads=5, num_workers=workers, collate_fn=collate)
    assert rows(loader) == list(range(29))


def test_every_thread_sees_the_worker_info(load):
    assert flat(load(Calls(worker_id, 16), threads=4)) == ([0] * 4 + [1] * 4) * 2


@any_workers
def test_an_error_in_a_thread_costs_one_batch(load, workers):
    results = outcomes(load(Calls(lambda i: 1 // (i - 5), 12), threads=4, num_workers=workers))
    assert [type(one) for one in results] == [torch.Tensor, ZeroDivisionError, torch.Tensor]


def test_a_threaded_worker_that_dies_is_replaced(load, reports, tmp_path):
    dataset = Calls(lambda i: die() if i == 13 and first_time(tmp_path / "died") else i)
    assert flat(load(dataset, threads=4)) == list(range(32))


def test_global_draws_under_threads_do_not_repeat_and_warn_that_they_cannot_be_replayed(
    load, reports
):
    dataset = Calls(lambda _: time.sleep(0.001) or torch.rand((), dtype=float), 128)
    assert len(set(flat(load(dataset, threads=4)))) == 128
    reports.one_warning("threads")


def test_a_stream_under_threads_is_refused_or_read_in_order(load, reports):
    try:
        items = flat(load(Shards(8, 8), threads=4))
    except ValueError as error:
        assert "threads" in str(error)
    else:
        assert items == flat(load(Shards(8, 8)))


def test_no_thread_is_left_in_the_trainer(load, monkeypatch):
    # An epoch that an earlier test left under way would rightly keep the watchdog running.
    monkeypatch.setattr(watchdog, "_watches", weakref.WeakSet())
    before = set(threading.enumerate())
    loader = load(Numbers(), threads=4, num_workers=0)
    list(loader)
    next(iter(loader))
    assert wait_until(lambda: set(threading.enumerate()) <= before, 10), threading.enumerate()
