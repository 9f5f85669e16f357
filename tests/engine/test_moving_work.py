"""Work moves to an idle worker, or to another count of workers, only for a stateless dataset."""

import os
import random
import time

import numpy as np
import pytest
import torch
from loader_kit import assert_same
from torch.utils.data import Dataset, Subset, TensorDataset, get_worker_info

import stoker
from stoker._engine.auto_workers import AutoWorkers
from stoker._engine.stats import Rates, WorkerTime
from stoker._native import native

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
needs_core = pytest.mark.skipif(native.core() is None, reason="needs the native core")


class Draws(Dataset):
    def __init__(self, count=256):
        self.count = count
        self.table = np.arange(count * 4.0).reshape(count, 4)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        draws = torch.randn(1), np.random.randn(), random.gauss(0, 1)
        return self.table[index].copy(), draws


class OneSlow(Draws):
    """Every eighth batch of 2 is slow, and with 2 workers all of those belong to the first."""

    def __init__(self, width=1):
        super().__init__(64)
        self.width = width

    def __getitem__(self, index):
        time.sleep(0.15 if index % 16 == 8 else 0.008)
        return super().__getitem__(index), torch.full((self.width,), index), os.getpid()


class WithGenerator(Draws):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)


def epochs(loader, count):
    """With the training process's own draws, which must not change either."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    return [
        [(batch, torch.randn(1), np.random.randn(), random.gauss(0, 1)) for batch in loader]
        for _ in range(count)
    ]


@needs_core
@pytest.mark.parametrize("width", [1, 1_100_000], ids=["whole batches", "parts"])
@pytest.mark.slow
def test_an_idle_worker_takes_over_and_the_batches_stay(width):
    (ours,) = epochs(stoker.DataLoader(OneSlow(width), 2, num_workers=2, stateless=True), 1)
    (alone,) = epochs(stoker.DataLoader(OneSlow(width), 2, num_workers=1), 1)
    assert_same([(b[:2], *rest) for b, *rest in ours], [(b[:2], *rest) for b, *rest in alone])
    pids = torch.cat([batch[2] for batch, *_ in ours])
    assert len(pids.unique()) == 2 and (pids[12:] != pids[8:-4]).any()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (OneSlow, {}),
        (lambda: OneSlow(1_100_000), {}),
        (OneSlow, {"stateless": True, "seeding": "worker"}),
    ],
)
@pytest.mark.many_cases
def test_work_stays_where_a_sample_might_depend_on_its_worker(dataset, options):
    pids = [
        batch[2].tolist() for batch in stoker.DataLoader(dataset(), 2, num_workers=2, **options)
    ]
    assert pids == pids[:2] * 16 and pids[0][0] == pids[0][1]


@pytest.mark.parametrize("workers", [2, 3])
def test_all_workers_share_the_first_batches_of_every_pass(workers):
    options = {"num_workers": workers, "stateless": True, "worker_init_fn": int}
    loader = stoker.DataLoader(AsksWhere(60), 6, **options)
    for _ in range(2):
        assert [len(batch.unique()) for batch in loader] == [workers] * workers + [1] * (
            10 - workers
        )


class Wide(Draws):
    """Batches of 16 are split in two. A row waits until the last of its part has been loaded."""

    def __init__(self, folder, fails=(), slow=(65, 67)):
        super().__init__(128)
        self.folder, self.fails, self.slow = folder, fails, slow

    def __getitem__(self, index):
        with open(self.folder / str(index), "x"):  # No row may be loaded twice.
            time.sleep(0.002)
        deadline = time.monotonic() + 30
        while index in self.slow and not (self.folder / "71").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        if index in self.fails:
            raise ValueError(f"bad {index}")
        return torch.full((1 << 17,), index), super().__getitem__(index)[1]


@needs_core
@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize(("fails", "on_error"), [((), "raise"), ((66, 69), "skip")])
def test_the_rows_behind_a_slow_sample_are_taken_over(tmp_path_factory, fails, on_error):
    def load(workers, **options):
        dataset = Wide(tmp_path_factory.mktemp("rows"), fails, **options)
        options = {"num_workers": workers, "on_error": on_error, "stateless": True}
        return epochs(stoker.DataLoader(dataset, 16, **options), 1)

    assert_same(load(3), load(1, slow=()))


@needs_core
def test_of_rows_that_were_taken_over_the_first_to_fail_is_raised(tmp_path):
    with pytest.raises(ValueError, match="bad 71"):
        list(stoker.DataLoader(Wide(tmp_path, fails=(71, 75)), 16, num_workers=3, stateless=True))


class Uneven(Draws):
    """Any sample may be slow, and a few kill the first worker that loads them."""

    def __init__(self, folder, seed):
        super().__init__(500)
        rng = np.random.default_rng(seed)
        self.seconds = rng.choice([0.001, 0.08], 500, p=[0.93, 0.07])
        self.fatal, self.folder = rng.choice(500, 5).tolist(), folder

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        if index in self.fatal and not (self.folder / str(index)).exists():
            (self.folder / str(index)).touch()
            os._exit(1)
        return torch.full((1 << 16,), index), super().__getitem__(index)[1]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.many_cases
def test_rows_that_move_among_dying_workers_all_arrive(tmp_path, seed):
    def summary(workers):
        loader = stoker.DataLoader(dataset, 33, True, num_workers=workers, stateless=True)
        (batches,) = epochs(loader, 1)
        return [(wide.aminmax(dim=1)[:], draws) for (wide, draws), *_ in batches]

    dataset = Uneven(tmp_path, seed)
    ours = summary(2 + seed)
    dataset.seconds[:] = 0
    assert_same(ours, summary(1))


def counts_of(loader, count=3):
    return [(list(loader), loader.stats().workers)[1] for _ in range(count)]


@pytest.mark.parametrize(
    ("dataset", "stateless"), [(Draws(), True), (TensorDataset(torch.arange(256)), False)]
)
def test_auto_tries_no_workers_on_tiny_samples_with_the_same_batches(dataset, stateless):
    def make(workers):
        return stoker.DataLoader(dataset, 8, True, num_workers=workers, stateless=stateless)

    assert_same(epochs(make("auto"), 6), epochs(make(1), 6))
    first, second = counts_of(make("auto"), 2)
    assert first > 0 and second == 0


class DrawsLate(Draws):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def __getitem__(self, index):
        return index, float(self.draw()) if index % 100 == 99 else 0.0


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.randn(1), lambda: np.random.randn(), lambda: random.gauss(0, 1)],
    ids=["torch", "numpy", "random"],
)
def test_auto_without_workers_seeds_a_dataset_that_seldom_draws(draw):
    auto = stoker.DataLoader(DrawsLate(draw), 8, num_workers="auto", stateless=True)
    assert_same(epochs(auto, 2), epochs(stoker.DataLoader(DrawsLate(draw), 8, num_workers=1), 2))
    assert auto.stats().workers == 0


def test_auto_resumes_from_an_epoch_without_workers():
    def make():
        return stoker.DataLoader(Draws(), 8, True, num_workers="auto", stateless=True)

    loader, resumed = make(), make()
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert loader.stats().workers == 0
    assert_same(list(resumed), list(batches))


class Waits(Draws):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


@pytest.mark.slow
def test_auto_adds_workers_that_wait_for_storage():
    loader = stoker.DataLoader(Waits(), 4, True, num_workers="auto")
    assert_same(epochs(loader, 2), epochs(stoker.DataLoader(Waits(), 4, True, num_workers=8), 2))
    assert loader.stats().workers >= 8


class Counts(Draws):
    seen = 0

    def __getitem__(self, index):
        self.seen += 1
        return self.seen


class Scales(Draws):
    def __getitem__(self, index):
        row = self.table[index]
        row *= 2
        return row


class AsksWhere(Draws):
    def __getitem__(self, index):
        return get_worker_info().id


class ReadsTheGenerator(Draws):
    def __getitem__(self, index):
        return int(np.random.get_state()[1][0])


class Shares(Draws):
    def __getitem__(self, index):
        return torch.from_numpy(self.table)[index]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Counts(), {}),
        (Subset(Scales(100_000), range(500, 756)), {}),
        (AsksWhere(), {}),
        (ReadsTheGenerator(), {}),
        (Draws(), {}),
        (Shares(), {"stateless": True, "collate_fn": list}),
        (WithGenerator(), {"stateless": True}),
        (Draws(), {"stateless": True, "timeout": 60}),
        (Draws(), {"stateless": True, "on_error": "skip"}),
        (Draws(), {"stateless": True, "generator": torch.Generator()}),
    ],
)
@pytest.mark.many_cases
def test_auto_keeps_its_workers_where_none_could_differ(dataset, options):
    first, second = counts_of(stoker.DataLoader(dataset, 8, num_workers="auto", **options), 2)
    assert first == second > 0


@pytest.mark.parametrize(
    ("seconds", "blocked", "best"),
    [
        ({2: 2, 0: 1}, 0, 0),
        ({2: 1, 0: 2}, 0, 2),
        ({2: 9, 32: 1}, 0.95, 32),
        ({2: 1, 32: 2}, 0.95, 2),
    ],
)
def test_the_choice_settles_on_the_fastest_count(seconds, blocked, best):
    auto, last, counts = AutoWorkers(), Rates(), []
    for epoch in range(15):
        total = WorkerTime(epoch, epoch, epoch * blocked)
        counts.append(count := auto.choose(2, last, total, may_use_none=True))
        last = Rates(100, 800, seconds[count], seconds[count])
    assert set(counts) == set(seconds) and counts[5:] == [best] * 10


def test_auto_judges_the_wait_for_storage_by_the_time_that_was_reported():
    auto = AutoWorkers()
    auto.choose(2, Rates(), WorkerTime(), may_use_none=True)
    total = WorkerTime(20.0, 15.0, 14.5)
    assert auto.choose(2, Rates(8, 2048, 10.0, 10.0), total, may_use_none=True) == 32


class Volumes(Dataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.4)
        return torch.full((self.values,), float(index))


@pytest.mark.parametrize(("values", "is_kept"), [(1 << 23, False), (1 << 21, True)])
def test_slow_volumes_leave_no_memory_for_reuse_but_large_pictures_do(values, is_kept):
    loader = stoker.DataLoader(Volumes(values), num_workers=2)
    assert [batch.mean().item() for batch in loader] == list(range(4))
    (resources,) = loader._loader_state.resources.values()
    assert bool(resources.slots.idle_bytes()) == is_kept
