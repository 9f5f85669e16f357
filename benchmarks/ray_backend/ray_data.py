"""The same dataset through Ray Data, set up for speed.

Only indices are shuffled. Tasks do the loading, since Ray Data would start its actors anew each
epoch. Batches come in any order, and the loop gets them without a copy, and so read-only.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import ray
import ray.data
import torch

_datasets: dict[Any, Any] = {}


def _load(dataset_ref: Any, order_ref: Any, threads: int, block: Any) -> dict[str, np.ndarray]:
    if dataset_ref not in _datasets:
        _datasets[dataset_ref] = ray.get(dataset_ref)
        torch.set_num_threads(1)
    get, indices = _datasets[dataset_ref].__getitem__, ray.get(order_ref)[block["id"]].tolist()
    if threads == 1:
        samples = list(map(get, indices))
    else:
        with ThreadPoolExecutor(threads) as pool:
            samples = list(pool.map(get, indices))
    columns = enumerate(zip(*samples, strict=True))
    return {str(number): _stack(column) for number, column in columns}


def _stack(column: tuple[Any, ...]) -> np.ndarray:
    return torch.stack(column).numpy() if torch.is_tensor(column[0]) else np.array(column)


def ray_data_epoch(
    dataset_ref: Any, batch_size: int, workers: int, threads: int, per_task: int, length: int
) -> Iterator[list[Any]]:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    load = partial(_load, dataset_ref, ray.put(np.random.permutation(length)), threads)
    tasks = -(-length // (batch_size * per_task))
    batches = ray.data.range(length, override_num_blocks=tasks).map_batches(
        load, batch_size=batch_size, compute=ray.data.TaskPoolStrategy(size=workers)
    )
    for batch in batches.iter_batches(batch_size=batch_size):
        yield [
            column.tolist() if column.dtype.kind in "OU" else torch.from_numpy(column)
            for column in batch.values()
        ]
