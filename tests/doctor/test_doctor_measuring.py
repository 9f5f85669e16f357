"""What the doctor measures, and that it changes nothing by measuring."""

import functools
import gc
import itertools
import multiprocessing
import pickle
import random
import sys
import threading
import time
import weakref

import doctor_cases as cases
import numpy as np
import pytest
import torch
from doctor_kit import LOADERS, codes, examine
from torch.utils.data import DataLoader, IterableDataset

import stoker
from stoker._doctor import trace
from stoker._doctor.findings import verdict
from stoker._doctor.run import Run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1)


def draw():
    return torch.rand(1).item(), random.random(), np.random.random()


class Drawing(cases.Items):
    def __getitem__(self, index):
        return index, *draw()


class DrawingAtOnce(Drawing):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class DrawingStream(IterableDataset):
    def __iter__(self):
        return (draw() for _ in range(150))


def record_everything(path):
    torch.set_num_threads(1)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    seen = []
    for Loader in LOADERS.values():
        for workers in (0, 2):
            for data in (Drawing(300), DrawingAtOnce(300), DrawingStream()):
                shuffle = not isinstance(data, IterableDataset)
                for batch in Loader(data, 4, shuffle, num_workers=workers):
                    seen.append(([part.tolist() for part in batch], draw()))
    path.write_bytes(pickle.dumps(seen))


def test_no_batch_and_no_random_draw_changes(tmp_path):
    context = multiprocessing.get_context("fork")
    alone = context.Process(target=record_everything, args=(tmp_path / "alone",))
    alone.start()
    (report,) = examine(functools.partial(record_everything, tmp_path / "watched"))
    alone.join()
    seen = pickle.loads((tmp_path / "watched").read_bytes())
    assert seen == pickle.loads((tmp_path / "alone").read_bytes())
    assert report.verdict["batches"] == len(seen) > 800


def test_nothing_is_kept_alive_for_longer():
    def job():
        gc.disable()
        for Loader, workers in itertools.product(LOADERS.values(), (0, 1)):
            data = cases.Remote(latency=0.03)
            loader = Loader(data, num_workers=workers)
            iterator = iter(loader)
            batch = [next(iterator) for _ in range(12)][-1]
            references = list(map(weakref.ref, (data, loader, iterator, batch)))
            del data, loader, iterator, batch
            time.sleep(0.1)  # The profiler's thread may be in the middle of a look.
            assert [reference() for reference in references] == [None] * 4

    assert examine(job)[0].verdict["exit_status"] == 0


def test_torchdatas_loader_is_followed(brief):
    Loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    (report,) = examine(lambda: cases.slow_storage(Loader, faulty=True))
    assert codes(report) == ["slow-storage"], repr(report)


def test_the_wait_is_the_one_that_the_loop_sees_with_the_freeing_of_batches(tmp_path, brief):
    def job():
        batches, waited = iter(DataLoader(cases.Wide(width=2_000_000), 4, num_workers=1)), 0
        for _ in range(12):
            start = time.monotonic()
            next(batches)
            waited += time.monotonic() - start
            time.sleep(0.1)
        assert sys.gettrace() is None
        (tmp_path / "waited").write_text(str(waited))

    (loader,) = examine(job)[0].loaders
    waited = loader["wait_seconds"] - loader["start_seconds"]["process_start"]
    assert waited == pytest.approx(float((tmp_path / "waited").read_text()), rel=0.3, abs=0.15)
    assert loader["ms_per_sample"]["free"] > 0.05


def test_under_five_seconds_of_loading_is_not_enough_evidence():
    loader = DataLoader(cases.Remote(10, latency=0.05))
    (report,) = examine(lambda: list(loader))
    assert "not enough evidence" in report.verdict["text"]
    assert report.verdict["wait_share"] is None and report.findings == []


def test_findings_come_in_the_order_of_their_cost(brief):
    def job():
        start = time.monotonic()
        list(DataLoader(cases.Augmented(20, seconds=0.08)))
        # On busy cores that takes longer, and a fixed wait would be too small a share to report.
        list(DataLoader(cases.Remote(10, latency=(time.monotonic() - start) / 25)))
        cases.repeated_samples(DataLoader, faulty=True)

    assert codes(examine(job)[0]) == ["slow-transform", "slow-storage", "repeated-samples"]


def test_stokers_threads_mixes_and_zips_are_seen_into(brief):
    def remote():
        return cases.Remote(1000, latency=0.04)

    loaders = [
        lambda: stoker.DataLoader(remote(), 8, num_workers=1, threads=4),
        lambda: stoker.DataLoader(remote(), 8, threads=4),
        lambda: stoker.DataLoader(stoker.Mix([remote(), remote()]), 2, num_workers=1),
        lambda: stoker.Zip([stoker.DataLoader(remote(), num_workers=1) for _ in "ab"]),
    ]
    for report in examine(*(lambda make=make: cases.train(make(), seconds=3) for make in loaders)):
        assert codes(report) == ["slow-storage"], repr(report)
        assert "time.sleep(self.latency)" in repr(report)


class Unsendable(cases.Items):
    def __getitem__(self, index):
        return lambda: index


def test_a_batch_that_torch_drops_is_a_stall_with_its_reason():
    loader = DataLoader(Unsendable(), num_workers=1, collate_fn=list)
    (report,) = examine(lambda: next(iter(loader)), until_hung=True)
    assert codes(report) == ["stuck-worker"]
    assert "could not pickle" in report.findings[0].message


class Deadlocks(cases.Items):
    def __getitem__(self, index):
        with self.lock, self.lock:
            return index


@pytest.mark.slow
def test_a_stuck_worker_that_stoker_replaces_is_reported():
    def job():
        with pytest.raises(stoker.StokerError):
            list(stoker.DataLoader(Deadlocks(lock=threading.Lock()), num_workers=1))

    (report,) = examine(job)
    assert codes(report) == ["cannot-reach-worker", "stuck-worker"], repr(report)
    assert report.findings[0].message.startswith("dataset.lock cannot be pickled")
    assert "> with self.lock, self.lock:" in repr(report)


def test_hours_of_trace_take_no_more_room_than_minutes(tmp_path):
    run, folder, sizes = Run("long"), str(tmp_path), []
    trace.send(folder, "loader", {"loader": 1, "time": 1.0})
    for step in range(1, 3001):
        now, who = 1 + 10.0 * step, {"loader": 1, "rank": 0, "worker": step % 4, "pid": step}
        common = {"time": now, "spans": [[now - 1, now, 0.5]], "memory": step, **who}
        lines = [["train.py", 5 * step + n, "", "running", "loading", 0.1] for n in range(5)]
        loading = {"totals": {"samples": 8}, "lines": lines, "leak": None, "loads": 8}
        loading |= {"cores": 2, "memo": None}
        trace.send(folder, "fetch", common | loading)
        rounds = [[[step, step + 1], 1, 1]]
        trace.send(
            folder, "loop", common | {"totals": {}, "loaders": {}, "paths": {}, "rounds": rounds}
        )
        for message in trace.receive(folder):
            run.fold(message)
        if step % 20 == 0:
            sizes.append(len(pickle.dumps(run)))
    assert not list(tmp_path.iterdir())
    assert run.loaders[1].ranks[0].fetch["samples"] == 24_000
    assert max(sizes) < 1.2 * max(sizes[:30])
