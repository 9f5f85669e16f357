"""Datasets, samplers and streams whose batches show their order and their random draws."""

import io
import itertools
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Numbers(Dataset):
    def __init__(self, length, first=0):
        self.length, self.first = length, first
        self.loaded = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if not 0 <= index < self.length:
            raise IndexError(index)
        self.loaded.append(index)
        return self.first + index


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Noisy(Numbers):
    def __getitem__(self, index):
        return self.first + index, *draws()


class NoisyBatches(Numbers):
    def __getitems__(self, indices):
        return [(index, *draws()) for index in indices]


class Broken(Numbers):
    def __init__(self, length, bad):
        super().__init__(length)
        self.bad = bad

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"cannot read {index}")
        return index


class Shuffler:
    """Has no state_dict. Its generator, if it is given one, lives on from epoch to epoch."""

    def __init__(self, length, generator=None):
        self.length, self.rng = length, generator

    def __len__(self):
        return self.length

    def __iter__(self):
        order = list(range(self.length))
        (self.rng or np.random).shuffle(order)
        return iter(order)


class Buckets:
    """A batch sampler with batches of several sizes, and no length."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng = random.Random(self.epoch)
        order = iter(rng.sample(range(self.length), self.length))
        while batch := list(itertools.islice(order, rng.randint(1, 5))):
            yield batch


class Bookmarked:
    """A sampler with a state that holds arrays. It carries on across epochs."""

    def __init__(self, length):
        self.rng = np.random.RandomState(0)
        self.length, self.order, self.at, self.pulls = length, None, length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        if self.at == self.length:
            self.order, self.at = self.rng.permutation(self.length), 0
        while self.at < self.length:
            self.at += 1
            self.pulls += 1
            yield int(self.order[self.at - 1])

    def state_dict(self):
        return {"order": self.order, "at": self.at, "rng": self.rng.get_state()}

    def load_state_dict(self, state):
        self.order, self.at = state["order"], state["at"]
        self.rng.set_state(state["rng"])


def shard(length):
    """Workers get shares of unequal length."""
    info = get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    return [n for n in range(length) if max(0, n - 5) % workers == worker]


class Stream(IterableDataset):
    def __init__(self, length, shuffles=False):
        self.length, self.shuffles = length, shuffles

    def __iter__(self):
        items = shard(self.length)
        if self.shuffles:
            random.shuffle(items)
        for item in items:
            yield (item, *draws()) if get_worker_info() else item


class SavingStream(Stream):
    """As torchdata's examples: a loaded state makes the next `iter()` start further on."""

    start = at = reads = 0

    def __iter__(self):
        items = shard(self.length)
        if self.shuffles:
            random.shuffle(items)
        self.at, self.start = self.start, 0
        for item in items[self.at :]:
            self.at += 1
            self.reads += 1
            yield item, torch.rand(()).item()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Reader:
    def __init__(self, items):
        self.items, self.at = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.items):
            raise StopIteration
        self.at += 1
        return self.items[self.at - 1], torch.rand(()).item()

    def state_dict(self):
        return {"at": np.int64(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class ReaderStream(Stream):
    def __iter__(self):
        items = shard(self.length)
        return Reader([items[at] for at in torch.randperm(len(items))])


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_states():
    return torch.get_rng_state().tolist(), listed(np.random.get_state()), random.getstate()


def set_global_states(states):
    torch.set_rng_state(torch.tensor(states[0], dtype=torch.uint8))
    np.random.set_state(tuple(states[1]))
    random.setstate(states[2])


def listed(value):
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [listed(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def flat(batches):
    return [number for batch in batches for number in listed(batch)]


def take(batches, count):
    return [listed(batch) for batch in itertools.islice(batches, count)]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
