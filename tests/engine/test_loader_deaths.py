"""A worker that dies is replaced, and nothing is lost, repeated or drawn differently."""

import ctypes
import faulthandler
import itertools
import os
import random
import re
import resource
import signal
import sys

import numpy as np
import pytest
import torch
from loader_kit import (
    MB,
    Calls,
    Numbers,
    all_end,
    also_without_any_fork,
    assert_same,
    both_platforms,
    die,
    everywhere,
    first_time,
    flat,
    printed,
    under,
    worker_id,
)
from torch.utils.data import IterableDataset

pytestmark = pytest.mark.usefixtures("reports")
CULPRIT = 7_654_322


def crash(how):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    {
        "kill": die,
        "segfault": lambda: ctypes.string_at(0),
        "abort": os.abort,
        "_exit": lambda: os._exit(3),
        "clean exit": lambda: os._exit(0),
        "sys.exit": lambda: sys.exit(1),
    }[how]()


class Mortal(Numbers):
    """Random samples. The first process to fetch each of `fatal` dies."""

    def __init__(self, folder, fatal=(), length=32, width=4, how="kill"):
        super().__init__(length, width)
        self.folder, self.fatal, self.how = folder, set(fatal), how

    def __getitem__(self, index):
        draws = torch.rand(1), np.random.random(), random.random()
        if index in self.fatal and first_time(self.folder / str(index)):
            crash(self.how)
        return super().__getitem__(index), draws, worker_id()


class MortalStream(IterableDataset):
    def __init__(self, marker, item):
        self.marker, self.item = marker, item

    def __iter__(self):
        for number in range(20):
            if number == 13 and worker_id() == 1 and first_time(self.marker):
                die()
            yield self.item(number)


def epochs(loader, count=1):
    torch.manual_seed(0)
    return [list(loader) for _ in range(count)]


@also_without_any_fork
@pytest.mark.parametrize("width", [4, 5 * MB // 8], ids=["whole", "split"])
@pytest.mark.many_cases
def test_a_death_changes_nothing_but_the_log(load, reports, tmp_path, width):
    loader = load(Mortal(tmp_path, [9], 16, width), shuffle=True)
    assert_same(epochs(loader), epochs(load(Mortal(tmp_path, [], 16, width), shuffle=True)))
    assert loader.stats().restarts == 1
    assert reports.said("SIGKILL|killed")


@pytest.mark.parametrize("how", ["segfault", "abort", "_exit", "clean exit"])
@pytest.mark.many_cases
def test_every_kind_of_death(load, tmp_path, how):
    loader = load(Mortal(tmp_path, [0, 31], how=how))
    assert_same(epochs(loader), epochs(load(Mortal(tmp_path))))
    assert loader.stats().restarts == 2


@both_platforms
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.many_cases
def test_random_deaths_in_random_jobs(load, tmp_path, seed):
    rng = random.Random(seed)
    length = rng.choice([10, 60, 600])
    options = {
        "batch_size": rng.choice([None, 1, 5]),
        "num_workers": rng.choice([1, 2, 3]),
        "shuffle": True,
        "persistent_workers": rng.random() < 0.5,
        "collate_fn": rng.choice([None, list]),
        "worker_init_fn": rng.choice([None, torch.manual_seed]),
    }
    disturbed = load(Mortal(tmp_path, rng.sample(range(length), 3), length), **options)
    assert_same(epochs(disturbed, 2), epochs(load(Mortal(tmp_path, [], length), **options), 2))
    assert disturbed.stats().restarts == 3


def test_deaths_out_of_order_lose_nothing(load, tmp_path):
    loader = load(Mortal(tmp_path, [3, 17]), in_order=False)
    assert sorted(flat(batch[0][:, 0] for batch in loader)) == list(range(32))


@everywhere
def test_all_workers_killed_while_idle_between_epochs(load):
    loader = load(range(32), collate_fn=torch.tensor, persistent_workers=True)
    list(batches := iter(loader))
    workers = {worker.pid for worker in batches._workers}
    for worker in workers:
        os.kill(worker, signal.SIGKILL)
    assert all_end(workers)
    assert flat(loader) == list(range(32))
    assert loader.stats().restarts == 2


def test_a_worker_killed_with_batches_waiting_for_the_trainer(load):
    batches = iter(load(Calls(lambda i: (torch.full((50_000,), i), i), 200)))
    first = next(batches)
    os.kill(batches._workers[0].pid, signal.SIGKILL)
    assert flat(b[0][:, -1] for b in itertools.chain([first], batches)) == list(range(200))


def test_occasional_deaths_never_add_up_to_a_failure(load, tmp_path):
    loader = load(Mortal(tmp_path, range(50, 3000, 100), 3000))
    assert flat(batch[0][:, 0] for batch in loader) == list(range(3000))
    assert loader.stats().restarts == 30


@everywhere
@pytest.mark.many_cases
def test_a_sample_that_keeps_killing_workers_is_named(load, tally):
    def sample(index):
        return crash("segfault") if tally.add(index) == CULPRIT else index

    delivered = []
    with pytest.raises(RuntimeError) as caught:
        delivered.extend(load(Calls(sample), sampler=range(CULPRIT - 10, CULPRIT + 10)))
    assert re.search(r"DataLoader worker \(pid \d+\) is killed by signal: ", str(caught.value))
    assert str(CULPRIT) in str(caught.value) and str(CULPRIT - 1) not in str(caught.value)
    assert tally.numbers().count(CULPRIT) == 3
    assert flat(delivered) == list(range(CULPRIT - 10, CULPRIT - 2))


@pytest.mark.parametrize("where", ["__getitem__", "collate_fn", "worker_init_fn", "stream"])
@pytest.mark.parametrize("how", ["segfault", "sys.exit"])
@pytest.mark.many_cases
def test_restarts_are_bounded_wherever_workers_always_die(load, where, how):
    class Stream(IterableDataset):
        def __iter__(self):
            yield crash(how)

    dataset = {"__getitem__": Calls(lambda _: crash(how)), "stream": Stream()}.get(where, range(32))
    loader = load(dataset, **({where: lambda _: crash(how)} if where.endswith("_fn") else {}))
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        list(loader)
    assert loader.stats().restarts <= 12


@under("fork", "spawn")
def test_a_stream_goes_on_after_a_death_or_fails_clearly(load, tmp_path):
    dataset = MortalStream(tmp_path / "died", lambda number: 100 * worker_id() + number)
    delivered = []
    try:
        delivered.extend(load(dataset))
    except RuntimeError as error:
        assert re.search("stream|Iterable", printed(error))
        assert flat(delivered) == flat(load(dataset))[: len(flat(delivered))]
    else:
        assert flat(delivered) == flat(load(dataset))


def test_a_stream_that_cannot_be_replayed_is_not_passed_off_as_whole(load, reports, tmp_path):
    dataset = MortalStream(tmp_path / "died", lambda _: int.from_bytes(os.urandom(7), "big"))
    try:
        list(load(dataset))
    except RuntimeError as error:
        assert re.search("stream|Iterable", printed(error))
    else:
        assert reports.warnings("replay")


@everywhere
def test_a_replacement_runs_worker_init_fn_with_the_same_id(load, tmp_path, tally):
    list(load(Mortal(tmp_path, [5]), worker_init_fn=tally.add))
    assert sorted(tally.numbers()) == [0, 1, 1]
