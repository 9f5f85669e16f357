"""Keeps stoker's engine and options in the loaders that Accelerate rebuilds.

Accelerate copies torch's arguments into a wrapper around a new stock loader. It is left to do so,
sharding included, and that inner loader is then made stoker's.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.data
from torch.utils.data import DistributedSampler

from stoker._checkpoint.rank_store import has_other_ranks
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import has_source_batches
from stoker._engine.turns.shares import mover, splitters, tell_ranks
from stoker._integrations.adoption import is_adopted, take_after
from stoker._loader.data_loader import DataLoader, checkpointer_of, with_plain_batches
from stoker._sampling.buckets import Buckets
from stoker._sampling.reader import given_ranks_of, ranks_of
from stoker._sampling.samplers import sharder, shuffles
from stoker._sampling.stream import SplitStream
from stoker._util.errors import warn
from stoker._util.patching import wrap
from stoker._util.torch_private import collectives_so_far

_ALONE = {"split_batches": False, "dispatch_batches": False}


def adapt(module: Any) -> None:
    wrap(module, "prepare_data_loader", _prepare, everywhere=True)
    wrap(module, "skip_first_batches", _skip, everywhere=True)
    dispatcher = module.DataLoaderDispatcher
    for wrapper in (dispatcher, module.DataLoaderShard):
        wrap(wrapper, "__iter__", _iterate)
    if hasattr(dispatcher, "_update_state_dict"):
        wrap(dispatcher, "_fetch_batches", _dispatch)
        wrap(dispatcher, "load_state_dict", _load_on_reader)
        wrap(module.DataLoaderAdapter, "state_dict", _state)


def _prepare(prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    settings = inspect.signature(prepare).bind(*arguments, **options).arguments
    given = settings.pop("dataloader")
    model = _inner(given)
    # A script that was written for torchdata's loader may have checkpoints in its format.
    wants_torchdata = settings.get("use_stateful_dataloader") and is_adopted(model)
    keeps_engine = _is_ours(model) and not wants_torchdata
    if shards_itself := _shards_itself(model):
        if settings.get("torch_device_mesh") is not None:
            tell_ranks(model, *_ranks(prepare, settings))
        settings = _unsharded(prepare, settings)
    # stoker's loader has a state of its own, so torchdata's is not needed in its place.
    stateful = keeps_engine and settings.pop("use_stateful_dataloader", False)
    if keeps_engine and given is model and with_plain_batches(model) is not model:
        given = with_plain_batches(model, _sampler_for_mix(prepare, model, settings))
        settings = _unsharded(prepare, settings)
    rebuilt = prepare(given, **settings)
    if shards_itself:  # Else `gather_for_metrics`, its only reader, would cut the last step short.
        _wrapper(rebuilt)._drop_last = True
    if not keeps_engine:
        return rebuilt
    _keep_engine(rebuilt, model, stateful, stands_in=True)
    # Accelerate deals a stream's batches to the ranks itself, so it must be given all of them.
    is_dispatched = type(_wrapper(rebuilt)).__name__ == "DataLoaderDispatcher"
    if is_dispatched or type(_inner(rebuilt).dataset).__name__ == "IterableDatasetShard":
        loader_state_of(_inner(rebuilt)).setup.splits_ranks = False
    elif settings.get("torch_device_mesh") is not None:  # All ranks may hold parts of one model.
        tell_ranks(model, 0, 1)
    return rebuilt


def _shards_itself(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None)
    index_sampler = getattr(loader, "batch_sampler", None)
    index_sampler = getattr(loader, "sampler", None) if index_sampler is None else index_sampler
    for one in splitters(dataset, index_sampler):
        if isinstance(one, Buckets) or has_source_batches(one):
            return True
        if isinstance(one, SplitStream) and given_ranks_of(one) is None:
            return not _is_ours(loader)  # Only stoker's can have it read whole, to be dealt out.
        if ranks_of(one, one)[1] > 1:
            return True
    return False


def _ranks(prepare: Callable[..., Any], settings: dict[str, Any]) -> tuple[int, int]:
    """The rank and the number of ranks by which Accelerate would shard."""
    one_sample: Any = [0]
    probe = prepare(torch.utils.data.DataLoader(one_sample), **settings | _ALONE).batch_sampler
    return getattr(probe, "process_index", 0), getattr(probe, "num_processes", 1)


def _unsharded(prepare: Callable[..., Any], settings: dict[str, Any]) -> dict[str, Any]:
    alone = settings | _ALONE | {"num_processes": 1, "process_index": 0, "torch_device_mesh": None}
    return {k: v for k, v in alone.items() if k in inspect.signature(prepare).parameters}


def _sampler_for_mix(prepare: Callable[..., Any], loader: Any, settings: dict[str, Any]) -> Any:
    """The sampler, if one is needed, by which a Mix with `batch_sizes` shards itself."""
    rank, world = _ranks(prepare, settings)
    if sharder(loader.sampler) or (world == 1 and not settings.get("use_seedable_sampler")):
        return None
    seed = settings.get("data_seed") or 0
    return DistributedSampler(loader.dataset, world, rank, shuffles(loader.sampler), seed)


def _skip(skip: Callable[..., Any], dataloader: Any, *arguments: Any, **options: Any) -> Any:
    model = _inner(dataloader)
    if not _is_ours(model):
        return skip(dataloader, *arguments, **options)
    given = with_plain_batches(model) if dataloader is model else dataloader
    return _keep_engine(skip(given, *arguments, **options), model, False, stands_in=False)


def _iterate(iterate: Callable[..., Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    loader = _inner(wrapper)
    if _is_ours(loader):
        dataset = loader.dataset
        if mover(dataset, loader.batch_sampler) or mover(dataset, loader.sampler):
            return _counting_breaks(iterate(wrapper), wrapper)
    return iterate(wrapper)


def _counting_breaks(batches: Iterator[Any], wrapper: Any) -> Iterator[Any]:
    """The batches, with a pass that is broken off counted as an epoch. Accelerate would not."""
    epoch, is_used, is_alone = wrapper.iteration, False, not has_other_ranks()
    mark = wrapper._stoker_latest_pass = os.urandom(8)
    try:
        for number, batch in enumerate(batches):
            if not number:
                clock = None if is_alone else collectives_so_far()
            elif not is_used:
                is_used = is_alone or collectives_so_far() != clock
            wrapper._stoker_latest_pass = mark
            yield batch
    except GeneratorExit:
        if is_used and (wrapper.iteration, wrapper._stoker_latest_pass) == (epoch, mark):
            wrapper.iteration += 1
        raise


def _dispatch(fetch: Callable[..., Any], wrapper: Any, *arguments: Any) -> Any:
    """Fetch a step's batches on rank 0, which reads ahead, and keep the state from before them."""
    if not _is_ours(wrapper.base_dataloader):
        return fetch(wrapper, *arguments)
    state = wrapper.base_dataloader.state_dict()
    fetched = fetch(wrapper, *arguments)
    wrapper.dl_state_dict = state
    return fetched


