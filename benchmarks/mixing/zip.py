"""Two loaders of the `tensors` job, read in step for one epoch, with a training step of 20 ms."""

from __future__ import annotations

import time
from functools import partial

import torch

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
    touch,
)
from stoker import Zip

STEP_SECONDS = 0.02
STOCK, APART, OURS = "two stock loaders", "two stoker loaders", "stoker.Zip"


def measure(name: str, meter: Meter) -> Figures:
    kind = torch.utils.data.DataLoader if name == STOCK else stoker.DataLoader
    loaders = [
        kind(workloads.build("tensors"), 256, shuffle=True, num_workers=3, drop_last=True)
        for _ in range(2)
    ]
    meter.start()
    start = time.perf_counter()
    iterators = [iter(Zip(loaders))] if name == OURS else list(map(iter, loaders))
    for _ in range(len(loaders[0])):
        for iterator in iterators:
            touch(next(iterator))
        time.sleep(STEP_SECONDS)
    return {"rate": len(loaders[0]) / (time.perf_counter() - start)}


def run(bench: Bench) -> None:
    workloads.build("tensors")
    runs = bench.race({name: partial(measure, name) for name in (STOCK, APART, OURS)})
    bench.report("pair", runs, {"rate": "steps/s", "extra_mb": "extra MB"}, against=STOCK)
