"""The stored form of a loader's place, and the reasons to refuse one."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DistributedSampler

from stoker._errors import StokerError
from stoker._order import samplers
from stoker._order.mix import Mix
from stoker._order.source_batches import SourceBatches

VERSION = 1
BEFORE_FIRST_EPOCH: Mapping[str, Any] = {
    "base_seed": None,
    "round": 0,
    "order": None,
    "epoch": 0,
    "midway": False,
    "delivered": 0,
    "turn": 0,
    "streams": (),
}


def describe(dataset: Any, index_sampler: Any, batch_size: int | None) -> dict[str, Any]:
    """What must be the same for a place to mean the same. A stream has no `index_sampler`."""
    try:
        length = None if index_sampler is None else len(dataset)
    except (TypeError, NotImplementedError):
        length = None
    sharding = samplers.sharder(index_sampler)
    shuffled = sharding is not None and getattr(sharding, "shuffle", False)
    return {
        "dataset": type(dataset).__name__,
        "dataset length": length,
        "mix": [dataset._sizes[:], dataset._counts[:]] if isinstance(dataset, Mix) else None,
        "batch size": _batch_size(dataset, index_sampler, batch_size),
        "sampler": " of ".join(type(layer).__name__ for layer in samplers.layers(index_sampler)),
        "sampler seed": int(getattr(sharding, "seed", 0)) if shuffled else None,
    }


def _batch_size(dataset: Any, index_sampler: Any, batch_size: int | None) -> Any:
    if isinstance(index_sampler, SourceBatches):
        return dataset._batch_sizes[:]
    size = getattr(index_sampler, "batch_size", batch_size)
    return size if type(size) is int else None


def check_format(state: Any, kind: str, fields: tuple[str, ...]) -> None:
    if not isinstance(state, Mapping) or state.get("format") != kind:
        raise StokerError(f"this is not the state of a {kind}: pass what its state_dict() returned")
    if state.get("version") != VERSION:
        raise StokerError(
            f"the state has format version {state.get('version')!r}, and this release of stoker "
            f"reads version {VERSION}; upgrade stoker"
        )
    if missing := [name for name in fields if name not in state]:
        raise StokerError(f"the state is damaged: it has no {missing[0]!r}")


def check_fits(
    state: Mapping[str, Any], description: Mapping[str, Any], index_sampler: Any, copies: int
) -> None:
    """Raise unless this loader can carry on from `state`."""
    midway = state["midway"]
    for name, value in description.items():
        saved = state["loader"].get(name)
        about_data = name in ("dataset", "dataset length", "mix")
        if saved != value and (about_data or midway):
            raise StokerError(
                f"the state is from another {'dataset' if about_data else 'loader'}: "
                f"its {name} is {saved!r:.200}, and here it is {value!r:.200}"
            )
    streams = state["streams"]
    own_streams = any(cursor["saved"] is not None for cursor in streams)
    if streams and len(streams) != copies and (midway or own_streams):
        raise StokerError(
            f"the state holds the places of {len(streams)} copies of an iterable dataset, and "
            f"this loader makes {copies}; resume with the same num_workers"
        )
    rank, world = samplers.rank_and_world(index_sampler)
    if rank != state["rank"] and (reason := _tie_to_rank(state, index_sampler)):
        raise StokerError(
            f"the state is specific to rank {state['rank']}, because {reason}, and this is rank "
            f"{rank}; save and load a state on every rank"
        )
    if world != state["world"] and (own_streams or (midway and state["delivered"])):
        sampler = samplers.unbatched(index_sampler)
        sampler = sampler.sampler if isinstance(sampler, SourceBatches) else sampler
        unsharded = samplers.is_torchs_own(sampler) and not samplers.sharder(sampler)
        in_step = type(sampler) is DistributedSampler and not state["order"]["out_of_turn"]
        if not (unsharded or in_step):
            raise StokerError(
                f"the state is from a world size of {state['world']}, and now it is {world}; only "
                "torch's DistributedSampler, read in order, can deal an epoch out again"
            )


def _tie_to_rank(state: Mapping[str, Any], index_sampler: Any) -> str | None:
    order = state["order"]
    if order is None:
        begun = state["delivered"] or any(c["saved"] is not None for c in state["streams"])
        return "it holds that rank's place in an iterable dataset" if begun else None
    if order["sampler"] is not None and samplers.sharder(index_sampler) is None:
        return "it holds the state of that rank's sampler"
    if order.get("out_of_turn"):
        return "that rank's batches came out of order"
    if order.get("at_iter") or order.get("at_pull"):
        return "the order came from that rank's random generator"
    return None
