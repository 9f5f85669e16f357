"""Starting an epoch, afresh or from a saved state, and saving that state."""

from collections.abc import Mapping
from typing import Any

from stoker._checkpoint import identity, replay, state_checks, state_format
from stoker._checkpoint.cursor import Cursor
from stoker._checkpoint.position import Position
from stoker._checkpoint.state_format import State
from stoker._engine.loader_state import LoaderState
from stoker._engine.settings import Settings
from stoker._rng import generators
from stoker._rng.continuation import Continuation
from stoker._sampling import samplers
from stoker._sampling.sampler_iterator import SamplerIterator
from stoker._sampling.source_batches import chosen_sampler
from stoker._worker.stream_state import state_loses_samples

_FORMAT = "stoker.DataLoader"
_FIELDS = ("loader", "rank", "world", "persistent", "in_order", "generators", "seeds", "globals")


def _describe(settings: Settings) -> dict[str, Any]:
    return identity.describe(
        settings.spec.dataset, settings.index_sampler, settings.spec.batch_size
    )


def _epoch_owner(settings: Settings) -> Any:
    spec = settings.spec
    return samplers.epoch_epoch_owner(spec.dataset if spec.is_stream else settings.index_sampler)


def _own_generators(settings: Settings) -> dict[str, Any]:
    own = samplers.own_generators(settings.index_sampler)
    if generators.is_private(settings.generator) and settings.generator not in own.values():
        own["loader"] = settings.generator
    return own


def _capture_globals(settings: Settings, loader_state: LoaderState) -> generators.States:
    """Of the global generators that later epochs may draw from."""
    sampler = settings.index_sampler
    if (
        settings.spec.workers
        if sampler is None
        else samplers.is_torchs_own(chosen_sampler(sampler))
    ):
        has_own = generators.is_private(settings.generator)
        has_own &= sampler is None or bool(samplers.own_generators(sampler))
        drawn = {} if has_own else generators.TORCH_GLOBAL
    else:
        drawn = generators.GLOBALS
    return {} if loader_state.is_reseeded else generators.capture(drawn)


def save(settings: Settings, loader_state: LoaderState, end_epoch: bool = False) -> State:
    state = save_at(settings, loader_state, loader_state.position, end_epoch or None)
    return state_format.with_own_copy(state, identity.may_deal_again(settings.index_sampler))


def brought_up_to_date(settings: Settings, loader_state: LoaderState, state: State) -> State:
    """For a framework that reads ahead, and hands out a state from before the step's own draws."""
    if loader_state.position is None:
        return state
    with loader_state.continuation.in_force():
        return state_format.with_globals(state, _capture_globals(settings, loader_state))


def save_at(
    settings: Settings, loader_state: LoaderState, position: Position | None, over: bool | None
) -> State:
    """`over` overrules the position's own view of whether its epoch has ended."""
    if position is None and loader_state.loaded_state is not None:
        return state_format.write_loader(loader_state.loaded_state)
    with loader_state.continuation.in_force():
        if position is None:
            place = _before_first_epoch(settings, loader_state)
        else:
            place = position.save(settings.persistent or not settings.spec.workers, over)
        shared = _capture_globals(settings, loader_state)
    rank, world = samplers.rank_and_world(settings.index_sampler)
    own = _own_generators(settings)
    state = {
        "format": _FORMAT,
        "version": state_format.VERSION,
        "loader": _describe(settings),
        "rank": rank,
        "world": world,
        "persistent": settings.persistent,
        "in_order": settings.in_order or not settings.spec.workers,
        "generators": generators.capture(own),
        "seeds": identity.initial_seeds(own),
        "globals": shared,
    }
    return state_format.write_loader(state | place)


def _before_first_epoch(settings: Settings, loader_state: LoaderState) -> State:
    unread = _new_position(settings, loader_state, 0)
    return {
        **identity.BEFORE_FIRST_EPOCH,
        "sampler_epoch": unread.epoch_owner_epoch(),
        "order": unread.order and replay.save_end(unread.order),
    }


def read(settings: Settings, state: Mapping[str, Any]) -> State | None:
    """A checked copy of a stored state. An empty one means a fresh start, and gives None."""
    if isinstance(state, Mapping) and not state:
        return None
    fields = *_FIELDS, *identity.BEFORE_FIRST_EPOCH
    own = state_format.read_loader(state_format.own_copy(state), _FORMAT, fields)
    state_checks.check_loader(own, _own_generators(settings))
    _check_fits(settings, own)
    return own


def _check_fits(settings: Settings, state: State) -> None:
    copies = max(1, settings.spec.workers)
    identity.check_fits(state, _describe(settings), settings.index_sampler, copies)


def load(settings: Settings, loader_state: LoaderState, state: Mapping[str, Any]) -> None:
    adopt(settings, loader_state, read(settings, state))


def adopt(settings: Settings, loader_state: LoaderState, state: State | None) -> None:
    """Generators are set at once, since other loaders may draw from them before this one does."""
    loader_state.position, loader_state.loaded_state = None, state
    loader_state.continuation = Continuation(_globals_to_continue(settings, state))
    if state is None:
        return
    own: generators.Generators = _own_generators(settings)
    rank = samplers.rank_and_world(settings.index_sampler)[0]
    if rank != state["rank"]:
        shared = identity.shares_draws(settings.index_sampler)
        sampler = samplers.own_generators(settings.index_sampler) if shared else {}
        own = {**identity.alike_generators(state, own), **sampler}
    generators.restore(own, state["generators"])


