"""Which of all the ranks' and workers' copies of a stream is being read."""

import contextlib
import threading
import types
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from stoker._sampling.samplers import layers, rank_and_world
from stoker._util.patching import attribute_set
from stoker._util.protocols import SplitsByRank, offers


class Reader(NamedTuple):
    """One copy's place among all. A loader without workers counts as having one."""

    rank: int = 0
    world: int = 1
    worker: int = 0
    workers: int = 1
    epoch: int = 0
    batch_size: int = 1
    is_old: bool = False  # It finishes the epoch of a state of version 1 or 2.
    is_dealt: bool = False  # It reads within a shard that was dealt to one of several ranks.


class _Announced(threading.local):
    """The reader that stoker's loader is serving. A worker sets it for all its threads."""

    reader: Reader | None = None
    nested: Reader | None = None  # While a Stream's `read` runs.


announced = _Announced()
for_process = types.SimpleNamespace(nested=None)


def announce_for_process(reader: Reader | None) -> None:
    announced.reader = _Announced.reader = reader


def announcing(reader: Reader | None) -> contextlib.AbstractContextManager[None]:
    return attribute_set(announced, "reader", reader)


def given_ranks_of(splitter: Any) -> tuple[int, int] | None:
    """The `rank` and `num_replicas` that one of stoker's streams or samplers was given."""
    return splitter._stoker_given_ranks if offers(splitter, SplitsByRank) else None


def ranks_of(index_sampler: Any, stream: Any = None) -> tuple[int, int]:
    """The rank whose share a loader reads, and the number of shares."""
    given = filter(None, map(given_ranks_of, (stream, *layers(index_sampler))))
    return next(given, None) or rank_and_world(index_sampler)


def nested_reader() -> Reader | None:
    """The reader of a stream inside a Stream's `read`, which may have a loader of its own."""
    reader, info = for_process.nested or announced.nested, get_worker_info()
    return reader._replace(worker=info.id, workers=info.num_workers) if reader and info else reader


def current_reader(epoch: int, ranks: tuple[int, int] | None = None) -> Reader:
    """Under another loader, `epoch` serves, and `ranks` in a worker that has no process group."""
    if reader := nested_reader() or announced.reader:
        return reader
    if (info := get_worker_info()) is None:
        return Reader(*rank_and_world(), epoch=epoch)
    return Reader(*(ranks or rank_and_world()), info.id, info.num_workers, epoch)
