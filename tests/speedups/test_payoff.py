"""The hooks are left out where they cost more than they save, and nowhere else."""

import random
import time

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker._speedups import native, scope
from stoker._speedups.payoff import Payoff


def hooked_share(payoff, hooked, plain, batches=3000, seed=0):
    """Of batches of 64, whose samples take those seconds give or take a tenth."""
    rng, count = random.Random(seed), 0
    for _ in range(batches):
        count += payoff.uses_hooks
        payoff.add(64 * (hooked if payoff.uses_hooks else plain) * rng.uniform(0.9, 1.1), 64)
    return count / batches


@pytest.mark.parametrize("seed", range(5))
def test_the_quicker_way_loads_nearly_all(seed):
    assert hooked_share(Payoff(), 100e-6, 130e-6, seed=seed) > 0.99
    assert hooked_share(Payoff(), 130e-6, 100e-6, seed=seed) < 0.05


def test_short_runs_and_heavy_samples_have_no_trial():
    assert hooked_share(Payoff(), 130e-6, 100e-6, batches=50) == 1
    assert hooked_share(Payoff(), 2e-3, 1e-3) == 1


def test_a_path_that_pays_at_any_size_has_no_trial():
    payoff = Payoff()
    for _ in range(3000):
        payoff.add(0.02, 256)
        payoff.on_taken(["np.load"])
        assert payoff.uses_hooks


@pytest.mark.parametrize(("hooked", "least"), [(100e-6, 0.6), (2e-3, 0.999)])
def test_the_hooks_return_when_the_samples_change(hooked, least):
    hooked_share(payoff := Payoff(), 130e-6, 100e-6, batches=200)
    assert not payoff.uses_hooks
    assert hooked_share(payoff, hooked, 2 * hooked) > least


class Tiles:
    """Each sample moves a made-up clock on, and further under the hooks."""

    now = 1.0

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        self.now += 4e-4 if scope.current.sample is None else 8e-4
        return np.array(Image.fromarray(np.full((2, 2, 3), index % 251, np.uint8)))


@pytest.mark.skipif(native.core() is None, reason="needs the native core")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_counts_the_samples_that_went_without(monkeypatch, workers):
    dataset = Tiles()
    monkeypatch.setattr(time, "perf_counter", lambda: dataset.now)
    method = "fork" if workers else None  # So that the worker has the same clock.
    loader = stoker.DataLoader(dataset, 20, num_workers=workers, multiprocessing_context=method)
    assert torch.cat(list(loader))[:, 0, 0, 0].tolist() == [n % 251 for n in range(2000)]
    (without,) = loader.stats().slow_paths.values()
    assert without > 1000 and without + loader.stats().speedups["deferred image"] == 2000
