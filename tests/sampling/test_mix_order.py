"""What a Mix puts in an epoch, and in which order."""

import itertools
import random
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from loader_kit import printed
from torch.utils import data

from stoker import DataLoader, Mix, StokerWarning

SEEDS = pytest.mark.parametrize("seed", range(20))


def sources(*sizes):
    return [[(source, n) for n in range(size)] for source, size in enumerate(sizes)]


def random_mix(rng, **options):
    sizes = [rng.choice([1, 2, 7, 10, 33, 90]) for _ in range(rng.randint(1, 5))]
    weights = [rng.choice([1, 1.5, 3]) for _ in sizes]
    if options.pop("batched", False):
        options["batch_sizes"] = [rng.randint(1, 5) for _ in sizes]
    return Mix(sources(*sizes), weights, length=rng.randint(14, 80), **options), sizes, weights


def batches(mix, batch_size=4, **options):
    return DataLoader(mix, batch_size, collate_fn=list, **options)


def epoch_of(loader):
    return [sample for batch in loader for sample in batch]


def on_ranks(mix, world, epoch, **options):
    for rank in range(world):
        sampler = data.DistributedSampler(mix, world, rank, seed=3, **options)
        sampler.set_epoch(epoch)
        yield batches(mix, sampler=sampler)


def assert_used_up_before_repeats(samples, sizes):
    for source, size in enumerate(sizes):
        own = [n for s, n in samples if s == source]
        for start in range(0, len(own), size):
            lap = own[start : start + size]
            assert len(set(lap)) == len(lap), (source, own)


@pytest.mark.parametrize("shuffle", [False, True])
def test_by_default_it_is_a_concatenation(shuffle):
    parts = sources(5, 1, 12)
    torch.manual_seed(0)
    ours = [list(batches(Mix(parts), shuffle=shuffle)) for _ in range(2)]
    torch.manual_seed(0)
    stock = data.DataLoader(data.ConcatDataset(parts), 4, shuffle, collate_fn=list)
    assert ours == [list(stock), list(stock)]


@SEEDS
def test_shares_are_exact_and_a_source_is_used_up_before_it_repeats(seed):
    mix, sizes, weights = random_mix(random.Random(seed), batched=seed % 4 > 1)
    loader = batches(mix, shuffle=bool(seed % 2), generator=torch.Generator().manual_seed(seed))
    epochs = [epoch_of(loader) for _ in range(8)]
    for samples in epochs:
        counts = Counter(source for source, _ in samples)
        assert len(samples) == len(mix)
        for source, weight in enumerate(weights):
            assert abs(counts[source] - len(mix) * weight / sum(weights)) < 1
    assert_used_up_before_repeats(list(itertools.chain(*epochs)), sizes)


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_samples_do_not_depend_on_the_batch_size(shuffle):
    def epochs(batch_size):
        mix = Mix(sources(7, 3, 500, 40), [1, 0, 1, 1], length=120)
        loader = batches(mix, batch_size, shuffle=shuffle, generator=torch.Generator())
        return [epoch_of(loader) for _ in range(3)]

    assert epochs(4) == epochs(60)


@SEEDS
def test_ranks_share_out_the_epoch_of_one_process(seed):
    rng = random.Random(seed)
    (mix, sizes, _), world = random_mix(rng), rng.randint(2, 5)
    epochs = []
    for epoch in range(4):
        (whole,) = map(epoch_of, on_ranks(mix, 1, epoch))
        shares = list(map(epoch_of, on_ranks(mix, world, epoch)))
        assert [s for step in zip(*shares, strict=True) for s in step][: len(mix)] == whole
        epochs += whole
    assert_used_up_before_repeats(epochs, sizes)


