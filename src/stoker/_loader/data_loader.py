"""`stoker.DataLoader`: torch's arguments, stoker's engine."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import BatchSampler, Dataset, Sampler
from torch.utils.data import DataLoader as StockLoader

from stoker._checkpoint.checkpointer import Checkpointer
from stoker._engine.iterator import BatchIterator
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import (
    check_prefetch,
    count_workers,
    has_source_batches,
    index_sampler_of,
    options_of,
    read_settings,
    settle_workers,
)
from stoker._engine.stats import Stats
from stoker._inspect.callers import calling_line
from stoker._launch.options import FIELDS, Options, is_disabled
from stoker._loader import fallback, stock_engine, summary
from stoker._loader.gather import gather
from stoker._sampling.passes import assumed_pass
from stoker._sampling.source_batches import SourceBatches, index_sampler_for
from stoker._transport.device import OnDevice
from stoker._util import events, torch_private
from stoker._util.errors import StokerError

_Sample_co = TypeVar("_Sample_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")


class DataLoader(StockLoader[_Sample_co]):
    """A drop-in for `torch.utils.data.DataLoader`: the same batches, sooner, in bounded memory.

    It takes every argument of torch's loader, and `num_workers` may be "auto". Beside those:

    Args:
        threads: concurrent `__getitem__` calls per worker, for datasets that wait on I/O.
        memory: bytes, or a text such as "2GB", for batches in flight plus the workers' private
            growth. "auto" shares half of the free memory among the host's ranks.
        device: batches arrive on this device.
        on_error: "skip" reports a sample that raises or cannot be collated, and goes on without it.
        skip_limit: the share of an epoch's samples that may be skipped before the loader raises.
        backend: "ray" runs the workers on a Ray cluster.
        speedups: exact fast paths for Pillow, torchvision, `np.load` and `torch.load`.
        cache: "auto", or a size: keep the small files that loading reads, and decoded images.
        cache_path: a folder on a local disk for that cache, which then serves later runs too.
        seeding: "worker" gives exactly torch's random draws. "sample" seeds each sample by its
            place in the epoch, so that its draws do not depend on the number of workers.
        even_ranks: all ranks "stop" with the shortest, or "repeat" until the longest ends.
        stateless: a promise that no sample depends on which worker loads it, or after which others.
            Workers may then share a batch, and take over from a slow one.
        repair: mend the common mistakes that repeat or lose samples on torch's loader.
    """

    __module__ = "stoker"
    _stoker_is_adopted = False  # Whether it was written as torch's loader.

    def __init__(
        self,
        dataset: Dataset[_Sample_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        threads: int = 1,
        memory: int | str = "auto",
        device: torch.device | str | int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        backend: Literal["local", "ray"] = "local",
        speedups: bool = True,
        skip_limit: float = 0.05,
        cache: int | str | None = None,
        cache_path: str | os.PathLike[str] | None = None,
        seeding: Literal["sample", "worker"] = "sample",
        even_ranks: Literal["stop", "repeat"] | None = None,
        stateless: bool = False,
        repair: bool = True,
    ) -> None:
        given = locals()
        options = Options(**{name: given[name] for name in FIELDS})
        stock = {name: given[name] for name in _STOCK_KEYWORDS}
        del given  # It refers to this loader.
        choose_options(self, options)
        # Lightning rebuilds a loader from the arguments of the outermost `__init__` that it has
        # seen, and from what was assigned after that. If this module is first imported inside one
        # of its hooks, that is torch's: hence keywords, and the options again afterwards.
        super().__init__(dataset, **stock | {"num_workers": count_workers(num_workers)})
        check_prefetch(prefetch_factor, self.num_workers)
        self.in_order = in_order
        setup = loader_state_of(self).setup
        setup.made_at, setup.is_prefetch_chosen = calling_line(), prefetch_factor is not None
        if isinstance(num_workers, str):
            setup.auto_workers = self.num_workers
        choose_options(self, options)
        # Such a loader may never call `__iter__` here.
        if fallback.relies_on_torch(type(self)):  # type: ignore[arg-type]
            stock_engine.serve()
        index_sampler_of(self)  # Refuses a sampler that a Mix cannot follow.

    def _stoker_state(self, end_epoch: bool, with_peers: bool = False) -> dict[str, Any]:
        # A subclass that only wraps another loader may never have run torch's `__init__`.
        if "dataset" not in vars(self) or uses_stock_engine(self):
            return {}
        return checkpointer_of(self).save(end_epoch, with_peers)

    def __iter__(self) -> Any:
        if self._stoker_is_adopted:
            fallback.check_caller(self)
        loader_state_of(self).stand_in = None
        if uses_stock_engine(self):
            settle_workers(self)
            loader_state_of(self).has_begun = True
            stock_engine.serve()
            batches = super(DataLoader, with_plain_batches(self)).__iter__()
            device = options_of(self).device
            return batches if device is None else OnDevice(batches, device)
        return events.around_iter(DataLoader._stoker_begin_epoch, self)

    def _stoker_begin_epoch(self) -> Any:
        settings, length = read_settings(self), torch_private.reported_stream_length(self)
        summary.follow(self, options_of(self))
        if settings.persistent and isinstance(self._iterator, BatchIterator):
            self._iterator.restart(settings, length)
            return self._iterator
        if settings.spec.workers:
            self.check_worker_number_rationality()
        iterator: Any = BatchIterator(settings, loader_state_of(self), length)
        if settings.persistent:
            self._iterator = iterator  # Lightning stops persistent workers by dropping this.
        return iterator

    def check_worker_number_rationality(self) -> None:
        is_local = options_of(self).backend == "local"
        if is_local and not isinstance(self.num_workers, str):
            super().check_worker_number_rationality()

    def __len__(self) -> int:
        if has_source_batches(self.dataset):
            count = self.dataset._stoker_count_batches  # type: ignore[attr-defined]
            return count(max(1, count_workers(self.num_workers)), self.drop_last)
        index_sampler = index_sampler_of(self)
        return len(index_sampler) if isinstance(index_sampler, SourceBatches) else super().__len__()

    def stats(self) -> Stats:
        """Totals and rates over all epochs so far. Its `epoch` has those of the latest one."""
        return loader_state_of(in_use(self)).stats._copy()

    def gather(self, values: Any) -> Any:
        """All ranks' values in the sampler's order, without its padding.

        Call it on every rank after a pass, with a value per sample in the order that they came:
        a tensor, a dict of tensors or a list. With no process group it returns its input.
        """
        loader = in_use(self)
        for observer in events.observers:
            observer.on_gather(loader)
        if uses_stock_engine(loader):
            return gather(assumed_pass(loader.sampler, loader.batch_size, loader.drop_last), values)
        return gather(loader_state_of(loader).log, values)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands. After an epoch's last batch, that is the next epoch's start."""
        return self._stoker_state(False, with_peers=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty one means a fresh start."""
        if uses_stock_engine(self) and state:
            raise StokerError(
                "this loader runs on torch's own engine, which cannot resume: its dataset is a "
                "DataPipe, it uses torch's private iterator or a multiprocessing_context of its "
                "own, or STOKER_DISABLE is set"
            )
        checkpointer = checkpointer_of(self)
        checkpointer.adopt(checkpointer.read(state))

    def close(self) -> None:
        """Stop the workers, free shared memory and the cache. Batches and the loader stay valid."""
        torch_private.take_persistent_iterator(self)
        loader_state_of(self).close()
        loader_state_of(in_use(self)).close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


# The arguments that go on to torch's loader. An older one has no `in_order`.
_STOCK_KEYWORDS = DataLoader.__init__.__annotations__.keys() - {"dataset", "return", *FIELDS}
_STOCK_KEYWORDS -= {"in_order"} - inspect.signature(StockLoader.__init__).parameters.keys()


def choose_options(loader: DataLoader[Any], options: Options) -> None:
    """Also as attributes, where the name is free: Lightning rebuilds a loader from them."""
    setup, chosen = loader_state_of(loader).setup, dict(vars(options))
    setup.follows_flags, setup.shows_options = loader._stoker_is_adopted, type(loader) is DataLoader
    if loader._stoker_is_adopted:  # Code for torch's loader may use these names in its own way.
        setup.options = {name: one for name, one in chosen.items() if one != FIELDS[name].default}
        return
    earlier, setup.options = setup.options, chosen
    for name, value in chosen.items():
        is_ours = name not in vars(loader) or (
            name in earlier and vars(loader)[name] is earlier[name]
        )
        if setup.shows_options or (is_ours and not hasattr(type(loader), name)):
            setattr(loader, name, value)


def in_use(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader, or the copy that a framework runs in its place."""
    reference = loader_state_of(loader).stand_in
    stand_in = reference() if reference else None
    return loader if stand_in is None else stand_in


def with_plain_batches(loader: DataLoader[Any], sampler: Any = None) -> DataLoader[Any]:
    """A copy whose `batch_sampler` spells a Mix's `batch_sizes` out; without those, the loader."""
    batches = index_sampler_of(loader)
    if not isinstance(batches, SourceBatches):
        return loader
    if sampler is not None:
        batches = index_sampler_for(loader.dataset, BatchSampler(sampler, 1, loader.drop_last))
    twin = copy.copy(loader)
    collate_fn = read_settings(loader).spec.collate_fn
    vars(twin).update(batch_sampler=batches, batch_size=None, collate_fn=collate_fn)
    return twin


def checkpointer_of(loader: DataLoader[Any]) -> Checkpointer:
    return read_settings(loader).checkpointer(loader_state_of(loader))


def uses_stock_engine(loader: StockLoader[Any]) -> bool:
    return is_disabled() or torch_private.is_datapipe(loader.dataset) or fallback.applies(loader)
