"""An error arrives at its batch's turn, keeps its type, and names the sample."""

import re
import threading

import pytest
import torch
from loader_kit import MB, Calls, Numbers, everywhere, flat, identity, outcomes, printed, under
from torch.utils import data

import stoker

# Too large to be taken for a process id or a line number, and in the middle of its batch.
CULPRIT = 7_654_322
AROUND = range(CULPRIT - 10, CULPRIT + 10)


class CorruptRecord(ValueError):
    pass


class NeedsTwo(Exception):
    def __init__(self, path, offset):
        super().__init__(f"{path} at {offset}")


class NoStream(data.IterableDataset):
    def __iter__(self):
        raise PermissionError("no such bucket")


class Scans(Numbers):
    def __getitem__(self, index):
        return verify_checksum(index)


def verify_checksum(index):
    if index == CULPRIT:
        raise CorruptRecord("bad checksum")
    return index


def failure(loader):
    """The one error of an epoch over `AROUND`, whose other batches must all arrive."""
    results = outcomes(loader)
    assert [isinstance(one, Exception) for one in results] == [False, False, True, False, False]
    return results[2]


def names_culprit(error):
    """Listing the whole batch does not count."""
    text = re.sub(r"(?<=\d)[,_](?=\d{3})", "", printed(error))
    mates = (CULPRIT - 2, CULPRIT - 1, CULPRIT + 1)
    return text.count(str(CULPRIT)) > min(text.count(str(mate)) for mate in mates)


@everywhere
def test_type_traceback_worker_and_index(load):
    error = failure(load(Scans(), sampler=AROUND))
    assert type(error) is CorruptRecord
    assert names_culprit(error)
    (text,) = error.args
    assert "Caught CorruptRecord in DataLoader worker process 0" in text
    assert "verify_checksum" in text and "bad checksum" in text and __file__ in text


@pytest.mark.parametrize("threads", [1, 3])
def test_without_workers_the_original_error_propagates(load, threads):
    original = CorruptRecord("bad checksum")

    def sample(index):
        if index == CULPRIT:
            raise original
        return index

    assert failure(load(Calls(sample), sampler=AROUND, num_workers=0, threads=threads)) is original
    assert original.args == ("bad checksum",)
    assert CULPRIT in map(int, re.findall(r"\d+", " ".join(original.__notes__)))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_dataset_inside_wrappers_is_named_with_its_own_index(load, workers):
    dataset = data.ConcatDataset([range(5), data.Subset(Scans(), AROUND)])
    with pytest.raises(CorruptRecord) as caught:
        list(load(dataset, num_workers=workers))
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "Scans" in text and "datasets[1]" in text
    assert str(CULPRIT) in text and re.search(r"\b15\b", text)


@pytest.mark.parametrize("width", [1, 5 * MB], ids=["whole", "split"])
def test_one_error_a_batch_however_many_samples_fail(load, width):
    def sample(index):
        if index in (4, 5, 7, 15):
            raise CorruptRecord(f"record {index}")
        return torch.full((width,), index, dtype=torch.uint8)

    results = outcomes(load(Calls(sample, 20)))
    assert [type(one) for one in results] == [torch.Tensor, CorruptRecord] * 2 + [torch.Tensor]
    assert flat(batch[:, -1] for batch in results[::2]) == [
        0,
        1,
        2,
        3,
        8,
        9,
        10,
        11,
        16,
        17,
        18,
        19,
    ]
    assert "record 4" in str(results[1])