@SEEDS
def test_with_batch_sizes_all_ranks_take_one_source_a_step(seed):
    rng = random.Random(seed)
    mix, world = random_mix(rng, batched=True)[0], rng.randint(2, 4)
    loaders = list(on_ranks(mix, world, seed % 3, shuffle=seed % 5 > 0))
    steps = list(zip(*loaders, strict=True))
    assert len(steps) == len(loaders[0])
    padding = 0
    for step in steps:
        (source,) = {source for batch in step for source, _ in batch}
        (rows,) = set(map(len, step))
        assert rows <= mix._batch_sizes[source]
        padding += rows * world
    (whole,) = map(epoch_of, on_ranks(mix, 1, seed % 3, shuffle=seed % 5 > 0))
    assert not Counter(whole) - Counter(s for step in steps for batch in step for s in batch)
    assert padding - len(mix) <= (world - 1) * len(mix._sizes)


def test_batch_sizes_follow_drop_last_and_the_samplers_seed_and_epoch():
    mix = Mix(dict(zip("ab", sources(10, 7), strict=True)), batch_sizes={"b": 2, "a": 4})
    assert [len(batch) for batch in batches(mix, 64)] == [4, 4, 2, 2, 2, 2, 1]
    assert [len(batch) for batch in batches(mix, drop_last=True)] == [4, 4, 2, 2, 2]
    assert len(batches(mix, drop_last=True)) == 5
    first, again, later = (epoch_of(*on_ranks(mix, 1, epoch)) for epoch in (1, 1, 2))
    assert first == again != later
    dropping = [epoch_of(loader) for loader in on_ranks(mix, 3, 0, drop_last=True)]
    assert len(set(itertools.chain(*dropping))) == 9 + 6 == 3 * len(dropping[0])


def test_batch_sizes_keep_shapes_apart_even_with_batch_size_none():
    mix = Mix([torch.zeros(4, 2), torch.zeros(3, 5)], batch_sizes=[2, 3], with_source=True)
    seen = [(tuple(x.shape), source.tolist()) for x, source in DataLoader(mix, None)]
    assert seen == [((2, 2), [0, 0]), ((2, 2), [0, 0]), ((3, 5), [1, 1, 1])]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.WeightedRandomSampler([1] * 6, 6)},
        {"sampler": data.RandomSampler(range(6), replacement=True)},
        {"sampler": data.RandomSampler(range(6), num_samples=3)},
        {"sampler": data.DistributedSampler(range(4), 2, 0)},
        {"sampler": [0, 1]},
        {"batch_sampler": [[0, 1]]},
    ],
)
def test_batch_sizes_refuse_other_samplers(options):
    with pytest.raises(ValueError, match="batch_sizes makes its own batches"):
        DataLoader(Mix(sources(2, 4), batch_sizes=[1, 2]), **options)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"temperature": 1}, [10, 90]),
        ({"temperature": 2}, [25, 75]),
        ({"temperature": float("inf")}, [50, 50]),
        ({"length": 20}, [2, 18]),
        ({"weights": [0.7, 0.3], "length": 10}, [7, 3]),
        ({"weights": [0, 1], "length": 10}, [0, 10]),
        ({"weights": np.array([1, 3], np.float32)}, [25, 75]),
        ({"weights": list(torch.tensor([3.0, 1.0]))}, [75, 25]),
    ],
)
def test_shares(options, counts):
    samples = epoch_of(batches(Mix(sources(10, 90), **options), shuffle=True))
    assert [sum(source == one for source, _ in samples) for one in (0, 1)] == counts


