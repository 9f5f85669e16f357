"""Orders of many indices equal torch's, and take little memory."""

import tracemalloc

import many_kit as kit
import pytest
import torch
from torch.utils import data

from stoker import DataLoader

COUNT = 40_003
SAMPLERS = {
    "shuffled": lambda n: data.RandomSampler(range(n)),
    "generator": lambda n: data.RandomSampler(range(n), generator=kit.seeded(1)),
    "fewer": lambda n: data.RandomSampler(range(n), num_samples=n // 2, generator=kit.seeded(1)),
    "more": lambda n: data.RandomSampler(range(n), num_samples=n + 77),
    "subset": lambda n: data.SubsetRandomSampler(range(n - 1, 5, -1)),
    "weighted": lambda n: data.WeightedRandomSampler(torch.ones(n), n, generator=kit.seeded(2)),
    "padded": lambda n: data.DistributedSampler(range(n), 4, 3, seed=3),
    "cut": lambda n: data.DistributedSampler(range(n), 4, 1, drop_last=True),
    "in order": lambda n: data.DistributedSampler(range(n), 4, 3, shuffle=False),
}


@pytest.mark.filterwarnings("ignore:.*epoch has not changed")
@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_order_and_the_draws_are_torchs(kind):
    def two_epochs(make):
        torch.manual_seed(0)
        loader = make(range(COUNT), 5000, sampler=SAMPLERS[kind](COUNT), collate_fn=list)
        return list(loader), list(loader), torch.rand(()).item()

    ours = two_epochs(lambda *arguments, **named: DataLoader(*arguments, repair=False, **named))
    assert ours == two_epochs(data.DataLoader)
    assert type(ours[0][0][0]) is int


def peak_bytes(action):
    """Of Python's objects and NumPy's arrays."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", SAMPLERS)
def test_no_list_of_all_indices_is_made(kind):
    loader = DataLoader(range(10**6), 4, sampler=SAMPLERS[kind](10**6))
    assert peak_bytes(lambda: next(iter(loader))) < 4 << 20


@pytest.mark.parametrize("ranks", [None, 7])
def test_resuming_an_unshuffled_loader_takes_no_memory(ranks):
    def make():
        numbers = range(10**12)
        sampler = ranks and data.DistributedSampler(numbers, ranks, 6, shuffle=False)
        return DataLoader(numbers, 4, sampler=sampler)

    batches = iter(loader := make())
    kit.take(batches, 2)
    (again := make()).load_state_dict(loader.state_dict())
    assert kit.take(again, 2) == kit.take(batches, 2)
