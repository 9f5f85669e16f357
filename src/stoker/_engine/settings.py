"""A loader's settings as they are at `iter()`; frameworks change them after construction."""

import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stoker._protocol.messages import WorkerSpec
from stoker._sampling.source_batches import SourceBatches, index_sampler_for
from stoker._speedups import session
from stoker._system import host
from stoker._util.sizes import parse_bytes

DEFAULT_OPTIONS = {
    "threads": 1,
    "memory": "auto",
    "device": None,
    "on_error": "raise",
    "backend": "local",
    "speedups": True,
    "skip_limit": 0.05,
}
_MOST_THREADS = 4096


def check_options(
    threads: Any,
    memory: Any,
    device: Any,
    on_error: Any,
    backend: Any,
    speedups: Any,
    skip_limit: Any,
) -> None:
    whole = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
    if not whole or not 1 <= threads <= _MOST_THREADS:
        raise ValueError(
            f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}"
        )
    if not (isinstance(memory, str) and memory == "auto"):
        try:
            if parse_bytes(memory) <= 0:
                raise ValueError("it must be above 0")
        except (TypeError, ValueError) as error:
            raise type(error)(f'memory={memory!r} is not "auto" or a size: {error}') from None
    if device is not None:
        try:
            torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device={device!r} is not a device: {error}") from None
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}')
    if backend not in ("local", "ray"):
        raise ValueError(f'backend must be "local" or "ray", not {backend!r}')
    if not isinstance(speedups, bool):
        raise ValueError(f"speedups must be True or False, not {speedups!r}")
    is_number = isinstance(skip_limit, numbers.Real) and not isinstance(skip_limit, bool)
    if not is_number or not 0 <= float(skip_limit) <= 1:
        raise ValueError(f"skip_limit must be a share from 0 to 1, such as 0.2, not {skip_limit!r}")


def count_workers(num_workers: Any) -> Any:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {num_workers!r}')
    return host.auto_workers()


def index_sampler_of(loader: DataLoader[Any]) -> Any:
    """None for an iterable dataset."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    plain = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return index_sampler_for(loader.dataset, plain)


@dataclass(frozen=True)
class LoaderSettings:
    """The checked settings of one epoch."""

    spec: WorkerSpec
    index_sampler: Any
    generator: torch.Generator | None
    prefetch: int
    prefetch_chosen: bool
    in_order: bool
    timeout: float
    persistent: bool
    context: Any
    memory: int | str
    pin_memory: bool
    pin_memory_device: str
    device: Any
    backend: str
    skip_limit: float


def read_settings(loader: DataLoader[Any]) -> LoaderSettings:
    """It reads torch's own loader too."""
    # A subclass of torch's may well have a `device` of its own, which means something else.
    own_options = getattr(type(loader), "_stoker_options", None)
    options: dict[str, Any] = own_options(loader) if own_options else DEFAULT_OPTIONS
    check_options(**options)
    if own_options:
        loader._stoker_count_workers()  # type: ignore[attr-defined]
    workers, index_sampler = count_workers(loader.num_workers), index_sampler_of(loader)
    prefetch = 2 if loader.prefetch_factor is None else loader.prefetch_factor
    if workers and prefetch <= 0:
        raise AssertionError("prefetch_factor must be greater than 0 with workers")
    if not workers and loader.timeout:
        raise AssertionError("a timeout needs workers: with num_workers=0 it must be 0")
    spec = WorkerSpec(
        name=id(loader),
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        workers=workers,
        batched=loader.batch_sampler is not None,
        is_stream=index_sampler is None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        threads=int(options["threads"]),
        skips_errors=options["on_error"] == "skip",
        speedups=options["speedups"] and session.are_allowed(),
    )
    if isinstance(index_sampler, SourceBatches) and not spec.batched:
        spec.batched = True
        if spec.collate_fn is torch.utils.data.default_convert:
            spec.collate_fn = torch.utils.data.default_collate
    return LoaderSettings(
        spec=spec,
        index_sampler=index_sampler,
        generator=loader.generator,
        prefetch=prefetch,
        prefetch_chosen=prefetch != 2 or getattr(loader, "_prefetch_chosen", False),
        in_order=getattr(loader, "in_order", True),
        timeout=loader.timeout,
        persistent=bool(loader.persistent_workers and workers),
        context=loader.multiprocessing_context,
        memory=options["memory"],
        pin_memory=loader.pin_memory,
        pin_memory_device=loader.pin_memory_device,
        device=options["device"],
        backend=options["backend"],
        skip_limit=float(options["skip_limit"]),
    )
