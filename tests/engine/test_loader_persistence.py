"""What persistent workers see of changes to the dataset in the training process."""

import argparse
import dataclasses
import functools
import random
import sqlite3

import numpy as np
import pandas as pd
import pytest
import torch
from loader_kit import Calls, Numbers, assert_same, flat, pid, printed, under
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

import stoker
from stoker._guards import dataset_changes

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
def test_with_repairs_off_a_change_is_only_named(load, reports, change, name):
    dataset = type("Sized", (Numbers,), {"size": (1, 1)})(8)
    vars(dataset).update(width=1, steps=[Scale()], weights=torch.ones(3), names=["a"])
    list(loader := load(dataset, repair=False, **PERSISTENT))
    list(loader)
    assert not reports.said()
    change(dataset)
    list(loader), list(loader)
    assert reports.one_warning("has changed").startswith(name + " ")


@pytest.mark.parametrize("repair", [True, False])
def test_a_change_in_shared_memory_or_to_a_private_cache_is_no_fault(load, repair):
    dataset = Numbers(8)
    dataset.weights, dataset._cache = torch.ones(3).share_memory_(), {}
    list(loader := load(dataset, repair=repair, **PERSISTENT))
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


@dataclasses.dataclass
class Row:
    label: int = 0


def captured():
    offset = 0

    def add(value):
        return value + offset

    def change():
        nonlocal offset
        offset += 1

    add.change = change
    return add


class Settings(Numbers):
    """Each sample is the sum of values that are held in many ways."""

    bias = 0

    def __init__(self):
        super().__init__(8)
        self.scale, self._private, self.args = 0, [0], argparse.Namespace(size=0)
        self.labels, self.pairs = [0] * 5000, [("name", 0)] * 5000
        self.named, self.rows = dict.fromkeys(range(5000), 0), [Row() for _ in range(200)]
        self.array, self.tensor = np.zeros((100, 9000), int), torch.zeros(5000)
        self.frame, self.chosen = (
            pd.DataFrame({"y": 0, "tags": [[] for _ in range(5000)], "name": "a"}),
            set(range(100)),
        )
        self.steps, self.closure = [Scale()], captured()
        self.transform, self.bound = abs, functools.partial(round, ndigits=0)

    def __getitem__(self, index):
        values = self.scale, self.bias, self._private[0], self.args.size, self.labels[1237]
        values += self.pairs[1237][1], self.named[1237], self.rows[123].label, self.array[77, 1237]
        values += self.tensor[1237], self.frame.y[1237], sum(self.chosen), self.steps[0].factor
        values += self.closure(0), self.transform(-1), self.bound(0.4), hasattr(self, "added")
        return sum(map(float, values)) + len(self.frame.tags[3])


CHANGES = (
    "data.scale = 1",
    "type(data).bias += 1",
    "data._private[0] = 1",
    "data.args.size = 1",
    "data.labels[1237] = 1",
    "data.pairs[1237] = 'name', 1",
    "data.named[1237] = 1",
    "data.tensor[1237] = 1",
    "data.frame.loc[1237, 'y'] = 1",
    "data.chosen ^= {5, 500}",
    "data.steps[0].factor = 2",
    "data.closure.change()",
    "data.added = 1",
    "data.array[77, 1237] = 1",
    "data.rows[123].label = 1",
    "data.transform = round",
    "data.bound.keywords['ndigits'] = 1",
    "del data.added",
    "data.scale = 2",
    "data.frame.tags[3].append(1)",
)


@pytest.mark.parametrize("zipped", [False, True])
def test_every_kind_of_change_reaches_the_workers(load, monkeypatch, zipped):
    monkeypatch.setattr(dataset_changes, "_LEAST_SECONDS", 60)  # As if the epochs were long.

    def epoch():
        batches = iter(steps)
        values = flat(step[0] for step in batches) if zipped else flat(batches)
        member = batches._members[0] if zipped else batches
        return values, [worker.pid for worker in member._workers]

    data = Settings()
    loader = load(Subset(data, range(8)), **PERSISTENT)
    steps = stoker.Zip([loader]) if zipped else loader
    before, workers = epoch()
    for change in CHANGES:
        exec(change, {"data": data})
        values, now = epoch()
        assert values == [data[0]] * 8 != before, change
        assert now != workers, change
        assert epoch() == (values, now), change
        before, workers = values, now


