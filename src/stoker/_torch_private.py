"""Every private name of torch that stoker relies on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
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


def stock_fetchers() -> tuple[Any, Any]:
    return _fetch._MapDatasetFetcher, _fetch._IterableDatasetFetcher


def time_stock_sampler(wrap: Callable[[Any], Any]) -> None:
    iterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    iterator._next_index = wrap(iterator._next_index)


def time_pinning(wrap: Callable[[Any], Any]) -> None:
    _pin_memory.pin_memory = wrap(_pin_memory.pin_memory)


def stock_sampling() -> tuple[Any, str]:
    """The class and the name of the method through which torch's iterators pull their keys."""
    return torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index"


def stock_pinning() -> tuple[Any, str]:
    return _pin_memory, "pin_memory"
