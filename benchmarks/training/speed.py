"""Whole training steps, against torch's loader.

Each job runs with no step, with a real small model on the CPU, and with two stand-ins for a GPU's
step: a short one, so that input is the limit, and a long one, so that it is not.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.data import DataLoader, Dataset, Subset

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
    Runs,
    add_jobs,
    median,
    touch,
)
from benchmarks.training.steps import MODELS, Step, stand_in

WORKERS = 2
JOBS = {"tensors": (64, 24), "features": (256, 32), "text": (32, 256)}  # batch size, steps
LOADERS = {"stock": DataLoader, "stoker": stoker.DataLoader}


def _epoch(
    job: str, dataset: Dataset, kind: type, make_step: Callable[[], Step], meter: Meter
) -> Figures:
    """Starting and stopping the workers counts."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    step, collate_fn = make_step(), workloads.COLLATE.get(job)
    loader = kind(dataset, JOBS[job][0], shuffle=True, num_workers=WORKERS, collate_fn=collate_fn)
    batch = loader.collate_fn([dataset[index] for index in range(JOBS[job][0])])
    step(batch)
    start = time.perf_counter()
    step(batch)
    alone = time.perf_counter() - start
    del batch
    start = time.perf_counter()
    losses = [step(batch) for batch in loader]
    milliseconds = 1000 * (time.perf_counter() - start) / len(loader)
    return {"ms": milliseconds, "alone": 1000 * alone, "losses": losses}


def _race(bench: Bench, job: str, step: str, make_step: Callable[[], Step]) -> Runs:
    batch_size, steps = JOBS[job]
    dataset = Subset(workloads.build(job), range(batch_size * steps))
    runs = bench.race({n: partial(_epoch, job, dataset, k, make_step) for n, k in LOADERS.items()})
    columns = {"ms": "ms a step", "alone": "with no loader"}
    bench.report(f"{job}, {step}", runs, columns, against="stock")
    if any("failed" in own[-1] for own in runs.values()):
        raise SystemExit(1)
    return runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, JOBS)
    held = "of a stand-in's time, in which it holds the GIL; default: 0.25"
    parser.add_argument("--gil-share", type=float, default=0.25, help=held)


def run(bench: Bench) -> int:
    """Fails if the real model's losses are not the same on every run of either loader."""
    gil_share, differs = bench.options.gil_share, False
    if not 0 <= gil_share <= 1:
        raise SystemExit("--gil-share must be from 0 to 1")
    torch.optim.SGD([torch.zeros(1)]).step()  # Its first use imports much: here, not in each run.
    for job in bench.options.jobs:
        loading = _race(bench, job, "no step", lambda: touch)
        stock, ours = (median(loading[name], "ms") / 1000 for name in LOADERS)
        for name, seconds in {"short": min(stock, ours) / 2, "long": max(2 * stock, 0.004)}.items():
            _race(bench, job, f"{name} stand-in", partial(stand_in, seconds, gil_share))
        runs = _race(bench, job, "real model", MODELS[job])
        curves = {tuple(one["losses"]) for own in runs.values() for one in own}
        print(f"{job}: the losses {'DIFFER' if len(curves) > 1 else 'are equal'} over all runs\n")
        differs |= len(curves) > 1
    return int(differs)
