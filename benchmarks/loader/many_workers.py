"""Whether a loader keeps many workers busy, whatever the batch size and the samples' times."""

from __future__ import annotations

import argparse
import itertools
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.harness import (
    MB,
    Bench,
    Figures,
    Meter,
    add_jobs,
    isolated,
)
from benchmarks.loader.contenders import factory


class Shape(NamedTuple):
    """A loader's settings, and the size and time of its samples."""

    workers: int
    batch_size: int
    batches: int
    sample_mb: float
    seconds: float  # Of a usual sample.
    slow_share: float = 0  # Of the samples, which take a hundred times as long.
    epochs: int = 1


SHAPES = {
    "images": Shape(8, 128, 24, 0.6, 0.012),
    "volumes-1": Shape(8, 1, 64, 32, 0.5),
    "volumes-2": Shape(8, 2, 48, 16, 0.3),
    "clips": Shape(4, 5, 32, 8, 0.1),
    "uneven-8": Shape(8, 128, 64, 0.6, 0.003, 0.03, epochs=2),
    "uneven-32": Shape(32, 64, 128, 0.6, 0.012, 0.03, epochs=2),
}


class Sleeping(Dataset):
    """Sleeps instead of computing, so that a small machine can host many workers."""

    def __init__(self, shape: Shape) -> None:
        slow = np.random.default_rng(0).random(shape.batches * shape.batch_size) < shape.slow_share
        self.seconds = np.where(slow, 100, 1) * shape.seconds
        self.sample = torch.ones(int(shape.sample_mb * MB), dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.seconds[index])
        return self.sample.clone(), index


def _measure(kind: str, shape: Shape, seed: int, meter: Meter) -> Figures:
    """Per epoch, start-up included, the share of the time that the average worker is loading."""
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    dataset, figures = Sleeping(shape), {}
    meter.start()
    loader = factory(kind)(dataset, shape.batch_size, shuffle=True, num_workers=shape.workers)
    for epoch in range(1, shape.epochs + 1):
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds = time.perf_counter() - start
        figures[f"busy_{epoch}"] = dataset.seconds.sum() / shape.workers / seconds
    return figures


def _next_round(kind: str, shape: Shape, seeds: Iterator[int]) -> Figures:
    """Each round has its own order, since that decides which worker draws the slow samples."""
    return isolated(partial(_measure, kind, shape, next(seeds)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, SHAPES)


def run(bench: Bench) -> None:
    factory("stoker")  # Imported once, before the forks.
    columns = {"busy_1": "busy in epoch 1", "busy_2": "in epoch 2", "extra_mb": "extra MB"}
    for name in bench.options.jobs:
        shape = SHAPES[name]
        rounds = {k: partial(_next_round, k, shape, itertools.count()) for k in ("stock", "stoker")}
        bench.report(name, bench.interleave(rounds), columns, against="stock")
