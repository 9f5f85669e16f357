"""What persistent workers see of changes to the dataset in the training process."""

import random

import numpy as np
import pytest
import torch
from loader_kit import Numbers, flat, printed, under
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

PERSISTENT = {"persistent_workers": True}


class Epochs(Numbers):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class Seeded(Numbers):
    """Keeps only what follows from the epoch."""

    _seed = 0

    def set_epoch(self, epoch):
        self._seed = epoch

    def __getitem__(self, index):
        return self._seed


class Slotted(Numbers):
    __slots__ = ("step",)

    def set_epoch(self, epoch):
        self.step = epoch

    def __getitem__(self, index):
        return getattr(self, "step", 0)


class Scale:
    def __init__(self):
        self.factor = 1


class Scheduled(Numbers):
    """Changes a transform, by way of another method."""

    def __init__(self, length):
        super().__init__(length)
        self.scale = Scale()

    def set_epoch(self, epoch):
        self.reschedule(epoch)

    def reschedule(self, factor):
        self.scale.factor = factor

    def __getitem__(self, index):
        return self.scale.factor


class Shuffled(IterableDataset):
    """Its state leaves the epoch out."""

    epoch = at = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(20), 20)
        while self.at < 20:
            self.at += 1
            yield order[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Counting(Shuffled):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


@under("fork", "spawn")
def test_set_epoch_reaches_every_dataset_inside_wrappers(load):
    parts = [Epochs(2), Seeded(2), Slotted(2), Scheduled(2)]
    loader = load(Subset(ConcatDataset(parts), range(8)), **PERSISTENT)
    for epoch in (0, 1, 1, 5, 0):
        for part in parts:
            part.set_epoch(epoch)
        assert flat(loader) == [epoch] * 8


def test_a_set_epoch_that_shuffles_gives_all_workers_the_trainers_order(load):
    class Files(IterableDataset):
        def __init__(self):
            self.epoch, self.files = 0, list(range(16))

        def set_epoch(self, epoch):
            self.epoch = epoch
            random.shuffle(self.files)

        def __iter__(self):
            return iter(self.files[get_worker_info().id :: 2])

    loader = load(Files(), batch_size=1, **PERSISTENT)
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        assert flat(loader) == loader.dataset.files


def test_set_epoch_does_not_undo_the_sharding_of_worker_init_fn(load):
    class Files(IterableDataset):
        def set_epoch(self, epoch):
            self.epoch, self.files = epoch, random.Random(epoch).sample(range(16), 16)

        def __iter__(self):
            return iter(self.files)

    def shard(worker):
        dataset = get_worker_info().dataset
        dataset.files = dataset.files[worker::2]

    loader = load(Files(), batch_size=1, worker_init_fn=shard, **PERSISTENT)
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        assert flat(loader) == loader.dataset.files


def test_a_stream_that_only_notes_its_epoch_keeps_its_workers(load):
    loader = load(Shuffled(), num_workers=1, worker_init_fn=int, **PERSISTENT)
    list(batches := iter(loader))
    workers = [worker.pid for worker in batches._workers]
    loader.dataset.set_epoch(1)
    batches = iter(loader)
    assert flat(batches) == random.Random(1).sample(range(20), 20)
    assert [worker.pid for worker in batches._workers] == workers


@pytest.mark.parametrize(
    ("generator", "seed", "draw"),
    [
        (random.Random(), random.Random.seed, random.Random.random),
        (np.random.RandomState(), np.random.RandomState.seed, np.random.RandomState.rand),
    ],
    ids=["random", "numpy"],
)
def test_a_set_epoch_that_only_seeds_a_generator(load, generator, seed, draw):
    class Drawn(IterableDataset):
        def set_epoch(self, epoch):
            seed(self.generator, epoch)

        def __iter__(self):
            yield draw(self.generator)

    loader = load(Drawn(), num_workers=1, **PERSISTENT)
    loader.dataset.generator = generator
    for epoch in (0, 1, 5):
        loader.dataset.set_epoch(epoch)
        assert flat(loader) == [draw(generator)]


@pytest.mark.parametrize("kind", [Shuffled, Counting])
def test_a_resume_is_in_the_epoch_that_the_workers_were_in(load, kind):
    def set_epoch(loader):
        if kind is Shuffled:
            loader.dataset.set_epoch(1)
        return loader

    loader = load(kind(), num_workers=1, **PERSISTENT)
    first, batches = flat(loader), iter(set_epoch(loader))
    seen = flat([next(batches), next(batches)])
    again = load(kind(), num_workers=1, **PERSISTENT)
    again.load_state_dict(loader.state_dict())
    assert seen + flat(set_epoch(again)) == random.Random(1).sample(range(20), 20) != first


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda dataset: setattr(dataset, "width", 9), "dataset.width"),
        (lambda dataset: setattr(dataset, "size", (2, 2)), "dataset.size"),
        (lambda dataset: setattr(dataset, "added", 1), "dataset.added"),
        (lambda dataset: setattr(dataset.steps[0], "factor", 2), "dataset.steps[0].factor"),
        (lambda dataset: dataset.weights.add_(1), "dataset.weights"),
        (lambda dataset: dataset.names.append("b"), "dataset.names"),
    ],
)
def test_a_change_that_workers_cannot_see_is_named(load, reports, change, name):
    dataset = type("Sized", (Numbers,), {"size": (1, 1)})(8)
    vars(dataset).update(width=1, steps=[Scale()], weights=torch.ones(3), names=["a"])
    list(loader := load(dataset, **PERSISTENT))
    list(loader)
    assert not reports.said()
    change(dataset)
    list(loader), list(loader)
    assert reports.one_warning("has changed").startswith(name + " ")


def test_a_change_in_shared_memory_or_to_a_private_cache_is_no_fault(load):
    dataset = Numbers(8)
    dataset.weights, dataset._cache = torch.ones(3).share_memory_(), {}
    list(loader := load(dataset, **PERSISTENT))
    dataset.weights += 1
    dataset._cache[0] = "loaded"
    assert len(list(loader)) == 2


def test_an_error_in_a_workers_set_epoch_reaches_the_loop(load):
    class Picky(Epochs):
        def set_epoch(self, epoch):
            self.epoch = epoch // (get_worker_info() is None)

    list(loader := load(Picky(), **PERSISTENT))
    loader.dataset.set_epoch(1)
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert "raised by set_epoch" in printed(caught.value)
