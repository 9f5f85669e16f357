"""`Mix` over streams: stoker's, Hugging Face's, WebDataset's and the user's own."""

import itertools
import json
from collections import Counter

import pytest
from loader_kit import Shards, descendants, flat
from stream_kit import everything, joined, saved, stream
from torch.utils.data import IterableDataset

import stoker


def sources():
    return {"a": stream([50] * 4, shuffle_buffer=9), "b": stream([9], 10), "c": range(20000, 20030)}


def source_of(sample):
    return "abc"[sample // 10000]


@pytest.mark.parametrize("workers", [0, 3])
def test_weights_hold_over_every_stretch_and_short_sources_start_again(load, workers):
    mix = stoker.Mix(sources(), [0.7, 0.2, 0.1], length=1501)
    loader = load(mix, num_workers=workers, batch_size=8)
    batches = list(loader)
    samples = flat(batches)
    assert (len(samples), len(batches)) == (1501, len(loader))
    for start in range(0, 1200, 37):
        counts = Counter(map(source_of, samples[start : start + 300]))
        assert all(
            abs(counts[n] - 300 * w) < 10 for n, w in zip("abc", (0.7, 0.2, 0.1), strict=True)
        )
    counted = {name: one.samples for name, one in loader.stats().sources.items()}
    assert counted == Counter(map(source_of, samples))
    assert flat(loader) != samples


def test_without_a_length_the_first_source_to_end_ends_the_epoch(load):
    samples = flat(load(stoker.Mix([stream([500]), stream([20], 10)]), num_workers=0))
    assert [n for n in samples if n >= 10000] == everything([20], 10)
    assert len(set(samples)) == len(samples) < 45


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batch_sizes(load, workers, drop_last):
    mix = stoker.Mix(sources(), [2, 1, 1], length=1000, batch_sizes=[8, 2, 5], with_source=True)
    loader = load(mix, num_workers=workers, batch_size=1, drop_last=drop_last)
    batches = [(samples.tolist(), set(numbers.tolist())) for samples, numbers in loader]
    assert len(batches) == len(loader)
    assert all(len(numbers) == 1 for _, numbers in batches)
    short = [s for s, (number,) in batches if len(s) != [8, 2, 5][number]]
    assert len(short) <= (0 if drop_last else max(1, workers))
    assert 470 < loader.stats().sources["a"].samples < 530


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_sizes", [None, [4, 2, 3]])
@pytest.mark.many_cases
def test_it_resumes_exactly(load, workers, batch_sizes):
    def make():
        mix = stoker.Mix(sources(), [3, 2, 1], length=240, batch_sizes=batch_sizes)
        return load(mix, num_workers=workers)

    whole = flat(make())
    for taken in (1, 17, 44):
        head = flat(itertools.islice(batches := iter(loader := make()), taken))
        (resumed := make()).load_state_dict(saved(loader.state_dict()))
        assert head + flat(resumed) == whole
        del batches


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3), (3, 2)])
@pytest.mark.many_cases
def test_it_resumes_with_other_workers(load, before, after):
    def make(workers):
        mix = stoker.Mix([stream([90] * 6, shuffle_buffer=9), range(9000, 9500)], length=400)
        return load(mix, num_workers=workers)

    head = flat(itertools.islice(batches := iter(loader := make(before)), 23))
    (resumed := make(after)).load_state_dict(saved(loader.state_dict()))
    samples = head + flat(resumed)
    assert len(samples) == len(set(samples)) == 400
    del batches


def lines(files):
    for file in files:
        yield from ({"n": n} for n in range(file, file + 60))


def number(sample):
    return sample["n"]


def number_in_tar(sample):
    return {"n": json.loads(sample["json"])}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("files", [[0], [0, 100]])
@pytest.mark.many_cases
def test_hugging_face_and_webdataset(load, reports, tmp_path, workers, files):
    datasets, webdataset = map(pytest.importorskip, ("datasets", "webdataset"))
    for shard in range(2):
        with webdataset.TarWriter(f"{tmp_path}/{shard}.tar") as writer:
            for n in range(5000 + 100 * shard, 5060 + 100 * shard):
                writer.write({"__key__": str(n), "json": n})

    def make(names):
        every = {
            "hub": datasets.IterableDataset.from_generator(lines, gen_kwargs={"files": files}),
            "tar": webdataset.WebDataset(f"{tmp_path}/{{0..1}}.tar", shardshuffle=False),
            "map": [{"n": n} for n in range(9000, 9100)],
        }
        every["tar"] = every["tar"].map(number_in_tar)
        mix = stoker.Mix({name: every[name] for name in names}, length=100)
        return load(mix, num_workers=workers, collate_fn=lambda batch: list(map(number, batch)))

    for names in (["hub", "map"], ["hub", "tar", "map"]):
        whole = joined(make(names))
        assert len(set(whole)) == 100
        assert abs(sum(n < 1000 for n in whole) - 100 / len(names)) < 5
        head = joined(itertools.islice(batches := iter(loader := make(names)), 7))
        (resumed := make(names)).load_state_dict(saved(loader.state_dict()))
        assert head + joined(resumed) == whole
        assert bool(reports.warnings("replayed")) == ("tar" in names)
        del batches


class Unsharded(IterableDataset):
    def __iter__(self):
        return iter(range(50000, 50500))


def test_a_source_that_each_worker_repeats_is_named(load):
    with pytest.raises(stoker.StokerError, match=r"yield the same items.*source 'own'"):
        list(load(stoker.Mix({"fine": stream([300, 300]), "own": Unsharded()}, length=600)))


def test_a_source_that_is_empty_in_one_worker_is_refused(load):
    with pytest.raises(stoker.StokerError, match=r"source 0 .* no samples for worker 1"):
        list(load(stoker.Mix([Shards(30, 0), stream([99], 9)], length=40)))


@pytest.mark.parametrize("length", [None, 40])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_stream_is_refused(load, workers, length):
    mix = stoker.Mix({"a": stream([99]), "b": stream([0, 0])}, length=length)
    with pytest.raises(stoker.StokerError, match="source 'b' of the Mix has no samples"):
        list(load(mix, num_workers=workers))


class Dies(IterableDataset):
    def __iter__(self):
        yield from range(5)
        raise OSError("gone")


def test_a_source_that_cannot_go_on_is_not_skipped(load):
    with pytest.raises(OSError, match="gone"):
        list(load(stoker.Mix([Dies(), stream([99])], length=60), num_workers=0, on_error="skip"))


def test_21_streams_use_one_pool(load):
    before = len(descendants())
    batches = iter(load(stoker.Mix([stream([30, 30], 2 * n) for n in range(21)], with_source=True)))
    assert {n for _, numbers in itertools.islice(batches, 40) for n in numbers.tolist()} == {
        *range(21)
    }
    assert len(descendants()) - before == 2


def test_a_temperature_needs_lengths():
    with pytest.raises(ValueError, match="source 'a' has none"):
        stoker.Mix(sources(), temperature=2)
