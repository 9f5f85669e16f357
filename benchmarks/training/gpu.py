"""ResNet-50's training steps a second on the `imagenet` job, against torch's loader.

The model starts from random weights, and on a GPU it trains in mixed precision.
"""

from __future__ import annotations

import argparse
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision.models import resnet50

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    usable_cores,
)

STOCK = "stock, pin_memory"


class Training:
    """One model, which every contender feeds in turn."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.model = resnet50().to(device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.001, momentum=0.9)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        images = images.to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
            scores = self.model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(
                scores, labels.to(self.device, non_blocking=True)
            )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def steps_a_second(self, batches: Iterator[Any], seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            loss = self.step(*next(batches))
            steps += 1
        loss.item()  # Waits for the device.
        return steps / (time.perf_counter() - start)


def measure(training: Training, loader: Iterable[Any], copy: str, seconds: float) -> Figures:
    """The workers' start, and the batches that they load meanwhile, do not count."""
    os.environ["STOKER_DEVICE_COPY"] = copy
    batches = iter(loader)
    training.steps_a_second(batches, 0)
    training.steps_a_second(batches, seconds / 2)
    return {"rate": training.steps_a_second(batches, seconds)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--workers", type=int, default=max(1, min(usable_cores() - 1, 16)))
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=8, help="of each measurement")


def run(bench: Bench) -> None:
    options = bench.options
    device, size = options.device, options.batch_size
    print(f"{device}, {options.workers} workers, batches of {size}", flush=True)

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    dataset, training = workloads.build("imagenet"), Training(device)
    # One long epoch, as the real ImageNet gives.
    sampler = RandomSampler(dataset, replacement=True, num_samples=1_281_167)
    common = {"batch_size": size, "sampler": sampler, "num_workers": options.workers}
    pinned = common | {"pin_memory": device.type == "cuda"}
    one_batch = [tensor.to(device) for tensor in next(iter(DataLoader(dataset, size)))]
    loaders = {
        "none: one batch, on the device": (itertools.repeat(one_batch), "torch"),
        STOCK: (DataLoader(dataset, **pinned), "torch"),
        "stoker, pin_memory": (stoker.DataLoader(dataset, **pinned), "torch"),
        "stoker, device=": (stoker.DataLoader(dataset, device=device, **common), "torch"),
        "stoker, device=, direct": (stoker.DataLoader(dataset, device=device, **common), "direct"),
    }
    runs = bench.interleave(
        {name: partial(measure, training, *way, options.seconds) for name, way in loaders.items()}
    )
    bench.report("loader", runs, {"rate": "steps/s"}, against=STOCK)
