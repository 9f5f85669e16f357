"""The same samples as 1, 21 and 1,000 sources, shuffled, with 2 workers.

The list of loaders has one worker each, and a step takes a batch from every one of them. It is
left out at 1,000 sources, where that would be 1,000 processes.
"""

from __future__ import annotations

import argparse
import itertools
import time
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    MB,
    Bench,
    Figures,
    Meter,
    Runs,
    add_jobs,
    touch,
)
from stoker import Mix

JOBS = {"tensors": (2000, 8), "rows": (100_000, 256)}  # Samples, and the batch size.
SOURCES = 1, 21, 1000
STOCK, LIST, OURS = "stock, ConcatDataset", "stock, list of loaders", "stoker.Mix"


def _sources(job: str, count: int) -> list[Any]:
    dataset = workloads.build(job) if job == "tensors" else torch.rand(JOBS[job][0], 32)
    ends = np.linspace(0, JOBS[job][0], count + 1).astype(int)
    return [Subset(dataset, range(*pair)) for pair in itertools.pairwise(ends)]


def _nbytes(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value
    return value.nbytes if isinstance(value, torch.Tensor) else sum(map(_nbytes, parts))


def _steps(sources: list[Any], batch_size: int, name: str) -> Any:
    if name == LIST:
        loaders = [DataLoader(one, batch_size, True, num_workers=1) for one in sources]
        return itertools.zip_longest(*loaders, fillvalue=())
    if name == STOCK:
        return DataLoader(ConcatDataset(sources), batch_size, True, num_workers=2)
    return stoker.DataLoader(Mix(sources), batch_size, True, num_workers=2)


def measure_speed(job: str, count: int, name: str, meter: Meter) -> Figures:
    """One epoch, with its start-up."""
    sources, (samples, batch_size) = _sources(job, count), JOBS[job]
    start = time.perf_counter()
    figures: Figures = {}
    for step in _steps(sources, batch_size, name):
        touch(step)
        if not figures:
            figures = {"step_mb": _nbytes(step) / MB, "workers": len(psutil.Process().children())}
    return figures | {"rate": samples / (time.perf_counter() - start)}


def measure_memory(job: str, count: int, name: str, meter: Meter) -> Figures:
    """A few steps that are slow enough for the loader to fill its queues."""
    sources = _sources(job, count)
    meter.start()
    for step in itertools.islice(_steps(sources, JOBS[job][1], name), 6):
        touch(step)
        time.sleep(0.1)
    return {}


def _race(bench: Bench, measure: Any, job: str) -> Runs:
    cases = [(count, name) for count in SOURCES for name in (STOCK, OURS)]
    cases += [(21, LIST)] if job == "tensors" else []
    return bench.race({f"{n}, {name}": partial(measure, job, n, name) for n, name in cases})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, JOBS)


def run(bench: Bench) -> None:
    if "tensors" in bench.options.jobs:
        workloads.build("tensors")
    columns = {"rate": "samples/s", "workers": "workers", "step_mb": "MB a step"}
    for job in bench.options.jobs:
        bench.report(f"{job}: sources, loader", _race(bench, measure_speed, job), columns)
    if "tensors" in bench.options.jobs:
        runs = _race(bench, measure_memory, "tensors")
        bench.report("tensors: memory", runs, {"extra_mb": "extra MB"})
