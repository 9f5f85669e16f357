"""`stoker.doctor(loader)`."""

import random
import sys
import threading
import time

import doctor_cases as cases
import numpy as np
import psutil
import pytest
import torch
from doctor_kit import LOADERS, codes
from torch.utils.data import DataLoader

import stoker
from stoker._doctor import api, stalls
from stoker._doctor.findings import verdict
from stoker._doctor.findings.costs import Costs
from stoker._doctor.trials import forks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture(autouse=True)
def brief_and_traceless(monkeypatch):
    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        return generators, DataLoader.__iter__, stoker.DataLoader.__iter__, sys.excepthook

    monkeypatch.setattr(api, "SECONDS", 1.5)
    monkeypatch.setattr(forks, "CAN_FORK", False)  # No trials: they have tests of their own.
    monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1)
    before, children = state(), set(psutil.Process().children())
    yield
    assert state() == before
    left = set(psutil.Process().children()) - children
    assert [one for one in left if "resource_tracker" not in " ".join(one.cmdline())] == []


@pytest.mark.parametrize("engine", LOADERS)
def test_it_reports_and_leaves_the_loader_where_it_was(engine):
    data = Numbered(1000, latency=0.02)
    loader = LOADERS[engine](data, 2, num_workers=1, persistent_workers=True)
    with torch.random.fork_rng([]):
        batches = iter(loader)
    assert next(batches).tolist() == [0, 1]
    report = stoker.doctor(loader)
    assert next(batches).tolist() == [2, 3]
    assert codes(report) == ["slow-storage"], repr(report)
    for shown in (repr(report), report._repr_html_()):
        assert "slow-storage" in shown and "time.sleep(self.latency)" in shown
    del batches, loader


class Numbered(cases.Remote):
    def __getitem__(self, index):
        super().__getitem__(index)
        return index


def test_a_fast_loader_is_healthy():
    report = stoker.doctor(DataLoader(cases.Items(), 8, shuffle=True))
    assert report.findings == [] and "samples a second" in report.verdict["text"]


def test_a_zip_is_read_as_one():
    parts = [DataLoader(cases.Remote(latency=0.02), num_workers=1) for _ in "ab"]
    report = stoker.doctor(stoker.Zip(parts))
    assert len(report.loaders) == 2 and codes(report) == ["slow-storage"], repr(report)


def test_sleepers_that_seem_to_wait_at_times_do_not_compete(monkeypatch):
    truly_seen = Costs._seen

    def seen_on_crowded_cores(costs, field, *states):
        seen = truly_seen(costs, field, *states)
        if field == "state":
            asleep = seen["sleeping"] + seen["waiting"]
            seen["sleeping"], seen["waiting"] = 0.85 * asleep, 0.15 * asleep
        return seen

    monkeypatch.setattr(Costs, "_seen", seen_on_crowded_cores)
    parts = [DataLoader(cases.Remote(latency=0.02), num_workers=1) for _ in "ab"]
    assert codes(stoker.doctor(stoker.Zip(parts))) == ["slow-storage"]


def test_it_reaches_stokers_spawned_workers():
    data = cases.Remote(latency=0.02)
    report = stoker.doctor(stoker.DataLoader(data, num_workers=1, multiprocessing_context="spawn"))
    assert report.loaders[0]["ms_per_sample"]["storage"] > 10, repr(report)


class Waiting(cases.Items):
    def __getitem__(self, index):
        return threading.Event().wait() if index == 3 else index


@pytest.mark.parametrize(("engine", "workers"), [("stock", 0), ("stoker", 1)])
@pytest.mark.slow
def test_it_comes_back_from_a_hang(engine, workers, monkeypatch):
    monkeypatch.setattr(stalls, "HANG_SECONDS", 3)
    started = time.monotonic()
    report = stoker.doctor(LOADERS[engine](Waiting(), num_workers=workers))
    assert report.verdict["seconds"] < time.monotonic() - started
    assert codes(report) == ["stuck-worker"] and report.findings[0].evidence["sample"] == 3


def test_an_error_is_reported_and_not_raised():
    report = stoker.doctor(DataLoader(cases.Remote()))
    assert "has no attribute 'latency'" in report.verdict["notes"][0]


def test_a_dataset_is_refused():
    with pytest.raises(TypeError, match="takes a DataLoader, not Items"):
        stoker.doctor(cases.Items())
