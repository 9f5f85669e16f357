"""Iterable datasets."""

import itertools
import random

import pytest
import torch
from loader_kit import (
    MB,
    Shards,
    also_without_any_fork,
    assert_same,
    everywhere,
    flat,
    outcomes,
    rows,
    under,
    worker_id,
)
from torch.utils.data import ChainDataset, IterableDataset
from torch.utils.data import DataLoader as Stock


class Sized(Shards):
    def __len__(self):
        return 5


class CountsEpochs(IterableDataset):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter([100 * self.epochs + worker_id()])


class Endless(IterableDataset):
    def __init__(self, width=1):
        self.width = width

    def __iter__(self):
        return (torch.full((self.width,), n) for n in itertools.count(1000 * worker_id()))


class BreaksOff(IterableDataset):
    def __iter__(self):
        yield from range(100 * worker_id(), 100 * worker_id() + 5)
        if worker_id() == 0:
            raise OSError("connection reset")
        yield from range(200, 204)


@everywhere
def test_delivery_is_round_robin_and_each_worker_may_end_short(load):
    batches = list(load(Shards(5, 1, 8), batch_size=2, num_workers=3))
    assert [len(batch) for batch in batches] == [2, 1, 2, 2, 2, 1, 2, 2]
    assert flat(batches) == [0, 1, 1000, 2000, 2001, 2, 3, 2002, 2003, 4, 2004, 2005, 2006, 2007]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.many_cases
def test_random_streams_equal_stocks(load, reports, seed):
    choose = random.Random(seed).choice
    workers, batch_size = seed % 4, choose([None, 1, 2, 5])
    dataset = Shards(*(choose([0, 1, 4, 13, 150]) for _ in range(3)))
    options = {"num_workers": workers, "batch_size": batch_size}
    options["drop_last"] = bool(batch_size) and choose([False, True])
    assert_same(list(load(dataset, **options)), list(Stock(dataset, **options)))


def test_chained_streams(load):
    dataset = ChainDataset([Shards(3, 2), Shards(1, 6)])
    assert_same(list(load(dataset)), list(Stock(dataset, 4, num_workers=2)))


@pytest.mark.parametrize(("options", "length"), [({}, 2), ({"drop_last": True}, 1)])
def test_length_ignores_the_workers(load, options, length):
    assert len(load(Sized(5, 5), **options)) == length


def test_an_unsized_stream_and_its_iterator_have_no_length(load):
    with pytest.raises(TypeError):
        len(load(Shards(5, 5)))
    with pytest.raises(TypeError):
        len(iter(load(Sized(5, 5))))


@pytest.mark.parametrize("workers", [0, 2])
def test_outrunning_a_reported_length_warns_as_stock_does(load, workers):
    def warning_count(make):
        loader = make(Sized(8, 8), batch_size=1, num_workers=workers)
        len(loader)
        with pytest.warns(UserWarning, match="was reported to be 5") as caught:
            list(loader)
        return sum("was reported" in str(warning.message) for warning in caught)

    assert warning_count(load) == warning_count(Stock)


@also_without_any_fork
def test_iter_is_called_once_an_epoch(load):
    loader = load(CountsEpochs(), persistent_workers=True)
    assert [flat(loader) for _ in range(3)] == [[100, 101], [200, 201], [300, 301]]


@everywhere
def test_an_endless_stream_starts_again_each_epoch(load):
    loader = load(Endless(), batch_size=2, persistent_workers=True)
    for _ in range(3):
        assert rows(itertools.islice(loader, 3)) == [0, 1, 1000, 1001, 2, 3]


def test_a_streams_big_batch_is_not_split(load):
    batches = itertools.islice(load(Endless(3 * MB // 8), batch_size=8), 2)
    assert rows(batches) == [*range(8), *range(1000, 1008)]


def test_an_error_inside_a_stream_ends_only_that_workers_share(load):
    def results(make):
        found = outcomes(make(BreaksOff(), batch_size=2, num_workers=2))
        return [type(one) if isinstance(one, Exception) else one for one in found]

    assert_same(results(load), results(Stock))


@under("fork", "spawn")
def test_a_hugging_face_stream_shards_itself_and_reshuffles(load):
    datasets = pytest.importorskip("datasets", "2")
    stream = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=0, buffer_size=5)

    def epochs(make):
        loader = make(stream, batch_size=4, num_workers=2, persistent_workers=True)
        return [stream.set_epoch(epoch) or flat(b["n"] for b in loader) for epoch in range(2)]

    first, second = epochs(load)
    assert first != second and sorted(first) == sorted(second) == list(range(40))
    assert [first, second] == epochs(Stock)
