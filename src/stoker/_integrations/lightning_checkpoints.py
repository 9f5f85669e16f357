"""Puts every rank's exact place into Lightning's checkpoints, and takes it out again.

The places go under a key of their own. Lightning's list of loader states keeps an entry only for
a loader that the script made as stoker's, so what `stoker run` saves also loads without it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

import stoker
from stoker._errors import StokerError, warn
from stoker._integrations import is_adopted, is_disabled
from stoker._integrations.patching import wrap

Places = dict[int, dict[str, Any]]  # By the loader's number among the training loaders.
_VERSION = 1
_KEY, _LIGHTNINGS_KEY = "stoker", "combined_loader"


def adapt(trainer: Any, fit_loop: Any, fetcher: Any) -> None:
    if fetcher is None or not hasattr(fit_loop, "_load_combined_loader_states"):
        return
    wrap(trainer, "save_checkpoint", _gather_first)
    wrap(fit_loop, "on_save_checkpoint", _save)
    wrap(fit_loop, "on_load_checkpoint", _read)
    wrap(fit_loop, "_load_combined_loader_states", _load)
    wrap(fetcher, "__next__", _fetch)


def _is_ours(loader: Any) -> bool:
    """A subclass with a state of its own is left to Lightning."""
    state_dict = getattr(type(loader), "state_dict", None)
    return state_dict in (stoker.DataLoader.state_dict, stoker.Zip.state_dict)


def _is_adopted(loader: Any) -> bool:
    return _is_ours(loader) and is_adopted(loader)


def _stateful(combined: Any) -> Iterator[tuple[int, Any]]:
    for number, loader in enumerate(combined.flattened if combined is not None else ()):
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            yield number, loader


def _places(combined: Any, end_epoch: bool) -> Places:
    return {
        number: loader._stoker_state(end_epoch)
        for number, loader in _stateful(combined)
        if _is_ours(loader) and (not _is_adopted(loader) or loader._stoker_resumes_unasked())
    }


def _fetch(fetch: Callable[[Any], Any], fetcher: Any) -> Any:
    """Lightning reads a loader that has no length one batch ahead of the step."""
    if fetcher.length is None and getattr(fetcher.combined_loader, "_stoker_trains", False):
        fetcher._stoker_places = _places(fetcher.combined_loader, False)
    return fetch(fetcher)


def _places_of_step(loop: Any) -> Places:
    fetcher = loop._data_fetcher
    if getattr(fetcher, "batches", None) and hasattr(fetcher, "_stoker_places"):
        return fetcher._stoker_places
    # `limit_train_batches`, or a longer loader beside it, ends an epoch before the loader does.
    progress = loop.epoch_loop.batch_progress
    return _places(loop._combined_loader, progress.is_last_batch)


def _own_entry(loop: Any) -> dict[str, Places]:
    """Only on loading does Lightning settle whether an epoch that was stopped early goes on."""
    return {"step": _places_of_step(loop), "epoch": _places(loop._combined_loader, True)}


def _gather_first(save: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    """Every rank calls this, except that one which failed may save on its own."""
    loop = trainer.fit_loop
    has_ours = any(_is_ours(loader) for _, loader in _stateful(loop._combined_loader))
    in_group = dist.is_available() and dist.is_initialized()
    if has_ours and in_group and trainer.world_size > 1 and not trainer.interrupted:
        loop._stoker_ranks = [None] * dist.get_world_size()
        dist.all_gather_object(loop._stoker_ranks, _own_entry(loop))
    try:
        return save(trainer, *arguments, **options)
    finally:
        vars(loop).pop("_stoker_ranks", None)


def _save(save: Callable[[Any], dict[str, Any]], loop: Any) -> dict[str, Any]:
    saved, stateful = save(loop), list(_stateful(loop._combined_loader))
    if not any(_is_ours(loader) for _, loader in stateful):
        return saved
    entry = _own_entry(loop)
    states = [
        entry["step"].get(number, state)
        for (number, loader), state in zip(stateful, saved.pop(_LIGHTNINGS_KEY), strict=True)
        if not _is_adopted(loader)
    ]
    if states:
        saved[_LIGHTNINGS_KEY] = states
    saved[_KEY] = {"version": _VERSION, "ranks": vars(loop).get("_stoker_ranks", [entry])}
    return saved


def _read(read: Callable[..., None], loop: Any, saved: dict[str, Any]) -> None:
    loop._stoker_saved = saved.get(_KEY)
    read(loop, saved)


def _load(load: Callable[[Any], None], loop: Any) -> None:
    stateful = list(_stateful(loop._combined_loader))
    saved = vars(loop).pop("_stoker_saved", None)
    if not any(_is_ours(loader) for _, loader in stateful):
        return load(loop)
    loop._combined_loader._stoker_trains = True
    states = loop._combined_loader_states_to_load if loop.restarting else []
    others = [loader for _, loader in stateful if not _is_ours(loader)]
    theirs = [state for state in states if not _is_our_state(state)]
    if states and (len(theirs) != len(others) or (saved is None and len(theirs) != len(states))):
        return load(loop)  # It was saved from other loaders, or without this adapter.
    loop._combined_loader_states_to_load = []
    for loader, state in zip(others, theirs, strict=False):
        loader.load_state_dict(state)
    # Between epochs Lightning loads no state, yet a Mix and a generator have to carry on.
    if saved and (loop.restarting or not loop.trainer.reload_dataloaders_every_n_epochs):
        places = _saved_entry(saved, loop.trainer)["step" if loop.restarting else "epoch"]
        for number, loader in stateful:
            if _is_ours(loader) and places.get(number):
                _resume(loader, places[number], midway=loop.restarting)
    return None


def _is_our_state(state: Any) -> bool:
    """One that is empty comes from a loader on torch's engine."""
    return isinstance(state, dict) and (not state or str(state.get("format")).startswith("stoker."))


def _saved_entry(saved: dict[str, Any], trainer: Any) -> dict[str, Places]:
    if saved.get("version") != _VERSION:
        raise StokerError(
            f"the checkpoint's loader states have format version {saved.get('version')!r}, and "
            f"this release of stoker reads version {_VERSION}; upgrade stoker"
        )
    ranks = saved["ranks"]
    return ranks[trainer.global_rank if len(ranks) == trainer.world_size else 0]


def _resume(loader: Any, state: dict[str, Any], midway: bool) -> None:
    try:
        loader.load_state_dict(state)
    except StokerError as error:
        if midway and not (_is_adopted(loader) or is_disabled()):
            raise
        warn(f"The loader starts its epoch afresh, as torch's would: {error}")
