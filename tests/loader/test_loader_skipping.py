"""`on_error="skip"`."""

import pytest
import torch
from loader_kit import MB, Numbers, die, everywhere, printed, rows
from torch.utils.data import default_collate

pytestmark = pytest.mark.usefixtures("reports")
any_workers = pytest.mark.parametrize("workers", [0, 2])


class Corrupt(Numbers):
    def __init__(self, bad, length=32, width=4):
        super().__init__(length, width)
        self.bad = set(bad)

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("truncated image")
        return super().__getitem__(index)


class CorruptBatched(Corrupt):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@everywhere
def test_a_corrupt_sample_is_reported_and_its_batch_is_shorter(load, reports):
    loader = load(Corrupt([5, 30]), on_error="skip")
    batches = list(loader)
    assert [len(batch) for batch in batches] == [4, 3, 4, 4, 4, 4, 4, 3]
    assert rows(batches) == [index for index in range(32) if index not in (5, 30)]
    assert list(loader.stats().skipped) == [5, 30]
    assert loader.stats().samples == 30
    assert reports.said(r"\b5\b.*truncated image|truncated image.*\b5\b")


@any_workers
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Corrupt([0, 6, 7], 12), {}),
        (Corrupt([0, 6, 7], 12, 5 * MB // 8), {}),
        (Corrupt([0, 6, 7], 12), {"threads": 3}),
        (Corrupt([0, 6, 7], 12), {"collate_fn": lambda samples: default_collate(samples)}),
        (CorruptBatched([0, 6, 7], 12), {}),
    ],
    ids=["plain", "split", "threads", "collate", "getitems"],
)
def test_every_way_of_fetching_skips(load, workers, dataset, options):
    loader = load(dataset, on_error="skip", num_workers=workers, **options)
    assert [rows([batch]) for batch in loader] == [[1, 2, 3], [4, 5], [8, 9, 10, 11]]
    assert sorted(loader.stats().skipped) == [0, 6, 7]


@any_workers
@pytest.mark.parametrize("emptied", [0, 3, 7])
@pytest.mark.parametrize("width", [4, 5 * MB // 8], ids=["whole", "split"])
def test_an_emptied_batch_gets_a_reported_substitute(load, reports, workers, emptied, width):
    bad = range(4 * emptied, 4 * emptied + 4)
    loader = load(Corrupt(bad, width=width), on_error="skip", num_workers=workers)
    batches = [rows([batch]) for batch in loader]
    assert len(batches) == len(loader)
    substitute = batches.pop(emptied)
    assert substitute and not set(substitute) & set(bad)
    assert [index for batch in batches for index in batch] == [i for i in range(32) if i not in bad]
    assert sorted(loader.stats().skipped) == list(bad)
    assert reports.said("substitut|in its place|instead")


@any_workers
def test_without_batching_the_count_is_kept_too(load, workers):
    samples = list(load(Corrupt([3], 8), batch_size=None, on_error="skip", num_workers=workers))
    assert len(samples) == 8
    assert set(rows([torch.stack(samples)])) == set(range(8)) - {3}


@any_workers
def test_ten_failures_are_tolerated_whatever_their_share(load, workers):
    loader = load(Corrupt(range(0, 20, 2), 20), on_error="skip", num_workers=workers)
    assert rows(loader) == list(range(1, 20, 2))


@any_workers
def test_many_failures_are_tolerated_while_they_are_rare(load, workers):
    loader = load(Corrupt(range(30, 1000, 40), 1000), on_error="skip", num_workers=workers)
    for _ in range(2):
        assert len(rows(loader)) == 975


@any_workers
@pytest.mark.parametrize("bad", [range(400), range(0, 400, 5)], ids=["all", "a fifth"])
def test_too_many_failures_raise(load, workers, bad):
    with pytest.raises(Exception) as caught:
        list(load(Corrupt(bad, 400), on_error="skip", num_workers=workers))
    assert "truncated image" in printed(caught.value)


@any_workers
def test_a_few_samples_that_all_fail_raise(load, workers):
    with pytest.raises(Exception) as caught:
        list(load(Corrupt(range(3), 3), on_error="skip", num_workers=workers))
    assert "truncated image" in printed(caught.value)


def test_a_sample_that_kills_its_worker_is_skipped(load):
    class Fatal(Numbers):
        def __getitem__(self, index):
            return die() if index == 9 else super().__getitem__(index)

    loader = load(Fatal(), on_error="skip")
    assert rows(loader) == [index for index in range(32) if index != 9]
    assert list(loader.stats().skipped) == [9]


def test_an_error_in_worker_init_fn_is_not_skipped(load):
    with pytest.raises(ZeroDivisionError):
        list(load(Numbers(), on_error="skip", worker_init_fn=lambda _: 1 / 0))


def test_ctrl_c_is_not_skipped(load):
    class Interrupted(Numbers):
        def __getitem__(self, index):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(load(Interrupted(), on_error="skip", num_workers=0))
