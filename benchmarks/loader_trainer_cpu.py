"""The CPU time that a loader takes from the training process, as workers multiply."""

from __future__ import annotations

import time
import warnings
from functools import partial

import torch
from harness import Figures, Runs, interleave, median, table, verdict
from isolation import Meter, isolated
from loader_contenders import factory
from torch.utils.data import Dataset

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


def report(rounds: int) -> Figures:
    contenders = {
        f"{kind}-{workers}": partial(isolated, partial(_measure, kind, workers))
        for workers in WORKERS
        for kind in ("stock", "stoker")
    }
    runs: Runs = interleave(contenders, rounds)
    rows = [
        [workers, *(median(runs[f"{k}-{workers}"], "microseconds") for k in ("stock", "stoker"))]
        for workers in WORKERS
    ]
    print(table(["workers", "stock, us a batch", "stoker, us a batch"], rows), end="\n\n")
    verdicts = [
        verdict(
            f"the trainer's CPU time against stock with {workers} workers",
            ours / theirs if ours and theirs else None,
            0.5,
            at_most=True,
        )
        for workers, theirs, ours in rows
    ]
    return {"runs": runs, "targets": verdicts}
