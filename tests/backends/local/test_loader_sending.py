"""Getting a job to workers that are not forked."""

import functools
import gc
import os
import sqlite3
import threading
import types

import numpy as np
import pytest
import torch
from loader_kit import Calls, Numbers, flat, printed, rows, under, wait_until, without_fork


class CountsPickling(Numbers):
    def __init__(self, tally):
        super().__init__()
        self.tally = tally

    def __getstate__(self):
        self.tally.add(1)
        return vars(self)


class FailsToArrive(Numbers):
    def __setstate__(self, state):
        raise FileNotFoundError("vocabulary.txt")


@without_fork
@pytest.mark.slow
def test_lambdas_closures_and_local_classes(load):
    scale = 3

    class Local(Numbers):
        transform = staticmethod(lambda sample: sample * scale)

        def __getitem__(self, index):
            return self.transform(super().__getitem__(index))

    loader = load(
        Local(),
        collate_fn=functools.partial(lambda shift, batch: np.stack(batch) + shift, 1),
        worker_init_fn=lambda _: None,
    )
    assert rows(loader) == list(range(1, 97, 3))
    scale = 5
    assert rows(loader) == list(range(1, 161, 5))


@without_fork
@pytest.mark.parametrize("make", [threading.Lock, lambda: sqlite3.connect(":memory:")])
@pytest.mark.many_cases
def test_what_cannot_be_sent_is_named_by_its_path_with_the_fix(load, make):
    dataset = Numbers()
    dataset.db = types.SimpleNamespace(name="records", env=make())
    with pytest.raises(Exception, match=r"dataset\.db\.env") as caught:
        list(load(dataset))
    assert any(fix in printed(caught.value) for fix in ("__getitem__", "__getstate__", "first use"))


@under("spawn")
def test_the_path_leads_through_containers_and_other_arguments(load):
    class Collator:
        def __init__(self):
            self.parts = [0, {"guard": threading.Lock()}]

        def __call__(self, samples):
            return samples

    with pytest.raises(Exception, match=r"collate_fn\.parts\[1\]\[.guard.\]"):
        list(load(Numbers(), collate_fn=Collator()))


@without_fork
def test_a_dataset_that_fails_to_unpickle_is_an_error_not_a_hang(load):
    with pytest.raises(Exception, match=r"vocabulary\.txt"):
        list(load(FailsToArrive()))
    assert rows(load(Numbers())) == list(range(32))


@without_fork
def test_the_dataset_is_pickled_once_an_epoch(load, tally):
    loader = load(CountsPickling(tally), num_workers=3)
    for epoch in (1, 2):
        assert rows(loader) == list(range(32))
        assert len(tally.numbers()) == epoch


@under("spawn", "forkserver")
def test_imports_are_paid_once(load, tally, tmp_path, monkeypatch):
    name = f"heavy_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(
        f"import os\nwith open({str(tally.path)!r}, 'a') as file: print(os.getpid(), file=file)\n"
        "def sample(index): return index\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    loader = load(Calls(__import__(name).sample), num_workers=3)
    assert flat(loader) == flat(loader) == list(range(32))
    assert len([importer for importer in tally.numbers() if importer != os.getpid()]) == 1


@without_fork
def test_a_memory_map_is_not_copied(load, tmp_path):
    table = np.memmap(tmp_path / "table", np.int64, "w+", shape=(8,))
    loader = load(Calls(lambda index: int(table[index]), 8), persistent_workers=True)
    assert flat(loader) == [0] * 8
    table[:] = 7
    assert flat(loader) == [7] * 8


@without_fork
def test_a_large_dataset(load):
    assert flat(load(np.arange(5_000_000), sampler=[0, 4_999_999])) == [0, 4_999_999]


@without_fork
def test_an_error_in_code_sent_by_value_shows_its_line(load):
    with pytest.raises(ZeroDivisionError, match=r'test_loader_sending\.py", line \d+, in <lambda>'):
        list(load(Calls(lambda index: 1 // index)))


@pytest.fixture
def file_system_strategy():
    """The only one on macOS and Windows."""
    usual = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    yield
    torch.multiprocessing.set_sharing_strategy(usual)


@under("spawn")
def test_a_tensor_shared_by_name_serves_every_worker_and_epoch(load, file_system_strategy):
    shift = torch.zeros((), dtype=torch.int64).share_memory_()
    name = shift.untyped_storage()._share_filename_cpu_()[1].decode()
    loader = load(Calls(functools.partial(torch.add, shift), 8))
    for epoch in range(3):
        shift.fill_(epoch)
        assert flat(loader) == list(range(epoch, epoch + 8))
    assert os.path.exists(f"/dev/shm{name}")
    loader.close()
    del loader, shift
    gc.collect()
    assert wait_until(lambda: not os.path.exists(f"/dev/shm{name}"))
