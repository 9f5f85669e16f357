"""Gives each loader a name that holds across epochs and ranks, and describes it."""

import contextlib
import itertools
import multiprocessing
import weakref
import zlib
from typing import Any

from stoker._doctor.agent import places
from stoker._doctor.agent.release import ReleaseTimer
from stoker._doctor.agent.state import State, careful
from stoker._doctor.trace import Tally
from stoker._guards.leaks import KeptBatches
from stoker._guards.nested_lists import nested_lists_text
from stoker._guards.repeats import SetEpochWatch
from stoker._inspect.objects import is_a
from stoker._inspect.wrappers import dataset_name, shown_dataset
from stoker._launch.options import Options
from stoker._system.host import usable_cores

_MOST_TWINS = 128
_KEPT_BY_LOOP = 120_000_000

_made_at: dict[int, places.Place] = {}


class WatchedLoader:
    """One loader, as the process that iterates it sees it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.loader: Any = lambda: None
        self.iterator: Any = lambda: None
        self.workers = 0
        self.stock = True
        self.totals = Tally()
        self.batches = self.weigh_at = self.epochs = 0
        self.began = 0.0
        self.waited = 0.0  # In all its passes so far.
        self.pickled = self.weighed = False
        self.meter: Any = None
        self.set_epoch = SetEpochWatch()
        self.kept = KeptBatches(_KEPT_BY_LOOP)
        self.first_part: Any = None
        self.batch_bytes = 0
        self.releases = ReleaseTimer()
        self.optimizer_hook: Any = None
        self.digests: list[int | None] = []  # Of its first batches.


def note_creation(loader: Any) -> None:
    if id(loader) not in _made_at:
        _made_at[id(loader)] = places.caller()
        weakref.finalize(loader, _made_at.pop, id(loader), None)


def copy_creation(loader: Any, copy: Any) -> None:
    note_creation(copy)
    _made_at[id(copy)] = _made_at.get(id(loader), _made_at[id(copy)])


def identify(loader: Any, known: dict[int, WatchedLoader]) -> WatchedLoader:
    """Return a loader's record. One that is built anew each epoch takes over the last one's."""
    for watched in known.values():
        if watched.loader() is loader:
            return watched
    note_creation(loader)
    for twin in itertools.count():
        name = f"{_made_at[id(loader)]} {type(loader.dataset).__name__} {twin}"
        number = zlib.crc32(name.encode(errors="replace"))
        watched = known.setdefault(number, WatchedLoader(number))
        if (watched.loader() is None and watched.iterator() is None) or twin == _MOST_TWINS:
            break
    watched.loader, watched.meter = weakref.ref(loader), None
    return watched


@careful
def describe(state: State, watched: WatchedLoader, loader: Any) -> None:
    """Send what is known of a loader before its first batch."""
    from stoker._engine.settings import options_of  # These may be what imports torch.
    from stoker._integrations.split_streams import most_workers

    dataset = shown_dataset(loader)
    leaf, sampler = places.leaf_dataset(dataset), getattr(loader, "sampler", None)
    batch_sampler, batch_size = (getattr(loader, n, None) for n in ("batch_sampler", "batch_size"))
    stream = is_a(dataset, "torch.utils.data", "IterableDataset")
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(True)
    length = None
    with contextlib.suppress(Exception):
        length = None if stream else len(dataset)  # A stream may count by reading itself.
    options = options_of(loader) if hasattr(loader, "_stoker_is_adopted") else Options()
    state.send(
        "loader",
        loader=watched.number,
        rank=state.loop.rank,
        place=_made_at[id(loader)],
        dataset=dataset_name(dataset),
        length=length,
        stream=stream,
        keeps_workers=stream and not most_workers(dataset),  # Under `stoker run --workers`.
        is_stateless=bool(getattr(loader, "stateless", False)),
        has_cache=bool(options.cache or options.cache_path),
        nested_lists=nested_lists_text(dataset),
        workers=watched.workers,
        batch_size=batch_size or getattr(batch_sampler, "batch_size", None),
        start_method=method or multiprocessing.get_all_start_methods()[0],
        persistent=bool(loader.persistent_workers),
        cores=usable_cores(),
        load_place=places.definition(leaf, "__getitems__", "__getitem__", "__iter__"),
        collate_place=places.definition(loader.collate_fn, "__call__"),
        init_place=places.definition(loader.worker_init_fn, "__call__"),
        sampler_place=places.definition(batch_sampler, "__iter__")
        or places.definition(sampler, "__iter__"),
        is_explicit=not getattr(loader, "_stoker_is_adopted", True),  # No flag reaches it.
    )
    if length and sampler is not None:
        _describe_sharding(state, watched, loader, length)


def index_sampler(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batch_sampler is None else batch_sampler


def must_differ_by_rank(loader: Any) -> bool:
    """Whether ranks that got the same batches from it, while training, would be at fault."""
    from stoker._sampling import samplers

    sampler = index_sampler(loader)
    if is_a(loader.dataset, "torch.utils.data", "IterableDataset") or sampler is None:
        return True
    return samplers.shuffles(sampler) and not samplers.sharder(sampler)


def _describe_sharding(state: State, watched: WatchedLoader, loader: Any, length: int) -> None:
    """Report how many samples this rank takes, if the pass looks like an evaluation."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from stoker._sampling.samplers import sharder

    sampler: Any = sharder(index_sampler(loader))
    world = state.loop.world if sampler is None else sampler.num_replicas
    if world < 2 or (torch.is_grad_enabled() and (sampler is None or sampler.shuffle)):
        return
    try:
        taken = len(loader.sampler if sampler is None else sampler)
    except (TypeError, NotImplementedError):
        return
    # torch's own sampler gives every rank as many. Of any other, each rank must be heard.
    even = getattr(type(sampler), "__len__", None) is torch.utils.data.DistributedSampler.__len__
    state.send(
        "share",
        loader=watched.number,
        rank=state.loop.rank if sampler is None else sampler.rank,
        world=world,
        taken=taken,
        length=length,
        even=even,
    )

    def trains(*_: Any) -> None:
        if state.loop.last is watched and watched.began and not watched.totals["trains"]:
            watched.totals["trains"] = 1

    if taken * world > length and torch.is_grad_enabled() and not watched.optimizer_hook:
        watched.optimizer_hook = register_optimizer_step_post_hook(trains)
