"""`stoker run --workers`: another count for each loader that was written for torch."""

import math
from typing import Any

from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import count_workers
from stoker._integrations.adoption import is_adopted
from stoker._integrations.split_streams import most_workers
from stoker._launch.exit_report import say
from stoker._loader.data_loader import DataLoader

_WITHOUT_WORKERS = {
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
    "timeout": 0,
}
_UNKNOWN = (
    "that is what the script gave it. It is a stream that is not known to split itself among "
    "workers, so another count could repeat or lose samples. Change the count in the script."
)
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
    most = most_workers(dataset)
    if wanted == "auto" and most == math.inf:
        loader_state_of(loader).setup.auto_workers = count
    allowed = workers_for(most, value, count)
    if allowed != count and type(dataset) not in _told:
        _told.add(type(dataset))
        say(
            f"stoker: {type(dataset).__name__} gets num_workers={allowed}, since "
            + ("it has no shards for more." if most else _UNKNOWN)
        )
    return allowed


def workers_for(most: float, own: int, wanted: int) -> int:
    """The count for a loader whose script gave it `own`. `most` is that of `most_workers`."""
    return int(min(wanted, max(most, own))) if most else own
