"""Resuming on other ranks than the one that saved, and on another number of them."""

import random
from collections import Counter

import pytest
import torch
from loader_kit import SavesItsPlace
from torch.utils import data

from stoker import DataLoader, Mix, StokerError
from stoker._sampling.rank_shares import deal, remainder


def loaders(dataset, world, batch_size, state=None, epoch=None, **options):
    for rank in range(world):
        sampler = data.DistributedSampler(dataset, world, rank, seed=5, **options)
        loader = DataLoader(dataset, batch_size, sampler=sampler, collate_fn=list)
        if epoch is not None:
            sampler.set_epoch(epoch)
        loader.load_state_dict(state or {})
        yield loader


def samples_of(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("drop_last", [False, True])
def test_dealing_is_torchs(drop_last):
    for length in range(1, 12):
        for world in range(1, 8):
            for rank in range(world):
                sampler = data.DistributedSampler(range(length), world, rank, False, 0, drop_last)
                assert deal(list(range(length)), sampler) == list(sampler)
                sampler.shuffle = True
                sampler.set_epoch(length)
                assert list(remainder(sampler, 0, 1, None)) == list(sampler)[1:]


def test_a_jump_into_a_long_epoch_lands_where_torchs_sampler_would_be():
    ours, stock = (data.RandomSampler(range(40_000), generator=torch.Generator()) for _ in "ab")
    assert list(remainder(ours, 0, 7, None)) == list(stock)[7:]
    assert torch.equal(ours.generator.get_state(), stock.generator.get_state())


@pytest.mark.parametrize("seed", range(45))
@pytest.mark.many_cases
def test_any_ranks_state_serves_any_world_size_again_and_again(seed):
    rng = random.Random(seed)
    parts = [range(7), range(100, 180), range(200, 220)]
    dataset = [
        range(rng.randint(30, 90)),
        Mix(parts, [1, 1, 1], length=61),
        Mix(parts, [1, 1, 1], length=61, batch_sizes=[2, 3, 1]),
    ][seed % 3]
    shuffle = seed % 4 > 0
    whole = samples_of(*loaders(dataset, 1, 4, epoch=3, shuffle=shuffle))
    state, seen, world, batch_size, over = None, [], 0, 0, False
    while not over:
        if world != (world := rng.randint(1, 4)):
            batch_size = rng.randint(1, 3)
        ranks = list(
            loaders(dataset, world, batch_size, state, None if state else 3, shuffle=shuffle)
        )
        steps, count = zip(*ranks, strict=True), rng.randint(not state, 5)
        for _ in range(count):
            seen += samples_of(next(steps))
            if over := not ranks[0].state_dict()["midway"]:
                break
        state = rng.choice(ranks).state_dict()
    assert not Counter(whole) - Counter(seen)
    assert len(seen) - len(whole) <= 3 * (3 if seed % 3 == 2 else 1)
    following = samples_of(*loaders(dataset, 1, 4, state, shuffle=shuffle))
    assert following == samples_of(*loaders(dataset, 1, 4, epoch=4, shuffle=shuffle))


def test_the_rest_is_dealt_in_the_same_order():
    (whole,) = map(samples_of, loaders(range(50), 1, 5, epoch=2))
    first = next(loaders(range(50), 2, 5, epoch=2))
    batches = iter(first)
    next(batches), next(batches)
    shares = map(samples_of, loaders(range(50), 3, 5, first.state_dict()))
    assert samples_of(zip(*shares, strict=True)) == whole[20:]


def stopped(make, monkeypatch, then_rank=1, then_world=2):
    """A loader on another rank that is given the state of rank 0 of 2, after one batch."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    loader = make(0, 2)
    next(iter(loader))
    state = loader.state_dict()
    monkeypatch.setenv("WORLD_SIZE", str(then_world))
    monkeypatch.setenv("RANK", str(then_rank))
    loader = make(then_rank, then_world)
    loader.load_state_dict(state)
    return loader


class Strided(data.IterableDataset):
    def __init__(self, rank, world):
        self.items = range(rank, 20, world)

    def __iter__(self):
        return iter(self.items)


class Counting(SavesItsPlace, data.DistributedSampler):
    share = data.DistributedSampler.__iter__


class Listing(Counting):
    def state_dict(self):
        return {"done": self.done, "indices": list(data.DistributedSampler.__iter__(self))}


def with_sampler(kind):
    return lambda rank, world: DataLoader(range(20), 2, sampler=kind(range(20), world, rank, False))


def with_generator(seed):
    def make(rank, world):
        return DataLoader(range(20), 2, True, generator=torch.Generator().manual_seed(seed(rank)))

    return make


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda rank, world: DataLoader(Strided(rank, world), 2), "iterable dataset"),
        (lambda rank, world: DataLoader(range(20), 2, True), "random generator"),
        (with_generator(lambda rank: rank), "random generator"),
        (with_sampler(Listing), "that rank's sampler"),
    ],
)
def test_what_is_specific_to_a_rank_is_refused_on_another(make, reason, monkeypatch):
    with pytest.raises(StokerError, match=f"specific to rank 0, because .*{reason}.* is rank 1"):
        stopped(make, monkeypatch)


@pytest.mark.filterwarnings("ignore:.*is replayed from")
@pytest.mark.parametrize(
    "make",
    [
        with_sampler(Counting),
        with_generator(lambda rank: 7),
        lambda rank, world: DataLoader(data.Subset(range(20), range(rank, 20, world)), 2),
        lambda rank, world: DataLoader(range(20), 2, sampler=list(range(rank, 20, world))),
    ],
)
def test_what_all_ranks_have_alike_is_not(make, monkeypatch):
    rest = stopped(make, monkeypatch)
    assert torch.equal(torch.cat(list(rest)), torch.cat(list(make(1, 2))[1:]))


def test_a_ranks_own_generator_is_not_overwritten_between_epochs(monkeypatch):
    make = with_generator(lambda rank: rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    list(first := make(0, 2))
    state = first.state_dict()
    monkeypatch.setenv("RANK", "1")
    (second := make(1, 2)).load_state_dict(state)
    assert second.generator.initial_seed() == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda rank, world: DataLoader(Strided(rank, world), 2),
        lambda rank, world: DataLoader(range(20), 2, sampler=list(range(rank, 20, world))),
        with_sampler(Counting),
    ],
)
def test_other_ways_to_shard_refuse_another_world_size(make, monkeypatch):
    with pytest.raises(StokerError, match="world size of 2, and now it is 3"):
        stopped(make, monkeypatch, 0, 3)
