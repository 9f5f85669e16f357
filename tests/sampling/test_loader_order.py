"""Promise 1: the index order and the trainer's random stream are stock's."""

import itertools
import random

import numpy as np
import pytest
import torch
from loader_kit import Numbers, assert_same, both_platforms, everywhere, flat, rows
from torch.utils import data
from torch.utils.data import DataLoader as Stock

import stoker


class DrawsPerIndex(data.Sampler):
    """Its draws interleave with the training loop's, so any change of look-ahead shows."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


class DrawsAtOnce(DrawsPerIndex):
    def __iter__(self):
        return iter(torch.randperm(self.length).tolist())


class Counting(data.Sampler):
    def __init__(self):
        self.pulls = self.starts = 0

    def __iter__(self):
        self.starts += 1
        return self._batches()

    def _batches(self):
        for number in range(400):
            self.pulls += 1
            yield [number]


SAMPLERS = [
    lambda n, g: {"shuffle": False},
    lambda n, g: {"shuffle": True},
    lambda n, g: {"sampler": data.RandomSampler(range(n), True, 2 * n, generator=g)},
    lambda n, g: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n, generator=g)},
    lambda n, g: {"sampler": data.SubsetRandomSampler(range(0, n, 2), generator=g)},
    lambda n, g: {"sampler": DrawsPerIndex(n)},
    lambda n, g: {"sampler": DrawsAtOnce(n)},
]


def train(loader_class, seed):
    """A random job. Returns each batch, and each draw of the loop between them."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    length, workers = choose([1, 7, 24, 50]), choose([0, 1, 2, 2, 3])
    generator = choose([None, None, torch.Generator().manual_seed(seed)])
    options = SAMPLERS[seed % len(SAMPLERS)](length, generator)
    options["batch_size"] = choose([None, 1, 3, 8])
    options["drop_last"] = bool(options["batch_size"]) and choose([False, True])
    if workers:
        options["prefetch_factor"] = choose([None, None, 1, 5])
        options["persistent_workers"] = choose([False, True])
    loader = loader_class(range(length), num_workers=workers, generator=generator, **options)
    history = [torch.rand(1)]
    for steps in (choose([None, 0, 1, 3]), None):
        for batch in itertools.islice(loader, steps):
            history += [batch, torch.rand(1)]
        history += [torch.rand(1), np.random.random(), random.random()]
    return [*history, generator and generator.get_state()]


@pytest.mark.parametrize("seed", range(49))
@pytest.mark.many_cases
def test_batches_and_the_trainers_draws_equal_stocks(seed):
    assert_same(train(stoker.DataLoader, seed), train(Stock, seed))


@everywhere
def test_shuffled_epochs_equal_stocks(load):
    def two_epochs(loader):
        torch.manual_seed(5)
        return [list(loader), list(loader), torch.rand(1)]

    theirs = Stock(Numbers(50), 4, shuffle=True)
    assert_same(two_epochs(load(Numbers(50), shuffle=True)), two_epochs(theirs))


@pytest.mark.parametrize(("workers", "prefetch"), [(0, None), (1, None), (2, None), (3, 4)])
@pytest.mark.many_cases
def test_a_users_sampler_is_pulled_exactly_as_far_ahead_as_stock_pulls(workers, prefetch):
    def pulls(loader_class):
        sampler = Counting()
        loader = loader_class(
            range(400), batch_sampler=sampler, num_workers=workers, prefetch_factor=prefetch
        )
        history = [(sampler.starts, sampler.pulls)]
        batches = iter(loader)
        history.append((sampler.starts, sampler.pulls))
        return history + [(sampler.starts, sampler.pulls) for _ in batches]

    assert pulls(stoker.DataLoader) == pulls(Stock)


def test_the_next_epochs_sampler_is_not_started_early(load):
    sampler = Counting()
    loader = load(range(400), batch_sampler=sampler, persistent_workers=True)
    for epoch in range(3):
        assert len(list(loader)) == 400
        assert (sampler.starts, sampler.pulls) == (2 + epoch, 400 * (epoch + 1))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_sampler(load, workers):
    loader = load(Numbers(), sampler=itertools.count(), num_workers=workers)
    assert rows(itertools.islice(loader, 50)) == list(range(200))


@both_platforms
def test_thousands_of_tiny_batches_stay_in_order(load):
    assert flat(load(range(6001), batch_size=2, num_workers=3)) == list(range(6001))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"persistent_workers": True}])
def test_an_epoch_without_batches(load, workers, options):
    dataset = range(3 if "drop_last" in options else 0)
    loader = load(dataset, num_workers=workers or int("persistent_workers" in options), **options)
    assert list(loader) == list(loader) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_error_reaches_the_loop(load, workers):
    def indices():
        yield from range(40)
        raise OSError("the index file is cut short")

    with pytest.raises(OSError, match="cut short"):
        list(load(Numbers(), sampler=indices(), num_workers=workers))


def test_a_batch_sampler_that_reuses_its_list(load):
    def batches():
        batch = []
        for index in range(40):
            batch.append(index)
            if len(batch) == 4:
                yield batch
                batch.clear()

    assert flat(load(range(40), batch_sampler=batches())) == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_equal_stocks(workers):
    def epochs(loader_class):
        torch.manual_seed(0)
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        loader = loader_class(pipe, batch_size=3, shuffle=True, num_workers=workers)
        return [list(loader), list(loader), torch.rand(1)]

    assert_same(epochs(stoker.DataLoader), epochs(Stock))
