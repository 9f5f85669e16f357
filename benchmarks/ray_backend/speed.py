"""backend="ray" against the local back end and against Ray Data.

One Ray cluster on loopback serves all contenders, each with the same number of workers and
threads. After a few batches to warm up, they take turns at whole shuffled epochs, start-up
included, and every page of each batch is touched.
"""

from __future__ import annotations

import argparse
import itertools
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ray
import torch

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Runs,
    add_jobs,
    touch,
)
from benchmarks.ray_backend.cluster import loopback_cluster
from benchmarks.ray_backend.ray_data import ray_data_epoch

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


def _race(bench: Bench, job: str) -> Runs:
    dataset, batch_size, threads = workloads.build(job), workloads.JOBS[job][1], THREADS[job]
    if bench.options.samples:
        dataset = torch.utils.data.Subset(dataset, range(bench.options.samples))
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
        return bench.interleave(timers)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, THREADS)
    parser.add_argument("--samples", type=int, help="of each job; default: all")
    parser.add_argument("--one-node", action="store_true", help="workers share the trainer's node")


def run(bench: Bench) -> None:
    warnings.simplefilter("ignore")
    print(f"Ray {ray.__version__}")
    columns = {"rate": "samples/s", "first_batch": "first batch, s"}
    with loopback_cluster(2 * WORKERS, bench.options.one_node):
        for job in bench.options.jobs:
            bench.report(job, _race(bench, job), columns, against="local")
