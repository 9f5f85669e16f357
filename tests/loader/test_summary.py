"""The summary that `stoker run` prints at exit."""

import gc
import os
import runpy
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from loader_kit import Calls, Items, Numbers, first_time
from torch.utils.data import DistributedSampler, Subset

import stoker
from stoker._launch.options import LAUNCHER_VARIABLE
from stoker._loader import summary
from stoker._worker import read_timer


@pytest.fixture
def said(monkeypatch, capsys):
    """Gives the summary of the loaders that have been read, as if under `stoker run`."""

    def said():
        summary._print_all()
        return capsys.readouterr().err

    monkeypatch.setenv(LAUNCHER_VARIABLE, "1")
    monkeypatch.setattr(summary, "_summaries", {})
    monkeypatch.setattr(summary, "available_memory", lambda: 1 << 60)
    monkeypatch.setattr(read_timer, "_COST_RATIO", 0)  # Then no one batch decides.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stoker.StokerWarning)
        yield said


def test_ready_made_batches_are_not_called_samples(said):
    list(stoker.DataLoader(Items(lambda: torch.zeros(10, 32, 3)), batch_size=None))
    assert ": 10 batches, " in (text := said()) and "sample" not in text


@pytest.mark.parametrize(("rate", "shown"), [(0.04, "0.04"), (2.54, "2.5"), (1234.5, "1,234")])
def test_a_slow_rate_is_not_rounded_to_nothing(rate, shown):
    assert summary.rate(rate, "sample") == f"{shown} samples/s"


def test_a_loader_is_named_by_its_dataset_and_the_line_that_asked_a_factory_for_it(said, tmp_path):
    source = "import stoker\ndef build(dataset): return stoker.DataLoader(dataset)"
    (tmp_path / "__init__.py").write_text(source)
    list(runpy.run_path(str(tmp_path / "__init__.py"))["build"](Subset(Numbers(), [0, 1])))
    assert "stoker: Subset of Numbers (test_summary.py:" in said()


def test_slow_paths_replaced_workers_and_repairs_are_told(said, tmp_path):
    def sample(index):
        if index == 5 and first_time(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)
        buffer[:] = np.load(tmp_path / "row.npy", mmap_mode="r") + index
        return buffer

    np.save(tmp_path / "row.npy", buffer := np.zeros(4))
    dataset = Calls(sample, 8)
    dataset.rng = np.random.default_rng(0)
    sampler = DistributedSampler(dataset, 1, 0)
    loader = stoker.DataLoader(dataset, 4, sampler=sampler, num_workers=1, collate_fn=np.stack)
    list(loader), list(loader)
    text = said()
    assert "left to the libraries: np.load with mmap_mode" in text and "replaced: 1" in text
    assert all(one in text for one in ("set_epoch", "shared a buffer", "a random generator")), text


def test_a_leak_is_told(said):
    loader = stoker.DataLoader(Numbers())
    loader._loader_state.notices.once("leak", "dataset.rows grows")
    next(iter(loader))
    assert "memory grew in loading" in said()


def advice(said, sample):
    """The clock that counts is the loader's, so a short run can stand for a long one."""
    loader = stoker.DataLoader(Calls(sample, 16), 2)
    gc.disable()  # A collection can outlast all the batches.
    try:
        list(loader)
    finally:
        gc.enable()
    stats = loader._loader_state.stats
    stats.wait_seconds, stats.elapsed_seconds = 99, 100
    return said()


def test_the_cache_is_advised_for_time_in_a_decoder(said, tmp_path):
    image = pytest.importorskip("PIL.Image")
    noise = np.random.default_rng(0).integers(0, 32, (900, 900, 3), np.uint8)
    image.fromarray(noise).save(tmp_path / "0.jpg", progressive=True)
    text = advice(said, lambda _: image.open(tmp_path / "0.jpg").getpixel((0, 0)))
    assert "--cache auto would be about" in text


def test_it_is_advised_for_time_in_a_native_reader(said, tmp_path):
    cv2 = pytest.importorskip("cv2")
    noise = np.random.default_rng(0).integers(0, 32, (900, 900, 3), np.uint8)
    cv2.imwrite(path := str(tmp_path / "0.jpg"), noise)
    assert "--cache auto would be about" in advice(said, lambda _: cv2.imread(path)[0, 0])


def test_it_is_not_advised_where_the_pixels_have_no_room(said, tmp_path, monkeypatch):
    image = pytest.importorskip("PIL.Image")
    image.effect_noise((900, 900), 20).save(tmp_path / "0.jpg", progressive=True)
    monkeypatch.setattr(summary, "available_memory", lambda: 1 << 20)
    assert "--cache" not in advice(said, lambda _: image.open(tmp_path / "0.jpg").getpixel((0, 0)))


def test_it_is_not_advised_for_time_elsewhere(said, tmp_path, monkeypatch):
    hours = []
    monkeypatch.setattr(read_timer, "perf_counter", lambda: time.perf_counter() + sum(hours))
    np.save(tmp_path / "row.npy", np.zeros(4))
    assert "--cache" not in advice(
        said, lambda _: hours.append(3600) or np.load(tmp_path / "row.npy")
    )


def test_it_is_not_advised_for_what_a_sample_encodes_itself(said):
    cv2 = pytest.importorskip("cv2")
    noise = np.random.default_rng(0).integers(0, 32, (400, 400, 3), np.uint8)
    text = advice(said, lambda _: cv2.imdecode(cv2.imencode(".jpg", noise)[1], 1)[0, 0])
    assert "--cache" not in text


def test_timing_a_batch_opens_no_more_of_an_hdf5_group_than_the_sample_does(said, tmp_path):
    def sample(index):
        time.sleep(0.003)
        with Listed(tmp_path / "rows.h5") as file:
            return file["rows"][index]

    h5py, listings = pytest.importorskip("h5py"), []

    class Listed(h5py.File):
        def values(self):
            listings.append(self)
            return super().values()

    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(16)
    assert "16 samples" in advice(said, sample) and not listings