def test_a_split_batch_whose_first_sample_fails(load):
    dataset = Calls(lambda index: torch.full((5 * MB,), 12 // index, dtype=torch.uint8), 8)
    error, batch = outcomes(load(dataset))
    assert type(error) is ZeroDivisionError
    assert batch[:, -1].tolist() == [3, 2, 2, 1]


def test_an_error_among_tiny_batches_costs_only_its_own(load):
    results = outcomes(load(Calls(lambda index: 1 // (index % 500), 2000), batch_size=1))
    assert len(results) == 2000
    assert [n for n, one in enumerate(results) if isinstance(one, Exception)] == [
        0,
        500,
        1000,
        1500,
    ]


@under("fork", "spawn")
def test_errors_that_are_hard_to_send(load):
    def sample(index):
        class Local(Exception):
            pass

        raise [
            NeedsTwo("a.bin", 7),
            Local("of a local class"),
            CorruptRecord("holds a lock", threading.Lock()),
            KeyError("absent"),
        ][index]

    two, local, locked, key = outcomes(load(Calls(sample, 4), batch_size=1))
    assert isinstance(two, RuntimeError | NeedsTwo) and "a.bin at 7" in str(two)
    assert "of a local class" in str(local)
    assert type(locked) is CorruptRecord and "holds a lock" in str(locked)
    assert type(key) is KeyError and "\n" in str(key)


@everywhere
def test_errors_in_worker_init_fn_and_iter_surface_from_next(load):
    batches = iter(load(Numbers(), worker_init_fn=lambda _: verify_checksum(CULPRIT)))
    with pytest.raises(CorruptRecord, match="bad checksum"):
        next(batches)
    batches = iter(load(NoStream()))
    with pytest.raises(PermissionError, match="no such bucket"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_from_a_sample_is_an_error_unless_repairs_are_off(load, reports, workers):
    dataset = Calls(lambda index: next(iter([index] if index != 9 else [])))
    first, second, error, *rest = outcomes(load(dataset, num_workers=workers))
    assert isinstance(error, stoker.StokerError) and "sample 9" in printed(error)
    assert flat([first, second, *rest]) == [*range(8), *range(12, 32)] and not reports.said()
    assert flat(load(dataset, num_workers=workers, repair=False)) == list(range(8))
    reports.one_warning("StopIteration")


@pytest.mark.parametrize(
    ("workers", "padding"), [(0, 1), (2, 1), (2, 5 * MB)], ids=["no workers", "whole", "split"]
)
def test_a_ragged_batch_names_the_sample_the_field_and_both_shapes(load, workers, padding):
    def sample(index):
        waveform = torch.zeros(2, 517 if index == CULPRIT else 400)
        return {"pad": torch.zeros(padding, dtype=torch.uint8), "audio": {"waveform": waveform}}

    error = failure(load(Calls(sample), sampler=AROUND, num_workers=workers))
    assert isinstance(error, RuntimeError) and names_culprit(error)
    assert all(part in printed(error) for part in ("waveform", "2, 517", "2, 400"))


def test_a_field_that_cannot_be_collated_is_named(load):
    dataset = Calls(lambda index: {"caption": None if index == CULPRIT else index})
    error = failure(load(dataset, sampler=AROUND))
    assert names_culprit(error) and "caption" in printed(error)


def test_an_error_in_collate_fn_names_its_batch(load):
    loader = load(Calls(identity), sampler=AROUND, collate_fn=lambda b: [*map(verify_checksum, b)])
    error = failure(loader)
    assert type(error) is CorruptRecord and str(CULPRIT - 2) in printed(error)


def test_an_error_in_getitems_names_its_batch(load):
    class Batched(Numbers):
        def __getitems__(self, indices):
            return [verify_checksum(index) for index in indices]

    error = failure(load(Batched(), sampler=AROUND))
    assert type(error) is CorruptRecord and str(CULPRIT) in printed(error)


@everywhere
def test_an_unpicklable_sample_is_an_error_not_a_hang(load):
    dataset = Calls(lambda index: {"guard": threading.Lock() if index == CULPRIT else None})
    error = failure(load(dataset, sampler=AROUND, collate_fn=identity))
    assert "guard" in printed(error)


def test_a_batch_that_cannot_be_unpickled_is_an_error_at_its_turn(load):
    class Bomb:
        def __reduce__(self):
            return verify_checksum, (CULPRIT,)

    dataset = Calls(lambda index: Bomb() if index == CULPRIT else index)
    assert "bad checksum" in printed(failure(load(dataset, sampler=AROUND, collate_fn=identity)))


def test_an_unpicklable_key_is_an_error_not_a_hang(load):
    with pytest.raises(Exception, match="pickle"):
        list(load(Calls(repr), sampler=[1, threading.Lock()]))


@everywhere
def test_the_next_epoch_works_after_an_error(load):
    loader = load(Scans(), sampler=AROUND, persistent_workers=True)
    for _ in range(2):
        with pytest.raises(CorruptRecord):
            list(loader)
    assert names_culprit(failure(loader))