@under("fork", "spawn")
def test_new_workers_draw_anew_and_leave_the_order_as_on_torchs_loader(load):
    def epochs(make):
        torch.manual_seed(0)
        loader = make(dataset, batch_size=4, shuffle=True, num_workers=2, **PERSISTENT)
        for _ in range(3):
            dataset.function = lambda index: (index, torch.initial_seed(), random.random())
            yield [torch.cat(column) for column in zip(*loader, strict=True)]

    dataset = Calls(None)
    ours, theirs = list(epochs(load)), list(epochs(torch.utils.data.DataLoader))
    assert_same([one[0] for one in ours], [one[0] for one in theirs])
    assert [len(torch.cat([one[at] for one in ours]).unique()) for at in (1, 2)] == [6, 96]


def test_a_file_that_the_trainer_opens_for_a_look_is_no_change(load):
    class Reader(Numbers):
        file = None

        def __getitem__(self, index):
            self.file = self.file or sqlite3.connect(":memory:")
            return pid()

    workers = flat(loader := load(dataset := Reader(8), **PERSISTENT))
    dataset[0]
    assert flat(loader) == workers


def test_a_change_arrives_whole_or_not_at_all(load, monkeypatch):
    class Pairs(Numbers):
        def __getitem__(self, index):
            self.opened = self.opened or self.path
            return self.opened + self.large[index, 0], self.labels[index]

    monkeypatch.setattr(dataset_changes, "_SHARE_OF_TIME", 0)
    monkeypatch.setattr(dataset_changes, "_LEAST_SECONDS", 0.001)  # Too few for the large array.
    data = Pairs(8)
    vars(data).update(path=10, opened=None, labels=np.arange(10, 18))
    data.large = np.arange(8).repeat(1 << 20).reshape(8, -1)
    list(loader := load(data, **PERSISTENT))
    data.path, data.large[:], data.labels[:] = 20, data.large[::-1].copy(), range(27, 19, -1)
    assert [flat(column) for column in zip(*loader, strict=True)] == [list(range(27, 19, -1))] * 2


def test_workers_do_not_repeat_a_set_epoch_that_writes_to_shared_memory(load):
    class Ordered(Epochs):
        def set_epoch(self, epoch):
            self.epoch = epoch
            self.order.copy_(self.order.roll(1))

        def __getitem__(self, index):
            return self.order[index] + 100 * self.epoch

    data = Ordered(8)
    data.order = torch.arange(8).share_memory_()
    list(loader := load(data, **PERSISTENT))
    data.set_epoch(1)
    assert flat(loader) == [107, *range(100, 107)]


class Endless(IterableDataset):
    """Each epoch reads on from where the last one stopped."""

    def __init__(self):
        self.place, self.scale, self.transform = 0, 1, abs

    def __iter__(self):
        for _ in range(2):
            self.place += 1
            yield self.transform(self.place) * self.scale


def test_a_stream_keeps_its_place_through_every_change(load, reports):
    loader = load(stream := Endless(), num_workers=1, **PERSISTENT)
    assert flat(loader) == [1, 2]
    stream.scale = 10
    assert flat(loader) == [30, 40] and not reports.said()
    next(iter(stream))
    assert flat(loader) == [50, 60]
    reports.one_warning("dataset.place has changed")
    stream.transform = round
    assert flat(loader) == [70, 80]


@pytest.mark.parametrize("options", [{"repair": False}, {"seeding": "worker"}], ids=str)
def test_with_repairs_off_only_stokers_own_streams_get_the_epoch(load, reports, options):
    loader = load(Epochs(8), **options, **PERSISTENT)
    list(loader)
    loader.dataset.set_epoch(1)
    assert flat(loader) == [0] * 8
    reports.one_warning("dataset.epoch has changed")
    stream = stoker.Stream([range(32)], iter, shuffle_buffer=8)
    first = flat(loader := load(stream, num_workers=1, **options, **PERSISTENT))
    stream.set_epoch(0)
    assert flat(loader) == first and len(reports.said()) == 1
