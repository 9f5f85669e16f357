"""Accessors for the private names of torch's data loading, generators and shared memory."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions as _reductions
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import fetch as _fetch
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker

collate_map: dict[Any, Callable[..., Any]] = _collate.default_collate_fn_map
profiler_enabled: Callable[[], bool] = torch.autograd._profiler_enabled


def make_worker_info(worker: int, count: int, seed: int, dataset: Any) -> Any:
    return _worker.WorkerInfo(id=worker, num_workers=count, seed=seed, dataset=dataset)


def publish_worker_info(info: Any) -> None:
    """Make torch's own `get_worker_info()` return `info`."""
    _worker._worker_info = info


def _stack_privately(batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    if batch[0].is_nested or batch[0].layout is not torch.strided:
        return _collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)  # Refuses them.
    return torch.stack(batch)


def keep_collation_out_of_dev_shm() -> None:
    """In a worker, torch's rule for tensors would allocate in /dev/shm."""
    if collate_map.get(torch.Tensor) is _collate.collate_tensor_fn:
        collate_map[torch.Tensor] = _stack_privately


_STOCK_RULES = {
    (torch.Tensor, _stack_privately),
    *(
        (kind, rule)
        for kind, rule in collate_map.items()
        if getattr(rule, "__module__", None) == _collate.__name__
        and getattr(rule, "__name__", "").startswith("collate_")
        and (kind is torch.Tensor) == (rule is _collate.collate_tensor_fn)
    ),
    (torch.Tensor, _collate.collate_tensor_fn),
}


def custom_collate_types() -> tuple[Any, ...]:
    """The types that the user has given a rule of their own in the default collate."""
    custom = [entry[0] for entry in collate_map.items() if entry not in _STOCK_RULES]
    # Arrays are collated by the rule for tensors.
    return (*custom, np.ndarray) if torch.Tensor in custom else tuple(custom)


def is_plain_subclass(tensor: torch.Tensor) -> bool:
    """Whether a tensor subclass holds its elements as an ordinary tensor does."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def pin(batch: Any) -> Any:
    return _pin_memory.pin_memory(batch)


def is_datapipe(dataset: Any) -> bool:
    return isinstance(dataset, IterDataPipe | MapDataPipe)


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is not DataLoader._get_iterator


def reported_stream_length(loader: DataLoader[Any]) -> int | None:
    """The length of an iterable dataset, if `len(loader)` was ever called."""
    return loader._IterableDataset_len_called


def take_persistent_iterator(loader: DataLoader[Any]) -> Any:
    iterator, loader._iterator = loader._iterator, None
    return iterator


def swap_collate_fn(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """Change the function that one of torch's iterators is about to give to its fetchers."""
    iterator._collate_fn = wrap(iterator._collate_fn)


def stock_iterator(loader: DataLoader[Any]) -> Any:
    """torch's own iterator, whatever has become of `__iter__`."""
    return DataLoader._get_iterator(loader)


STOCK_ITERATOR: type = torch.utils.data.dataloader._BaseDataLoaderIter
STOCK_FETCHERS = _fetch._MapDatasetFetcher, _fetch._IterableDatasetFetcher
# The owner and the name of the functions through which torch's iterators pull keys, and pin.
STOCK_SAMPLING, STOCK_PINNING = (STOCK_ITERATOR, "_next_index"), (_pin_memory, "pin_memory")
# What a subclass overrides to change how torch's iterators load.
LOADER_EXTENSION_POINTS = ("_get_iterator", "_index_sampler", "_auto_collation")
# Names that only code which makes or rewinds one of torch's iterators has a use for.
ITERATOR_MAKERS = frozenset(
    {"_get_iterator", "_reset", "_MultiProcessingDataLoaderIter", "_SingleProcessDataLoaderIter"}
)
# Attributes of torch's iterators that stoker's lacks, and that little else would be named.
ITERATOR_INTERNALS = frozenset(
    {
        "_base_seed",
        "_data_queue",
        "_dataset_fetcher",
        "_index_queues",
        "_next_data",
        "_next_index",
        "_num_yielded",
        "_pin_memory_thread",
        "_rcvd_idx",
        "_sampler_iter",
        "_send_idx",
        "_task_info",
        "_tasks_outstanding",
        "_try_get_data",
        "_try_put_index",
        "_worker_pids_set",
        "_worker_queue_idx_cycle",
        "_worker_result_queue",
        "_workers_done_event",
        "_workers_status",
    }
)


# A twister's seed, words left, position and two words; then whether a normal draw is held back.
TWISTER_MARK = struct.Struct("=Qi4x3I2496x?11x?")


def twister_address(generator: torch.Generator) -> int:
    """Where a CPU generator's `TWISTER_MARK` lies, or 0 if this torch is laid out otherwise."""
    offset = _twister_offset()
    return offset and generator._cdata + offset  # type: ignore[attr-defined]


@functools.cache
def _twister_offset() -> int:
    seed = 0x5EED_0123_4567_89AB
    generator = torch.Generator().manual_seed(seed)
    address = getattr(generator, "_cdata", 0)
    offset = ctypes.string_at(address, 256).find(struct.pack("=Q", seed)) if address else 0
    if offset <= 0:
        return 0
    for holds_normal in (False, True, False):
        official = struct.unpack_from("=Qi4x3Q", generator.get_state().numpy().tobytes())
        mark = TWISTER_MARK.unpack(ctypes.string_at(address + offset, TWISTER_MARK.size))
        if mark[:5] != official or any(mark[5:]) != holds_normal:
            return 0
        torch.randn(1, generator=generator, device="cpu", dtype=torch.float32)
    return offset


def lost_accelerator_in_fork() -> bool:
    """Whether this process was forked from one that had started an accelerator's driver."""
    backends = (getattr(torch, name, None) for name in ("cuda", "xpu", "mtia"))
    return any(getattr(backend, "_is_in_bad_fork", bool)() for backend in backends)


def reduce_shared_storage(storage: torch.UntypedStorage) -> Any:
    """A pickle that can be loaded any number of times, for as long as `storage` lives.

    Under the "file_system" strategy torch's own takes one reference, and each load drops one.
    """
    rebuild, arguments = _reductions.reduce_storage(storage)
    if rebuild is not _reductions.rebuild_storage_filename:
        return rebuild, arguments
    storage._shared_decref()
    return _open_shared_file, arguments


def _open_shared_file(*arguments: Any) -> Any:
    storage = _reductions.rebuild_storage_filename(*arguments)
    storage._shared_incref()
    return storage


def default_store() -> Any:
    """The key-value store through which the default process group's ranks met."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> int | None:
    """How many collectives this process has begun with others, if its back end counts them.

    Ranks' counts can differ, since gloo counts sends too. Only a change means something.
    """
    counts = []
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError):
            if group.size() > 1:
                counts.append(group._get_sequence_number_for_group())
    return sum(counts) if counts else None
