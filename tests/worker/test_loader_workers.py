"""What a dataset sees inside a worker."""

import multiprocessing
import os
import time

import pytest
import threadpoolctl
import torch
from loader_kit import (
    MB,
    Calls,
    Numbers,
    also_without_any_fork,
    everywhere,
    flat,
    pid,
    rows,
    under,
    wait_until,
    without_fork,
    worker_id,
)
from torch.utils.data import IterableDataset, get_worker_info, random_split


class Introspective(Numbers):
    initialised_as = None

    def __getitem__(self, index):
        info = get_worker_info()
        return {
            "id": info.id,
            "count": info.num_workers,
            "base_seed": info.seed - info.id,
            "is_own_dataset": info.dataset is self,
            "initialised_as": self.initialised_as,
            "torch_threads": torch.get_num_threads(),
            "daemon": multiprocessing.current_process().daemon,
        }

    def init(self, worker):
        self.initialised_as = worker

    def collate(self, samples):
        return samples[0] | {"collate_is_bound": get_worker_info().dataset is self}


class Stateful(Numbers):
    visits = 0
    scale = 1

    def __getitem__(self, index):
        self.visits += 1
        return self.scale * self.visits


class SetUpThenIterated(IterableDataset):
    def __iter__(self):
        return iter([self.start])


@also_without_any_fork
def test_worker_info_and_bound_methods_refer_to_the_fetched_dataset(load):
    dataset = Introspective(6)
    loader = load(
        dataset,
        batch_size=1,
        num_workers=3,
        worker_init_fn=dataset.init,
        collate_fn=dataset.collate,
        generator=torch.Generator().manual_seed(0),
    )
    base_seed = torch.empty((), dtype=torch.int64).random_(generator=torch.manual_seed(0)).item()
    common = {"count": 3, "base_seed": base_seed, "torch_threads": 1, "daemon": True}
    common |= {"is_own_dataset": True, "collate_is_bound": True}
    assert list(loader) == [common | {"id": k % 3, "initialised_as": k % 3} for k in range(6)]
    assert get_worker_info() is None


def test_without_workers_there_is_no_worker_info(load):
    assert list(load(Calls(worker_id, 2), batch_size=None, num_workers=0)) == [None, None]


def test_worker_info_is_immutable(load):
    with pytest.raises((RuntimeError, AttributeError)):
        list(load(Calls(lambda _: setattr(get_worker_info(), "id", 9))))


@everywhere
def test_worker_init_fn_runs_before_iter(load):
    def init(worker):
        get_worker_info().dataset.start = 10 + worker

    assert flat(load(SetUpThenIterated(), worker_init_fn=init)) == [10, 11]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("batches", [7, 1000])
@pytest.mark.many_cases
def test_batch_k_runs_on_worker_k_mod_w_in_every_epoch(load, persistent, batches):
    loader = load(Calls(worker_id, 2 * batches), batch_size=2, persistent_workers=persistent)
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[k % 2] * 2 for k in range(batches)]


def test_each_worker_gets_one_of_as_many_batches_at_once(load, tally):
    def meet(index):
        tally.add(index)
        return wait_until(lambda: len(tally.numbers()) == 6)

    assert flat(load(Calls(meet, 6), batch_size=1, num_workers=6)) == [True] * 6


@under("fork", "portable", "spawn")
@pytest.mark.parametrize("through_subset", [False, True])
@pytest.mark.many_cases
def test_a_big_batch_is_split_by_position_not_by_timing(load, reports, through_subset):
    def owners(slow_worker):
        def sample(_index):
            time.sleep(0.02 * (worker_id() == slow_worker))
            return torch.zeros(3 * MB, dtype=torch.uint8), worker_id()

        dataset = Calls(sample, 24)
        dataset = random_split(dataset, [24, 0])[0] if through_subset else dataset
        loader = load(dataset, batch_size=8, stateless=True, worker_init_fn=int)
        return [batch[1].tolist() for batch in loader]

    first = owners(slow_worker=0)
    assert all(set(batch) == {0, 1} for batch in first)
    assert owners(slow_worker=1) == first