def _state(state_dict: Callable[..., Any], wrapper: Any) -> Any:
    state, loader = state_dict(wrapper), wrapper.base_dataloader
    has_draws = _is_ours(loader) and state and "globals" in state  # Taken before the step's draws.
    return checkpointer_of(loader).with_present_globals(state) if has_draws else state


def _load_on_reader(load: Callable[..., None], wrapper: Any, *arguments: Any, **named: Any) -> None:
    if wrapper.state.process_index == 0 or not _is_ours(wrapper.base_dataloader):
        load(wrapper, *arguments, **named)


def _is_ours(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader)  # A wrapper's `__class__` is its loader's.


def _wrapper(loader: Any) -> Any:
    is_on_xla = type(loader).__name__ == "MpDeviceLoaderWrapper"
    return loader.dataloader if is_on_xla else loader


def _inner(loader: Any) -> Any:
    return getattr(_wrapper(loader), "__dict__", {}).get("base_dataloader", loader)


def _keep_engine(rebuilt: Any, model: Any, stateful: bool, *, stands_in: bool) -> Any:
    wrapper, inner = _wrapper(rebuilt), _inner(rebuilt)
    if type(inner).__module__.startswith("accelerate"):  # Its wrappers used to be subclasses.
        warn("This release of Accelerate puts torch's loader in place of stoker's. Upgrade it.")
        return rebuilt
    inner.__class__ = DataLoader
    take_after(inner, model, stands_in=stands_in)
    if wrapper is not inner:
        wrapper.use_stateful_dataloader = stateful
        wrapper.dl_state_dict = inner.state_dict()
    return rebuilt
