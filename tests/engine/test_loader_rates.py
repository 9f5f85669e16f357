"""The times and rates of `stats()`."""

import json
import time

import pytest
from loader_kit import Calls


def slow(index):
    time.sleep(0.005)
    return index


@pytest.mark.parametrize("workers", [0, 2])
def test_rates_for_all_epochs_and_the_current_one(load, workers):
    loader = load(Calls(slow, 16), num_workers=workers)
    assert (loader.stats().samples_per_second, loader.stats().wait_share) == (0, 0)
    list(loader)
    first = loader.stats()
    time.sleep(0.3)
    started = time.perf_counter()
    for _ in zip(range(3), loader, strict=False):
        time.sleep(0.05)
    stats = loader.stats()
    assert (stats.samples, stats.epoch.samples, stats.epoch.batches) == (28, 12, 3)
    assert 0.1 < stats.epoch.elapsed_seconds < time.perf_counter() - started
    assert stats.elapsed_seconds == pytest.approx(
        first.elapsed_seconds + stats.epoch.elapsed_seconds
    )
    assert stats.epoch.wait_seconds < stats.epoch.elapsed_seconds - 0.1
    flat = json.loads(json.dumps(stats.as_dict()))
    assert flat["samples_per_second"] == 28 / stats.elapsed_seconds
    assert flat["epoch/wait_share"] == stats.epoch.wait_share
    assert {type(value) for value in flat.values()} == {int, float}
