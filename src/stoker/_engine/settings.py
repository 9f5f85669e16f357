"""A loader's settings as they are at `iter()`; frameworks change them after construction."""

import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stoker._inspect.objects import attributes
from stoker._launch.options import run_options
from stoker._protocol.messages import WorkerSpec
from stoker._sampling.samplers import layers
from stoker._sampling.source_batches import SourceBatches, index_sampler_for
from stoker._sampling.stream_mix import StreamMix
from stoker._speedups import session
from stoker._speedups.cache.location import CacheOptions, read_options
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
    "cache": None,
    "cache_path": None,
    "seeding": "sample",
    "even_ranks": None,
    "stateless": False,
    "repair": True,
}
UNTOUCHED = "_stoker_untouched"  # An attribute of a loader that only a tool of stoker's reads from.
_MOST_THREADS = 4096
_MOST_PREFETCHED = 100_000


def flagged_options() -> dict[str, Any]:
    """The defaults, with what the flags of `stoker run` have changed."""
    flags = run_options()
    return {name: flags.get(name, default) for name, default in DEFAULT_OPTIONS.items()}


def options_of(loader: Any) -> dict[str, Any]:
    """Not its attributes: a subclass of torch's may have a `device` that means something else."""
    own_options = getattr(type(loader), "_stoker_options", None)
    return own_options(loader) if own_options else flagged_options()


def check_options(
    threads: Any,
    memory: Any,
    device: Any,
    on_error: Any,
    backend: Any,
    speedups: Any,
    skip_limit: Any,
    cache: Any,
    cache_path: Any,
    seeding: Any,
    even_ranks: Any,
    stateless: Any,
    repair: Any,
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
    _check_choice("on_error", on_error, "raise", "skip")
    _check_choice("backend", backend, "local", "ray")
    _check_choice("seeding", seeding, "sample", "worker")
    _check_choice("even_ranks", even_ranks, None, "stop", "repeat")
    for name, value in {"speedups": speedups, "stateless": stateless, "repair": repair}.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}")
    is_number = isinstance(skip_limit, numbers.Real) and not isinstance(skip_limit, bool)
    if not is_number or not 0 <= float(skip_limit) <= 1:
        raise ValueError(f"skip_limit must be a share from 0 to 1, such as 0.2, not {skip_limit!r}")
    read_options(cache, cache_path, None)


def _check_choice(name: str, value: Any, *choices: str | None) -> None:
    if value not in choices:
        listed = " or ".join(f'"{choice}"' if choice else "None" for choice in choices)
        raise ValueError(f"{name} must be {listed}, not {value!r}")


def count_workers(num_workers: Any) -> Any:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {num_workers!r}')
    return host.auto_workers()


def check_prefetch(prefetch: int | None, workers: int) -> None:
    if (prefetch or 0) * workers > _MOST_PREFETCHED:
        raise ValueError(
            f"prefetch_factor={prefetch} would load {prefetch} batches ahead in each of {workers} "
            f"workers, and the most is {_MOST_PREFETCHED:,} in all"
        )


def has_source_batches(dataset: Any) -> bool:
    """Whether it is a Mix of streams that chooses each batch's size."""
    return isinstance(dataset, StreamMix) and dataset._batch_sizes is not None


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
    cache: CacheOptions | None
    even_ranks: str | None
    evens_only_training: bool  # A flag reaches loaders that only one rank may be reading, too.
    splits_ranks: bool  # False if a framework deals a stream's batches to the ranks itself.
    made_at: Any  # The line that made the loader, by which other ranks know it. None: keep apart.
    is_auto: bool  # Whether the number of workers is stoker's to choose.
    is_restart: bool = False  # A Zip begins a short loader again, within one epoch.

    def treats_processes_alike(self) -> bool:
        """Whether nothing that the loader does makes a sample depend on who loads it."""
        spec = self.spec
        is_seeded_alike = not (spec.draws_as_torch or spec.worker_init_fn or spec.threads > 1)
        is_local = self.backend == "local" and self.in_order
        return is_seeded_alike and is_local and spec.batched and not spec.is_stream


def read_settings(loader: DataLoader[Any]) -> LoaderSettings:
    """It reads torch's own loader too."""
    options = options_of(loader)
    check_options(**options)
    if hasattr(type(loader), "_stoker_count_workers"):
        loader._stoker_count_workers()  # type: ignore[attr-defined]
    workers, index_sampler = count_workers(loader.num_workers), index_sampler_of(loader)
    prefetch = 2 if loader.prefetch_factor is None else loader.prefetch_factor
    if workers and prefetch <= 0:
        raise AssertionError("prefetch_factor must be greater than 0 with workers")
    check_prefetch(prefetch, workers)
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
        draws_as_torch=options["seeding"] == "worker",
        stateless=options["stateless"],
        repairs=options["repair"] and options["seeding"] != "worker",
        persists=bool(loader.persistent_workers and workers),
        is_shuffled=any(map(_shuffles, layers(index_sampler))),
    )
    batches_itself = isinstance(index_sampler, SourceBatches) or has_source_batches(loader.dataset)
    if batches_itself and not spec.batched:
        spec.batched = True
        if spec.collate_fn is torch.utils.data.default_convert:
            spec.collate_fn = torch.utils.data.default_collate
    splits_ranks = vars(loader).get("_stoker_splits_ranks", True)
    made_at = vars(loader).get("_stoker_made_at") or ("", 0)
    cache, memory = cache_and_memory(loader, options)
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
        memory=memory,
        pin_memory=loader.pin_memory,
        pin_memory_device=loader.pin_memory_device,
        device=options["device"],
        backend=options["backend"],
        skip_limit=float(options["skip_limit"]),
        cache=cache,
        even_ranks=options["even_ranks"],
        evens_only_training="even_ranks" not in getattr(loader, "_stoker_chosen", ()),
        splits_ranks=splits_ranks,
        made_at=made_at if splits_ranks and UNTOUCHED not in vars(loader) else None,
        is_auto=workers == vars(loader).get("_stoker_auto_workers"),
    )


def _shuffles(sampler: Any) -> bool:
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return is_random or attributes(sampler).get("shuffle") is True


def cache_and_memory(loader: Any, options: dict[str, Any]) -> tuple[CacheOptions | None, Any]:
    """An "auto" cache in RAM stays inside a `memory` that is given, and takes half of it."""
    is_shared = getattr(loader, "_stoker_shares_cache", True)
    purpose = None if is_shared else type(loader.dataset).__qualname__
    cache = read_options(options["cache"], options["cache_path"], purpose)
    if cache is None or cache.size != "auto" or cache.folder or options["memory"] == "auto":
        return cache, options["memory"]
    half = max(1, parse_bytes(options["memory"]) // 2)
    return cache._replace(size=half), half