def _globals_to_continue(settings: Settings, state: State | None) -> generators.States:
    """Another rank's serve only if this one was seeded alike, or has to draw the same order."""
    if state is None:
        return {}
    sampler, saved = settings.index_sampler, state["globals"]
    if samplers.rank_and_world(sampler)[0] == state["rank"]:
        return saved
    if identity.shares_draws(sampler) and not samplers.is_torchs_own(chosen_sampler(sampler)):
        return saved
    seed = generators.TORCH_GLOBAL["torch"].initial_seed()
    is_alike = "torch" in saved and generators.torch_seed(saved["torch"]) == seed
    return {"torch": saved["torch"]} if is_alike else {}


def begin_epoch(settings: Settings, loader_state: LoaderState, served: Position | None) -> Position:
    """`served` is the last epoch of persistent workers that are still running."""
    if loader_state.loaded_state is not None:
        loader_state.continuation.begin()
    with loader_state.continuation.in_force():
        loader_state.position = _begin_epoch(settings, loader_state, served)
    return loader_state.position


def _begin_epoch(
    settings: Settings, loader_state: LoaderState, served: Position | None
) -> Position:
    state, previous = loader_state.loaded_state, loader_state.position
    if state is None:
        epoch = 0 if previous is None else previous.following_epoch()
        position = _new_position(settings, loader_state, epoch)
        _start(settings, position, served, None)
        if previous is not None and served is None:
            loader_state.is_reseeded = position.base_seed == previous.base_seed
    elif state["midway"]:
        _check_fits(settings, state)  # The process group may have come into being since.
        position = _resume(settings, loader_state, state)
        loader_state.loaded_state = None
    else:
        _check_fits(settings, state)
        # The state stays until a batch is asked for, since Lightning may call `iter()` twice.
        if previous is None:
            state["generators"] = generators.capture(_own_generators(settings))
        generators.restore(_own_generators(settings), state["generators"])
        position = _follow(settings, loader_state, state)
    return position


def _new_position(settings: Settings, loader_state: LoaderState, epoch: int) -> Position:
    spec, sampler = settings.spec, settings.index_sampler
    order = None if sampler is None else SamplerIterator(sampler, spec.batched, spec.dataset, epoch)
    if order is not None:
        order.continuation = loader_state.continuation
    return Position(order, _epoch_owner(settings), epoch, max(1, spec.workers))


def _follow(settings: Settings, loader_state: LoaderState, ended: State) -> Position:
    position, epoch_owner = (
        _new_position(settings, loader_state, ended["epoch"]),
        _epoch_owner(settings),
    )
    position.is_restored = True
    asked = position.epoch_owner_epoch()
    if position.order is not None and ended["order"] is not None:
        replay.follow(position.order, ended["order"])
    wanted = asked or ended["sampler_epoch"]  # At 0, nobody has called `set_epoch`.
    if epoch_owner is not None and wanted and wanted != epoch_owner.epoch:
        epoch_owner.set_epoch(wanted)
    position.note_stream_epoch()
    if len(ended["streams"]) == len(position.cursors):
        position.cursors = list(map(Cursor.of, ended["streams"]))
    carries = ended["persistent"] and settings.persistent and ended["base_seed"] is not None
    _start(settings, position, None, (ended["base_seed"], ended["round"]) if carries else None)
    return position


def _start(
    settings: Settings, position: Position, served: Position | None, seeded: tuple[int, int] | None
) -> None:
    """Draws what the stock loader draws, in its order. Persistent workers are `seeded` once."""
    if served is not None:
        seeded = served.base_seed, served.round
        position.cursors = [cursor.next_epoch() for cursor in served.cursors]
    if position.order is not None:
        position.order.open()
    if seeded is None:
        position.base_seed = generators.draw_seed(settings.generator)
        position.opens_twice = settings.spec.workers > 0
    else:
        position.base_seed, position.round = seeded[0], seeded[1] + 1


def _resume(settings: Settings, loader_state: LoaderState, state: State) -> Position:
    position = _new_position(settings, loader_state, state["epoch"])
    position.resume(state, identity.deals_again(state, settings.index_sampler))
    order, dataset = position.order, settings.spec.dataset
    fix = "Give it state_dict() and load_state_dict() to resume at once."
    if order is None:
        replayed = any(c.batches and c.saved is None and not c.ended for c in position.cursors)
        what, cost = type(dataset).__name__, "loads and drops every item up to there"
        if state_loses_samples(dataset):
            fix = "Its own state leaves out the shuffle buffer, whose samples would be lost."
    else:
        sampler = samplers.users_own(order.index_sampler)
        replayed = state["delivered"] and sampler is not None and not state["order"]["snapshot"]
        what, cost = type(sampler).__name__, "pulls and drops every index up to there"
    if replayed:
        loader_state.notices.once(
            "replay",
            f"{what} has no state that says exactly where it was, so it is replayed from the "
            f"epoch's start, which {cost}. {fix}",
        )
    return position
