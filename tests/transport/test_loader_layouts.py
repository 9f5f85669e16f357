"""Random nested samples, some of them odd, must collate as they do with no workers."""

import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from loader_kit import MB, Calls, assert_same, outcomes
from torch.utils.data import DataLoader

Pair = namedtuple("Pair", "left right")
LEAVES = [
    lambda n, size: n,
    lambda n, size: n / 7,
    lambda n, size: n % 3 == 0,
    lambda n, size: f"text {n}",
    lambda n, size: np.float32(n),
    lambda n, size: torch.tensor(n),
    lambda n, size: torch.zeros(0, 3),
    lambda n, size: torch.arange(size) + n,
    lambda n, size: (torch.arange(2 * size) + n).float().view(size, 2).T,
    lambda n, size: (torch.arange(size) + n).bfloat16()[::2],
    lambda n, size: torch.full((2,), complex(n, 1)).conj(),
    lambda n, size: np.arange(size, dtype=np.int32) + n,
    lambda n, size: np.asfortranarray(np.arange(2 * size).reshape(2, size) + n),
]
ODD_LEAVES = [*LEAVES, lambda n, size: 2**63, lambda n, size: None]


def random_maker(rng, odd_indices, size, depth=2):
    if depth == 0 or rng.random() < 0.3:
        usual, odd = rng.choice(LEAVES), rng.choice(ODD_LEAVES)
        odd = odd if rng.random() < 0.4 else usual
        return lambda n: (odd if n in odd_indices else usual)(n, size)
    parts = [random_maker(rng, odd_indices, size, depth - 1) for _ in range(2)]
    contain = rng.choice(
        [list, tuple, Pair._make, lambda items: dict(zip("ab", items, strict=True))]
    )
    return lambda n: contain([part(n) for part in parts])


@pytest.mark.parametrize(("size", "seeds"), [(6, 50), (20_000, 15), (MB // 2, 6)])
@pytest.mark.many_cases
def test_random_layouts_collate_as_stock_does(load, size, seeds):
    for seed in range(seeds):
        rng = random.Random(f"{size} {seed}")
        length = 41 if size < MB // 2 else 17
        dataset = Calls(random_maker(rng, set(rng.sample(range(length), 2)), size), length)
        ours, theirs = outcomes(load(dataset)), outcomes(DataLoader(dataset, 4))
        for our, their in zip(ours, theirs, strict=True):
            if isinstance(their, Exception):
                assert isinstance(our, Exception), seed  # Of two faults, either may be named.
            else:
                assert_same(our, their, f"seed {seed}: batch")
