"""`rank` and `num_replicas` of `Stream` and `Buckets`, which overrule the process group."""

import inspect
import itertools
import pickle

import pytest
import torch
from loader_kit import flat
from stream_kit import everything, joined, on_ranks, saved, stream, train_and_save

import stoker

SIZES = [40, 31, 52, 37, 45]
LENGTHS = [1 + n % 9 for n in range(120)]


def plain(**ranks):
    return stoker.DataLoader(stream(SIZES, shuffle_buffer=7, **ranks), 4)


def mixed(**ranks):
    inner = stoker.Mix([stream([90, 90], 20), range(30000, 30200)])
    sources = [stream(SIZES, **ranks), range(9000, 9300), stream([99, 99], 10), inner]
    return stoker.DataLoader(stoker.Mix(sources, length=240), 4)


def bucketed(**ranks):
    return stoker.DataLoader(range(120), batch_sampler=stoker.Buckets(LENGTHS, 20, **ranks))


@pytest.mark.parametrize("make", [plain, mixed, bucketed])
def test_they_give_what_that_rank_of_a_job_would_get(monkeypatch, make):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    expected = flat(loader := make())
    length = None if make is plain else len(loader)
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("RANK", "6")
    head = flat(itertools.islice(batches := iter(loader := make(rank=1, num_replicas=2)), 5))
    assert length is None or len(loader) == length
    monkeypatch.setenv("RANK", "7")
    (resumed := make(rank=1, num_replicas=2)).load_state_dict(saved(loader.state_dict()))
    assert head + flat(resumed) == expected
    del batches


@pytest.mark.parametrize("workers", [0, 2])
def test_under_torchs_loader(monkeypatch, workers):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")

    def samples(**ranks):
        dataset = pickle.loads(pickle.dumps(stream(SIZES, **ranks)))
        return flat(torch.utils.data.DataLoader(dataset, 4, num_workers=workers))

    assert sorted(samples(num_replicas=1)) == everything(SIZES)
    assert sorted(joined(samples(rank=n, num_replicas=2) for n in (0, 1))) == everything(SIZES)


@pytest.mark.parametrize(("make", "whole"), [(plain, everything(SIZES)), (bucketed, range(120))])
def test_a_state_of_two_pairs_of_processes_resumes_on_one(make, whole):
    def job(process, said):
        return train_and_save(make(rank=process // 2, num_replicas=2), [5])

    seen, states = zip(*on_ranks(4, job), strict=True)
    assert seen[0] == seen[1] != seen[2] == seen[3]
    (alone := make()).load_state_dict(saved(states[0]))
    assert sorted(seen[0] + seen[2] + flat(alone)) == list(whole)


@pytest.mark.parametrize("make", [plain, bucketed])
@pytest.mark.parametrize(
    ("ranks", "said"),
    [
        ({"rank": 0}, "both"),
        ({"num_replicas": 2}, "both"),
        ({"rank": 2, "num_replicas": 2}, "rank must be below"),
        ({"rank": -1, "num_replicas": 2}, "rank must be a whole"),
        ({"rank": 0, "num_replicas": 0}, "num_replicas must be"),
    ],
)
def test_bad_ranks(make, ranks, said):
    with pytest.raises(ValueError, match=said):
        make(**ranks)


def test_sources_that_disagree_are_named():
    sources = {"a": stream([5], num_replicas=1), "b": stream([5], rank=1, num_replicas=2)}
    with pytest.raises(ValueError, match=r"'a' has \(0, 1\) and source 'b' has \(1, 2\)"):
        stoker.Mix(sources)


def test_the_signature_of_mix_has_its_real_arguments():
    names = ["sources", "weights", "temperature", "length", "batch_sizes", "with_source"]
    assert list(inspect.signature(stoker.Mix).parameters) == names