def test_a_shuffled_share_comes_from_all_over_its_source():
    samples = epoch_of(batches(Mix(sources(1000), length=50), shuffle=True))
    assert {n // 100 for _, n in samples} == set(range(10))


def test_a_look_at_one_batch_does_not_use_up_an_epoch():
    loader = batches(Mix(sources(100), length=12))
    next(iter(loader))
    assert epoch_of(loader) + epoch_of(loader) == sources(24)[0]


def test_a_mix_inside_a_mix_carries_on_too():
    inner = Mix(sources(2, 12), [1, 2], length=6)
    loader = batches(Mix([inner, [(2, 0)]]), shuffle=True)
    seen = {sample for _ in range(3) for sample in epoch_of(loader)}
    assert seen == set(itertools.chain(*sources(2, 12, 1)))


def test_it_indexes_like_a_list():
    mix = Mix({"a": [1, 2], "b": [3]}, with_source=True)
    assert list(mix) == [(1, 0), (2, 0), (3, 1)]
    assert mix[-1] == mix[np.int64(2)] == mix[torch.tensor(2)] == (3, 1)


def test_stats_count_each_source():
    loader = DataLoader(Mix({"few": [1, 2], "many": range(9)}), 4, shuffle=True)
    list(loader), list(loader)
    stats = loader.stats().sources
    assert {name: one.samples for name, one in stats.items()} == {"few": 4, "many": 18}
    assert all(one.seconds > 0 for one in stats.values())


@pytest.mark.parametrize(
    ("options", "loss"),
    [({"length": 10}, "same part of each large source"), ({"batch_sizes": [1, 2]}, "no effect")],
)
def test_what_another_loader_or_a_wrapper_would_lose_is_said(options, loss):
    mix = Mix(sources(5, 45), **options)
    loader = batches(data.StackDataset(mix))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(loader)
    with pytest.warns(StokerWarning, match=loss):
        list(loader)


def test_a_share_that_rounds_to_nothing_is_said():
    with pytest.warns(StokerWarning, match="source 'rare' rounds to 0"):
        Mix({"common": range(9), "rare": [1]}, [1000, 1])


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"a": [1], "b": []}, {}, "source 'b' is empty"),
        (["data/a"], {}, r"source 0 \(str\) is not a map-style"),
        ([data.DataLoader([1])], {}, r"source 0 \(DataLoader\)"),
        ([], {}, "at least one source"),
        (data.TensorDataset(torch.ones(2, 2)), {}, "not a single dataset"),
        (torch.ones(2, 2), {}, "not a single dataset"),
        *(
            ({"a": [1], "b": [2]}, options, message)
            for options, message in [
                ({"weights": [1, -1]}, "weight of source 'b'"),
                ({"weights": [float("nan"), 1]}, "weight of source 'a'"),
                ({"weights": [1, float("inf")]}, "weight of source 'b'"),
                ({"weights": [1, "2"]}, "weight of source 'b'"),
                ({"weights": [0, 0]}, "every source has the weight 0"),
                ({"weights": [1]}, "source 'b' has none"),
                ({"weights": [1, 1, 1]}, "3 entries for 2 sources"),
                ({"weights": {"a": 1}}, "no entry for source 'b'"),
                ({"weights": {"a": 1, "b": 1, "c": 1}}, "'c', which is no source"),
                ({"weights": [1, 1], "temperature": 2}, "not both"),
                ({"temperature": 0}, "temperature must be"),
                ({"length": 0}, "length must be"),
                ({"length": 2.5}, "length must be"),
                ({"batch_sizes": 4}, "one entry per source"),
                ({"batch_sizes": [4, 0]}, "batch size of source 'b'"),
            ]
        ),
    ],
)
def test_bad_arguments_are_named(parts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mix(parts, **options)


class Breaks(list):
    def __getitem__(self, index):
        return 1 // (index != 7)


def test_in_a_subset_it_moves_on_and_an_error_names_the_sample_of_that_epoch():
    mix = Mix([Breaks(range(20))], length=4)
    loader = DataLoader(data.Subset(mix, [3, 0]), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(loader)
    with pytest.raises(ZeroDivisionError) as raised:
        list(loader)
    assert "index 7 of dataset.dataset's source 0" in printed(raised.value)


def test_in_a_subset_it_stays_fixed_under_a_sampler_that_may_know_its_indices():
    loader = DataLoader(data.Subset(Mix([range(20)], length=4), [3, 0]), 2, sampler=[1, 0])
    with pytest.warns(StokerWarning, match="may rely on what each index holds"):
        assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 3]] * 2
