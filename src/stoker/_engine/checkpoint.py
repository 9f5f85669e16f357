"""Starting an epoch, afresh or from a saved state, and saving that state."""

import copy
from collections.abc import Mapping
from typing import Any

from stoker._engine.ledger import Ledger
from stoker._engine.settings import Settings
from stoker._order import generators, samplers, stored
from stoker._order.cursor import Cursor
from stoker._order.order import Order
from stoker._order.position import Position

_FORMAT = "stoker.DataLoader"
_FIELDS = ("loader", "rank", "world", "generators", "persistent", *stored.BEFORE_FIRST_EPOCH)


def _describe(settings: Settings) -> dict[str, Any]:
    return stored.describe(settings.job.dataset, settings.index_sampler, settings.job.batch_size)


def _own_generators(settings: Settings) -> dict[str, Any]:
    found = {
        "loader": settings.generator,
        "sampler": samplers.own_generator(settings.index_sampler),
    }
    if found["sampler"] is found["loader"]:
        del found["sampler"]
    return {name: one for name, one in found.items() if one is not None}


def _restore_generators(settings: Settings, state: Mapping[str, Any]) -> None:
    for name, generator in _own_generators(settings).items():
        if name in state["generators"] and generator is not generators.GLOBAL:
            generators.set_state(generator, state["generators"][name])


def save(settings: Settings, ledger: Ledger, end_epoch: bool = False) -> dict[str, Any]:
    if ledger.loaded_state is not None:
        return copy.deepcopy(ledger.loaded_state)
    place = dict(stored.BEFORE_FIRST_EPOCH)
    if ledger.position is not None:
        place = ledger.position.save(settings.persistent or not settings.job.workers, end_epoch)
    rank, world = samplers.rank_and_world(settings.index_sampler)
    own = _own_generators(settings)
    return {
        "format": _FORMAT,
        "version": stored.VERSION,
        "loader": _describe(settings),
        "rank": rank,
        "world": world,
        "persistent": settings.persistent,
        "generators": {name: generators.state_of(one) for name, one in own.items()},
        **place,
    }


def check(settings: Settings, state: Mapping[str, Any]) -> None:
    stored.check_format(state, _FORMAT, _FIELDS)
    copies = max(1, settings.job.workers)
    stored.check_fits(state, _describe(settings), settings.index_sampler, copies)


def load(settings: Settings, ledger: Ledger, state: Mapping[str, Any]) -> None:
    """An empty state means a fresh start."""
    fresh = isinstance(state, Mapping) and not state
    if not fresh:
        check(settings, state)
    ledger.position = None
    ledger.loaded_state = None if fresh else copy.deepcopy(dict(state))


def begin_epoch(settings: Settings, ledger: Ledger, served: Position | None) -> Position:
    """`served` is the last epoch of persistent workers that are still running."""
    state, previous = ledger.loaded_state, ledger.position
    epoch = 0 if previous is None else previous.following_epoch()
    if state is not None:
        check(settings, state)  # The process group may have come into being since.
        _restore_generators(settings, state)
        epoch = state["epoch"]
    position = None
    if state is not None and state["midway"]:
        position = _resume(settings, ledger, state)
        if position.order is not None and state["delivered"] and position.order.peek() is None:
            # Only now does it show that the state was taken after the last batch.
            position.finished = True
            state = {**state, **position.save(False)}
            position, epoch = None, state["epoch"]
    if position is None:
        position = _start(settings, epoch, served, state)
    ledger.position, ledger.loaded_state = position, None
    return position


def _new_position(settings: Settings, epoch: int) -> Position:
    job, sampler = settings.job, settings.index_sampler
    order = None if sampler is None else Order(sampler, job.batched, job.dataset, epoch)
    return Position(order, epoch, max(1, job.workers))


def _start(
    settings: Settings, epoch: int, served: Position | None, ended: Mapping[str, Any] | None
) -> Position:
    """Draws what the stock loader draws, in its order."""
    position = _new_position(settings, epoch)
    position.is_restored = ended is not None
    carried = None if served is None else (served.base_seed, served.round)
    if served is not None:
        position.cursors = [cursor.next_epoch() or Cursor() for cursor in served.cursors]
    elif ended is not None:
        if ended["persistent"] and settings.persistent and ended["base_seed"] is not None:
            carried = ended["base_seed"], ended["round"]
        if len(ended["streams"]) == len(position.cursors):
            position.cursors = [Cursor(**cursor) for cursor in ended["streams"]]
        if position.order is not None and ended["order"] is not None:
            position.order.follow(ended["order"])
    if position.order is not None:
        position.order.open()
    if carried is None:
        position.base_seed = generators.draw_seed(settings.generator)
        position.opens_twice = settings.job.workers > 0
    else:
        position.base_seed, position.round = carried[0], carried[1] + 1
    return position


def _resume(settings: Settings, ledger: Ledger, state: dict[str, Any]) -> Position:
    position = _new_position(settings, state["epoch"])
    position.resume(state)
    order = position.order
    if order is None:
        replayed = any(cursor.batches and cursor.saved is None for cursor in position.cursors)
        what, cost = type(settings.job.dataset).__name__, "loads and drops every item up to there"
    else:
        if state["order"]["pulled"]:
            _restore_generators(settings, state)
        replayed = state["delivered"] and not order.predictable and not state["order"]["sampler"]
        what = type(samplers.unbatched(settings.index_sampler)).__name__
        cost = "pulls and drops every index up to there"
    if replayed:
        ledger.notices.once(
            "replay",
            f"{what} has no state that says exactly where it was, so it is replayed from the "
            f"epoch's start, which {cost}. Give it state_dict() and load_state_dict() to resume "
            "at once.",
        )
    return position
