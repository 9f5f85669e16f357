"""How quickly a loader delivers a whole epoch, from reading a part of one."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from stoker._datasets.arrays import is_dense
from stoker._doctor.agent.steps import batch_length, tensors_in
from stoker._doctor.trials import twins
from stoker._doctor.trials.cpu_time import childrens_cpu_seconds
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import count_workers
from stoker._integrations.split_streams import most_workers
from stoker._integrations.workers_flag import workers_for
from stoker._system.host import available_memory, usable_cores

Settings = dict[str, Any]
_ENDLESS = 1000  # The batches that are assumed of a loader without a length.
_STEADY_GROWTH = 0.9
_LARGE_IMPORT = 100  # Modules.
_LARGE_TENSOR, _PAGE = 1 << 20, 4096


class Pace(NamedTuple):
    """A loader's speed over an epoch, with its start."""

    batch_seconds: float
    batch_size: float
    batches_read: float  # Infinite if the whole epoch was.
    share_of_cores: float = 1.0  # That other jobs left to its workers, if those only compute.


def batches_in(loader: Any) -> int:
    try:
        return max(1, len(loader))
    except (TypeError, NotImplementedError):
        return _ENDLESS


def pace_under(
    loader: Any, settings: Settings | None, seconds: float, uncached: Pace | None = None
) -> Pace:
    """The pace with these flags of `stoker run`. None stands for the loader as it is."""
    if settings is None:
        twin = twins.on_stoker(loader) if hasattr(loader, "stats") else twins.on_torch(loader)
    else:
        wanted = count_workers(settings.get("workers", loader.num_workers))
        count = workers_for(most_workers(loader.dataset), loader.num_workers, wanted)
        twin = twins.on_stoker(loader, **settings | {"workers": count})
        if "cache" in settings:
            return _cached_pace(loader, twin, seconds, uncached)
    with twins.trial(loader, twin):
        return _median(lambda: _read(loader, twin, seconds), seconds, twin)


def _cached_pace(loader: Any, twin: Any, seconds: float, uncached: Pace | None) -> Pace:
    """Fill the cache, and read the same batches again. What has no room goes at `uncached`."""
    stats, sizes = loader_state_of(twin).stats, list[int]()

    def read(most: float) -> Pace:
        with twins.trial(loader, twin, keeps_cache=True):
            return _read(loader, twin, seconds, most, lambda: sizes.append(stats.cache.bytes))

    try:
        first = read(math.inf)
        is_shared = stats.cache.pixel_hits  # Or it can only grow on.
        times = batches_in(loader) / first.batches_read
        needed = cache_bytes_for(times, sizes if is_shared else sizes[-1:])
        held = min(1.0, available_memory() / 2 / (needed or 1))
        later = _median(lambda: read(first.batches_read), seconds / 2, twin)
        rest = uncached or first
        rest_seconds = rest.batch_seconds * rest.share_of_cores / later.share_of_cores
        return later._replace(batch_seconds=held * later.batch_seconds + (1 - held) * rest_seconds)
    finally:
        twin.close()


def cache_bytes_for(times: float, sizes: list[int]) -> float:
    """A cache's size after so many times the reading that had these sizes at even steps.

    Where samples share what is decoded, as clips do frames, its growth dies down.
    """
    half = len(sizes) // 2
    if not half or times <= 1:
        return max(sizes, default=0) * max(1.0, times)
    early, late = sizes[half - 1], sizes[2 * half - 1] - sizes[half - 1]
    if late > _STEADY_GROWTH * early:
        return sizes[-1] * times
    return min(sizes[-1] * times, max(sizes[-1], early / (1 - late / (early or 1))))


def _median(read: Callable[[], Pace], seconds: float, twin: Any) -> Pace:
    """Of as many readings as there is time for."""
    modules = len(sys.modules)
    before, began, paces = _cpu_seconds(), time.perf_counter(), [read()]
    if len(sys.modules) > modules + _LARGE_IMPORT:  # Later epochs do not pay for that.
        return _median(read, seconds, twin)
    while (elapsed := time.perf_counter() - began) < seconds:
        paces.append(read())
    ours, idle, total = (now - then for now, then in zip(_cpu_seconds(), before, strict=True))
    wanted = elapsed * min(usable_cores(), max(1, twin.num_workers))
    share = min(1.0, max(0.01, ours / wanted, (ours + idle) / total if total else 1.0))
    return sorted(paces)[(len(paces) - 1) // 2]._replace(share_of_cores=share)


def _cpu_seconds() -> tuple[float, float, float]:
    """The time of the host's cores that went to this job, to nothing, and in all."""
    host = psutil.cpu_times()
    idle = host.idle + getattr(host, "iowait", 0.0)
    return time.process_time() + childrens_cpu_seconds(), idle, sum(host[:8])


def _read(
    loader: Any,
    twin: Any,
    seconds: float,
    most: float = math.inf,
    on_round: Callable[[], Any] = bool,
) -> Pace:
    """Workers finish their batches together, so only a round with one from each is timed."""
    began, count, samples = time.perf_counter(), 0, 0
    rounds: list[float] = []
    for count, batch in enumerate(twin, 1):
        samples += batch_length(batch, loader.batch_size)
        _touch(batch)
        if not count % (width := max(1, twin.num_workers)):
            rounds.append(time.perf_counter() - began)
            on_round()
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
