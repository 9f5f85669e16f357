"""Measures the insides of torch's loader: its fetchers, its sampling and its queue."""

import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from time import monotonic, thread_time
from typing import Any

from stoker._doctor.agent import state
from stoker._doctor.agent.meter import Meter, meter_in_trainer
from stoker._doctor.agent.state import State, careful, with_agent, wrap
from stoker._doctor.trace import error_text

# By fetcher: its meter, and whether it asks the dataset for one sample at a time.
_meters: weakref.WeakKeyDictionary[Any, tuple[Meter, bool]] = weakref.WeakKeyDictionary()


@careful
def install() -> None:
    """Wrap the insides of torch's loader.

    It is not done at torch's import, which the module that this needs may itself have begun.
    """
    from stoker._util import torch_private

    for fetcher in torch_private.STOCK_FETCHERS:
        wrap(fetcher, "__init__", _create_fetcher)
        wrap(fetcher, "fetch", _metered_fetch)
    wrap(*torch_private.STOCK_SAMPLING, _timed_sampling)
    wrap(*torch_private.STOCK_PINNING, _pin)
    if state.current and state.current.ticket:
        wrap(ForkingPickler, "dumps", _watched_dumps)
    else:
        wrap(ForkingPickler, "loads", _timed_loads)


class _Dataset:
    """Stands in for the dataset inside a fetcher only, to show which sample is being loaded."""

    def __init__(self, dataset: Any, meter: Meter) -> None:
        self._dataset, self._meter = dataset, meter

    @property
    def __getitems__(self) -> Any:
        return self._load_batch if getattr(self._dataset, "__getitems__", None) else None

    def _load_batch(self, keys: Any) -> Any:
        self._meter.sample(keys)
        return self._dataset.__getitems__(keys)

    def __getitem__(self, key: Any) -> Any:
        self._meter.sample(key)
        return self._dataset[key]


class _MeteredStream:
    """A stand-in for a stream's iterator, which shows each item to a meter."""

    def __init__(self, items: Iterator[Any], meter: Meter) -> None:
        self._items, self._meter = items, meter

    def __next__(self) -> Any:
        meter = self._meter
        meter.sample(meter.streamed)
        try:
            item = next(self._items)
        except StopIteration:
            meter.end_stream()
            raise
        meter.saw(item)
        return item


@with_agent
def _create_fetcher(agent: State, original: Any, fetcher: Any, *arguments: Any) -> None:
    original(fetcher, *arguments)
    _attach(agent, fetcher)


@careful
def _attach(agent: State, fetcher: Any) -> None:
    """Meter a new fetcher, if it is a worker's own or that of a loader being started here."""
    from torch.utils.data import get_worker_info

    roots = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
    info, watched = get_worker_info(), agent.calling.loader
    if agent.ticket and info and info.dataset is fetcher.dataset:
        meter = agent.ticket.get("meter") or Meter(agent, roots, agent.ticket, info.id)
        agent.ticket["meter"] = meter
    elif watched and not agent.ticket:
        meter = meter_in_trainer(agent, watched, roots)
    else:
        return
    meter.begin_epoch()
    meter.is_stream = hasattr(fetcher, "dataset_iter")  # fastai's is no IterableDataset.
    whole = hasattr(fetcher, "dataset_iter") or getattr(fetcher.dataset, "__getitems__", None)
    _meters[fetcher] = meter, fetcher.auto_collation and not whole


def _metered_fetch(original: Callable[[Any, Any], Any], fetcher: Any, keys: Any) -> Any:
    meter, by_sample = _meters.get(fetcher, (None, False))
    if meter is None or meter.agent is not state.current:
        return original(fetcher, keys)
    listed = fetcher.auto_collation and type(keys) is list
    if (listed or not fetcher.auto_collation) and meter.begin_quickly():
        try:
            if by_sample and not meter.has_tiny_samples:
                return original(fetcher, meter.tracking(keys))
            meter.whole_batch(keys, listed)
            return original(fetcher, keys)
        finally:
            meter.end_quickly(len(keys) if listed else 1)
    return _fetch_in_detail(original, fetcher, keys, meter)


def _fetch_in_detail(original: Any, fetcher: Any, keys: Any, meter: Meter) -> Any:
    """Measure one fetch through stand-ins, which are taken out before other code meets them."""

    def collate(samples: Any) -> Any:
        meter.loaded()
        return collate_fn(samples)

    fields, streamed = vars(fetcher), meter.streamed
    name = "dataset_iter" if meter.is_stream else "dataset"
    source, collate_fn = fields[name], fields["collate_fn"]
    batch = (keys if type(keys) in (list, tuple) else ()) if fetcher.auto_collation else (keys,)
    fields[name] = _MeteredStream(source, meter) if meter.is_stream else _Dataset(source, meter)
    fields["collate_fn"] = collate
    meter.begin(() if meter.is_stream else batch, original.__code__)
    try:
        return original(fetcher, keys)
    finally:
        fields[name], fields["collate_fn"] = source, collate_fn
        meter.end(meter.streamed - streamed if meter.is_stream else len(batch) or 1)


def _timed_loads(original: Any, /, *arguments: Any, **options: Any) -> Any:
    """Time the unpickling of a batch, if that batch is being measured in detail."""
    agent = state.current
    if not (agent and (watched := agent.in_detail)) or agent.calling.loader is not watched:
        return original(*arguments, **options)
    started = monotonic()
    try:
        return original(*arguments, **options)
    finally:
        watched.totals["unpickle"] += monotonic() - started


def _timed_sampling(original: Any, iterator: Any) -> Any:
    if not (agent := state.current) or not (agent.in_detail or agent.in_start):
        return original(iterator)
    started = monotonic()
    try:
        return original(iterator)
    finally:
        agent.add_sampler_time(monotonic() - started)


@with_agent
def _pin(agent: State, original: Any, *arguments: Any, **options: Any) -> Any:
    """Time pinning. With workers it has a thread of its own, and counts for the last loader."""
    calling = agent.calling
    watched = calling.loader or (agent.loop and agent.loop.last)
    if not watched or calling.pinning:  # It calls itself for each part of a batch.
        return original(*arguments, **options)
    started, calling.pinning = monotonic(), True
    try:
        return original(*arguments, **options)
    finally:
        calling.pinning = False
        watched.totals["pin"] += monotonic() - started


@with_agent
def _watched_dumps(agent: State, original: Any, *arguments: Any, **options: Any) -> Any:
    if not agent.ticket or threading.current_thread().name != "QueueFeederThread":
        return original(*arguments, **options)
    try:
        return original(*arguments, **options)
    except Exception as error:  # The queue drops the batch, and the loop waits for ever.
        agent.send("lost_batch", loader=agent.ticket["loader"], text=error_text(error))
        raise
    finally:
        agent.sending_seconds = thread_time()  # This thread does nothing but send.
