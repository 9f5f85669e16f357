"""Real jobs under the real agent. They are forked from here, which spares each torch's import."""

import linecache
import multiprocessing
import sys
import warnings

import doctor_cases as cases
import psutil
import pytest
import torch

import stoker
from stoker._doctor import stalls, trace
from stoker._doctor.agent import patches
from stoker._doctor.findings import verdict
from stoker._doctor.report import Report
from stoker._doctor.run import Run
from stoker._doctor.watch import Watch
from stoker._launch.process import end_processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

EVIDENCE = {
    "kept_objects": {"path": "dataset.cache", "mb_per_1000_samples": pytest.approx(500, rel=0.25)},
    "kept_objects_without_workers": {"path": "dataset.cache"},
    "native_leak": {"mb_per_1000_samples": pytest.approx(500, rel=0.25)},
    "copy_on_write": {"path": "dataset.names"},
    "many_loaders_per_step": {"loaders": 5, "workers": 5, "step_bytes": 160},
    "shared_bottleneck": {"cause": "slow-storage"},
    "slow_storage": {"files_per_sample": 1, "limit": "latency", "larger_than_ram": False},
    "slow_transform": {"compute_ms_per_sample": pytest.approx(3.5, rel=0.4)},
    "slow_transfer": {},
    "slow_start": {"start_method": "fork"},
    "oversubscribed": {"cores": 1},
    "waiting_for_rank": {"rank": 1, "cause": "slow-storage"},
    "padded_evaluation": {"dataset_length": 9, "samples_scored": 10},
    "cannot_reach_worker": {"path": 'dataset.guard["lock"]'},
    "stuck_worker": {"sample": 1005},
    "repeated_randomness": {"path": "dataset.rng"},
    "repeated_samples": {"workers": 2},
    "repeated_samples_without_set_epoch": {"epochs": 2},
}
ON_STOKER = ["kept_objects", "kept_objects_without_workers", "slow_storage", "slow_transform"]
ON_STOKER += ["slow_transfer", "slow_start", "stuck_worker", "padded_evaluation"]
ON_STOKER += ["repeated_randomness", "repeated_samples", "cannot_reach_worker"]
UNTIMED = ("padded", "repeated", "stuck", "cannot")


@pytest.fixture
def examine(tmp_path, monkeypatch):
    def run_job(job, loader_class, faulty):
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        multiprocessing.set_start_method("fork", force=True)
        with patches.activated(str(tmp_path)):
            job(loader_class, faulty)

    def examine(job, loader_class, faulty):
        if not job.__name__.startswith(UNTIMED):
            monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1)
        else:
            monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1000)
        monkeypatch.setattr(stalls, "HANG_SECONDS", 3)
        trace.prepare(str(tmp_path))
        context = multiprocessing.get_context("fork")
        process = context.Process(target=run_job, args=(job, loader_class, faulty))
        process.start()
        watch = Watch(Run(job.__name__), str(tmp_path), process.pid)
        try:
            while process.is_alive() and not (watch.is_hung and job is cases.stuck_worker):
                process.join(0.1)
                watch.tick()
            watch.conclude()
        finally:
            if process.is_alive():
                root = psutil.Process(process.pid)
                end_processes([root, *root.children(recursive=True)], grace=0.5)
            process.join()
        assert not watch.run.troubles
        assert process.exitcode == 0 or (faulty and job.__name__.startswith(("stuck", "cannot")))
        return Report(watch.run)

    return examine


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, "stock") for name in EVIDENCE] + [(name, "stoker") for name in ON_STOKER],
)
def test_a_fault_gives_its_one_finding(examine, name, engine):
    loader_class = stoker.DataLoader if engine == "stoker" else torch.utils.data.DataLoader
    report = examine(getattr(cases, name), loader_class, faulty=True)
    code = name.partition("_without")[0].replace("_", "-")
    codes = [finding.code for finding in report.findings]
    # On a loaded machine a leak's page faults may be slow too, and that is a second cause.
    assert (codes[:1] if "leak" in code or "kept" in code else codes) == [code], report
    finding = report.findings[0]
    assert f"# <- {code}" in linecache.getline(finding.file, finding.line), report
    assert {key: finding.evidence[key] for key in EVIDENCE[name]} == EVIDENCE[name]
    assert {loader["engine"] for loader in report.loaders} == {engine}
    assert finding.fix and finding.message in " ".join(repr(report).split())


@pytest.mark.parametrize("name", EVIDENCE)
def test_a_healthy_twin_gives_none(examine, name):
    report = examine(getattr(cases, name), torch.utils.data.DataLoader, faulty=False)
    assert report.loaders[0]["batches"]
    assert report.verdict["enough_evidence"] or name.startswith(UNTIMED)
    assert report.findings == [], report
