"""The doctor names the largest cause of any wait, down to a step, and leads with a command."""

import functools
import os
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import doctor_cases as cases
import numpy as np
import pytest
import torch
from doctor_kit import LOADERS, Command, codes, examine
from PIL import Image
from torch.utils.data import DataLoader, Sampler

import stoker
from stoker._doctor import stalls
from stoker._doctor.findings import verdict

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture(autouse=True)
def _short_jobs(monkeypatch):
    monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1)
    monkeypatch.setattr(
        stalls, "HANG_SECONDS", 200
    )  # A busy machine can hold up a job for seconds.


def on_both(job):
    return examine(*(functools.partial(job, Loader) for Loader in LOADERS.values()))


class Waits(cases.Items):
    def __getitem__(self, index):
        time.sleep(0.01)
        return index


def test_a_wait_that_five_loaders_share_is_named_with_a_command():
    def job(Loader):
        a = Loader(Waits(16), 4)
        b = Loader(Waits(16), 4)
        c = Loader(Waits(16), 4)
        d = Loader(Waits(16), 4)
        e = Loader(Waits(16), 4)
        for loader in (a, b, c, d, e):
            for _ in loader:
                time.sleep(0.08)

    on_torch, on_stoker = on_both(job)
    # No flag of `stoker run` reaches a loader that was written as stoker's.
    assert on_torch.prescription["command"] and not on_stoker.prescription["command"]
    for report in (on_torch, on_stoker):
        assert codes(report) == ["slow-storage"] and "> time.sleep(0.01)" in repr(report)
        assert "--workers" in report.prescription["flags"]
        assert "at most" in report.verdict["text"]


def test_with_cuda_only_the_wait_of_an_idle_device_counts():
    class Event:
        """It completes when a stand-in device has done the work that was queued before it."""

        busy_until = 0.0

        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            self.at = max(time.monotonic(), Event.busy_until)

        def query(self):
            return time.monotonic() >= self.at

        def elapsed_time(self, other):
            return 1000 * (other.at - self.at)

    def job(step):
        stand_in = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: False}
        vars(torch.cuda).update(stand_in, Event=Event)
        for _ in DataLoader(Waits(160), 8):
            time.sleep(max(0, Event.busy_until - time.monotonic()))
            Event.busy_until = time.monotonic() + step

    busy, starved = examine(*(functools.partial(job, step) for step in (0.15, 0.01)))
    assert busy.verdict["wait_share"] > 0.4 and busy.verdict["speedup"] < 1.15, repr(busy)
    assert not codes(busy) and codes(starved) == ["slow-storage"]
    assert starved.verdict["speedup"] > 3


class SlowToStart(Sampler):
    def __iter__(self):
        time.sleep(1.5)
        yield from range(40)


def test_a_slow_sampler_is_not_taken_for_a_slow_process_start():
    def job(Loader):
        for _ in Loader(cases.Items(), 4, sampler=SlowToStart(), num_workers=1):
            time.sleep(0.02)

    for report in on_both(job):
        assert "sampler" in report.findings[0].fix, repr(report)


def test_loaders_that_make_torchs_iterator_themselves_are_seen():
    class KeepsItsIterator(DataLoader):
        def __iter__(self):
            yield from self._get_iterator()

    def as_fastai_does():
        stand_in = SimpleNamespace(**vars(DataLoader(Waits(160), 8)))
        stand_in._auto_collation, stand_in._index_sampler = True, stand_in.batch_sampler
        stand_in.multiprocessing_context = None
        vars(loader := type("StandIn", (), {})()).update(vars(stand_in))
        list(torch.utils.data.dataloader._SingleProcessDataLoaderIter(loader))

    for report in examine(lambda: list(KeepsItsIterator(Waits(160), 8)), as_fastai_does):
        assert report.loaders[0]["batches"] == 20 and codes(report) == ["slow-storage"]


class Remembers(cases.Items):
    def __getitem__(self, index):
        if index not in self.cache:
            cases.burn(0.004)
            self.cache[index] = torch.full((100,), index)
        return self.cache[index]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_cache_that_dies_with_the_workers(persistent):
    def job(Loader):
        loader = Loader(Remembers(120, cache={}), 4, num_workers=1, persistent_workers=persistent)
        for _ in range(3):
            list(loader)

    for report in on_both(job):
        assert ("lost-cache" in codes(report)) != persistent, repr(report)


