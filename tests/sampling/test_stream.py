"""`Stream`: every sample once, over any ranks and workers, and across any resume."""

import itertools
import os
import random

import pytest
import torch
from loader_kit import die, first_time, flat, printed, without_fork
from stream_kit import everything, read, saved, stream
from torch.utils.data import IterableDataset

import stoker
from stoker._checkpoint import stream_deal
from stoker._sampling.reader import Reader


def readers(world, workers):
    return [Reader(r, world, w, workers) for r in range(world) for w in range(workers)]


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_of_layouts_gives_each_sample_once(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 7, 30]) for _ in range(rng.randint(1, 9))]
    dataset, seen, states = stream(sizes, shuffle_buffer=rng.choice([0, 1, 5, 50])), [], None
    for is_last in (False, False, False, True):
        copies = []
        for reader in readers(rng.randint(1, 3), rng.randint(1, 3)):
            copies.append(copy := dataset._stoker_open(reader))
            if states:
                copy.load_state_dict(dataset._stoker_deal_again(states, reader))
            seen += itertools.islice(copy, None if is_last else rng.randint(0, 9))
        states = [copy.state_dict() for copy in copies]
    assert sorted(seen) == everything(sizes)


@pytest.mark.parametrize("buffer", [0, 6])
def test_a_copy_resumes_in_the_same_order(buffer):
    dataset = stream([5, 0, 11, 3], shuffle_buffer=buffer)
    whole = list(dataset._stoker_open(Reader()))
    copy = dataset._stoker_open(Reader())
    for taken in range(len(whole) + 1):
        resumed = dataset._stoker_open(Reader())
        resumed.load_state_dict(copy.state_dict())
        assert list(resumed) == whole[taken:]
        next(copy, None)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.many_cases
def test_each_epoch_is_whole_and_in_a_new_order(load, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
    loader = load(stream([20, 9], shuffle_buffer=8), **options)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == everything([20, 9])
    assert first != second
    loader.dataset.set_epoch(0)
    assert flat(loader) == first


@without_fork
def test_spawned_workers_know_their_rank(load, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        shares.append(flat(load(stream([9, 9, 9]))))
    assert sorted(shares[0] + shares[1]) == everything([9, 9, 9])


class Doubled(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (2 * sample for sample in self.inner)


@pytest.mark.parametrize("workers", [0, 2])
def test_inside_another_stream_and_under_torchs_loader(load, workers):
    loader = load(Doubled(stream([20, 9], shuffle_buffer=8)), num_workers=workers)
    first, second = flat(loader), flat(loader)
    assert first != second
    assert sorted(first) == sorted(second) == [2 * n for n in everything([20, 9])]
    stock = torch.utils.data.DataLoader(stream([20]), 4, num_workers=workers)
    assert sorted(flat(stock)) == everything([20])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.many_cases
def test_resuming_with_other_workers_opens_no_finished_shard(load, tally, seed):
    rng, sizes, seen, state = random.Random(seed), [8] * 9, [], {}

    def logged(shard):
        tally.add(shard[0])
        return read(shard)

    for is_last in (False, False, True):
        finished = {n for n in range(9) if set(read((n, 8))) <= set(seen)}
        tally.path.write_text("")
        dataset = stream(sizes, read=logged, shuffle_buffer=seed % 2 * 5)
        with load(dataset, num_workers=rng.randint(0, 3), batch_size=rng.randint(2, 4)) as loader:
            loader.load_state_dict(state)
            seen += flat(itertools.islice(batches := iter(loader), None if is_last else 6))
            state = saved(loader.state_dict())
            del batches
        assert not finished.intersection(tally.numbers())
    assert sorted(seen) == everything(sizes)


@pytest.mark.parametrize("worlds", [(2, 1), (1, 3), (2, 3, 2), (3, 3, 3)])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.many_cases
def test_rank_0s_state_is_enough_even_with_no_process_group(load, monkeypatch, worlds, workers):
    sizes, seen, state = [40, 31, 52, 37, 45], [], {}
    for run, world in enumerate(worlds, 1):
        monkeypatch.setenv("WORLD_SIZE", str(world))
        states = []
        for rank in range(world):
            monkeypatch.setenv("RANK", str(rank))
            with load(stream(sizes, shuffle_buffer=7), num_workers=workers) as loader:
                loader.load_state_dict(state)
                batches = iter(loader)
                seen += flat(itertools.islice(batches, None if run == len(worlds) else 3))
                states.append(saved(loader.state_dict()))
        state = states[0]
    assert sorted(seen) == everything(sizes)


def test_a_killed_worker_changes_nothing(load, reports, tmp_path):
    def fatal(shard):
        for sample in read(shard):
            if sample == 1017 and first_time(tmp_path / "marker"):
                die()
            yield sample

    loader = load(stream([30, 30, 30], read=fatal, shuffle_buffer=5))
    assert flat(loader) == flat(load(stream([30, 30, 30], shuffle_buffer=5)))
    assert loader.stats().restarts == 1


def broken(shard):
    for sample in read(shard):
        yield 1 // (sample != 1003) * sample


def partly_broken(shard):
    return map(lambda sample: 1 // (sample != 1003) * sample, read(shard))  # noqa: C417


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_shard_and_the_position(load, workers):
    with pytest.raises(ZeroDivisionError) as raised:
        list(load(stream([6, 6], read=broken), num_workers=workers))
    assert "position 3 of shard (1, 6)" in printed(raised.value)


@pytest.mark.parametrize("workers", [0, 2, 5])
@pytest.mark.parametrize(("reader", "lost"), [(broken, 3), (partly_broken, 1)])
def test_skipping_loses_only_what_cannot_be_read(load, reports, workers, reader, lost):
    loader = load(stream([6, 6], read=reader), num_workers=workers, on_error="skip")
    assert sorted(flat(loader)) == sorted(set(everything([6, 6])) - set(range(1003, 1003 + lost)))
    assert loader.stats().skipped == [((1, 6), 3)]
    assert ("any later samples" in reports.one_warning("position 3 of shard")) == (lost > 1)


def test_the_state_holds_no_samples(load):
    dataset = stoker.Stream([0], lambda _: (os.urandom(9999) for _ in range(99)), shuffle_buffer=50)
    next(batches := iter(loader := load(dataset, num_workers=0)))
    state = loader.state_dict()
    assert len(repr(stream_deal.record_of(state))) < 2000
    del batches


def test_other_shards_are_refused(load):
    next(batches := iter(loader := load(stream([9, 9]))))
    with pytest.raises(stoker.StokerError, match="2 shards"):
        load(stream([9, 9, 9])).load_state_dict(loader.state_dict())
    del batches


@pytest.mark.parametrize(
    ("shards", "options", "said"),
    [
        ("a.tar", {}, "must be a list"),
        ({"a"}, {}, "same order"),
        ([], {}, "from 1 to"),
        ([1], {"shuffle_buffer": -1}, "shuffle_buffer"),
    ],
)
def test_bad_arguments(shards, options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        stoker.Stream(shards, read, **options)
