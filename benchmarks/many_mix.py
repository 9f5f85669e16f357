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
import workloads
from harness import MB, Figures, interleave, median, table, touch, verdict
from isolation import Meter, isolated
from torch.utils.data import ConcatDataset, DataLoader, Subset

import stoker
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


def measure(job: str, count: int, name: str, meter: Meter) -> Figures:
    sources, (samples, batch_size) = _sources(job, count), JOBS[job]
    meter.start()
    start = time.perf_counter()
    if name == LIST:
        loaders = [DataLoader(one, batch_size, True, num_workers=1) for one in sources]
        steps: Any = itertools.zip_longest(*loaders, fillvalue=())
    elif name == STOCK:
        steps = DataLoader(ConcatDataset(sources), batch_size, True, num_workers=2)
    else:
        steps = stoker.DataLoader(Mix(sources), batch_size, True, num_workers=2)
    figures: Figures = {}
    for step in steps:
        touch(step)
        if not figures:
            figures = {"step_mb": _nbytes(step) / MB, "workers": len(psutil.Process().children())}
    return figures | {"rate": samples / (time.perf_counter() - start)}


def report(options: argparse.Namespace) -> list[Figures]:
    workloads.build("tensors")
    cases = {
        f"{job}, {count}, {name}": (job, count, name)
        for job, count, name in itertools.product(JOBS, SOURCES, (STOCK, LIST, OURS))
        if name != LIST or (job, count) == ("tensors", 21)
    }
    contenders = {
        label: partial(isolated, partial(measure, *case), memory=options.cap_gb * 1e9)
        for label, case in cases.items()
        if options.only in label
    }
    runs = interleave(contenders, options.rounds)
    keys = "rate", "workers", "step_mb", "extra_mb"
    rows = [[*cases[label], *(median(own, key) for key in keys)] for label, own in runs.items()]
    header = ["job", "sources", "loader", "samples/s", "workers", "MB a step", "extra MB"]
    print(table(header, rows), end="\n\n")
    few, many = (median(runs.get(f"tensors, {n}, {OURS}", ()), "extra_mb") for n in (1, 1000))
    growth = many / few if few and many else None
    return [verdict("memory with 1,000 sources over that with 1", growth, 1.1, at_most=True)]