def test_a_bounded_cache_is_no_leak():
    class Decodes(cases.Items):
        @functools.lru_cache(maxsize=400)  # noqa: B019
        def __getitem__(self, index):
            return np.ones(500_000, np.uint8)

    for report in on_both(lambda Loader: cases.train(Loader(Decodes(), 4), 0.02, 0, batches=70)):
        assert "kept-objects" not in codes(report), repr(report)


@pytest.mark.parametrize("side", [64, 2000])
@pytest.mark.slow
def test_each_transform_is_timed_and_oversized_images_are_found(tmp_path, side):
    torchvision = pytest.importorskip("torchvision")
    (tmp_path / "one").mkdir()
    noise = np.random.default_rng(0).integers(0, 255, (50, 50, 3), np.uint8)
    Image.fromarray(noise).resize((side, side)).save(tmp_path / "one/0.jpg")
    for number in range(1, 400):
        os.link(tmp_path / "one/0.jpg", tmp_path / f"one/{number}.jpg")
    kit = torchvision.transforms
    steps = kit.Compose([kit.Resize(48), kit.GaussianBlur(9), kit.ToTensor()])
    folder = torchvision.datasets.ImageFolder(str(tmp_path), steps)
    stock, ours = on_both(lambda Loader: cases.train(Loader(folder, 4, num_workers=1), seconds=2))
    for report in (stock, ours):
        names = [step["name"] for step in report.loaders[0]["steps"]]
        assert ("decoding" if side > 64 else "GaussianBlur") in names[:2], repr(report)
        assert ("oversized-images" in codes(report)) == (side > 64), repr(report)
    assert "jpeg" in ours.loaders[0]["speedups"] and not stock.loaders[0]["speedups"]


class ReadsAll(cases.Items):
    def __getitem__(self, index):
        return np.fromfile(self.path, np.uint8)[: self.used].copy()


def test_more_bytes_read_than_used(tmp_path):
    (path := tmp_path / "rows").write_bytes(bytes(8_000_000))
    data = ReadsAll(path=path, used=10_000)
    for report in on_both(lambda Loader: cases.train(Loader(data, 4, num_workers=1))):
        assert "wasted-reads" in codes(report), repr(report)


class SmallFiles(cases.Items):
    def __getitem__(self, index):
        return [np.load(self.path) for _ in range(8)]


def test_the_overhead_of_small_files(tmp_path):
    np.save(path := tmp_path / "one.npy", np.ones(100))
    (report,) = examine(lambda: cases.train(DataLoader(SmallFiles(path=path), 64, num_workers=1)))
    assert codes(report)[0] == "small-files", repr(report)


class Computes(cases.Items):
    def __getitem__(self, index):
        cases.burn(0.004)
        return index


def test_workers_with_fewer_cores_than_the_job():
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")

    def job():
        def confine(worker):
            os.sched_setaffinity(0, {min(cores)})

        cases.train(DataLoader(Computes(), 8, num_workers=2, worker_init_fn=confine))

    assert "workers-confined" in codes(*examine(job))


class Delegates(cases.Items):
    """As a video decoder does, it has more threads compute than there are cores."""

    def __getitem__(self, index):
        with ThreadPoolExecutor(self.threads) as pool:
            return len(list(pool.map(self.work, range(self.threads))))


def deflate(_):
    return zlib.compress(os.urandom(200_000))


def test_a_wait_for_the_datasets_own_threads_is_no_wait_for_storage():
    def job(work):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        cases.train(DataLoader(Delegates(threads=4, work=work), num_workers=2), seconds=2.5)

    works = deflate, lambda _: time.sleep(0.03)
    computes, waits = examine(*(functools.partial(job, work) for work in works))
    assert "slow-storage" not in codes(computes), repr(computes)
    assert computes.loaders[0]["steps"][0]["name"] != "waiting for storage", repr(computes)
    assert waits.loaders[0]["steps"][0]["name"] == "waiting for storage", repr(waits)


def test_the_wait_for_the_first_batch_of_short_passes_asks_for_no_more_workers():
    def job():
        loader = DataLoader(Waits(160), 40, num_workers=2, persistent_workers=True)
        for _ in range(3):
            for _ in loader:
                time.sleep(0.3)

    (report,) = examine(job)
    assert codes(report) == ["slow-start"], repr(report)
    assert report.prescription["flags"] == {"--stateless": ""}
    assert "stateless only if no sample depends" in repr(report)


class Reads(cases.Items):
    def __getitem__(self, index):
        return self.read(index)


