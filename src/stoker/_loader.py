"""`stoker.DataLoader`: torch's arguments, stoker's engine."""

import importlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import DataLoader as StockLoader
from torch.utils.data import Dataset, Sampler

from stoker import _torch_private
from stoker._engine import checkpoint, events
from stoker._engine.backends import pool_makers
from stoker._engine.iterator import BatchIterator
from stoker._engine.ledger import ledger_of
from stoker._engine.settings import check_options, count_workers, index_sampler_of, read_settings
from stoker._engine.stats import Stats
from stoker._errors import StokerError
from stoker._gather import gather
from stoker._order.source_batches import SourceBatches

_Sample_co = TypeVar("_Sample_co", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")
_STOCK_HAS_IN_ORDER = "in_order" in inspect.signature(StockLoader.__init__).parameters


class DataLoader(StockLoader[_Sample_co]):
    """A drop-in for `torch.utils.data.DataLoader`: the same batches, sooner, in bounded memory.

    It takes every argument of torch's loader, and `num_workers` may be "auto". Beside those:

    Args:
        threads: concurrent `__getitem__` calls per worker, for datasets that wait on I/O.
        memory: bytes, or a text such as "2GB", for batches in flight plus the workers' private
            growth. "auto" shares half of the free memory among the host's ranks.
        device: batches arrive on this device.
        on_error: "skip" reports a sample that raises, and goes on without it.
        backend: "ray" runs the workers on a Ray cluster.
    """

    __module__ = "stoker"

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
    ) -> None:
        check_options(threads, memory, device, on_error, backend)
        # Plain attributes under the arguments' names: Lightning rebuilds a loader from them.
        self.threads = threads
        self.memory = memory
        self.device = device
        self.on_error = on_error
        self.backend = backend
        self.in_order = in_order
        self._prefetch_chosen = prefetch_factor is not None
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            count_workers(num_workers),
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({"in_order": in_order} if _STOCK_HAS_IN_ORDER else {}),
        )
        index_sampler_of(self)  # Refuses a sampler that a Mix cannot follow.

    def __iter__(self) -> Any:
        if uses_stock_engine(self):
            return super().__iter__()
        events.emit("iter_begin", loader=self)
        try:
            settings, length = read_settings(self), _torch_private.reported_stream_length(self)
            if settings.persistent and isinstance(self._iterator, BatchIterator):
                self._iterator.restart(settings, length)
                return self._iterator
            if settings.job.workers:
                self.check_worker_number_rationality()
            iterator: Any = BatchIterator(settings, ledger_of(self), length)
            if settings.persistent:
                self._iterator = iterator  # Lightning stops persistent workers by dropping this.
            return iterator
        finally:
            events.emit("iter_end", loader=self)

    def check_worker_number_rationality(self) -> None:
        if self.backend == "local" and not isinstance(self.num_workers, str):
            super().check_worker_number_rationality()

    def __len__(self) -> int:
        index_sampler = index_sampler_of(self)
        return len(index_sampler) if isinstance(index_sampler, SourceBatches) else super().__len__()

    def stats(self) -> Stats:
        """Totals over all epochs so far."""
        return ledger_of(self).stats._copy()

    def gather(self, values: Any) -> Any:
        """All ranks' values in the sampler's order, without its padding.

        Call it on every rank after a pass, with a value per sample in the order that they came:
        a tensor, a dict of tensors or a list. With no process group it returns its input.
        """
        return gather(ledger_of(self).log, values)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands. After an epoch's last batch, that is the next epoch's start."""
        if uses_stock_engine(self):
            return {}
        return checkpoint.save(read_settings(self), ledger_of(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty one means a fresh start."""
        if uses_stock_engine(self) and state:
            raise StokerError(
                "this loader runs on torch's own engine, which cannot resume: its dataset is a "
                "DataPipe, or STOKER_DISABLE is set"
            )
        checkpoint.load(read_settings(self), ledger_of(self), state)

    def close(self) -> None:
        """Stop the workers and free shared memory. Batches stay valid, and the loader usable."""
        _torch_private.take_persistent_iterator(self)
        ledger_of(self).close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _make_ray_pool(*arguments: Any) -> Any:
    return importlib.import_module("stoker._integrations.ray.pool").make_pool(*arguments)


pool_makers["ray"] = _make_ray_pool


def uses_stock_engine(loader: StockLoader[Any]) -> bool:
    disabled = os.environ.get("STOKER_DISABLE", "") not in ("", "0")
    return disabled or _torch_private.is_datapipe(loader.dataset)
