"""Every kind of loader that can be resumed, by name."""

import random

import many_kit as kit
import numpy as np
import pytest
import torch
from many_kit import Noisy, seeded
from torch.utils import data

from stoker import DataLoader, Mix, Zip


def sources():
    return [Noisy(5), Noisy(31, 100), Noisy(9, 200)]


def weighted(**options):
    return Mix(sources(), [2, 2, 1], length=19, **options)


def sharded(dataset, batch_size=3, kind=data.DistributedSampler, **options):
    return DataLoader(dataset, batch_size, sampler=kind(dataset, 2, 1, seed=7), **options)


def torchdata(name):
    return getattr(pytest.importorskip("torchdata.stateful_dataloader.sampler"), name)


def hugging_face(shuffles):
    datasets = pytest.importorskip("datasets", "2")
    stream = datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(num_shards=5)
    return stream.shuffle(seed=1, buffer_size=4) if shuffles else stream


def reseed(worker):
    kit.seed_all(torch.initial_seed() % 1000 + 1)


def noisy_collate(samples):
    return samples, kit.draws()


def sampled(sampler, batch_size=4, **options):
    return DataLoader(Noisy(18), batch_size, sampler=sampler, **options)


def shuffled(dataset, batch_size=4, **options):
    return DataLoader(dataset, batch_size, shuffle=True, **options)


def sharing_a_generator(**options):
    generator = seeded(1)
    loaders = [shuffled(Noisy(n), generator=generator, **options) for n in (7, 18)]
    return Zip(loaders, mode="cycle")


# Loaders that may come back with another number of workers.
FLEXIBLE = {
    "sequential": lambda **o: DataLoader(Noisy(16), 4, **o),
    "shuffled": lambda **o: shuffled(Noisy(18), **o),
    "drop_last": lambda **o: shuffled(Noisy(18), drop_last=True, **o),
    "one batch": lambda **o: shuffled(Noisy(3), **o),
    "unbatched": lambda **o: shuffled(Noisy(5), None, **o),
    "generator": lambda **o: shuffled(Noisy(16), generator=seeded(1), **o),
    "getitems": lambda **o: shuffled(kit.NoisyBatches(18), collate_fn=noisy_collate, **o),
    "subset": lambda **o: shuffled(data.random_split(Noisy(30), [17, 13], seeded(2))[0], **o),
    "skipping": lambda **o: shuffled(kit.Broken(18, {3, 4}), on_error="skip", **o),
    "threads": lambda **o: shuffled(kit.Numbers(18), threads=3, **o),
    "replacement": lambda **o: sampled(data.RandomSampler(range(18), True, 41), 8, **o),
    "weighted sampler": lambda **o: sampled(data.WeightedRandomSampler(range(18), 15), **o),
    "list": lambda **o: sampled([3, 3, 1, 17, 3, 2, 0], 2, **o),
    "distributed": lambda **o: sharded(Noisy(23), **o),
    "distributed, unbatched": lambda **o: sharded(Noisy(9), None, **o),
    "numpy's generator": lambda **o: sampled(kit.Shuffler(18), **o),
    "eager sampler": lambda **o: sampled(kit.Shuffler(5), None, **o),
    "own generator": lambda **o: sampled(kit.Shuffler(18, np.random.default_rng(1)), **o),
    "own Random": lambda **o: sampled(kit.Shuffler(18, random.Random(1)), **o),
    "buckets": lambda **o: DataLoader(Noisy(18), batch_sampler=kit.Buckets(18), **o),
    "own state": lambda **o: sampled(kit.Bookmarked(18), **o),
    "torchdata": lambda **o: sampled(torchdata("RandomSampler")(range(18)), **o),
    "torchdata, distributed": lambda **o: sharded(
        Noisy(24), kind=torchdata("StatefulDistributedSampler"), **o
    ),
    "mix": lambda **o: shuffled(Mix(sources(), with_source=True), 12, **o),
    "weighted mix": lambda **o: shuffled(weighted(), **o),
    "weighted mix, in order": lambda **o: DataLoader(weighted(), 4, **o),
    "weighted mix, distributed": lambda **o: sharded(weighted(), **o),
    "batch_sizes": lambda **o: shuffled(weighted(batch_sizes=[3, 4, 2]), **o),
    "batch_sizes, distributed": lambda **o: sharded(weighted(batch_sizes=[3, 2, 1]), **o),
    "zip": lambda **o: Zip([shuffled(Noisy(22), **o), shuffled(Noisy(14), **o)]),
    "zip of stock loaders": lambda **o: Zip(
        {n: data.DataLoader(Noisy(n), 4, shuffle=True, **o) for n in (12, 30)}
    ),
    "zip, cycling": lambda **o: Zip([shuffled(Noisy(n), **o) for n in (7, 19, 3)], mode="cycle"),
    "zip of mixes": lambda **o: Zip(
        [sharded(weighted(), **o), shuffled(weighted(), 3, **o)], mode="cycle"
    ),
}
# Loaders whose later batches depend on how many workers there are, or on how far they prefetch.
RIGID = {
    "worker_init_fn": lambda **o: shuffled(Noisy(18), worker_init_fn=reseed, **o),
    "stream": lambda **o: DataLoader(kit.Stream(18), 3, **o),
    "shuffled stream": lambda **o: DataLoader(kit.Stream(17, True), 3, drop_last=True, **o),
    "saving stream": lambda **o: DataLoader(kit.SavingStream(18), 3, **o),
    "saving, shuffled stream": lambda **o: DataLoader(kit.SavingStream(9, True), None, **o),
    "saving iterator": lambda **o: DataLoader(kit.ReaderStream(17), 3, **o),
    "hugging face": lambda **o: DataLoader(hugging_face(False), 4, **o),
    "hugging face, shuffled": lambda **o: DataLoader(hugging_face(True), 4, **o),
    "zip, one generator": sharing_a_generator,
    "zip, cutting a saving sampler": lambda **o: Zip(
        [sharded(Noisy(60), kind=torchdata("StatefulDistributedSampler"), **o), sampled(range(9))]
    ),
    "zip with a stream": lambda **o: Zip(
        [shuffled(Noisy(40), **o), DataLoader(kit.Stream(12), 3, **o)]
    ),
    "zip, cycling a stream": lambda **o: Zip(
        [DataLoader(kit.SavingStream(8), 3, **o), shuffled(Noisy(18), **o)], mode="cycle"
    ),
}
KINDS = FLEXIBLE | RIGID
PERSISTENT = [
    *("shuffled", "generator", "eager sampler", "weighted mix", "zip, cycling"),
    *("worker_init_fn", "shuffled stream", "saving stream", "hugging face"),
]


def set_epoch(loader, epoch):
    for name in ("sampler", "batch_sampler", "dataset"):
        if hasattr(getattr(loader, name, None), "set_epoch"):
            getattr(loader, name).set_epoch(epoch)


def whole_numbers(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in whole_numbers(item)]
    return [value] if isinstance(value, int) else []
