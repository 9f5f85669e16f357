"""A stall with `num_workers=0`."""

import threading

import pytest
from loader_kit import Calls, Numbers, flat, in_child, wait_until
from torch.utils.data import IterableDataset


class Items(IterableDataset):
    def __init__(self, function, length):
        self.function, self.length = function, length

    def __iter__(self):
        return map(self.function, range(self.length))


@pytest.mark.parametrize(
    ("kind", "options", "doing"),
    [
        (Calls, {}, "loading sample 6 of Calls"),
        (Calls, {"on_error": "skip"}, "loading sample 6 of Calls"),
        (Calls, {"threads": 2}, "loading sample 6 of Calls"),
        (Items, {}, "reading item 2 of a batch from Items"),
    ],
)
@pytest.mark.many_cases
def test_it_is_reported_with_the_sample_and_the_line(
    load, reports, monkeypatch, kind, options, doing
):
    def sticks(index):
        if index == 6:
            wait_until(lambda: reports.said(f"{doing}.*in sticks"), 20)
        return index

    monkeypatch.setenv("STOKER_STALL_SECONDS", "0.2")
    assert flat(load(kind(sticks, 8), num_workers=0, **options)) == list(range(8))
    assert reports.said(f"stalled.*{doing}.*in sticks")


def test_the_loops_own_pause_is_no_stall(load, monkeypatch):
    monkeypatch.setenv("STOKER_STALL_SECONDS", "0.5")
    batches = iter(load(Numbers(8), num_workers=0))
    next(batches)
    threading.Event().wait(1)
    assert len(list(batches)) == 1


def test_its_thread_is_gone_at_a_fork_and_after_the_epoch(load):
    def is_watched():
        return any(thread.name == "stoker stalls" for thread in threading.enumerate())

    def check():
        batches = iter(load(Numbers(), num_workers=0))
        next(batches)
        assert is_watched()
        list(load(Numbers()))
        assert not is_watched()
        next(batches)
        assert is_watched()
        list(batches)
        assert not is_watched()

    in_child(check)