@everywhere
def test_persistent_workers_keep_their_dataset_until_it_changes(load, reports):
    dataset = Stateful(4)
    loader = load(dataset, batch_size=2, persistent_workers=True)
    assert flat(loader) == [1, 2, 1, 2]
    assert flat(loader) == [3, 4, 3, 4]
    dataset.scale = 10
    assert flat(loader) == [10, 20, 10, 20]
    assert not reports.said()


@everywhere
@pytest.mark.many_cases
def test_other_workers_see_the_dataset_as_the_trainer_has_it_now(load):
    dataset = Stateful(4)
    loader = load(dataset, batch_size=2)
    assert flat(loader) == [1, 2, 1, 2]
    dataset.scale = 10
    assert flat(loader) == [10, 20, 10, 20]


@everywhere
def test_a_change_after_iter_does_not_reach_the_running_epoch(load):
    dataset = Stateful(4)
    batches = iter(load(dataset, batch_size=2))
    dataset.scale = 10
    assert flat(batches) == [1, 2, 1, 2]


@everywhere
def test_the_trainer_never_fetches_a_sample(load, tally):
    list(load(Calls(lambda _: tally.add(pid()))))
    assert len(tally.numbers()) == 32
    assert os.getpid() not in tally.numbers()


@also_without_any_fork
def test_shared_tensors_and_values_stay_shared(load):
    epoch = torch.zeros(1, dtype=torch.int64).share_memory_()
    dataset = Numbers()
    dataset.epoch, dataset.counter = epoch, multiprocessing.get_context("spawn").Value("i", 0)

    def collate(_samples):  # A closure, so that plain pickle cannot send the job.
        mine = get_worker_info().dataset
        with mine.counter.get_lock():
            mine.counter.value += 1
        return int(mine.epoch)

    loader = load(dataset, collate_fn=collate, persistent_workers=True)
    assert list(loader) == [0] * 8
    epoch += 5
    assert list(loader) == [5] * 8
    assert dataset.counter.value == 16


@without_fork
def test_workers_follow_the_trainers_environment_and_folder(load, monkeypatch, tmp_path):
    loader = load(Calls(lambda _: (os.environ.get("PHASE"), os.getcwd()), 1), batch_size=None)
    for phase in ("train", "test"):
        (tmp_path / phase).mkdir()
        monkeypatch.setenv("PHASE", phase)
        monkeypatch.chdir(tmp_path / phase)
        assert list(loader) == [[phase, os.getcwd()]]


@everywhere
@pytest.mark.many_cases
def test_native_thread_pools_do_not_oversubscribe(load):
    def most_threads(_index):
        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

    before = most_threads(0), torch.get_num_threads()
    assert max(flat(load(Calls(most_threads, 8)))) <= max(1, os.cpu_count() // 2)
    assert (most_threads(0), torch.get_num_threads()) == before


@under("fork", "spawn")
def test_opencv_does_not_oversubscribe(load):
    cv2 = pytest.importorskip("cv2")
    assert max(flat(load(Calls(lambda _: cv2.getNumThreads(), 8)))) <= max(1, os.cpu_count() // 2)


def test_workers_forked_after_parallel_work_in_the_trainer(load):
    def convolve(_index):
        return torch.conv1d(torch.ones(1, 1, 24_000), torch.ones(1, 1, 2)).sum()

    torch.ones(512, 512) @ torch.ones(512, 512)
    assert flat(load(Calls(convolve, 8))) == [convolve(0).item()] * 8


def test_a_dataset_may_use_a_loader_of_its_own(load):
    dataset = Calls(lambda index: sum(rows(load(Numbers(index + 1), num_workers=0))), 8)
    assert flat(load(dataset)) == [n * (n + 1) // 2 for n in range(8)]
