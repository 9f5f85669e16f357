"""The life of iterators and loaders, `stats()` and `close()`."""

import copy
import dataclasses
import gc
import itertools
import os
import pickle
import threading
import time
from multiprocessing import resource_tracker

import pytest
import torch
from loader_kit import (
    MB,
    Calls,
    Numbers,
    all_end,
    assert_same,
    both_platforms,
    everywhere,
    flat,
    is_running,
    pid,
    rows,
    under,
    wait_until,
)

any_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def no_collector():
    """Workers must stop when the last reference goes, not at some later collection."""
    gc.disable()
    yield
    gc.enable()


def worker_pids(batches):
    return set(flat(itertools.islice(batches, 2)))


@everywhere
def test_workers_start_in_iter(load, tally):
    batches = iter(load(Numbers(), worker_init_fn=tally.add))
    assert wait_until(lambda: sorted(tally.numbers()) == [0, 1])
    assert rows(batches) == list(range(32))


@any_workers
def test_an_iterator_outlives_its_loader_and_stays_spent(load, workers):
    batches = iter(load(Numbers(), num_workers=workers))
    gc.collect()
    assert iter(batches) is batches and len(batches) == 8
    assert rows(batches) == list(range(32))
    assert [next(batches, None) for _ in range(3)] == [None] * 3


@everywhere
def test_two_live_iterators_are_independent(load):
    loader = load(Numbers(64, 20_000))
    ahead, behind = iter(loader), iter(loader)
    assert rows([next(ahead)]) == [0, 1, 2, 3]
    pairs = list(zip(ahead, behind, strict=False))
    assert rows(a for a, _ in pairs) == list(range(4, 64))
    assert rows([*(b for _, b in pairs), *behind]) == list(range(64))


@everywhere
@pytest.mark.parametrize("width", [4, 5 * MB // 8], ids=["whole", "split"])
@pytest.mark.many_cases
def test_a_persistent_iterator_is_rewound_and_drops_batches_in_flight(load, width):
    loader = load(Numbers(24, width), persistent_workers=True)
    first = iter(loader)
    for steps in (1, 0, 3, 6, 6):
        assert iter(loader) is first
        assert rows(itertools.islice(first, steps)) == list(range(4 * steps))


@everywhere
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["exhausted", "dropped", "closed"])
def test_workers_stop(load, ending):
    loader = load(Calls(pid))
    batches = iter(loader)
    workers = worker_pids(batches)
    if ending == "exhausted":
        list(batches)
    elif ending == "dropped":
        del batches
    else:
        loader.close()
    assert len(workers) == 2 and all_end(workers)


@both_platforms
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["dropped", "with", "lightning"])
def test_persistent_workers_stop(load, ending):
    loader = load(Calls(pid), persistent_workers=True)
    workers = set(flat(loader))
    assert set(flat(loader)) == workers and all(map(is_running, workers))
    if ending == "dropped":
        del loader
    elif ending == "with":
        with loader as entered:
            assert entered is loader
    else:
        loader._iterator = None  # What Lightning's teardown does.
    assert all_end(workers)


@everywhere
@pytest.mark.many_cases
def test_dropping_an_iterator_stops_workers_in_the_middle_of_a_sample(load):
    batches = iter(load(Calls(lambda index: pid() if index < 8 else time.sleep(200))))
    workers = worker_pids(batches)
    del batches
    assert all_end(workers)


@pytest.mark.parametrize("persistent", [False, True])
def test_close_can_be_repeated_and_the_loader_used_again(load, persistent):
    loader = load(Numbers(), persistent_workers=persistent)
    loader.close()
    next(iter(loader))
    loader.close()
    loader.close()
    assert rows(loader) == list(range(32))


def test_an_epoch_cut_off_by_close_does_not_look_complete(load):
    loader = load(Numbers(4000))
    batches = iter(loader)
    next(batches)
    loader.close()
    with pytest.raises(RuntimeError, match="close"):
        list(batches)


@any_workers
def test_iterators_refuse_pickling(load, workers):
    with pytest.raises(NotImplementedError):
        pickle.dumps(iter(load(Numbers(), num_workers=workers)))


@everywhere
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.many_cases
def test_a_used_loader_can_be_copied(load, clone):
    loader = load(Numbers(), memory="1GB")
    batches = iter(loader)
    with clone(loader) as twin:
        assert twin.memory == loader.memory
        assert_same(list(twin), list(batches))


@everywhere
def test_an_iterator_survives_the_thread_that_started_it(load):
    loader, started = load(Numbers(400)), []
    thread = threading.Thread(target=lambda: started.append(iter(loader)))
    thread.start()
    thread.join()
    time.sleep(0.1)
    assert rows(started[0]) == list(range(400))
    assert loader.stats().restarts == 0


@both_platforms
def test_loaders_in_several_threads(load):
    results = []

    def train():
        loader = load(Numbers(64, 10_000))
        results.extend(rows(loader) for _ in range(2))

    threads = [threading.Thread(target=train) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [list(range(64))] * 6


@under("portable")
def test_a_fork_while_another_thread_registers_shared_memory(load, monkeypatch):
    fork = os.fork

    def fork_with_the_lock_held():
        lock = resource_tracker._resource_tracker._lock
        held, forked = threading.Event(), threading.Event()

        def hold():
            with lock:
                held.set()
                forked.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if pid := fork():
            forked.set()
        return pid

    monkeypatch.setattr(os, "fork", fork_with_the_lock_held)
    assert rows(load(Numbers(16, 10_000), timeout=20)) == list(range(16))


@both_platforms
def test_validation_in_the_middle_of_a_training_epoch(load):
    seen, validation = [], load(Numbers(8, 30_000))
    for batch in load(Numbers(16, 30_000)):
        assert rows(validation) == list(range(8))
        seen += rows([batch])
    assert seen == list(range(16))


@any_workers
def test_stats(load, reports, workers):
    dataset = Calls(lambda index: time.sleep(0.02) or torch.zeros(50_000), 10)
    loader = load(dataset, num_workers=workers)
    before = loader.stats()
    assert dataclasses.is_dataclass(before)
    list(loader)
    after = loader.stats()
    assert (before.batches, before.samples, before.wait_seconds) == (0, 0, 0)
    assert (after.batches, after.samples, after.restarts, list(after.skipped)) == (3, 10, 0, [])
    assert after.wait_seconds > 0
    assert after.peak_bytes >= (4 * 200_000 if workers else 0)


def test_wait_seconds_leaves_out_the_training_step(load):
    loader, start = load(Numbers()), time.perf_counter()
    for _ in loader:
        time.sleep(0.05)
    assert loader.stats().wait_seconds <= time.perf_counter() - start - 8 * 0.05


@any_workers
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_without_an_accelerator_warns_and_does_nothing(load, workers):
    with pytest.warns(UserWarning, match="pin_memory"):
        assert rows(load(Numbers(), pin_memory=True, num_workers=workers)) == list(range(32))


@any_workers
def test_batches_arrive_on_the_device(load, workers):
    dataset = [{"x": torch.ones(2), "more": (1, "name")}] * 4
    (batch,) = load(dataset, device="meta", num_workers=workers)
    assert batch["x"].is_meta and batch["more"][0].is_meta
    assert batch["more"][1] == ("name",) * 4
