"""A generator that a dataset holds is seeded for each sample, unless the user's code seeds it."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from loader_kit import Calls, Numbers, die, first_time, flat, under
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

import stoker


def set_state(rng, seed):
    rng.bit_generator.state = type(rng.bit_generator)(seed).state


def modern(engine):
    return lambda seed: np.random.Generator(engine(seed)), lambda g, n: g.normal(size=n), set_state


# How to make one, to draw so many numbers from it, and to seed it in place.
KINDS = {
    "numpy": modern(np.random.PCG64),
    "philox": modern(np.random.Philox),
    "twister": modern(np.random.MT19937),
    "legacy": (np.random.RandomState, lambda g, n: g.randn(n), lambda g, seed: g.seed(seed)),
    "random": (random.Random, lambda g, n: [g.gauss(0, 1) for _ in range(n)], random.Random.seed),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g, n: torch.randn(n, generator=g, dtype=float),
        torch.Generator.manual_seed,
    ),
}
kinds = pytest.mark.parametrize("kind", KINDS)


class Noisy(Numbers):
    def __init__(self, kind="numpy", draws=1, length=32, seed=0):
        super().__init__(length)
        self.kind, self.draws = kind, draws
        self.transforms = [None, types.SimpleNamespace(rng=KINDS[kind][0](seed))]

    def __getitem__(self, index):
        return float(KINDS[self.kind][1](self.transforms[1].rng, self.draws)[-1])


def epochs(loader):
    torch.manual_seed(0)
    return flat(loader), flat(loader)


@kinds
@pytest.mark.parametrize("draws", [1, 3001])
def test_draws_differ_by_sample_and_epoch_but_not_by_the_number_of_workers(load, kind, draws):
    first, second = epochs(load(Noisy(kind, draws), shuffle=True))
    assert len({*first, *second}) == 64 and 0.6 < np.std(first + second) < 1.4
    assert epochs(load(Noisy(kind, draws), shuffle=True, num_workers=1)) == (first, second)


@under("fork", "spawn")
def test_without_shuffling_the_draws_stay_fixed_and_follow_from_the_generators_own_seed(load):
    loader = load(Noisy())
    first = flat(loader)
    assert first == flat(loader) == flat(load(Noisy(), batch_size=3)) and len(set(first)) == 32
    assert set(first).isdisjoint(flat(load(Noisy(seed=1))))


def test_persistent_workers_draw_anew_in_each_epoch_as_torchs_do(load):
    first, second = epochs(load(Noisy(), persistent_workers=True))
    assert len({*first, *second}) == 64


def test_twin_generators_stay_in_step(load):
    image, mask = random.Random(3).random, random.Random(3).random
    pairs = list(load(Calls(lambda index: (image(), mask())), shuffle=True))
    assert flat(a for a, _ in pairs) == flat(b for _, b in pairs)
    assert len(set(flat(a for a, _ in pairs))) == 32


def test_every_one_of_many_sources_is_seeded(load):
    dataset = ConcatDataset([Noisy(length=8) for _ in range(100)])
    assert len(set(flat(load(dataset)))) == 800


def test_a_generator_of_a_collate_function_or_of_getitems(load):
    class Batched(Noisy):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    rng = np.random.default_rng(0)
    assert len(set(flat(load(range(32), collate_fn=lambda keys: rng.random(len(keys)))))) == 32
    assert len(set(flat(load(Batched())))) == 32


class Reseeds(Noisy):
    has_begun = False

    def __init__(self, kind, when, draws):
        super().__init__(kind, draws)
        self.when = when

    def seed(self, seed):
        KINDS[self.kind][2](self.transforms[1].rng, seed)

    def __getitem__(self, index):
        if self.when == "sample" or (self.when == "batch" and index % 4 == 0):
            self.seed(index)
        if self.when == "first" and not self.has_begun:
            self.has_begun = True
            self.seed(get_worker_info().seed % 2**32)
        return super().__getitem__(index)


def seed_worker(worker):
    get_worker_info().dataset.seed(
        worker + 1 if KINDS[get_worker_info().dataset.kind][2] is set_state else worker
    )


@kinds
@pytest.mark.parametrize("when", ["init", "first", "batch", "sample"])
@pytest.mark.many_cases
def test_a_generator_that_the_users_code_seeds_draws_as_on_torchs_loader(load, reports, kind, when):
    options = {"worker_init_fn": seed_worker if when == "init" else None}
    for draws in (1, 700):
        dataset = Reseeds(kind, when, draws)
        stock = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork", **options)
        assert epochs(load(dataset, **options)) == epochs(stock)


def test_a_replaced_worker_draws_what_the_old_one_would_have(load, reports, tmp_path):
    class Fatal(Noisy):
        def __getitem__(self, index):
            if index == 18 and first_time(tmp_path / "died"):
                die()
            return super().__getitem__(index)

    assert flat(load(Fatal())) == flat(load(Noisy()))


class Lazy(Numbers):
    """It builds its table as it is first read, and draws for each sample too."""

    table = None

    def __init__(self, is_drawn):
        super().__init__()
        self.rng, self.is_drawn = np.random.default_rng(0), is_drawn

    def __getitem__(self, index):
        if self.table is None:
            self.table = self.rng.permutation(32) if self.is_drawn else np.arange(32)
        return self.table[index] + self.rng.random()


def test_a_table_that_each_worker_draws_otherwise_is_refused(load):
    batches = iter(load(ConcatDataset([np.zeros(8), Lazy(is_drawn=True)])))
    with pytest.raises(stoker.StokerError, match="attribute table"):
        list(itertools.islice(batches, 4))
    assert list(map(int, flat(load(Lazy(is_drawn=False))))) == list(range(32))


def test_a_generator_for_each_sample_is_left_alone(load):
    rngs = [np.random.default_rng(seed) for seed in range(100)]
    assert flat(load(Calls(lambda index: rngs[index].random(), 100))) == [r.random() for r in rngs]