def test_the_edit_fits_the_library_and_no_line_is_stokers(tmp_path):
    datasets, h5py, soundfile = map(pytest.importorskip, ("datasets", "h5py", "soundfile"))
    noise = np.random.default_rng(0).integers(0, 99, (64, 3, 64, 64), np.uint8)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("rows", data=noise, chunks=noise.shape, compression="gzip")
    soundfile.write(tmp_path / "long.flac", noise.ravel().astype(np.int16), 16_000)

    def row(index):
        with h5py.File(tmp_path / "rows.h5") as file:
            return file["rows"][index % 64]

    def tokenizer(index):
        return len(sorted(range(30_000), key=str))  # It stands in for a native tokenizer.

    pictures = datasets.Dataset.from_dict({"picture": list(noise)}).with_format("torch")
    jobs = {
        "Array3D": (stoker.DataLoader, pictures),
        "smaller chunks": (DataLoader, Reads(read=row)),
        "only that part": (
            DataLoader,
            Reads(read=lambda index: soundfile.read(tmp_path / "long.flac")[0][:100]),
        ),
        "Tokenize once": (DataLoader, Reads(read=tokenizer)),
    }
    reports = examine(*(lambda k=k, d=d: cases.train(k(d, 16), 0, 3) for k, d in jobs.values()))
    for fix, report in zip(jobs, reports, strict=True):
        assert fix in report.findings[0].fix and "device" not in repr(report), repr(report)
        assert not [one for one in report.loaders[0]["lines"] if "stoker." in one["calls"]]


class SticksAt(cases.Items):
    def __getitem__(self, index):
        time.sleep(600 * (index == 28))
        return index


def test_a_hang_report_counts_the_batches_that_came(monkeypatch):
    monkeypatch.setattr(stalls, "HANG_SECONDS", 3)
    jobs = [lambda L=Loader: list(L(SticksAt(), 4, num_workers=1)) for Loader in LOADERS.values()]
    for report in examine(*jobs, until_hung=True):
        assert report.loaders[0]["batches"] == 7 and codes(report) == ["stuck-worker"]
        assert "importlib" not in repr(report) and os.path.dirname(stoker.__file__) not in repr(
            report
        )


RANKS = """
    import os, torch, torch.distributed as dist

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(400.0 + 80 * dist.get_rank()).reshape(-1, 4))

    def train(rank, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        with model.join():
            for batch in torch.utils.data.DataLoader(Rows(), 4):
                model(batch).sum().backward()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, (os.getcwd(),), 2, start_method="fork")
"""


@pytest.mark.slow
def test_ranks_with_the_same_samples_and_unequal_batches(tmp_path):
    doctor = Command(tmp_path)
    result = doctor.run(doctor.write("ranks.py", RANKS))
    assert {"repeated-samples", "unequal-batches"} <= set(result.found), result.out


WAITS = """
    import time, torch

    class Rows:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(0.01)
            return index

    for batch in torch.utils.data.DataLoader(Rows(), 4):
        pass
"""


@pytest.mark.slow
def test_tune_measures_a_better_command(tmp_path):
    doctor = Command(tmp_path)
    result = doctor.run("--tune", doctor.write("my script.py", WAITS))
    tuning = result.tuning
    assert int(tuning["flags"]["--workers"]) > 2 and "--threads" not in tuning["flags"]
    assert tuning["samples_per_second"] > 3 * tuning["own_samples_per_second"]
    assert tuning["command"].endswith("'my script.py'") and tuning["command"] in result.out


SLOW_IMPORT = """
    import time, torch

    if __name__ == "__main__":
        for batch in torch.utils.data.DataLoader(
            range(64), 4, num_workers=1, multiprocessing_context="spawn"
        ):
            pass
    else:
        end = time.monotonic() + {seconds}
        while time.monotonic() < end:
            pass
"""


def test_a_run_that_ends_before_its_first_batch_says_that_workers_were_starting(tmp_path):
    doctor = Command(tmp_path)
    result = doctor.run("--seconds", "2", doctor.write("slow.py", SLOW_IMPORT.format(seconds=60)))
    assert "the workers were still starting" in " ".join(result.out.split())


@pytest.mark.slow
def test_tune_waits_for_a_first_batch_that_is_slow_to_come(tmp_path):
    doctor = Command(tmp_path)
    result = doctor.run("--tune", doctor.write("slow.py", SLOW_IMPORT.format(seconds=17)))
    assert result.verdict["batches"] > 0
