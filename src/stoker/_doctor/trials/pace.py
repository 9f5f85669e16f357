"""How quickly a loader delivers a whole epoch, from reading a part of one."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker._datasets.arrays import is_dense
from stoker._doctor.agent.steps import batch_length, tensors_in
from stoker._doctor.trials import twins
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import count_workers
from stoker._integrations.split_streams import most_workers
from stoker._integrations.workers_flag import workers_for
from stoker._system.host import available_memory

Settings = dict[str, Any]
_ENDLESS = 1000  # The batches that are assumed of a loader without a length.
_LARGE_TENSOR, _PAGE = 1 << 20, 4096


class Pace(NamedTuple):
    """A loader's speed over an epoch, with its start."""

    batch_seconds: float
    batch_size: float
    batches_read: float  # Infinite if the whole epoch was.


def batches_in(loader: Any) -> int:
    try:
        return max(1, len(loader))
    except (TypeError, NotImplementedError):
        return _ENDLESS


def pace_under(loader: Any, settings: Settings | None, seconds: float) -> Pace:
    """The pace with these flags of `stoker run`. None stands for the loader as it is."""
    if settings is None:
        twin = twins.on_stoker(loader) if hasattr(loader, "stats") else twins.on_torch(loader)
    else:
        wanted = count_workers(settings.get("workers", loader.num_workers))
        count = workers_for(most_workers(loader.dataset), loader.num_workers, wanted)
        twin = twins.on_stoker(loader, **settings | {"workers": count})
        if "cache" in settings:
            return _cached_pace(loader, twin, seconds)
    with twins.trial(loader, twin):
        return _median(lambda: _read(loader, twin, seconds), seconds)


def _cached_pace(loader: Any, twin: Any, seconds: float) -> Pace:
    """Fill the cache, and read the same batches again. What has no room goes at the first pace."""

    def read(most: float) -> Pace:
        with twins.trial(loader, twin, keeps_cache=True):
            return _read(loader, twin, seconds, most)

    try:
        first = read(math.inf)
        stats = loader_state_of(twin).stats
        if not stats.cache.bytes:
            return first
        needed = stats.cache.bytes * max(1, batches_in(loader) / stats.batches)
        held = min(1.0, available_memory() / 2 / needed)
        later = _median(lambda: read(first.batches_read), seconds / 2).batch_seconds
        return first._replace(batch_seconds=held * later + (1 - held) * first.batch_seconds)
    finally:
        twin.close()


def _median(read: Callable[[], Pace], seconds: float) -> Pace:
    deadline, paces = time.perf_counter() + seconds, [read()]
    while time.perf_counter() < deadline:
        paces.append(read())
    return statistics.median_low(paces)  # type: ignore[type-var]


def _read(loader: Any, twin: Any, seconds: float, most: float = math.inf) -> Pace:
    """Workers finish their batches together, so only a round with one from each is timed."""
    began, count, samples = time.perf_counter(), 0, 0
    rounds: list[float] = []
    for count, batch in enumerate(twin, 1):
        samples += batch_length(batch, loader.batch_size)
        _touch(batch)
        if not count % (width := max(1, twin.num_workers)):
            rounds.append(time.perf_counter() - began)
            if rounds[-1] - rounds[0] > seconds or count >= most:
                break
    else:
        return Pace((time.perf_counter() - began) / count, samples / count, math.inf)
    warm = (len(rounds) - 1) // 3
    each = (rounds[-1] - rounds[warm]) / (len(rounds) - 1 - warm) / width
    start = 0.0 if loader.persistent_workers else max(0.0, rounds[0] - each * width)
    return Pace(each + start / batches_in(loader), samples / count, count)


def _touch(batch: Any) -> None:
    """A loop pays for each page of shared memory as it first reads it."""
    for tensor in tensors_in(batch):
        if is_dense(tensor) and tensor.nbytes >= _LARGE_TENSOR and tensor.is_contiguous():
            tensor.view(-1)[:: _PAGE // tensor.element_size()].clone()
