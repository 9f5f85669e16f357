"""`cached`, `Packed` and `Windows` against the stock loader and other stores.

Each measurement is a fresh process that runs whole epochs, start-up included, in shuffled
batches of 256, and touches every page of each batch.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import stoker
from benchmarks import files, workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
    add_jobs,
    isolated,
    touch,
)
from benchmarks.storage.peers import PEERS

Make = Callable[[], Any]
Contenders = dict[str, tuple[Make, int]]  # name -> what makes its loader, and its number of epochs


def stock(dataset: Make, workers: int) -> Make:
    return lambda: torch.utils.data.DataLoader(dataset(), 256, shuffle=True, num_workers=workers)


def ours(dataset: Make, workers: int, threads: int = 1) -> Make:
    return lambda: stoker.DataLoader(
        dataset(), 256, shuffle=True, num_workers=workers, threads=threads
    )


def _measure(make: Make, epochs: int, meter: Any) -> Figures:
    with tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE_DIR"]:
        loader, figures = make(), {}
        for epoch in ("first", "second")[:epochs]:
            start = time.perf_counter()
            for batch in loader:
                touch(batch)
            figures[epoch] = figures["last"] = len(loader.dataset) / (time.perf_counter() - start)
    return figures


def cached() -> Contenders:
    slow = partial(workloads.build, "features-slow")
    return {
        "stock, 32 workers": (stock(slow, 32), 1),
        "cached, 2 workers x 32 threads": (ours(lambda: stoker.cached(slow()), 2, 32), 2),
    }


def _pack_path() -> str:
    return str(files.ROOT / "features-pack")


def packed() -> Contenders:
    loose, pack = partial(workloads.build, "features"), lambda: stoker.Packed(_pack_path())
    contenders = {f"stock on files, {n} workers": (stock(loose, n), 1) for n in (0, 2)}
    contenders |= {name: (make, 2) for name, make in _installed_peers().items()}
    contenders |= {f"Packed, {n} workers": (ours(pack, n), 2) for n in (0, 2)}
    contenders |= {f"stock loader on Packed, {n} workers": (stock(pack, n), 2) for n in (0, 2)}
    return contenders


def _installed_peers() -> dict[str, Make]:
    found = {name: peer for name, peer in PEERS.items() if importlib.util.find_spec(peer[0])}
    for module, _ in found.values():
        importlib.import_module(module)  # Once, before the forks.
    return {name: make for name, (_, make) in found.items()}


def windows() -> Contenders:
    import pandas as pd

    torch.set_num_threads(1)  # A fork of a process that has used OpenMP hangs in it.
    frames = workloads.build("windows")
    prices = pd.DataFrame(np.random.default_rng(0).random((len(frames) + 60, 9)))
    sliding = partial(stoker.Windows, prices, 60, target=0)
    assert torch.equal(sliding()[-1][0], frames[-1]["sequence"])
    contenders = {
        f"stock on DataFrames, {n} workers": (stock(lambda: frames, n), 2) for n in (0, 2)
    }
    contenders |= {f"Windows, {n} workers": (ours(sliding, n), 2) for n in (0, 2)}
    contenders["stock loader on Windows, 0 workers"] = stock(sliding, 0), 2
    return contenders


# job -> its contenders, and how the names of those that the others are compared with begin
JOBS = {
    "cached": (cached, "stock"),
    "packed": (packed, "stock on files"),
    "windows": (windows, "stock on DataFrames"),
}


def _write_files(job: str, meter: Meter) -> Figures:
    if job != "windows":
        stoker.pack(workloads.build("features"), _pack_path())
    if job == "packed":
        for make in _installed_peers().values():
            make()
    return {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, JOBS)


def run(bench: Bench) -> None:
    columns = {"last": "last epoch: samples/s", "first": "first epoch"}
    for job in bench.options.jobs:
        # In another process, which takes its threads and memory along.
        if failure := isolated(partial(_write_files, job), seconds=1800).get("failed"):
            sys.exit(f"cannot prepare {job}: {failure}")
        contenders, rivals = JOBS[job]
        runs = bench.race({name: partial(_measure, *one) for name, one in contenders().items()})
        bench.report(job, runs, columns, against=rivals)
