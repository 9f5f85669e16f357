"""A command is advised by what trials of it measure, and with the gain to expect."""

import sys
import time
from types import SimpleNamespace

import doctor_cases as cases
import pytest
from doctor_kit import Command, examine
from loader_kit import Calls
from torch.utils.data import DataLoader, IterableDataset

import stoker
from stoker._doctor import api
from stoker._doctor.findings import verdict
from stoker._doctor.findings.gains import AS_IT_IS, CACHED, PLAIN
from stoker._doctor.report import Report
from stoker._doctor.trials import pace
from stoker._speedups.runtime import scope

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(api, "SECONDS", 1.5)
    monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1)


def test_only_a_gain_that_was_measured_is_advised():
    def job():
        cases.train(DataLoader(cases.Augmented(seconds=0.01), 4, num_workers=1))

    (report,) = examine(job)
    assert "slow-transform" not in report.prescription["needs_edit"]
    assert report.prescription["gain"] is None and "--cache" not in repr(report)
    (loader,) = report._run.loaders.values()

    def advice(plain, cached):
        loader.trials = {AS_IT_IS: [1.0, 1], PLAIN: [plain, 1], CACHED: [cached, 1]}
        return Report(report._run).prescription

    nothing, fast, both = advice(0.9, 0.85), advice(0.5, 0.45), advice(0.5, 0.25)
    assert nothing["command"] is None and "slow-transform" in nothing["needs_edit"]
    assert fast["command"] and "--cache" not in fast["flags"] and 1.5 < fast["gain"] <= 2
    assert "--cache auto" in both["command"] and fast["gain"] < both["gain"] <= 4
    assert both["without_cache"] == {name: fast[name] for name in ("command", "flags", "gain")}
    assert f"{both['gain']}x as fast from the second epoch" in " ".join(
        repr(Report(report._run)).split()
    )
    assert advice(1.0, 0.25)["without_cache"] is None


@pytest.mark.parametrize(
    ("sizes", "needed"), [([10, 20, 31, 40], 4000), ([50, 75], 100), ([8, 8, 8], 8), ([], 0)]
)
def test_a_cache_is_expected_to_grow_on_unless_its_growth_dies_down(sizes, needed):
    assert pace.cache_bytes_for(100, sizes) == needed


class Sleeps(IterableDataset):
    """Without a cache it also puts the trials' clock so far ahead that no load can matter."""

    def __init__(self, path):
        self.path, self.seen, self.ahead = path, 0, 0

    def clock(self):
        return time.perf_counter() + self.ahead

    def __iter__(self):
        for index in range(4):
            self.seen += 1
            self.path.read_bytes()
            if not scope.current.sample.cache:
                time.sleep(0.15)
                self.ahead += 10**5
            yield index


def test_the_trials_run_on_a_copy_and_find_what_the_cache_gains(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"sample")
    dataset = Sleeps(path)
    clocks = SimpleNamespace(perf_counter=dataset.clock, process_time=time.process_time)
    monkeypatch.setattr(pace, "time", clocks)
    report = stoker.doctor(DataLoader(dataset, 2))
    assert "--cache" in report.prescription["flags"] and report.prescription["gain"] > 2
    assert dataset.seen == 2 * report.verdict["batches"]


def test_a_trial_consumes_none_of_the_files_that_the_run_has_left(tmp_path):
    def consume(index):
        time.sleep(0.15)
        next(tmp_path.iterdir()).unlink()
        return consumed.append(index) or index

    consumed = []
    for number in range(200):
        (tmp_path / str(number)).write_bytes(b"sample")
    stoker.doctor(DataLoader(Calls(consume, 4), 2))
    assert len(list(tmp_path.iterdir())) == 200 - len(consumed)


PAGES = """
    import time, torch, types
    from stoker._doctor.trials import pace
    from stoker._speedups.runtime import scope

    class Pages:
        ahead = 0  # Of the trials' clock, so that no load can matter.
        def __len__(self): return 8
        def __getitem__(self, index):
            if not scope.current.sample.cache:
                time.sleep(0.05)
                Pages.ahead += 10**5
            return index

    pace.time = types.SimpleNamespace(
        perf_counter=lambda: time.perf_counter() + Pages.ahead, process_time=time.process_time
    )

    print("began", flush=True)
    time.sleep(8)  # As for a model to load.
    while True:
        for _ in torch.utils.data.DataLoader(Pages(), 4): pass
"""


@pytest.mark.slow
def test_the_command_outwaits_a_set_up_and_runs_the_script_once(tmp_path):
    doctor = Command(tmp_path)
    result = doctor.run("--seconds", "5", doctor.write("pages.py", PAGES))
    assert (result.status, result.out.count("began")) == (0, 1)
    assert result.prescription["command"].startswith("stoker run"), result.out
    assert result.prescription["gain"] > 1.5
