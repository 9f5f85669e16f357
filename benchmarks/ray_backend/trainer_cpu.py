"""What batches from Ray cost the trainer's machine in CPU time, by the batch and by the GB."""

from __future__ import annotations

import argparse
import time
import warnings
from functools import partial

import psutil
import torch
from torch.utils.data import Dataset

import stoker
from benchmarks.harness import (
    Bench,
    Figures,
)
from benchmarks.ray_backend.cluster import loopback_cluster

WORKERS = 4
CLOCKS = {"loop": "loop's thread", "process": "whole trainer", "raylet": "raylet"}
# Bytes a batch, batches, batches a second, batches in flight. 128 in flight are those of 64
# workers, whose processes would not fit a small machine.
CASES = [
    (10_000, 500, 200, 8),
    (10_000, 700, 200, 128),
    (1_000_000, 300, 100, 8),
    (1_000_000, 500, 100, 128),
    (32_000_000, 36, 12, 8),
]


class Paced(Dataset):
    """Sleeps instead of computing, which leaves the cores to the trainer and to Ray."""

    def __init__(self, nbytes: int, length: int, seconds: float) -> None:
        self.nbytes, self.length, self.seconds = nbytes, length, seconds

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.seconds)
        return torch.empty(self.nbytes, dtype=torch.uint8), index


def _measure(loader: stoker.DataLoader, raylet: psutil.Process, in_flight: int) -> Figures:
    """The start is left out, and the last batches, for which no further one is asked."""
    marks, clocks = (8, len(loader) - in_flight), []
    for number, _ in enumerate(loader):
        if number in marks:
            clocks.append((time.thread_time(), time.process_time(), sum(raylet.cpu_times()[:2])))
    per_batch = [1e3 * (b - a) / (marks[1] - marks[0]) for a, b in zip(*clocks, strict=True)]
    figures, nbytes = dict(zip(CLOCKS, per_batch, strict=True)), loader.dataset.nbytes
    if nbytes >= 1e7:
        figures |= {f"{key}_per_gb": ms * 1e6 / nbytes for key, ms in figures.items()}
    return figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--one-node", action="store_true", help="workers share the trainer's node")


def run(bench: Bench) -> None:
    warnings.simplefilter("ignore")
    with loopback_cluster(WORKERS, bench.options.one_node) as raylet:
        measures = {}
        for nbytes, length, pace, in_flight in CASES:
            loader = stoker.DataLoader(
                Paced(nbytes, length, WORKERS / pace),
                num_workers=WORKERS,
                prefetch_factor=in_flight // WORKERS,
                backend="ray",
            )
            measures[f"{nbytes / 1e6:g}, {in_flight}"] = partial(
                _measure, loader, raylet, in_flight
            )
        runs = bench.interleave(measures)
    columns = {key: f"{name}, ms" for key, name in CLOCKS.items()}
    columns |= {f"{key}_per_gb": f"{name}, s/GB" for key, name in CLOCKS.items()}
    bench.report("MB a batch, in flight", runs, columns)
