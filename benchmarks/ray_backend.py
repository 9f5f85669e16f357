"""Race backend="ray" against the local back end and against Ray Data (Linux).

One Ray cluster on loopback serves all contenders, each with the same number of workers and
threads. After a few batches to warm up, they take turns at whole shuffled epochs, start-up
included, and every page of each batch is touched. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ray
import ray_backend_cost
import torch
import workloads
from harness import Figures, interleave, machine, median, table, touch, verdict
from ray_backend_cluster import loopback_cluster
from ray_backend_peer import ray_data_epoch

import stoker

WORKERS = 2
THREADS = {"photos": 1, "features-slow": 32}
BATCHES_A_TASK = {"photos": 1, "features-slow": 16}  # Ray Data's fastest of 1, 2, 4 and 16.
WARM_UP_BATCHES = 12


def _timed(epoch: Callable[[], Iterable[Any]], samples: int) -> Figures:
    started, first, count = time.perf_counter(), None, 0
    for batch in epoch():
        first = first or time.perf_counter() - started
        count += len(batch[-1])
        touch(batch)
    assert count == samples
    return {"rate": samples / (time.perf_counter() - started), "first_batch": first}


def race(job: str, options: argparse.Namespace) -> list[Figures]:
    dataset, batch_size, threads = workloads.build(job), workloads.JOBS[job][1], THREADS[job]
    if options.samples:
        dataset = torch.utils.data.Subset(dataset, range(options.samples))
    make = partial(stoker.DataLoader, dataset, batch_size, True, num_workers=WORKERS)
    with make(threads=threads) as local, make(threads=threads, backend="ray") as remote:
        peer = partial(ray_data_epoch, ray.put(dataset), batch_size, WORKERS, threads)
        for warm_up in (local, remote):
            for batch in itertools.islice(warm_up, WARM_UP_BATCHES):
                touch(batch)
        for batch in peer(1, min(len(dataset), WARM_UP_BATCHES * batch_size)):
            touch(batch)
        epochs = {
            "local": local.__iter__,
            "ray": remote.__iter__,
            "Ray Data": partial(peer, BATCHES_A_TASK[job], len(dataset)),
        }
        timers = {name: partial(_timed, epoch, len(dataset)) for name, epoch in epochs.items()}
        runs = interleave(timers, options.rounds)
    rates = {name: median(figures, "rate") or 0.0 for name, figures in runs.items()}
    rows = [
        [name, rates[name], median(figures, "first_batch"), [round(f["rate"]) for f in figures]]
        for name, figures in runs.items()
    ]
    print(table([job, "samples/s", "first batch, s", "rounds"], rows), end="\n\n")
    return [
        verdict(f"{job} against local", rates["ray"] / rates["local"], 0.7),
        verdict(f"{job} against Ray Data", rates["ray"] / rates["Ray Data"], 1.2),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help=f"default: {', '.join(THREADS)}")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--samples", type=int, help="of each job; default: all")
    add("--one-node", action="store_true", help="the workers share the trainer's node")
    add("--trainer-cpu", action="store_true", help="instead of jobs: CPU time a batch and a GB")
    options = parser.parse_args()
    if unknown := [job for job in options.jobs if job not in THREADS]:
        parser.error(f"no job is called {unknown[0]!r}")
    warnings.simplefilter("ignore")
    print(f"{machine()}, Ray {ray.__version__}", end="\n\n")
    cpus = ray_backend_cost.MOST_WORKERS if options.trainer_cpu else 2 * WORKERS
    with loopback_cluster(cpus, options.one_node) as raylet:
        if options.trainer_cpu:
            ray_backend_cost.report(raylet, options.rounds)
            return 0
        verdicts = [one for job in options.jobs or THREADS for one in race(job, options)]
    return int(any(one["outcome"] == "MISSED" for one in verdicts))


if __name__ == "__main__":
    sys.exit(main())
