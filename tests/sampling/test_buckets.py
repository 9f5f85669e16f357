"""`Buckets`: batches within a budget of tokens, on any number of ranks."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from loader_kit import flat
from stream_kit import saved

import stoker


def rows(batches):
    return [batch.tolist() for batch in batches]


def log_normal(count, seed=0):
    return np.random.default_rng(seed).lognormal(5, 0.8, count).astype(int).clip(1, 2048)


@pytest.fixture
def as_rank(monkeypatch):
    def as_rank(rank, world):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world))

    return as_rank


@pytest.mark.parametrize("seed", range(40))
def test_every_sample_comes_within_the_limits_in_equal_steps(seed, as_rank):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, top := rng.choice([3, 200, 70000]), rng.choice([1, 5, 900]))
    most, samples = int(top * rng.choice([1, 3, 40])), [None, 1, 7][seed % 3]
    world, shares = int(rng.integers(1, 6)), []
    for rank in range(world):
        as_rank(rank, world)
        buckets = stoker.Buckets(lengths, most, max_samples=samples, shuffle=seed % 4, seed=seed)
        buckets.set_epoch(seed)
        shares.append(list(buckets))
        assert len(shares[-1]) == len(buckets) == len(shares[0])
    batches = [batch for share in shares for batch in share]
    assert all(0 < len(b) <= (samples or most) for b in batches)
    assert all(len(b) * lengths[b].max() <= most for b in batches)
    counts = Counter(index for batch in batches for index in batch)
    assert sorted(counts) == list(range(len(lengths)))
    assert counts.total() == max(len(lengths), len(batches))


def test_little_padding_similar_costs_and_new_batches(as_rank):
    lengths, costs = log_normal(50_000), []
    for rank in range(4):
        as_rank(rank, 4)
        first, second = list(buckets := stoker.Buckets(lengths, 8192)), list(buckets)
        costs.append([len(batch) * lengths[batch].max() for batch in first])
        assert sum(lengths[batch].sum() for batch in first) > 0.97 * sum(costs[-1])
        assert len(first) == len(second)
        assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 10
    assert np.mean(costs) > 0.95 * np.max(costs, axis=0).mean()


def test_equal_lengths_fill_the_budget():
    assert {len(batch) for batch in stoker.Buckets([128] * 64, 1024)} == {8}


@pytest.mark.parametrize(
    ("lengths", "said"),
    [
        ([3, 4, 99, 100], "sample 2 has length 99: more than max_tokens=50, like 1 other"),
        ({"a": [1], "b": [2, -1]}, "sample 1 of source 'b' .* below 0"),
        ([1.5], "no whole number"),
        (["a"], "whole numbers"),
        ([], "from 1 to"),
    ],
)
def test_bad_lengths_are_named(lengths, said):
    with pytest.raises((TypeError, ValueError), match=said):
        stoker.Buckets(lengths, 50)


def test_the_lengths_of_another_dataset_are_refused(load):
    with pytest.raises(ValueError, match="3 lengths, but the dataset has 4"):
        load(range(4), batch_sampler=stoker.Buckets([1, 2, 3], 9))


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_in_this_epoch_and_the_next(load, workers):
    def make():
        buckets = stoker.Buckets(log_normal(300), 2048)
        return load(range(300), batch_sampler=buckets, num_workers=workers)

    whole = make()
    epochs = [rows(whole) for _ in range(3)]
    assert epochs[0] != epochs[1]
    list(loader := make())
    head = rows(itertools.islice(batches := iter(loader), 5))
    (resumed := make()).load_state_dict(saved(loader.state_dict()))
    assert [head + rows(resumed), rows(resumed)] == epochs[1:]
    del batches


def test_it_resumes_on_other_numbers_of_ranks(load, as_rank):
    seen, state = [], {}
    for world, steps in ((2, 4), (3, 2), (3, 1), (1, None)):
        for rank in reversed(range(world)):
            as_rank(rank, world)
            buckets = stoker.Buckets(log_normal(400), 2048)
            loader = load(range(400), batch_sampler=buckets, num_workers=0)
            loader.load_state_dict(state)
            seen += flat(itertools.islice(batches := iter(loader), steps))
        state = saved(loader.state_dict())
        del batches
    assert sorted(seen) == list(range(400))


def test_a_weighted_mix_moves_on_and_keeps_to_the_budget(load):
    lengths = {"large": log_normal(3000), "small": log_normal(100, 1)}
    data = {name: [(name, n, int(x)) for n, x in enumerate(own)] for name, own in lengths.items()}
    mix = stoker.Mix(data, {"large": 1, "small": 1}, length=2000)
    loader = load(mix, batch_sampler=stoker.Buckets(lengths, 4096), collate_fn=list)
    seen = Counter()
    for _ in range(3):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert all(len(batch) * max(x for _, _, x in batch) <= 4096 for batch in batches)
        seen.update(sample[:2] for batch in batches for sample in batch)
    assert seen == {
        (name, n): 1 if name == "large" else 30 for name in data for n, _ in enumerate(data[name])
    }


def test_under_torchs_loader():
    loader = torch.utils.data.DataLoader(range(300), batch_sampler=stoker.Buckets([7] * 300, 70))
    first, second = flat(loader), flat(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(300))
