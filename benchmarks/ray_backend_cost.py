"""What batches from Ray cost the trainer's machine in CPU time, by the batch and by the GB."""

from __future__ import annotations

import time
from functools import partial

import psutil
import torch
from harness import Figures, interleave, median, table
from torch.utils.data import Dataset

import stoker

MOST_WORKERS = 4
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
    return dict(zip(("loop", "process", "raylet"), per_batch, strict=True))


def report(raylet: psutil.Process, rounds: int) -> None:
    contenders = {}
    for nbytes, length, pace, in_flight in CASES:
        loader = stoker.DataLoader(
            Paced(nbytes, length, MOST_WORKERS / pace),
            num_workers=MOST_WORKERS,
            prefetch_factor=in_flight // MOST_WORKERS,
            backend="ray",
        )
        contenders[f"{nbytes} {in_flight}"] = partial(_measure, loader, raylet, in_flight)
    runs = interleave(contenders, rounds)
    rows = []
    for (nbytes, _, _, in_flight), figures in zip(CASES, runs.values(), strict=True):
        costs = [median(figures, key) or 0.0 for key in ("loop", "process", "raylet")]
        per_gb = [cost * 1e6 / nbytes if nbytes >= 1e7 else None for cost in costs]
        rows.append([f"{nbytes / 1e6:g}", in_flight, *costs, *per_gb])
    header = ["MB a batch", "in flight", "loop's thread, ms", "whole trainer, ms", "raylet, ms"]
    print(table([*header, "thread, s/GB", "trainer, s/GB", "raylet, s/GB"], rows))
