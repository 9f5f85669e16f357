"""Two loaders of the `tensors` job, read in step for one epoch, with a training step of 20 ms."""

from __future__ import annotations

import argparse
import time
from functools import partial

import torch
import workloads
from harness import Figures, interleave, median, table, touch, verdict
from isolation import Meter, isolated

import stoker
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


def report(options: argparse.Namespace) -> list[Figures]:
    workloads.build("tensors")
    contenders = {
        name: partial(isolated, partial(measure, name), memory=options.cap_gb * 1e9)
        for name in (STOCK, APART, OURS)
        if options.only in name
    }
    runs = interleave(contenders, options.rounds)
    rows = [
        [name, median(own, "rate"), median(own, "extra_mb"), own[0].get("failed", "")]
        for name, own in runs.items()
    ]
    print(table(["pair", "steps/s", "extra MB", "note"], rows), end="\n\n")

    def ratio(key: str) -> float | None:
        ours, stock = (median(runs.get(name, ()), key) for name in (OURS, STOCK))
        return ours / stock if ours and stock else None

    return [
        verdict("Zip's steps/s over stock's", ratio("rate"), 3),
        verdict("Zip's memory over stock's", ratio("extra_mb"), 1 / 3, at_most=True),
    ]
