"""`stoker run --workers`: another count for each loader that was written for torch."""

import types
from typing import Any

from torch.utils.data import IterableDataset

from stoker._engine.settings import count_workers
from stoker._inspect.objects import names_in, package_of
from stoker._inspect.walk import walk
from stoker._integrations.adoption import is_adopted
from stoker._launch.exit_report import say
from stoker._loader.data_loader import DataLoader

_WITHOUT_WORKERS = {
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
    "timeout": 0,
}
_SPLIT_THEIR_STREAMS = ("stoker", "datasets", "webdataset")
_told: set[type] = set()


def overrule(loader: Any, name: str, value: Any, wanted: int | str) -> Any:
    """The value that an attribute is to get. Every kind of loader assigns its settings."""
    if name != "num_workers" and name not in _WITHOUT_WORKERS:
        return value
    if issubclass(type(loader), DataLoader) and not is_adopted(loader):
        return value
    if name != "num_workers":
        if vars(loader).get("num_workers") == 0:
            return _WITHOUT_WORKERS[name]
        return 2 if name == "prefetch_factor" and value is None else value
    count, dataset = count_workers(wanted), vars(loader).get("dataset")
    if count > 1 and value in (0, 1) and may_repeat_in_each_worker(dataset):
        if type(dataset) not in _told:
            _told.add(type(dataset))
            say(
                f"stoker: {type(dataset).__name__} gets 1 worker, since it is a stream that does "
                "not seem to call get_worker_info(), and so each worker would repeat its samples."
            )
        return 1
    if wanted == "auto":
        vars(loader)["_stoker_auto_workers"] = count
    return count


def may_repeat_in_each_worker(dataset: Any) -> bool:
    if not isinstance(dataset, IterableDataset):
        return False
    if sources := getattr(dataset, "_stoker_sources", None):
        return any(map(may_repeat_in_each_worker, sources))
    for _, value, _ in walk({"dataset": dataset}, budget=400, share=3):
        if type(value) is types.FunctionType and "get_worker_info" in names_in(value.__code__):
            return False
        if isinstance(value, IterableDataset) and package_of(type(value)) in _SPLIT_THEIR_STREAMS:
            return False
    return True
