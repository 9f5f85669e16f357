"""The CPU time that a loader takes from the training process, as workers multiply."""

from __future__ import annotations

import time
import warnings
from functools import partial

import torch
from torch.utils.data import Dataset

from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
)
from benchmarks.loader.contenders import factory

WORKERS = (2, 16, 64)
BATCH_SIZE = 8
BATCHES = 768
BATCHES_A_SECOND = 250


class Sleeping(Dataset):
    """Sleeps instead of computing, so that a small machine can host many workers."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.seconds)
        return torch.zeros(3, 32, 32), index


def _measure(kind: str, workers: int, meter: Meter) -> Figures:
    warnings.simplefilter("ignore")
    dataset = Sleeping(workers / BATCHES_A_SECOND / BATCH_SIZE)
    loader = factory(kind)(dataset, batch_size=BATCH_SIZE, num_workers=workers)
    # The clock covers all threads of this process. Starting and stopping workers is left out.
    clock = [time.process_time() for _ in loader][2 * max(WORKERS) :]
    return {"microseconds": 1e6 * (clock[-1] - clock[0]) / (len(clock) - 1)}


def run(bench: Bench) -> None:
    for workers in WORKERS:
        runs = bench.race({kind: partial(_measure, kind, workers) for kind in ("stock", "stoker")})
        bench.report(f"{workers} workers", runs, {"microseconds": "us a batch"}, against="stock")
