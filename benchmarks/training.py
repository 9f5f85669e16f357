"""Whole training steps, against torch's loader.

    python benchmarks/training.py [--rounds 3] [--gil-share 0.25] [JOB ...]

Each job runs with no step, with a real small model on the CPU, and with two stand-ins for a GPU's
step: a short one, so that input is the limit, and a long one, so that it is not.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import workloads
from harness import Figures, Runs, interleave, machine, median, table, touch, verdict
from isolation import Meter, isolated
from torch.utils.data import DataLoader, Dataset, Subset
from training_steps import MODELS, Step, stand_in

import stoker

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


def _race(job: str, dataset: Dataset, make_step: Callable[[], Step], rounds: int) -> Runs:
    contenders = {
        name: partial(isolated, partial(_epoch, job, dataset, kind, make_step))
        for name, kind in LOADERS.items()
    }
    runs = interleave(contenders, rounds)
    if failures := [run["failed"] for each in runs.values() for run in each if "failed" in run]:
        raise SystemExit(f"{job}: {failures[0]}")
    return runs


def _times(runs: Runs) -> tuple[float, float, float]:
    """Milliseconds a step: with no loader, with torch's and with stoker's."""
    alone = median(runs["stock"] + runs["stoker"], "alone")
    return alone or 0, median(runs["stock"], "ms") or 0, median(runs["stoker"], "ms") or 0


def report(job: str, rounds: int, gil_share: float) -> None:
    batch_size, steps = JOBS[job]
    dataset = Subset(workloads.build(job), range(batch_size * steps))
    races = {"none": _race(job, dataset, lambda: touch, rounds)}
    _, stock_loading, our_loading = _times(races["none"])
    makers = {
        "real model": MODELS[job],
        "short stand-in": partial(stand_in, min(stock_loading, our_loading) / 2000, gil_share),
        "long stand-in": partial(stand_in, max(2 * stock_loading, 4) / 1000, gil_share),
    }
    races |= {name: _race(job, dataset, make, rounds) for name, make in makers.items()}
    times = {name: _times(runs) for name, runs in races.items()}
    rows = [
        [name, alone, stock, ours, stock / ours] for name, (alone, stock, ours) in times.items()
    ]
    print(table([f"{job}: step", "alone, ms", "stock, ms", "stoker, ms", "gain"], rows))
    for name in makers:
        alone, stock, ours = times[name]
        if alone < our_loading:
            share = stock / ours / (stock_loading / our_loading)
            verdict(f"{name}, input-bound: share of the loader-only gain", share, 0.8)
        else:
            verdict(
                f"{name}, not input-bound: time against stock", ours / stock, 1.02, at_most=True
            )
    curves = {tuple(run["losses"]) for runs in races["real model"].values() for run in runs}
    verdict("different loss curves over both loaders", len(curves), 1, at_most=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Whole training steps, against torch's loader.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gil-share", type=float, default=0.25, help="of a stand-in's time")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {min(unknown)}")
    if not 0 <= options.gil_share <= 1:
        parser.error("--gil-share must be from 0 to 1")
    print(f"{machine()}; a stand-in holds the GIL for {options.gil_share:.0%} of its time\n")
    torch.optim.SGD([torch.zeros(1)]).step()  # Its first use imports much: here, not in each run.
    for job in options.jobs or JOBS:
        report(job, options.rounds, options.gil_share)


if __name__ == "__main__":
    main()
