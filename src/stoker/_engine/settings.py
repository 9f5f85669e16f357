"""A loader's settings as they are at `iter()`; frameworks change them after construction."""

import os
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

from stoker._checkpoint.checkpointer import Checkpointer
from stoker._engine.loader_state import LoaderState, loader_state_of
from stoker._file_cache.location import CacheOptions
from stoker._inspect.objects import attributes
from stoker._launch.options import FIELDS, Options, run_options
from stoker._protocol.messages import WorkerSpec
from stoker._sampling.samplers import layers
from stoker._sampling.source_batches import SourceBatches, index_sampler_for
from stoker._sampling.stream_mix import StreamMix
from stoker._speedups.runtime import session
from stoker._system import host
from stoker._util.sizes import parse_bytes

_MOST_PREFETCHED = 100_000


def options_of(loader: Any) -> Options:
    """A loader's options. They need not be its attributes: a subclass may have its own `device`."""
    setup = loader_state_of(loader).setup
    given = (run_options() if setup.follows_flags else {}) | setup.options
    if setup.shows_options:
        given = given | vars(loader)
    return Options(**{name: given[name] for name in FIELDS if name in given})


def settle_workers(loader: Any) -> None:
    """Count "auto" again, since a launcher may start its ranks after the loaders were made."""
    loader_state = loader_state_of(loader)
    is_auto = loader.num_workers == loader_state.setup.auto_workers and not loader_state.has_begun
    if is_auto or isinstance(loader.num_workers, str):
        count = count_workers("auto" if is_auto else loader.num_workers)
        vars(loader)["num_workers"] = loader_state.setup.auto_workers = count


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
    """The sampler that gives each batch's keys, or None for an iterable dataset."""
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
    options: Options
    cache: CacheOptions | None
    evens_only_training: bool  # A flag reaches loaders that only one rank may be reading, too.
    splits_ranks: bool  # False if a framework deals a stream's batches to the ranks itself.
    made_at: Any  # The line that made the loader. None keeps it apart from the other ranks.
    is_auto: bool  # Whether the number of workers is stoker's to choose.
    is_restart: bool = False  # A Zip begins a short loader again, within one epoch.

    def checkpointer(self, loader_state: LoaderState) -> Checkpointer:
        spec = self.spec
        data = spec.dataset, self.index_sampler, spec.batched, spec.batch_size
        workers = spec.workers, self.persistent, self.in_order
        rest = loader_state.notices.once, spec.drop_last, self.splits_ranks
        return Checkpointer(loader_state.resume, *data, self.generator, *workers, *rest)

    def treats_processes_alike(self) -> bool:
        """Whether nothing that the loader does makes a sample depend on who loads it."""
        spec = self.spec
        is_seeded_alike = not (spec.draws_as_torch or spec.worker_init_fn or spec.threads > 1)
        is_local = self.options.backend == "local" and self.in_order
        return is_seeded_alike and is_local and spec.batched and not spec.is_stream


def read_settings(loader: DataLoader[Any]) -> LoaderSettings:
    """The checked settings of a loader's next epoch. The loader may be torch's own."""
    options, setup = options_of(loader), loader_state_of(loader).setup
    settle_workers(loader)
    workers, index_sampler = loader.num_workers, index_sampler_of(loader)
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
        threads=int(options.threads),
        skips_errors=options.on_error == "skip",
        speedups=options.speedups and session.are_allowed(),
        draws_as_torch=options.seeding == "worker",
        stateless=options.stateless,
        repairs=options.repair and options.seeding != "worker",
        persists=bool(loader.persistent_workers and workers),
        is_shuffled=any(map(_shuffles, layers(index_sampler))),
    )
    batches_itself = isinstance(index_sampler, SourceBatches) or has_source_batches(loader.dataset)
    if batches_itself and not spec.batched:
        spec.batched = True
        if spec.collate_fn is torch.utils.data.default_convert:
            spec.collate_fn = torch.utils.data.default_collate
    cache, memory = cache_and_memory(loader, options)
    return LoaderSettings(
        spec=spec,
        index_sampler=index_sampler,
        generator=loader.generator,
        prefetch=prefetch,
        prefetch_chosen=prefetch != 2 or setup.is_prefetch_chosen,
        in_order=getattr(loader, "in_order", True),
        timeout=loader.timeout,
        persistent=bool(loader.persistent_workers and workers),
        context=loader.multiprocessing_context,
        memory=memory,
        pin_memory=loader.pin_memory,
        pin_memory_device=loader.pin_memory_device,
        options=options,
        cache=cache,
        evens_only_training="even_ranks" not in setup.options,
        splits_ranks=setup.splits_ranks,
        made_at=(setup.made_at or ("", 0))
        if setup.splits_ranks and not setup.is_untouched
        else None,
        is_auto=workers == setup.auto_workers,
    )


def _shuffles(sampler: Any) -> bool:
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return is_random or attributes(sampler).get("shuffle") is True


def cache_and_memory(loader: Any, options: Options) -> tuple[CacheOptions | None, Any]:
    """An "auto" cache in RAM stays inside a `memory` that is given, and takes half of it."""
    if options.cache is None and options.cache_path is None:
        return None, options.memory
    # `stoker run --cache` is for the whole script, which may make a loader for each epoch.
    is_own = loader_state_of(loader).setup.options.keys() & {"cache", "cache_path"}
    purpose = type(loader.dataset).__qualname__ if is_own else None
    size = "auto" if options.cache in (None, "auto") else parse_bytes(options.cache)
    folder = options.cache_path and os.path.expanduser(os.fsdecode(options.cache_path))
    if size != "auto" or folder or options.memory == "auto":
        return CacheOptions(size, folder, purpose), options.memory
    half = max(1, parse_bytes(options.memory) // 2)
    return CacheOptions(half, None, purpose), half
