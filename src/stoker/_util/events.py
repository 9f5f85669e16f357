"""A hook through which the doctor watches the engine. With no observer it costs one test.

Events, each raised in the process where it happens, with these details:

- `iter_begin`: loader. At `iter(loader)`, also for a loader in a `Zip`.
- `jobs_pickled`: names, seconds, nbytes. The dataset was pickled for workers that are not forked.
- `worker_begin`: name, worker, job. Before `worker_init_fn`. `worker_ready`: name, worker.
- `task_begin`: name, keys (None for a stream). `task_fetched`, `task_end`: name. Between the last
  two the batch is collated and sent. With no workers they are raised in the trainer.

`name` is `id(loader)` in the trainer, in every process.
"""

from collections.abc import Callable
from typing import Any

observers: list[Callable[..., None]] = []


def emit(event: str, **details: Any) -> None:
    """On a hot path, test `observers` first."""
    for observer in observers:
        observer(event, **details)
