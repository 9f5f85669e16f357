"""What the training benchmark does with a batch: real small models, and a stand-in for a GPU."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.harness import (
    touch,
)

Step = Callable[[Any], float | None]  # Returns the loss, if there is one.
LAUNCHES = 4


def stand_in(seconds: float, gil_share: float) -> Step:
    """Reads the batch, then alternates Python work, as in launching kernels, with waiting."""

    def step(batch: Any) -> None:
        touch(batch)
        for _ in range(LAUNCHES):
            # CPU time, so that whatever takes the GIL or the core away makes the step longer.
            end = time.thread_time() + seconds * gil_share / LAUNCHES
            while time.thread_time() < end:
                sum(range(200))
            time.sleep(seconds * (1 - gil_share) / LAUNCHES)

    return step


def _trained(
    model: nn.Module, examples: Callable[[Any], tuple[torch.Tensor, torch.Tensor]]
) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def step(batch: Any) -> float:
        inputs, labels = examples(batch)
        loss = nn.functional.cross_entropy(model(inputs), labels % 5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _small_cnn() -> Step:
    """On every tenth pixel each way, which is 32 x 32."""
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Dropout(), nn.Linear(16 * 7 * 7, 5))
    return _trained(model, lambda batch: (batch[0][..., ::10, ::10].contiguous(), batch[1]))


def _two_layers() -> Step:
    model = nn.Sequential(nn.Linear(768 + 2048, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 5))
    return _trained(model, lambda batch: (torch.cat(batch[2:4], 1), batch[4]))


def _bag_of_words() -> Step:
    bag = nn.EmbeddingBag(30_000, 32, padding_idx=0)
    model = nn.Sequential(bag, nn.Linear(32, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 5))
    return _trained(model, lambda batch: (batch["input_ids"], batch["labels"]))


MODELS: dict[str, Callable[[], Step]] = {
    "tensors": _small_cnn,
    "features": _two_layers,
    "text": _bag_of_words,
}
