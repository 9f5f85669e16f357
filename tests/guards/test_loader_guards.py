"""Guards against repeated randomness, repeated samples and idle workers, with healthy twins."""

import itertools
import random
import time
import types

import numpy as np
import pytest
import torch
from loader_kit import Calls, Items, Numbers, Shards, everywhere, flat, worker_id
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, get_worker_info

GENERATORS = {
    "numpy": (np.random.default_rng, lambda rng: rng.random()),
    "legacy numpy": (np.random.RandomState, lambda rng: rng.rand()),
    "random": (random.Random, lambda rng: rng.random()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda rng: torch.rand((), generator=rng, dtype=float).item(),
    ),
}


class Augmented(Numbers):
    def __init__(self, kind="numpy"):
        super().__init__(64)
        self.kind = kind
        self.transforms = [None, types.SimpleNamespace(rng=GENERATORS[kind][0](0))]

    def __getitem__(self, index):
        return GENERATORS[self.kind][1](self.transforms[1].rng)


def two_epochs(loader):
    return list(loader) + list(loader)


@everywhere
@pytest.mark.many_cases
def test_a_cloned_generator_is_named_once(load, reports):
    two_epochs(load(Augmented(), repair=False))
    assert "worker_init_fn" in reports.one_warning(r"dataset\.transforms\[1\]\.rng")


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("workers", [1, 2], ids=["across epochs", "across workers"])
@pytest.mark.many_cases
def test_every_kind_of_cloned_generator(load, reports, kind, workers):
    two_epochs(load(Augmented(kind), num_workers=workers, repair=False))
    reports.one_warning(r"dataset\.transforms\[1\]\.rng")


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_reseeded_by_worker_init_fn_is_fine(load, kind):
    def init(_worker):
        info = get_worker_info()
        info.dataset.transforms[1].rng = GENERATORS[kind][0](info.seed % 2**32)

    assert len(set(flat(two_epochs(load(Augmented(kind), worker_init_fn=init))))) == 128


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_generator_with_only_one_copy_is_fine(load, options):
    assert len(set(flat(two_epochs(load(Augmented(), **options))))) == 128


def test_a_generator_that_is_unused_or_reseeded_for_each_sample_is_fine(load):
    class PerSample(Numbers):
        def __init__(self):
            super().__init__()
            self.used_for_the_split, self.rng = np.random.default_rng(0), random.Random(0)

        def __getitem__(self, index):
            self.rng.seed(index)
            return self.rng.random()

    assert len(set(flat(two_epochs(load(PerSample()))))) == 32


def test_a_stream_that_shuffles_alike_in_order_to_shard_is_fine(load):
    class Shuffled(IterableDataset):
        def __init__(self):
            self.rng = random.Random(0)

        def __iter__(self):
            return iter(self.rng.sample(range(64), 64)[worker_id() :: 2])

    assert sorted(flat(load(Shuffled()))) == list(range(64))


@everywhere
def test_an_unsharded_stream_warns_once(load, reports):
    assert len(flat(two_epochs(load(Items(lambda: range(64)), repair=False)))) == 256
    assert "get_worker_info" in reports.one_warning("same|duplicate")


@pytest.mark.parametrize(
    "item",
    [str, lambda n: {"x": torch.full((100_000,), n), "name": "a"}, lambda n: (np.ones(3), n / 2)],
    ids=["text", "large", "tuple"],
)
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.many_cases
def test_an_unsharded_stream_of_any_items_warns(load, reports, item, batch_size):
    list(load(Items(lambda: map(item, range(64))), batch_size=batch_size, repair=False))
    reports.one_warning("same|duplicate")


@pytest.mark.parametrize(
    "items",
    [
        lambda: range(worker_id(), 64, 2),
        lambda: (torch.rand(2) for _ in range(32)),
        lambda: itertools.chain(["header"], map(str, range(worker_id(), 64, 2))),
        lambda: (torch.cat([torch.zeros(99_999), torch.rand(1)]) for _ in range(32)),
    ],
    ids=["sharded", "random", "same first item", "same padding"],
)
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.many_cases
def test_streams_that_differ_between_workers_are_fine(load, items, batch_size):
    assert len(list(load(Items(items), batch_size=batch_size))) >= 16


def test_an_unsharded_stream_with_one_worker_is_fine(load):
    assert len(flat(two_epochs(load(Items(lambda: range(64)), num_workers=1)))) == 128


@everywhere
@pytest.mark.many_cases
def test_a_stream_with_fewer_shards_than_workers_warns_once(load, reports):
    assert len(flat(two_epochs(load(Shards(20, 0, 0), num_workers=3)))) == 40
    assert "num_workers" in reports.one_warning("shard")


def test_an_empty_stream_is_fine(load):
    assert list(load(Shards(0, 0))) == []


def distributed(shuffle=True):
    return DistributedSampler(range(32), num_replicas=2, rank=0, shuffle=shuffle)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("inside_a_batch_sampler", [False, True])
def test_a_forgotten_set_epoch_warns_once(load, reports, workers, inside_a_batch_sampler):
    options = {"sampler": distributed()}
    if inside_a_batch_sampler:
        options = {"batch_sampler": BatchSampler(distributed(), 4, False)}
    loader = load(range(32), num_workers=workers, repair=False, **options)
    list(loader)
    assert not reports.said()
    two_epochs(loader)
    reports.one_warning("set_epoch")


def test_set_epoch_after_a_peek_at_one_batch_is_fine(load):
    loader = load(range(32), sampler=distributed())
    next(iter(loader))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        assert len(flat(loader)) == 16


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_needs_no_set_epoch(load, mode):
    with mode():
        assert len(two_epochs(load(range(32), sampler=distributed()))) == 8


def test_a_sampler_that_does_not_shuffle_needs_no_set_epoch(load):
    assert len(two_epochs(load(range(32), sampler=distributed(shuffle=False)))) == 8


def read_slowly(index):
    time.sleep(0.01)
    return index


def until_warned(loader, reports, seconds):
    deadline = time.monotonic() + seconds
    for _ in loader:
        if reports.warnings() or time.monotonic() > deadline:
            return


def test_workers_that_wait_on_io_while_the_loop_waits_for_them(load, reports):
    until_warned(load(Calls(read_slowly, 10**6)), reports, 30)
    assert "cached" in reports.one_warning("threads")


def test_workers_that_wait_on_io_but_keep_up_are_fine(load):
    for _ in load(Calls(read_slowly, 200)):
        time.sleep(0.1)


def test_workers_that_compute_are_fine_even_when_they_outnumber_the_cores(load):
    def compute(index):
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            pass
        return index

    deadline = time.monotonic() + 5
    assert any(time.monotonic() > deadline for _ in load(Calls(compute, 10**6), num_workers=8))
