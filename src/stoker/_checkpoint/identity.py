"""What a state says about its loader, and the reasons to refuse it to another one."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler

from stoker._checkpoint import state_checks, state_format
from stoker._rng import generators
from stoker._rng.seeds import key_number
from stoker._sampling import samplers
from stoker._sampling.buckets import Buckets
from stoker._sampling.mix import Mix
from stoker._sampling.passes import subset_mark
from stoker._sampling.reader import ranks_of
from stoker._sampling.source_batches import SourceBatches, chosen_sampler
from stoker._sampling.stream import SplitStream
from stoker._util.errors import StokerError

State = state_format.State
_ABOUT_DATA = "class", "length", "mix", "subset"


def describe(dataset: Any, index_sampler: Any, batch_size: int | None) -> dict[str, Any]:
    """What must be the same for a place to mean the same. A stream has no `index_sampler`."""
    try:
        length = None if index_sampler is None else len(dataset)
    except (TypeError, NotImplementedError):
        length = None
    sharding = samplers.sharder(index_sampler)
    seed = getattr(sharding, "seed", 0) if getattr(sharding, "shuffle", False) else None
    mix = dataset._stoker_mark() if isinstance(dataset, SplitStream) else None
    if isinstance(index_sampler, Buckets):
        seed = index_sampler._stoker_mark()
    if isinstance(dataset, Mix):
        mix = f"{len(dataset._sizes)} sources, checksum {dataset._checksum:08x} of names and shares"
    size = getattr(index_sampler, "batch_size", batch_size)
    size = size if type(size) is int else None
    return {
        "class": type(dataset).__name__,
        "mix": mix,
        "length": length,
        "subset": subset_mark(dataset),
        "batch size": dataset._batch_sizes[:] if isinstance(index_sampler, SourceBatches) else size,
        "sampler": " of ".join(type(layer).__name__ for layer in samplers.layers(index_sampler)),
        "sampler seed": None if seed is None else key_number(seed),
    }


def may_deal_again(index_sampler: Any) -> bool:
    sampler = chosen_sampler(index_sampler)
    is_plain = samplers.deals_in_turn(sampler) and not samplers.is_stateful(sampler)
    return is_plain or isinstance(sampler, Buckets)


def deals_again(state: State, index_sampler: Any) -> bool:
    """Whether the rest of the state's epoch goes to another number of ranks."""
    moved = ranks_of(index_sampler)[1] != state["world"]
    return moved and may_deal_again(index_sampler)


def check_fits(
    state: State, description: Mapping[str, Any], index_sampler: Any, dataset: Any, copies: int
) -> None:
    """Raise unless this loader can carry on from `state`."""
    rank, world = ranks_of(index_sampler, dataset)
    midway, streams = state["midway"], state["streams"]
    if rank != state["rank"] and (reason := _tie_to_rank(state, index_sampler)):
        raise StokerError(
            f"the state is specific to rank {state['rank']}, because {reason}, and this is rank "
            f"{rank}; save and load a state on every rank"
        )
    free = set() if midway else set(description) - {"class", "length", "mix"}
    if rank != state["rank"]:
        free.add("subset")  # It may be this rank's shard.
    if deals_again(state, index_sampler) and not isinstance(index_sampler, SourceBatches):
        free.add("batch size")
    check_description(state, description, free)
    own_streams = any(cursor["saved"] is not None for cursor in streams)
    if streams and len(streams) != copies and (own_streams or state["delivered"]):
        raise StokerError(
            f"the state holds the places of {len(streams)} copies of an iterable dataset, and "
            f"this loader makes {copies}; resume with the same num_workers"
        )
    order = state["order"] or {}
    begun = own_streams or state["delivered"] or order.get("snapshot")
    can_move = deals_again(state, index_sampler) and state["in_order"]
    can_move |= samplers.is_unsharded(chosen_sampler(index_sampler))
    if world != state["world"] and begun and not can_move:
        raise StokerError(
            f"the state is from a world size of {state['world']}, and now it is {world}; only "
            "a DistributedSampler, Buckets or a Stream, read in order, can deal an epoch out again"
        )
    is_plain = type(index_sampler) is BatchSampler and samplers.is_torchs_own(index_sampler.sampler)
    if midway and is_plain and world == state["world"] and rank == state["rank"]:
        state_checks.check_counts(order, index_sampler.batch_size, len(index_sampler))


def check_description(state: State, description: Mapping[str, Any], free: set[str]) -> None:
    for name, value in description.items():
        if (saved := state["loader"].get(name)) != value and name not in free:
            raise StokerError(
                f"the state is from another {'dataset' if name in _ABOUT_DATA else 'loader'}: "
                f"its {name} is {saved!r:.200}, and here it is {value!r:.200}"
            )


def shares_draws(index_sampler: Any) -> bool:
    """Whether the ranks take parts of one order, and so must all draw alike."""
    if isinstance(index_sampler, Buckets) or samplers.batch_dealer(index_sampler) is not None:
        return True
    return samplers.deals_in_turn(chosen_sampler(index_sampler))


def _tie_to_rank(state: State, index_sampler: Any) -> str | None:
    order = state["order"]
    if order is None:
        begun = state["delivered"] or any(c["saved"] is not None for c in state["streams"])
        return "it holds that rank's place in an iterable dataset" if begun else None
    if state["delivered"] and not state["in_order"]:
        return "that rank's batches came out of order"
    # A `DistributedSampler` that saves mere counts saves the same ones on every rank.
    is_alike = samplers.sharder(index_sampler) is not None and _is_counts(order["snapshot"])
    if order["snapshot"] and not is_alike and samplers.batch_dealer(index_sampler) is None:
        return "it holds the state of that rank's sampler"
    if shares_draws(index_sampler):
        return None
    drawn = {*order.get("at_iter", ()), *order.get("at_pull", ())}
    if drawn - set(alike_generators(state, samplers.own_generators(index_sampler))):
        return "the order came from that rank's random generator"
    return None


def _is_counts(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all("rank" not in str(key) and _is_counts(item) for key, item in value.items())
    return value is None or isinstance(value, int)


def usable_globals(state: State, index_sampler: Any, rank: int) -> generators.States:
    """Another rank's serve only if this one was seeded alike, or has to draw the same order."""
    saved = state["globals"]
    if rank == state["rank"]:
        return saved
    if shares_draws(index_sampler) and not samplers.is_torchs_own(chosen_sampler(index_sampler)):
        return saved
    seed = generators.TORCH_GLOBAL["torch"].initial_seed()
    is_alike = "torch" in saved and generators.torch_seed(saved["torch"]) == seed
    return {"torch": saved["torch"]} if is_alike else {}


def initial_seeds(own: generators.Generators) -> dict[str, int]:
    return {name: one.initial_seed() for name, one in own.items() if hasattr(one, "initial_seed")}


def alike_generators(state: State, own: generators.Generators) -> generators.Generators:
    """Those of this rank's generators that were seeded as the state's rank seeded its own."""
    seeds = initial_seeds(own)
    return {name: own[name] for name in seeds if seeds[name] == state["seeds"].get(name)}
