"""What the guards cost: their CPU time, as a share of all that the loader and its workers use.

The guards are timed in place. Two runs, with and without them, differ by more than they cost.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
    add_jobs,
    touch,
)
from stoker import DataLoader
from stoker._guards.leaks import KeptBatches
from stoker._worker.sample_guards import SampleGuards
from stoker._worker.vitals import VitalsWatch

HOOKS = [
    (SampleGuards, "__init__"),
    (SampleGuards, "first_sample"),
    (SampleGuards, "all_samples"),
    (SampleGuards, "after_batch"),
    (VitalsWatch, "__init__"),
    (VitalsWatch, "after_task"),
    (KeptBatches, "add"),
]
CELLS = 4099  # One for each process, by its id, so that no lock is needed.


def _clocked(hook: Callable[..., Any], spent: memoryview) -> Callable[..., Any]:
    def clocked(*arguments: Any) -> Any:
        time.thread_time()  # The first reading after other work is a slow one.
        earlier, started = time.thread_time(), time.thread_time()
        result = hook(*arguments)
        seconds = time.thread_time() - started
        spent[os.getpid() % CELLS] += seconds - (started - earlier)  # Less the clock's own.
        return result

    return clocked


def _measure(job: str, meter: Meter) -> Figures:
    spent = memoryview(multiprocessing.RawArray("d", CELLS)).cast("B").cast("d")
    for owner, name in HOOKS:
        setattr(owner, name, _clocked(getattr(owner, name), spent))
    dataset, batch_size = workloads.build(job), workloads.JOBS[job][1]
    collate = workloads.COLLATE.get(job)
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=2, collate_fn=collate)
    before = sum(os.times()[:4])
    for _ in range(2):
        for batch in loader:
            touch(batch)
    return {"percent": 100 * sum(spent) / (sum(os.times()[:4]) - before)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, workloads.JOBS, ["tensors", "photos", "features", "text", "windows"])


def run(bench: Bench) -> None:
    for job in bench.options.jobs:
        workloads.build(job)
    runs = bench.race({job: partial(_measure, job) for job in bench.options.jobs})
    bench.report("job", runs, {"percent": "guards, % of CPU time"})
