"""Puts a meter on torch's fetchers, which load a batch with or without workers."""

from collections.abc import Callable, Iterator
from typing import Any

from stoker._doctor.agent.meter import Meter, meter_in_trainer
from stoker._doctor.agent.state import State, careful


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


class _Stream:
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
        meter.streamed += 1
        if meter.digests is not None:
            meter.saw(item)
        return item


def fetch(agent: State, original: Callable[[Any, Any], Any], fetcher: Any, keys: Any) -> Any:
    """Swap the stand-ins in for the length of one fetch, so that no other code meets them."""
    fields = vars(fetcher)
    meter = fields.get("_stoker_meter")
    if meter is None or meter.agent is not agent:
        return original(fetcher, keys)

    def collate(samples: Any) -> Any:
        meter.loaded()
        meter.doing("collate_fn")
        return collate_fn(samples)

    is_stream, streamed = "dataset_iter" in fields, meter.streamed
    name = "dataset_iter" if is_stream else "dataset"
    source, collate_fn = fields[name], fields["collate_fn"]
    batch = (keys if type(keys) in (list, tuple) else ()) if fetcher.auto_collation else (keys,)
    fields[name] = _Stream(source, meter) if is_stream else _Dataset(source, meter)
    fields["collate_fn"] = collate
    meter.begin(() if is_stream else batch)
    try:
        return original(fetcher, keys)
    finally:
        fields[name], fields["collate_fn"] = source, collate_fn
        meter.end(meter.streamed - streamed if is_stream else len(batch) or 1)


@careful
def attach(agent: State, fetcher: Any) -> None:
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
    fetcher._stoker_meter = meter
