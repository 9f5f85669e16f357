"""How a Mix of streams splits each source among its readers, and carries it on over epochs."""

import itertools
import os
import random
import signal
import threading
from collections import Counter

import pytest
import torch
from loader_kit import SavesItsPlace, flat
from stream_kit import everything, joined, on_ranks, read, saved, stream, train_and_save
from torch.utils.data import IterableDataset, get_worker_info

import stoker
from stoker._checkpoint import stream_deal
from stoker._sampling import shard_sizes

BOOKS = range(50000, 50020)


def web(samples):
    return [sample for sample in samples if sample not in BOOKS]


def with_books(source, length=60):
    return stoker.Mix({"web": source, "books": BOOKS}, length=length)


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("length", [None, 600])
def test_unequal_shards_are_split_evenly(load, workers, length):
    mix = stoker.Mix([stream([50, 250]), stream([250, 50], 10)], length=length)
    samples = flat(load(mix, num_workers=workers))
    assert len(set(samples)) >= 590 and len(samples) <= 600


def test_equal_shards_are_too_without_being_counted(load, monkeypatch):
    monkeypatch.setattr(shard_sizes, "_MOST_BYTES", 0)
    mix = stoker.Mix([stream([100] * 3), stream([100] * 3, 10)], length=600)
    assert len(set(flat(load(mix, num_workers=2)))) >= 590


@pytest.mark.parametrize(("shards", "size"), [(40, 1), (4, 1 << 22)])
def test_many_shards_or_large_samples_are_not_read_twice(load, tally, shards, size):
    def logged(shard):
        for sample in read(shard):
            tally.add(sample)
            yield bytes(size)

    mix = stoker.Mix([stream([10] * shards, read=logged)])
    assert sum(load(mix, num_workers=2, collate_fn=len)) == 10 * shards
    assert len(tally.numbers()) <= 10 * shards + 4


class Plain(IterableDataset):
    """It keeps no state, and draws for each sample."""

    def share(self):
        info = get_worker_info()
        return range(300)[info.id :: info.num_workers] if info else range(300)

    def __iter__(self):
        return (sample + random.random() / 2 for sample in self.share())


class Saving(SavesItsPlace, Plain):
    pass


class Unsendable(Saving):
    def state_dict(self):
        return {"done": self.done, "lock": get_worker_info() and threading.Lock()}


def hub(shuffles):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"n": range(300)}).to_iterable_dataset(num_shards=3)
    return rows.shuffle(seed=1, buffer_size=9) if shuffles else rows


def numbers(batch):
    return torch.tensor([int(one["n"] if isinstance(one, dict) else one) for one in batch])


SOURCES = {
    "stream": lambda: stoker.Stream([range(70), range(70, 300)], iter, shuffle_buffer=9),
    "map-style": lambda: stoker.Mix([stoker.Stream([range(150)], iter), range(150, 300)]),
    "plain": Plain,
    "saving": Saving,
    "unsendable": Unsendable,
    "hub": lambda: hub(False),
    "shuffled hub": lambda: hub(True),
}
WAYS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.filterwarnings("ignore:.*is replayed from")
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.many_cases
def test_each_kind_of_source_carries_on_over_epochs_breaks_and_resumes(load, kind, way):
    seen, state, epoch = [], {}, itertools.count()
    for ends in ([None, 6, None], [None], [4], [None, None]):
        with load(with_books(SOURCES[kind](), 80), collate_fn=numbers, **way) as loader:
            loader.load_state_dict(state)
            for end in ends:
                if kind == "shuffled hub":
                    loader.dataset.set_epoch(next(epoch))
                seen += web(flat(itertools.islice(batches := iter(loader), end)))
            state = saved(loader.state_dict())
            del batches
    assert 205 < len(seen) == len(set(seen))


