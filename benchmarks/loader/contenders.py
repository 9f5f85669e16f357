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
from torch.utils.data import Dataset, IterableDataset, random_split

from benchmarks import files, workloads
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
    "cached": ("stoker", "DataLoader"),
    "auto": ("stoker", "DataLoader"),
    "stateless": ("stoker", "DataLoader"),
    "baseline": ("stoker", "DataLoader"),
    "dali": ("benchmarks.loader.peers.dali", "make_loader"),
    "pyspng": ("benchmarks.loader.peers.png", "make_pyspng_loader"),
    "opencvpng": ("benchmarks.loader.peers.png", "make_opencv_loader"),
    "opencv": ("benchmarks.loader.peers.opencv", "make_loader"),
    "simd": ("benchmarks.loader.peers.pillow_simd", "measure"),
    "torchdata": ("torchdata.stateful_dataloader", "StatefulDataLoader"),
    "spdl": ("spdl.dataloader", "get_pytorch_dataloader"),
}
STOKERS = ("stoker", "plain", "cached", "auto", "stateless", "baseline")
_ON_JPEG, _ON_PNG = ("imagenet", "imagenet-val"), ("segmentation", "cifar-png")
# The peers that need another dataset, and the jobs that are rewritten for each.
REWRITTEN = {
    "dali": (*_ON_JPEG, "albumentations", "tensor-transforms", "processor", "segmentation"),
    "opencv": _ON_JPEG,
    "opencvpng": _ON_PNG,
    "pyspng": (*_ON_PNG, "super-resolution"),
}
STOKER_OPTIONS = {"features-slow": {"threads": 32}}
KIND_OPTIONS = {
    "plain": {"speedups": False},
    "cached": {"cache": "auto"},
    "stateless": {"stateless": True},
}
AUTO_LEARNS_FROM = 8  # Batches.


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
    step_seconds: float  # Slept after each batch.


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
        evict(files.ROOT / setup.job.removesuffix("-slow"))


@contextlib.contextmanager
def _loader(name: str, job: str, dataset: Any) -> Iterator[Iterable[Any]]:
    kind, workers = name.split("-")
    if kind == "spdl":  # It does not limit its workers' threads, which would crowd the cores.
        torch.set_num_threads(1)
    loader = factory(kind)(
        dataset,
        batch_size=workloads.JOBS[job][1],
        shuffle=not isinstance(dataset, IterableDataset),
        num_workers="auto" if kind == "auto" else int(workers),
        collate_fn=workloads.COLLATE.get(job),
        **(STOKER_OPTIONS.get(job, {}) if name in ("stoker-2", "baseline-2") else {}),
        **KIND_OPTIONS.get(kind, {}),
    )
    try:
        yield loader
    finally:
        if kind == "spdl":  # It leaves its copy of the dataset in /dev/shm.
            loader._shmem.unlink()


def _epoch(
    loader: Iterable[Any], held: list[Any], workers: int, seconds: float, step_seconds: float
) -> tuple[int, float, float]:
    """The count of batches, and the seconds to the first and to the last, which stays `held`.

    Workers finish their batches together, so an epoch is cut short only after one from each.
    """
    start, count, first = time.perf_counter(), 0, 0.0
    for batch in loader:
        held[:] = [batch]
        touch(batch)
        count += 1
        elapsed = time.perf_counter() - start
        first = first or elapsed
        if elapsed > seconds and not count % max(1, workers):
            return count, first, elapsed
        if step_seconds:
            time.sleep(step_seconds)
    return count, first, time.perf_counter() - start


def measure_loader(name: str, setup: Setup, meter: Meter) -> Figures:
    """Time the second epoch, from `iter()` to the end of the loop."""
    if name.startswith(STOKERS):
        _import_stoker(setup.baseline if name.startswith("baseline") else None)
    torch.manual_seed(0)
    dataset, batch_size = _dataset(setup), workloads.JOBS[setup.job][1]
    workers, total = int(name.split("-")[1]), math.ceil(len(dataset) / batch_size)
    wave = AUTO_LEARNS_FROM if name.startswith("auto") else workers
    limit = math.inf if name.startswith("cached") else setup.first_epoch_seconds
    if name.startswith("auto"):  # Shorter epochs would teach it that workers are not worth a start.
        limit = setup.second_epoch_seconds
    meter.start()
    with _loader(name, setup.job, dataset) as loader:
        # As in any training loop, the last batch is still held when the next epoch starts.
        held: list[Any] = []
        count_1, first_1, seconds_1 = _epoch(loader, held, wave, limit, setup.step_seconds)
        if name.startswith("auto"):  # Its second epoch may be a trial, and the third is its choice.
            _epoch(loader, held, wave, limit, setup.step_seconds)
        if name.startswith("torchdata"):  # Or the second epoch would pay for stopping the first.
            loader._iterator = None
        _evict_job(setup)
        limit = setup.second_epoch_seconds
        count, first_2, seconds = _epoch(loader, held, workers, limit, setup.step_seconds)
        chosen = {"workers": loader.stats().workers} if name.startswith("auto") else {}
    if count != total and seconds <= limit:
        raise RuntimeError(f"{name} gave {count} batches of {total}")
    return {
        "rate": min(count * batch_size, len(dataset)) / seconds,
        "first_rate": len(dataset) / seconds_1 if count_1 == total else None,
        "seconds": seconds,
        "first_batch_1": first_1,
        "first_batch_2": first_2,
        **chosen,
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
