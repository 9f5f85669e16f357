"""`seeding="worker"`: exactly the random draws of torch's loader."""

import itertools
import random

import numpy as np
import pytest
import torch
from loader_kit import Calls, assert_same, die, everywhere, first_time

import stoker


def draws(index, size=3):
    return torch.rand(size), np.random.rand(), random.random(), index


def large_draws(index):
    return draws(index, 1 << 20)


def noisy_collate(samples):
    return torch.utils.data.default_collate(samples), torch.rand(1)


def run(loader, steps=(None, 2, 0, None)):
    torch.manual_seed(3)
    return [(list(itertools.islice(iter(loader), count)), torch.rand(1)) for count in steps]


@everywhere
@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"collate_fn": noisy_collate, "num_workers": 3}]
)
@pytest.mark.many_cases
def test_whole_and_broken_off_epochs(load, options):
    options = {"num_workers": 2, "batch_size": 4, "shuffle": True} | options
    stock = torch.utils.data.DataLoader(Calls(draws, 99), multiprocessing_context="fork", **options)
    assert_same(run(load(Calls(draws, 99), seeding="worker", **options)), run(stock))


def test_large_batches_and_a_zip(load):
    options = {"num_workers": 2, "batch_size": 6, "multiprocessing_context": "fork"}
    stock = torch.utils.data.DataLoader(Calls(large_draws, 18), **options)
    ours = [load(Calls(large_draws, 18), seeding="worker", **options) for _ in range(2)]
    assert_same(run(ours[0], [None] * 2), run(stock, [None] * 2))
    torch.manual_seed(0)
    expected = list(map(list, zip(stock, stock, strict=True)))
    torch.manual_seed(0)
    assert_same(list(stoker.Zip(ours)), expected)


def test_a_replaced_worker_says_so_and_repeats_no_draw(load, reports, tmp_path):
    def fatal(index):
        if index == 20 and first_time(tmp_path / "marker"):
            die()
        return random.random()

    assert len(set(torch.cat(list(load(Calls(fatal), seeding="worker"))).tolist())) == 32
    reports.one_warning("no longer torch's")
