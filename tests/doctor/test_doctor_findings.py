"""Each finding, on torch's loader and on stoker's: a job with the fault, and its healthy twin."""

import functools
import linecache
import sys
import time

import doctor_cases as cases
import numpy as np
import pytest
import torch
from doctor_kit import LOADERS, codes, examine

import stoker
from stoker._doctor import stalls
from stoker._doctor.findings import verdict

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

HALF_A_MEGABYTE_EACH = {"mb_per_1000_samples": pytest.approx(500, rel=0.25)}
EVIDENCE = {
    "kept_objects": {"path": "dataset.cache", **HALF_A_MEGABYTE_EACH},
    "kept_objects_without_workers": {"path": "dataset.cache"},
    "kept_objects_in_rows": {"path": 'dataset.datasets[*].rows[*]["page"]'},
    "kept_objects_in_the_loop": {"path": "history", "mb_per_1000_samples": 2000},
    "native_leak": HALF_A_MEGABYTE_EACH,
    "copy_on_write": {"path": "dataset.names"},
    "copy_on_write_in_an_array": {"path": "dataset.names"},
    "many_loaders_per_step": {"loaders": 5, "workers": 5, "step_bytes": 160},
    "shared_bottleneck": {"cause": "slow-storage"},
    "slow_storage": {"files_per_sample": 1, "limit": "latency", "larger_than_ram": False},
    "slow_storage_now_and_then": {"wait_ms_per_sample": pytest.approx(3, rel=0.9)},
    "slow_transform": {"compute_ms_per_sample": pytest.approx(3.5, rel=0.4)},
    "slow_transfer": {},
    "slow_start": {"start_method": "fork"},
    "oversubscribed": {"cores": 1},
    "waiting_for_rank": {"rank": 1, "cause": "slow-storage"},
    "padded_evaluation": {"dataset_length": 9, "samples_scored": 10},
    "cannot_reach_worker": {"path": 'dataset.guard["lock"]'},
    "stuck_worker": {"sample": 1005},
    "repeated_randomness": {"path": "dataset.rng"},
    "repeated_randomness_from_a_fixed_seed": {"path": "numpy.random"},
    "repeated_samples": {"workers": 2},
    "repeated_samples_without_set_epoch": {"epochs": 2},
    "repeated_samples_in_a_fixed_epoch": {"epochs": 2},
}
CURED_BY_STOKER = {
    "repeated_randomness",
    "repeated_randomness_from_a_fixed_seed",
    "repeated_samples_without_set_epoch",
}
UNTIMED = ("padded", "repeated", "stuck", "cannot", "kept", "native", "copy")


@pytest.fixture
def on_both_loaders(monkeypatch):
    def run(name, faulty):
        # The jobs are shorter than real evidence must be. Those about no speed get no such finding.
        monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1000 if name.startswith(UNTIMED) else 1)
        # Only one job is meant to hang. A busy machine can hold up any other for seconds.
        monkeypatch.setattr(stalls, "HANG_SECONDS", 3 if name == "stuck_worker" else 200)
        jobs = [functools.partial(getattr(cases, name), one, faulty) for one in LOADERS.values()]
        reports = examine(*jobs, until_hung=faulty and name == "stuck_worker")
        for engine, report in zip(LOADERS, reports, strict=True):
            assert {loader["engine"] for loader in report.loaders} == {engine}
            ended_well = report.verdict["exit_status"] == 0
            is_refused = (name, engine) == ("repeated_samples", "stoker")
            assert ended_well != (faulty and (is_refused or name.startswith(("stuck", "cannot"))))
        return reports

    return run


@pytest.mark.parametrize("name", EVIDENCE)
@pytest.mark.many_cases
def test_a_fault_gives_its_one_finding(on_both_loaders, name):
    reports = on_both_loaders(name, faulty=True)
    if name in CURED_BY_STOKER:
        assert codes(reports.pop()) == []
    for report in reports:
        assert len(report.findings) == 1, repr(report)
        finding = report.findings[0]
        assert name.startswith(finding.code.replace("-", "_")), repr(report)
        assert f"# <- {finding.code}" in linecache.getline(finding.file, finding.line), repr(report)
        assert {key: finding.evidence[key] for key in EVIDENCE[name]} == EVIDENCE[name]
        assert finding.fix and finding.message in " ".join(repr(report).split())
    if name.startswith("repeated"):
        command = "stoker run SCRIPT" if name in CURED_BY_STOKER else None
        assert reports[0].prescription["command"] == command


def test_a_fault_that_stoker_is_told_not_to_repair_is_found():
    Loader = functools.partial(stoker.DataLoader, repair=False)
    jobs = (
        cases.repeated_randomness,
        cases.repeated_samples,
        cases.repeated_samples_without_set_epoch,
    )
    reports = examine(*(functools.partial(job, Loader, True) for job in jobs))
    found = [[code for code in codes(one) if code.startswith("repeated")] for one in reports]
    assert found == [["repeated-randomness"], ["repeated-samples"], ["repeated-samples"]]


def test_stoker_run_is_not_prescribed_for_a_generator_that_the_user_seeds_alike():
    def seed(worker):
        torch.utils.data.get_worker_info().dataset.rng = np.random.default_rng(1)

    def job(Loader):
        data = cases.Jittered(64, rng=np.random.default_rng(0))
        list(Loader(data, 4, num_workers=2, worker_init_fn=seed))

    for report in examine(*(functools.partial(job, one) for one in LOADERS.values())):
        assert "repeated-randomness" in report.prescription["needs_edit"]


@pytest.mark.slow
def test_splitting_is_prescribed_with_its_condition_and_only_where_it_would_happen(monkeypatch):
    monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 1)

    def job(Loader, **options):
        loader = Loader(cases.Remote(120, latency=0.05), 12, num_workers=4, **options)
        cases.train(loader, 0.2, 4)

    stock, explicit, with_init = examine(
        functools.partial(job, LOADERS["stock"]),
        functools.partial(job, stoker.DataLoader),
        functools.partial(job, LOADERS["stock"], worker_init_fn=cases.connect),
    )
    assert "--stateless" in stock.prescription["command"], repr(stock)
    assert "--stateless" in explicit.prescription["flags"], repr(explicit)
    assert "stateless only if no sample depends" in repr(stock)
    assert "slow-start" in codes(with_init) and "stateless" not in repr(with_init)


@pytest.mark.parametrize("name", EVIDENCE)
@pytest.mark.slow
def test_a_healthy_twin_gives_none(on_both_loaders, name):
    for report in on_both_loaders(name, faulty=False):
        assert report.loaders[0]["batches"]
        assert report.verdict["enough_evidence"] or name.startswith(UNTIMED)
        assert report.findings == [], repr(report)


def test_no_workers_flag_is_prescribed_for_a_stream_that_it_would_leave_alone(monkeypatch):
    monkeypatch.setattr(verdict, "ENOUGH_SECONDS", 0.5)

    def slowly(shard):
        for number in range(40):
            time.sleep(0.05)
            yield number

    class Own(torch.utils.data.IterableDataset):
        def __iter__(self):
            return slowly(0)

    datasets = Own(), stoker.Stream([0], slowly)
    jobs = [lambda one=one: list(torch.utils.data.DataLoader(one, 2)) for one in datasets]
    flags = [report.prescription["flags"] for report in examine(*jobs)]
    assert ["--workers" in one for one in flags] == [False, True]
