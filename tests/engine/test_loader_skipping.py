"""`on_error="skip"`."""

import pytest
import torch
from loader_kit import MB, Numbers, die, everywhere, printed, rows
from torch.utils.data import IterableDataset, default_collate

from stoker import StokerError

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
@pytest.mark.many_cases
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


class Dirty(Numbers):
    """Sample `i` is an image and a label, but for those in `odd`."""

    def __init__(self, odd, length=12, side=2):
        super().__init__(length)
        self.odd, self.side = odd, side

    def __getitem__(self, index):
        image = torch.full((3, self.side, self.side), float(index))
        return {
            None: {"image": image, "label": index},
            "None": None,
            "grey": {"image": image[:1], "label": index},
            "alpha": {"image": torch.cat([image, image[:1]]), "label": index},
            "no label": {"image": image, "label": None},
            "no image": {"label": index},
        }[self.odd.get(index)]


class DirtyBatched(Dirty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class DirtyStream(IterableDataset):
    def __init__(self, odd):
        self.samples = Dirty(odd)

    def __iter__(self):
        return map(self.samples.__getitem__, range(12))


def labels(loader):
    batches = list(loader)
    for batch in batches:
        assert batch["image"].shape[1] == 3
        assert batch["image"][:, 2, -1, -1].tolist() == batch["label"].tolist()
    return [batch["label"].tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Dirty, DirtyBatched, DirtyStream])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("None", "sample is None"),
        ("grey", r"image.\] has shape \(1, 2, 2\).*\(3, 2, 2\)"),
        ("no label", r"label.\] is None"),
    ],
)
def test_a_sample_that_cannot_be_collated_is_skipped(load, reports, workers, kind, fault, reason):
    loader = load(kind({0: fault, 6: fault}), on_error="skip", num_workers=workers)
    assert labels(loader) == [[1, 2, 3], [4, 5, 7], [8, 9, 10, 11]]
    assert (loader.stats().skipped, loader.stats().samples) == ([0, 6], 10)
    assert reports.warnings(rf"Skipped (sample|item) 0 .*{reason}")


def test_misfits_are_skipped_in_a_split_batch_too(load):
    odd = {0: "grey", 5: "None", 7: "no label", 10: "no image"}
    loader = load(Dirty(odd, side=1100), on_error="skip")
    assert labels(loader) == [[1, 2, 3], [4, 6], [8, 9, 11]]
    assert (loader.stats().skipped, loader.stats().samples) == (list(odd), 8)


@pytest.mark.parametrize("workers", [0, 1])
def test_in_a_batch_of_two_the_usual_sample_stays(load, workers):
    loader = load(
        Dirty({0: "grey", 10: "alpha"}), batch_size=2, on_error="skip", num_workers=workers
    )
    assert labels(loader) == [[1], [2, 3], [4, 5], [6, 7], [8, 9], [11]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_of_nothing_but_misfits(load, workers):
    odd = dict.fromkeys(range(4, 8), "no label")
    options = {"on_error": "skip", "num_workers": workers}
    assert labels(load(DirtyStream(odd), **options)) == [[0, 1, 2, 3], [8, 9, 10, 11]]
    assert labels(load(Dirty(odd), **options)) == [[0, 1, 2, 3], [0, 1, 2, 3], [8, 9, 10, 11]]


@any_workers
def test_a_collate_of_the_users_own_gets_every_sample(load, workers):
    loader = load(Dirty({1: "None"}), collate_fn=list, on_error="skip", num_workers=workers)
    assert next(iter(loader))[1] is None


@any_workers
def test_skip_limit_lets_many_through_and_they_are_summed_up(load, reports, workers):
    dataset = Corrupt(range(3, 1000, 10), 1000)
    with pytest.raises(StokerError, match=r"skip_limit=0\.05"):
        list(load(dataset, on_error="skip", num_workers=workers))
    before = len(reports.said())
    loader = load(dataset, on_error="skip", skip_limit=0.1, num_workers=workers)
    assert len(rows(loader)) == len(rows(loader)) == 900
    assert len(reports.said()) - before == 2
    assert reports.one_warning(r"Skipped 100 of the 1000 .*sample 3, sample 13.*truncated image")


def test_a_skip_limit_of_zero_allows_none(load):
    with pytest.raises(StokerError, match="skip_limit=0 "):
        list(load(Corrupt([5]), on_error="skip", skip_limit=0, num_workers=0))


def test_skips_are_summed_up_when_the_loop_leaves_early(load, reports):
    with load(Corrupt([0, 1]), on_error="skip", num_workers=0) as loader:
        next(iter(loader))
    assert reports.said("Skipped 2 of the 4")


def test_skips_that_read_alike_are_all_counted(load):
    class Items(IterableDataset):
        def __iter__(self):
            return map(Corrupt([3]).__getitem__, range(8))

    loader = load(Items(), on_error="skip", repair=False)
    assert len(rows(loader)) == len(rows(loader)) == 14
    assert loader.stats().skipped == [3, 3]
    keys = ["folder/" * 30 + name for name in "abc"]
    loader = load({keys[0]: 1}, sampler=keys * 2, on_error="skip")
    list(loader)
    assert loader.stats().skipped == keys[1:]
