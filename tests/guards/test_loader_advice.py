"""What the loader says of a leak that it recycles, of copied pages, and of a debugger."""

import bdb
import os
import subprocess
import sys
import time

import pytest
import torch

import stoker

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Leaks:
    def __init__(self, count):
        self.rows = [{} for _ in range(count)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.rows[index]["image"] = torch.ones(1_000_000)
        time.sleep(0.005)
        return index


@pytest.mark.slow
def test_a_leak_is_named_even_if_workers_are_recycled_early():
    """In a new process, since a fork of this one would grow by copying pytest's pages."""
    script = (
        "import stoker; from test_loader_advice import Leaks\n"
        "print(len(list(stoker.DataLoader(Leaks(240), 4, num_workers=4, memory='600MB'))))"
    )
    command, folder = [sys.executable, "-c", script], os.path.dirname(__file__)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.stdout.split() == ["60"] and "is recycled" in done.stderr
    assert 'dataset.rows[*]["image"]' in done.stderr


def test_with_no_workers_the_budget_cannot_hold():
    with pytest.warns(stoker.StokerWarning, match="memory budget cannot hold"):
        list(stoker.DataLoader(Leaks(120), 4, memory="200MB"))


class Table:
    def __init__(self):
        self.tokens = [list(range(n, n + 8)) for n in range(400_000)]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return sum(self.tokens[index])


def test_workers_that_copy_a_table_by_reading_it():
    with pytest.warns(stoker.StokerWarning, match=r"copying dataset\.tokens"):
        list(stoker.DataLoader(Table(), 4000, True, num_workers=1))


class Debugged(Table):
    def __init__(self):
        self.tokens = [0]

    def __getitem__(self, index):
        breakpoint()


def test_a_breakpoint_in_a_worker_says_how_to_debug(monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    with pytest.raises(bdb.BdbQuit, match="use num_workers=0"):
        list(stoker.DataLoader(Debugged(), num_workers=1))
