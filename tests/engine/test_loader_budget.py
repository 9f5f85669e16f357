"""Promise 4: the loader stays inside `memory`, and leaves /dev/shm alone."""

import os
import time
from pathlib import Path

import pytest
import torch
from loader_kit import (
    MB,
    Calls,
    Numbers,
    both_platforms,
    descendants,
    everywhere,
    proportional_bytes,
    rows,
    under,
    wait_until,
)
from torch.utils.data import IterableDataset, default_collate, get_worker_info


class Tallied(Numbers):
    def __init__(self, tally, length, sample_bytes):
        super().__init__(length, sample_bytes // 8)
        self.tally = tally

    def __getitem__(self, index):
        return super().__getitem__(self.tally.add(index))


class TalliedStream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = get_worker_info()
        indices = range(len(self.samples))
        return (self.samples[i] for i in indices if i // 4 % info.num_workers == info.id)


def most_samples_ahead(loader, tally):
    """How many samples were fetched and not yet delivered, at most, beside a slow loop."""
    most, delivered = 0, []
    for batch in loader:
        delivered += rows([batch[:, ::512]])
        del batch
        time.sleep(0.02)
        most = max(most, len(tally.numbers()) - len(delivered))
    assert delivered == list(range(len(delivered))) == sorted(tally.numbers())
    return most


@under("fork", "portable", "spawn")
@pytest.mark.parametrize("kind", ["whole", "split", "custom collate", "stream"])
@pytest.mark.many_cases
def test_batches_in_flight_stay_inside_the_budget(load, tally, kind):
    sample_bytes = (5 if kind == "split" else 3) * MB
    dataset = Tallied(tally, 64, sample_bytes)
    loader = load(
        TalliedStream(dataset) if kind == "stream" else dataset,
        memory=20 * sample_bytes,
        prefetch_factor=8,
        collate_fn=torch.stack if kind == "custom collate" else None,
    )
    assert most_samples_ahead(loader, tally) <= 20
    assert 4 * sample_bytes <= loader.stats().peak_bytes <= 20 * sample_bytes


@everywhere
@pytest.mark.many_cases
def test_a_budget_below_one_batch_warns_and_runs_one_batch_at_a_time(load, reports, tally):
    loader = load(Tallied(tally, 32, MB), memory="1MB")
    batches = iter(loader)
    delivered = rows(next(batches) for _ in range(3))
    time.sleep(0.1)
    assert len(tally.numbers()) <= 16
    assert delivered + rows(batches) == rows(loader) == list(range(32))
    reports.one_warning("memory")
    assert loader.stats().restarts == 0


@pytest.mark.parametrize("memory", [2 * 10**9, 2e9, "2GB", "2 GiB", "1.5gb", "500MB", "auto"])
def test_ways_to_write_a_budget(load, memory):
    assert rows(load(Numbers(), memory=memory)) == list(range(32))


@pytest.mark.slow
def test_shared_memory_is_reused_across_epochs_and_freed_by_close(load):
    def shared():
        return proportional_bytes("Pss_Shmem", [os.getpid(), *descendants()])

    before, loader, peaks = shared(), load(Numbers(96, MB // 8)), []
    for _ in range(5):
        peaks.append(max(shared() for batch in loader if rows([batch[:, ::512]])) - before)
    assert max(peaks) <= 18 * 4 * MB  # Of 120 batches. Reading PSS is not atomic, so it is loose.
    loader.close()
    assert wait_until(lambda: shared() - before < MB, 10)


@both_platforms
def test_memory_does_not_grow_with_the_number_of_samples(load):
    def peak(length):
        loader = load(Numbers(length, MB // 32))
        assert sum(map(len, loader)) == length
        return loader.stats().peak_bytes

    assert peak(4000) <= 2 * peak(400) + 8 * MB


@under("fork", "spawn")
@pytest.mark.parametrize("collate", [None, lambda batch: default_collate(batch)], ids=["", "own"])
def test_dev_shm_is_not_used(load, collate):
    def segments(process_id="self"):
        lines = Path(f"/proc/{process_id}/maps").read_text().splitlines()
        return {line.split("/dev/shm/")[1] for line in lines if "/dev/shm/" in line}

    def collate_and_look(samples):
        batch = collate(samples)
        assert not batch[0].is_shared() and segments() <= before
        return batch

    before = segments()
    dataset = Calls(lambda index: (torch.zeros(MB), os.getpid()), 400)
    batches = iter(load(dataset, collate_fn=collate and collate_and_look))
    kept = [next(batches) for _ in range(4)]
    assert segments() | segments(int(kept[0][1][0])) <= before


class Stragglers(Numbers):
    """One sample of each batch of four is slow, and it is each worker's in turn."""

    def __getitem__(self, index):
        time.sleep(0.15 * (index % 8 in (0, 7)))
        return super().__getitem__(index)


@pytest.mark.parametrize(("budget", "least", "most"), [(100, 3, 6), (2, 1, 2)])
@pytest.mark.slow
def test_more_batches_are_in_flight_when_sample_times_vary(load, reports, budget, least, most):
    loader = load(Stragglers(96, 5 * MB // 8), memory=budget * 20 * MB + MB)
    assert rows(batch[:, ::512] for batch in loader) == list(range(96))
    assert least <= loader.stats().peak_bytes // (20 * MB) <= most
    # These samples do sleep, which a slow run has time to notice.
    assert reports.said() == reports.said("waiting on I/O")


class Meeting(Numbers):
    """Six samples in mid-epoch end only once all of them have begun."""

    def __init__(self, tally):
        super().__init__(24, 32 * MB // 8)
        self.tally = tally

    def __getitem__(self, index):
        self.tally.add(index)
        begun = self.tally.numbers
        assert wait_until(lambda: not 12 <= index < 18 or set(begun()) >= set(range(12, 18)))
        return super().__getitem__(index)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_batches_of_a_few_large_samples_keep_all_workers_busy(load, tally, batch_size):
    loader = load(Meeting(tally), num_workers=6, batch_size=batch_size, stateless=True)
    assert [row for batch in loader for row in rows([batch[:, ::512]])] == list(range(24))
    assert sorted(tally.numbers()) == list(range(24))
