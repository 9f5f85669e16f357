"""Puts every rank's exact place into Lightning's checkpoints, and takes it out again.

The places go under a key of their own. Lightning's list of loader states keeps an entry only for
a loader that the script made as stoker's, so what `stoker run` saves also loads without it.
"""

from collections.abc import Callable
from typing import Any

from stoker._checkpoint import stream_deal
from stoker._integrations.adoption import is_adopted
from stoker._integrations.lightning_places import PositionTracker, is_ours, stateful_loaders
from stoker._launch.options import is_disabled
from stoker._util.errors import StokerError, warn
from stoker._util.patching import attribute_set, wrap

_VERSION = 1
_KEY, _LIGHTNINGS_KEY = "stoker", "combined_loader"


def adapt(fit_loop: Any, fetchers: Any) -> None:
    if not hasattr(fit_loop, "_load_combined_loader_states"):
        return
    base, usual = fetchers._DataFetcher, fetchers._PrefetchDataFetcher
    for_steps_that_fetch = fetchers._DataFetcherWrapper
    wrap(fit_loop, "on_save_checkpoint", _save)
    wrap(fit_loop, "on_load_checkpoint", _read)
    wrap(fit_loop, "_load_combined_loader_states", _load)
    wrap(base, "__next__", _read_batch)
    wrap(usual, "__next__", _hand_to_step)
    wrap(for_steps_that_fetch, "__next__", _hand_to_step)


def _tracker_of(combined: Any) -> PositionTracker | None:
    return getattr(combined, "_stoker_tracker", None)


def _read_batch(read: Callable[[Any], Any], fetcher: Any) -> Any:
    tracker = _tracker_of(fetcher.combined_loader)
    if tracker is not None and tracker.follows(fetcher):
        tracker.before_reading(fetcher)
    return read(fetcher)


def _hand_to_step(fetch: Callable[[Any], Any], source: Any) -> Any:
    fetcher = getattr(source, "data_fetcher", source)
    tracker = _tracker_of(fetcher.combined_loader)
    if tracker is None or not tracker.follows(fetcher):
        return fetch(source)
    with tracker.fetching(fetcher):
        return fetch(source)


def _save(save: Callable[[Any], dict[str, Any]], loop: Any) -> dict[str, Any]:
    combined = loop._combined_loader
    if not (tracker := _tracker_of(combined)):
        return save(loop)
    # Lightning would ask our loaders too, which may be inside `next()` when a signal comes.
    with attribute_set(combined, "_state_dicts", list):
        saved = save(loop)
    entries = tracker.entries()
    states = [
        entries[0]["step"][number] if is_ours(loader) else loader.state_dict()
        for number, loader in stateful_loaders(combined)
        if not (is_ours(loader) and is_adopted(loader))
    ]
    if states:
        saved[_LIGHTNINGS_KEY] = states
    saved[_KEY] = {"version": _VERSION, "ranks": entries}
    return saved


def _read(read: Callable[..., None], loop: Any, saved: dict[str, Any]) -> None:
    loop._stoker_saved = saved.get(_KEY)
    read(loop, saved)


def _load(load: Callable[[Any], None], loop: Any) -> None:
    saved = vars(loop).pop("_stoker_saved", None)
    combined = loop._combined_loader
    if any(is_ours(loader) for _, loader in stateful_loaders(combined)):
        combined._stoker_tracker = PositionTracker(loop, behind=_restore(load, loop, saved))
    else:
        load(loop)


def _restore(load: Callable[[Any], None], loop: Any, saved: dict[str, Any] | None) -> int:
    """Load the states, and return by how many batches this rank's lag behind the checkpoint."""
    stateful = list(stateful_loaders(loop._combined_loader))
    states = loop._combined_loader_states_to_load if loop.restarting else []
    others = [loader for _, loader in stateful if not is_ours(loader)]
    theirs = [state for state in states if not _is_our_state(state)]
    if states and (len(theirs) != len(others) or (saved is None and len(theirs) != len(states))):
        load(loop)  # It was saved from other loaders, or without this adapter.
        return 0
    loop._combined_loader_states_to_load = []
    for loader, state in zip(others, theirs, strict=False):
        loader.load_state_dict(state)
    # Between epochs Lightning loads no state, yet a Mix and a generator have to carry on.
    if not saved or (not loop.restarting and loop.trainer.reload_dataloaders_every_n_epochs):
        return 0
    entry = _saved_entry(saved, loop.trainer)
    places = entry[when := "step" if loop.restarting else "epoch"]
    for number, loader in stateful:
        if is_ours(loader) and places.get(number):
            states = [one[when].get(number) for one in saved["ranks"]]
            state = stream_deal.with_peers(places[number], states)
            _resume(loader, state, must=loop.restarting and not entry.get("borrowed"))
    return entry.get("behind", 0) if loop.restarting and any(places.values()) else 0


def _is_our_state(state: Any) -> bool:
    """Whether stoker saved it. An empty one comes from a loader on torch's engine."""
    return isinstance(state, dict) and (not state or str(state.get("format")).startswith("stoker."))


def _saved_entry(saved: dict[str, Any], trainer: Any) -> dict[str, Any]:
    if saved.get("version") != _VERSION:
        raise StokerError(
            f"the checkpoint's loader states have format version {saved.get('version')!r}, and "
            f"this release of stoker reads version {_VERSION}; upgrade stoker"
        )
    ranks = saved["ranks"]
    return ranks[trainer.global_rank if len(ranks) == trainer.world_size else 0]


def _resume(loader: Any, state: dict[str, Any], must: bool) -> None:
    try:
        loader.load_state_dict(state)
    except StokerError as error:
        if must and not (is_adopted(loader) or is_disabled()):
            raise
        warn(f"The loader starts its epoch afresh, as torch's would: {error}")
