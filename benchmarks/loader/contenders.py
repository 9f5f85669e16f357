"""One measurement of one loader on one job. A contender is named KIND-WORKERS, or "limit"."""

from __future__ import annotations

import contextlib
import importlib
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, random_split

from benchmarks import workloads
from benchmarks.harness import (
    Figures,
    Meter,
    evict,
    touch,
    usable_cores,
)

KINDS = {
    "stock": ("torch.utils.data", "DataLoader"),
    "stoker": ("stoker", "DataLoader"),
    "plain": ("stoker", "DataLoader"),
    "baseline": ("stoker", "DataLoader"),
    "dali": ("benchmarks.loader.peers.dali", "make_loader"),
    "ffcv": ("benchmarks.loader.peers.ffcv", "make_loader"),
    "opencv": ("benchmarks.loader.peers.opencv", "make_loader"),
    "torchdata": ("torchdata.stateful_dataloader", "StatefulDataLoader"),
    "spdl": ("spdl.dataloader", "get_pytorch_dataloader"),
}
STOKERS = ("stoker", "plain", "baseline")
REWRITTEN = ("dali", "ffcv", "opencv")  # They need another dataset, and give other pixels.
STOKER_OPTIONS = {"features-slow": {"threads": 32}}


@dataclass(frozen=True)
class Setup:
    """What all contenders on one job have in common."""

    job: str
    split: bool  # Load 90% of the job, through `random_split`.
    cold: bool  # Empty the page cache before the second epoch.
    times: int  # Visit each sample this often.
    first_epoch_seconds: float
    second_epoch_seconds: float
    baseline: Path | None  # The `src` of another checkout.


class Repeated(Dataset):
    """A dataset several times over."""

    def __init__(self, dataset: Any, times: int) -> None:
        self.dataset, self.size, self.times = dataset, len(dataset), times

    def __len__(self) -> int:
        return self.size * self.times

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index % self.size]


def factory(kind: str) -> Callable[..., Iterable[Any]]:
    module, name = KINDS[kind]
    return getattr(importlib.import_module(module), name)


def _import_stoker(source: Path | None) -> None:
    """Each measurement imports stoker for itself, before any clock runs, so it can choose which."""
    assert "stoker" not in sys.modules
    if source:
        sys.path.insert(0, str(source))
    factory("stoker")


def _dataset(setup: Setup) -> Any:
    dataset = workloads.build(setup.job)
    if setup.times > 1:
        dataset = Repeated(dataset, setup.times)
    return random_split(dataset, [0.9, 0.1])[0] if setup.split else dataset


def _evict_job(setup: Setup) -> None:
    if setup.cold:
        evict(workloads.ROOT / setup.job.removesuffix("-slow"))


@contextlib.contextmanager
def _loader(name: str, job: str, dataset: Any) -> Iterator[Iterable[Any]]:
    kind, workers = name.split("-")
    loader = factory(kind)(
        dataset,
        batch_size=workloads.JOBS[job][1],
        shuffle=True,
        num_workers=int(workers),
        collate_fn=workloads.COLLATE.get(job),
        **(STOKER_OPTIONS.get(job, {}) if kind in STOKERS else {}),
        **({"speedups": False} if kind == "plain" else {}),
    )
    try:
        yield loader
    finally:
        if kind == "spdl":  # It leaves its copy of the dataset in /dev/shm.
            loader._shmem.unlink()


def _first_epoch(loader: Iterable[Any], seconds: float, meter: Meter) -> tuple[float, Any]:
    """The wait for the first batch, and the last batch."""
    start = time.perf_counter()
    batches = iter(loader)
    batch = next(batches)
    touch(batch)
    first = time.perf_counter()
    with meter.untimed():
        for batch in batches:
            touch(batch)
            if time.perf_counter() - first > seconds:
                break
        del batches
    return first - start, batch


def measure_loader(name: str, setup: Setup, meter: Meter) -> Figures:
    """Time the second epoch, from `iter()` to the end of the loop."""
    if name.startswith(STOKERS):
        _import_stoker(setup.baseline if name.startswith("baseline") else None)
    torch.manual_seed(0)
    dataset, batch_size = _dataset(setup), workloads.JOBS[setup.job][1]
    meter.start()
    with _loader(name, setup.job, dataset) as loader:
        # As in any training loop, the last batch is still held when the next epoch starts.
        first_batch_1, batch = _first_epoch(loader, setup.first_epoch_seconds, meter)
        _evict_job(setup)
        count, first_batch_2, total = 0, 0.0, math.ceil(len(dataset) / batch_size)
        start = time.perf_counter()
        for batch in loader:
            touch(batch)
            count += 1
            seconds = time.perf_counter() - start
            first_batch_2 = first_batch_2 or seconds
            if seconds > setup.second_epoch_seconds and count < total:
                break
        else:
            seconds = time.perf_counter() - start
            if count != total:
                raise RuntimeError(f"{name} gave {count} batches of {total}")
    return {
        "rate": min(count * batch_size, len(dataset)) / seconds,
        "seconds": seconds,
        "first_batch_1": first_batch_1,
        "first_batch_2": first_batch_2,
    } | ({"note": "part of an epoch"} if count < total else {})


def _fetch_only(dataset: Any, indices: list[int]) -> None:
    torch.set_num_threads(1)
    for index in indices:
        dataset[index]


def measure_limit(setup: Setup, meter: Meter) -> Figures:
    """Time bare `dataset[i]` in one forked process a core, with nothing collated or sent."""
    torch.manual_seed(0)
    dataset, cores = _dataset(setup), usable_cores()
    order = torch.randperm(len(dataset)).tolist()
    fork = multiprocessing.get_context("fork")
    shares = [
        fork.Process(target=_fetch_only, args=(dataset, order[n::cores])) for n in range(cores)
    ]
    _evict_job(setup)
    start = time.perf_counter()
    for share in shares:
        share.start()
    for share in shares:
        share.join()
    seconds = time.perf_counter() - start
    if any(share.exitcode for share in shares):
        raise RuntimeError("a process failed")
    return {"rate": len(dataset) / seconds, "seconds": seconds}
