"""On Ray a loader gives what the local one gives."""

import collections
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from loader_kit import Calls, Numbers, assert_same, flat, pid, rows, wait_until, worker_id
from ray_kit import NODES, node_id
from torch.utils.data import Dataset

import stoker

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.xdist_group("ray")


class Draws(Numbers):
    def __getitem__(self, index):
        draws = torch.rand(2), np.random.random(), random.random()
        return {"row": super().__getitem__(index), "draws": draws, "worker": worker_id()}


def run(loader, epochs=2):
    """The batches, and the trainer's own draws between them."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    return [
        (batch, torch.rand(1), np.random.random(), random.random())
        for _ in range(epochs)
        for batch in loader
    ]


@pytest.mark.parametrize("width", [4, 50_000], ids=["small", "large"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.many_cases
def test_batches_order_and_draws_equal_the_local_ones(load, width, persistent):
    options = {"shuffle": True, "persistent_workers": persistent}
    ours, local = (load(Draws(30, width), backend=b, **options) for b in ("ray", "local"))
    assert_same(run(ours), run(local))
    stats = ours.stats()
    assert (stats.batches, stats.samples, stats.restarts) == (16, 60, 0)
    assert stats.peak_bytes >= 4 * 8 * width


def test_actors_are_on_the_other_nodes_and_stay_warm(load):
    def whereabouts(_):
        assert threading.current_thread() is threading.main_thread()  # Signal handlers need it.
        return f"{node_id()} {pid()}"

    loader = load(Calls(whereabouts), num_workers=4)
    first, second = ({place for batch in loader for place in batch} for _ in range(2))
    assert first == second and len(first) == 4
    nodes = {place.split()[0] for place in first}
    assert len(nodes) == NODES and node_id() not in nodes


def test_actors_stay_warm_after_an_epoch_that_is_left_early(load, monkeypatch):
    monkeypatch.setattr("stoker._engine.engine._GRACE_SECONDS", 600)  # However busy the cores are.
    loader = load(Calls(pid, 200), num_workers=4, prefetch_factor=2)
    workers = set(flat(loader))
    for _ in range(5):
        next(iter(loader))
    assert set(flat(loader)) == workers


@pytest.mark.slow
def test_an_actor_that_is_stuck_in_an_abandoned_epoch_is_replaced(load, tally):
    def sample(index):
        if index == 4 and not tally.numbers():
            tally.add(index)
            time.sleep(3600)
        return index

    loader = load(Calls(sample), num_workers=4)
    batches = iter(loader)
    assert wait_until(tally.numbers)
    del batches
    assert flat(loader) == list(range(32))


def test_mix_with_its_stats(load):
    def loader(backend):
        mix = stoker.Mix({"a": Draws(20), "b": Draws(12)}, with_source=True)
        return load(mix, backend=backend, shuffle=True)

    ours, local = loader("ray"), loader("local")
    assert_same(run(ours), run(local))
    counts = [{k: v.samples for k, v in one.stats().sources.items()} for one in (ours, local)]
    assert counts[0] == counts[1] and set(counts[0]) == {"a", "b"}


def test_zip_shares_its_actors(load):
    def zipped(backend, first, second):
        members = [load(first, backend=backend, shuffle=True), load(second, backend=backend)]
        return stoker.Zip(members, mode="cycle")

    datasets = Draws(24), Draws(10, 50_000)
    assert_same(run(zipped("ray", *datasets)), run(zipped("local", *datasets)))
    steps = list(zipped("ray", Calls(pid), Calls(pid)))
    assert len(set(flat(batch for step in steps for batch in step))) == 2


@pytest.mark.parametrize("backends", [("ray", "ray"), ("local", "ray"), ("ray", "local")], ids=str)
def test_resuming_also_across_back_ends(load, backends):
    torch.manual_seed(0)
    whole = list(load(Draws(), shuffle=True, backend="local"))
    torch.manual_seed(0)
    before, after = (load(Draws(), shuffle=True, backend=backend) for backend in backends)
    batches = iter(before)
    start = [next(batches) for _ in range(3)]
    after.load_state_dict(before.state_dict())
    before.close()
    assert_same(start + list(after), whole)


def test_kept_batches_may_outgrow_the_object_store(load, reports):
    batches = list(load(Numbers(256, 1 << 17)))
    assert sum(batch.nbytes for batch in batches) == 256 << 20
    assert rows(batch.add_(1) for batch in batches) == list(range(1, 257))


class Tables(Dataset):
    def __init__(self):
        self.array = np.zeros(1 << 17)
        self.tensor = torch.zeros(1 << 17)
        self.alias = self.tensor[1:]
        self.records = stoker.Records(str(number) * 10_000 for number in range(100))

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.array += 1
        self.tensor += 1
        in_store = not np.asarray(self.records._block.view.obj).flags.owndata
        return self.array[-1], self.alias[0], self.records[index][:3], in_store


def test_a_worker_writes_to_its_own_copy_of_the_datasets_arrays(load):
    loader = load(Tables(), batch_size=None)
    for _ in range(2):
        assert [list(sample) for sample in loader] == [[1, 1, "000", True], [1, 1, "111", True]]


def test_windows_and_a_cached_dataset(load):
    windows = stoker.Windows(np.arange(400_000.0).reshape(-1, 4), 8, stride=5000)
    for dataset in (windows, stoker.cached(Numbers())):
        assert_same(list(load(dataset)), list(load(dataset, backend="local")))


def test_a_small_shared_tensor_reaches_persistent_workers_each_epoch(load):
    epoch = torch.tensor(0).share_memory_()
    loader = load(Calls(lambda _: int(epoch), 8), persistent_workers=True)
    assert flat(loader) == [0] * 8
    epoch += 5
    assert flat(loader) == [5] * 8


def test_a_dataset_may_hold_rays_objects(load):
    table = ray.put(np.arange(100_000))
    assert flat(load(Calls(lambda i: int(ray.get(table)[i])))) == list(range(32))


def test_a_scripts_own_classes_come_back_as_themselves(load):
    pair = collections.namedtuple("Pair", "left right")
    pair.__module__ = "__main__"
    assert {type(batch) for batch in load(Calls(lambda i: pair(i, -i)))} == {pair}


@pytest.mark.parametrize("make", [lambda: multiprocessing.Value("i"), multiprocessing.Pipe])
def test_what_holds_on_one_host_only_is_refused_by_name(load, make):
    dataset = Numbers()
    dataset.counter = make()
    with pytest.raises(stoker.StokerError, match=r"dataset\.counter.*cannot be sent .* on Ray"):
        iter(load(dataset))


def test_variables_that_the_script_sets_hold_for_one_epoch(load, monkeypatch):
    names = "DATA_ROOT", "CUDA_MODULE_LOADING_TRAINER"
    loader = load(Calls(lambda i: os.environ.get(names[i], ""), 2), batch_size=None)
    for name in names:
        monkeypatch.setenv(name, "set")
    assert list(loader) == ["set", ""]
    monkeypatch.delenv("DATA_ROOT")
    assert list(loader) == ["", ""]


def test_an_exception_from_a_signal_handler_arrives_as_itself(load, tmp_path):
    release = tmp_path / "release"

    def preempt(number, frame):
        in_wait = "ray" in Path(frame.f_code.co_filename).parts and frame.f_code.co_name == "wait"
        if in_wait and not release.exists():  # Another signal may already be on its way.
            release.touch()
            raise LookupError("preempted")

    def keep_signalling():
        wait_until(lambda: release.exists() or time.sleep(0.1) or os.kill(pid(), signal.SIGUSR1))

    loader = load(Calls(lambda i: wait_until(release.exists) and i))
    before = signal.signal(signal.SIGUSR1, preempt)
    sender = threading.Thread(target=keep_signalling)
    sender.start()
    try:
        with pytest.raises(LookupError, match="preempted"):
            list(loader)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)


def test_each_node_caches_the_files_that_its_workers_read(load, tmp_path):
    for number in range(16):
        (tmp_path / str(number)).write_text(str(number))
    loader = load(Calls(lambda index: int((tmp_path / str(index)).read_text()), 16), cache="1MB")
    assert [flat(loader) for _ in range(NODES + 1)] == [list(range(16))] * (NODES + 1)
    cache = loader.stats().cache
    assert cache.hits + cache.misses == 16 * (NODES + 1) and cache.hits >= 16
