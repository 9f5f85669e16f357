"""The leak guard, and the recycling of workers that outgrow the budget."""

import gc
import itertools
import time

import pytest
import torch
from loader_kit import MB, Calls, Numbers, assert_same, flat, in_child, under
from torch.utils.data import ConcatDataset

from stoker._system.memory import release_free_heap

SEEN_PAGES = []


@pytest.fixture(autouse=True)
def no_free_heap():
    """A leak that fits into what earlier tests have freed takes no new memory."""
    gc.collect()
    release_free_heap()


def page(index):
    time.sleep(0.004)
    return bytes([index % 255 + 1]) * (2 * MB)


class Pages(Numbers):
    """Keeps 2 MB on each of its first `cached` rows."""

    def __init__(self, length, cached=None):
        self.rows = [{"name": str(n)} for n in range(length)]
        self.length, self.cached = length, cached or length

    def __getitem__(self, index):
        row = self.rows[index % self.cached]
        if "page" in row:
            time.sleep(0.001)
        else:
            row["page"] = page(index)
        return index


def remember_globally(index):
    SEEN_PAGES.append(page(index))
    return index


@under("fork", "spawn", "nofork")
@pytest.mark.slow
def test_a_leak_is_named_once_by_its_path(load, reports):
    dataset = ConcatDataset([range(4), Pages(500)])
    assert len(flat(load(dataset))) == 504
    assert 'dataset.datasets[1].rows[*]["page"]' in reports.one_warning("grow|grew|leak")


@pytest.mark.slow
def test_a_leak_without_workers(load, reports):
    list(load(Pages(250), num_workers=0))
    assert 'dataset.rows[*]["page"]' in reports.one_warning("grow|grew|leak")


@pytest.mark.slow
def test_a_leak_into_a_module_global(load, reports):
    list(load(Calls(remember_globally, 250), num_workers=1))
    reports.one_warning("SEEN_PAGES")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_loop_that_keeps_every_batch(load, reports, workers):
    dataset = Calls(lambda _: time.sleep(0.004) or torch.ones(MB // 2), 240)
    for _ in itertools.islice(itertools.cycle(load(dataset, num_workers=workers)), 61):
        pass
    reports.one_warning("cycle")


def test_kept_batches_that_fill_holes_in_the_heap(load, reports):
    def train():
        blocks = [bytes([1]) * 100_000 for _ in range(6000)]
        del blocks[:-1]
        release_free_heap()
        dataset = Calls(lambda _: torch.ones(MB // 2), 240)
        list(load(dataset, num_workers=0))
        reports.one_warning("cycle")

    in_child(train)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_that_levels_off_is_no_leak(load, workers):
    assert flat(load(Pages(800, cached=75), num_workers=workers)) == list(range(800))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_large_table_loaded_on_first_use_is_no_leak(load, workers):
    class Lazy(Numbers):
        table = None

        def __getitem__(self, index):
            self.table = self.table or b"x" * (300 * MB)
            time.sleep(0.001)
            return index

    assert flat(load(Lazy(800), num_workers=workers)) == list(range(800))


def test_large_passing_allocations_are_no_leak(load):
    dataset = Calls(lambda index: len([page(n) for n in range(index % 5 * 10)]), 20)
    assert flat(load(dataset, num_workers=1)) == [0, 10, 20, 30, 40] * 4


def test_the_trainers_own_growth_is_not_blamed_on_the_dataset(load, reports):
    activations = [page(0) for _ in load(Numbers(200), batch_size=1, num_workers=0)]
    assert len(activations) == 200
    assert not reports.warnings(r"dataset\.")


@under("fork", "spawn", "portable")
@pytest.mark.slow
def test_a_worker_that_outgrows_the_budget_is_recycled_with_nothing_lost(load, reports, tally):
    class Measured(Pages):
        def __getitem__(self, index):
            super().__getitem__(index)
            if index % 4 == 0:
                tally.add(sum("page" in row for row in self.rows))
            return index, torch.rand(1)

    torch.manual_seed(0)
    loader = load(Measured(400), memory="200MB", shuffle=True)
    batches = list(loader)
    assert loader.stats().restarts >= 2
    assert max(tally.numbers()) * 2 * MB <= 1.5 * 200e6 / 2
    torch.manual_seed(0)
    assert_same(batches, list(load(Calls(lambda i: (i, torch.rand(1)), 400), shuffle=True)))


@pytest.mark.slow
def test_a_leak_into_heap_that_the_trainer_freed_is_seen(load, reports):
    pieces = [bytes([1]) * 100_000 for _ in range(6000)]
    del pieces[:-1]  # The last one keeps the allocator from returning the others' pages.
    list(load(Pages(250), num_workers=1))
    assert 'dataset.rows[*]["page"]' in reports.one_warning("grow|grew|leak")


def test_under_auto_a_moderate_leak_recycles_nothing(load, reports):
    loader = load(Pages(160), num_workers=1)
    list(loader)
    assert loader.stats().restarts == 0
