"""A stream that gives every worker the same items raises before any of them comes twice."""

import itertools
import random

import numpy as np
import pytest
import torch
from loader_kit import Items, flat, under, worker_id

import stoker


def marked(number):
    """Two of these differ in one element of many."""
    item = np.zeros(50_000, np.int32)
    item[12_345] = number
    return item


UNSHARDED = {
    "short": lambda: range(6),
    "long": lambda: range(500),
    "endless": itertools.count,
    "large": lambda: map(marked, range(100)),
    "shuffled": lambda: random.sample(range(40), 40),
    "shuffled, as long as is watched": lambda: random.sample(range(64), 64),
}


@under("fork", "spawn")
@pytest.mark.parametrize("kind", UNSHARDED)
@pytest.mark.parametrize("batch_size", [None, 3, 100])
@pytest.mark.many_cases
def test_it_raises_with_the_fixes_before_a_repeat(load, kind, batch_size):
    seen = []
    with pytest.raises(stoker.StokerError, match=r"get_worker_info.*stoker.Stream.*repair=False"):
        for batch in load(Items(UNSHARDED[kind]), batch_size=batch_size, num_workers=3):
            rows = torch.as_tensor(batch).reshape(len(batch) if batch_size else 1, -1)
            seen += rows.sum(1).tolist()
    assert len(seen) == len(set(seen)) > 0


HEALTHY = {
    "a long common header": lambda: [*range(40), *range(100 + worker_id(), 200, 2)],
    "few values": lambda: [number % 3 for number in range(90)],
    "a small pool": lambda: (n for _ in range(3) for n in random.sample(range(32), 32)),
    "one value": lambda: [7] * 90,
    "drawn with replacement": lambda: random.Random(worker_id()).choices(range(150), k=90),
}


@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize("batch_size", [1, 16])
def test_items_that_only_overlap_come_as_on_torchs_loader(load, kind, batch_size):
    stream = Items(HEALTHY[kind])
    stock = torch.utils.data.DataLoader(
        stream, batch_size, num_workers=2, multiprocessing_context="fork"
    )
    torch.manual_seed(0)
    expected = flat(stock)
    torch.manual_seed(0)
    assert flat(load(stream, batch_size=batch_size)) == expected


@pytest.mark.parametrize(
    "items",
    [lambda: range(worker_id() // 2, 300, 2), lambda: range(random.randrange(1), 100)],
    ids=["only some workers", "a shard that is drawn at random"],
)
def test_workers_that_may_agree_by_chance_bring_no_error(load, reports, items):
    assert len(flat(load(Items(items), num_workers=3))) >= 300


def test_a_small_budget_does_not_let_a_repeat_through(load, reports):
    batches = iter(load(Items(UNSHARDED["large"]), batch_size=8, memory="4MB"))
    next(batches)
    with pytest.raises(stoker.StokerError, match="same items"):
        next(batches)