def test_a_shuffled_webdataset_carries_on(load, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.TarWriter(f"{tmp_path}/0.tar") as tar:
        for n in range(150):
            tar.write({"__key__": str(n), "cls": n})
    rows = webdataset.WebDataset(f"{tmp_path}/0.tar", shardshuffle=False).shuffle(5).decode()
    loader = load(with_books(rows.map(lambda row: row["cls"])), num_workers=0)
    assert len({n for _ in range(5) for n in web(flat(loader))}) > 125


class Live(IterableDataset):
    def __init__(self):
        self.arriving = itertools.count()

    def __iter__(self):
        return self.arriving


def test_a_source_that_goes_on_by_itself_loses_nothing(load):
    loader = load(with_books(Live()), num_workers=0)
    seen = joined(web(flat(loader)) for _ in range(3))
    assert seen == list(range(len(seen)))


def test_a_look_at_one_batch_and_the_same_epoch_again_use_nothing_up(load):
    def make():
        return load(with_books(stream([400, 400])))

    first, second = (flat(loader) for loader in [make()] * 2)
    next(iter(loader := make()))
    assert flat(loader) == first
    next(iter(loader))
    loader.dataset.set_epoch(1)
    assert flat(loader) == flat(loader) == second


def test_a_source_with_a_tiny_weight_gets_its_turn_in_some_epoch(load):
    loader = load(stoker.Mix([stream([999]), BOOKS], [199, 1], length=20), num_workers=0)
    assert 4 <= sum(n in BOOKS for _ in range(50) for n in flat(loader)) <= 6


@pytest.mark.parametrize("workers", [0, 2])
def test_under_torchs_loader_each_epoch_begins_further_on(workers):
    mix, seen = with_books(stream([100, 200]), 120), set()
    for epoch in range(5):
        mix.set_epoch(epoch)
        seen.update(web(flat(torch.utils.data.DataLoader(mix, 4, num_workers=workers))))
    assert len(seen) > 285


@pytest.mark.parametrize("steps", [0, 3])
def test_rank_0s_state_has_the_other_ranks_places_after_many_epochs(steps):
    def make(workers=0):
        return stoker.DataLoader(with_books(stream([300, 500, 100]), 48), 4, num_workers=workers)

    def job(rank, said):
        return train_and_save(make(), [None] * 12 + [steps] * bool(steps))

    seen, states = zip(*on_ranks(2, job), strict=True)
    with make(2) as loader:
        loader.load_state_dict(saved(states[0]))
        samples = web(joined(seen))
        while len(samples) < 900:
            samples += web(flat(loader))
    assert len(set(samples[:880])) == 880


def test_places_that_no_rank_has_told_are_not_made_up():
    def make(rank):
        return stoker.DataLoader(with_books(stream([300], rank=rank, num_replicas=2), 8), 2)

    loader = make(0)
    for _ in range(12):
        list(loader)
    (other := make(1)).load_state_dict(loader.state_dict())
    with pytest.raises(stoker.StokerError, match="does not say where rank 1 stood"):
        list(other)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_framework_that_keeps_all_ranks_states_can_supply_them(steps):
    def make(**ranks):
        return stoker.DataLoader(with_books(stream([100, 200], **ranks), 12), 2)

    seen, states = [], []
    for rank in range(2):
        loader = make(rank=rank, num_replicas=2)
        for end in [None] * 12 + [steps] * steps:
            seen += web(flat(itertools.islice(batches := iter(loader), end)))
        states.append(saved(loader.state_dict()))
        del batches
    (loader := make()).load_state_dict(stream_deal.with_peers(states[0], states))
    while len(seen) < 300:
        seen += web(flat(loader))
    assert len(set(seen[:295])) == 295


@pytest.mark.parametrize("kind", [Plain, Saving])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_that_is_killed_in_a_later_epoch_changes_nothing(load, reports, kind, persistent):
    def epochs(kills):
        torch.manual_seed(0)
        loader, seen = load(with_books(kind(), 120), persistent_workers=persistent), []
        for epoch in range(3):
            for number, batch in enumerate(batches := iter(loader)):
                seen += batch.tolist()
                if kills and epoch and number == 5:
                    os.kill(batches._workers[0].pid, signal.SIGKILL)
        assert bool(loader.stats().restarts) == kills
        return seen

    assert epochs(True) == epochs(False)


def test_a_failure_while_counting_is_left_to_the_real_reading(load, reports):
    def broken(shard):
        return (1 // (sample != 1003) * sample for sample in read(shard))

    loader = load(stoker.Mix([stream([6, 6], read=broken)]), on_error="skip")
    assert Counter(flat(loader)) == Counter(everything([6, 3]))


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_length_of_a_long_epoch_is_found_without_walking_it(monkeypatch, drop_last):
    def batches(length):
        sources = [stream([9]), BOOKS, BOOKS]
        mix = stoker.Mix(sources, [5, 1, 2], length=length, batch_sizes=[2, 3, 64])
        return len(stoker.DataLoader(mix, num_workers=2, drop_last=drop_last))

    assert batches(10**13) == pytest.approx(10**13 * (5 / 2 + 1 / 3 + 2 / 64) / 8)
    lengths = range(10**6, 10**7, 1234567)
    jumped = list(map(batches, lengths))
    monkeypatch.setattr(type(with_books(stream([9]))), "_jump", lambda *_: (0, 0))
    assert jumped == list(map(batches, lengths))


@pytest.mark.parametrize("weight", [1e308, 5e-324])
def test_weights_of_any_size_keep_their_proportion(load, weight):
    mix = stoker.Mix([stream([99]), BOOKS], [weight, weight], length=400, batch_sizes=[4, 4])
    assert 190 <= len(web(flat(load(mix, num_workers=0)))) <= 210


@pytest.mark.parametrize("source", [stream([9]), BOOKS])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"length": 10**30}, "length must be at most"),
        ({"batch_sizes": [10**13]}, "batch size of source 0 must be at most"),
        ({"weights": [10**400]}, "weight of source 0"),
    ],
)
def test_absurd_arguments_are_refused(source, options, said):
    with pytest.raises(ValueError, match=said):
        stoker.Mix([source], **options)
