"""The stored form of a loader's or a Zip's state, and reading its earlier versions.

`torch.distributed.checkpoint` shapes it. That flattens dicts and lists, loads only the keys that
the loader's present state has, and keeps each key of just one of the ranks that saved it. So the
keys never vary, what does vary is in tuples, which it leaves whole, and each rank has a key for a
copy of its own.
"""

import zlib
from collections.abc import Mapping
from typing import Any

from stoker._checkpoint import state_checks
from stoker._sampling import samplers
from stoker._util import plain_values
from stoker._util.errors import StokerError

VERSION = 3
State = dict[str, Any]
_VARYING = "generators", "seeds", "globals", "peers"
_AMONG_PEERS = {"earlier": None, "is_old": False}  # Not keys, since version 2 lacks them.
_VARYING_IN_ORDER = "snapshot", "at_iter", "at_pull", "cut"
_BETWEEN_EPOCHS = "snapshot", "cut"
_RANKS_TO_GROW_TO = 64


def as_pairs(value: Mapping[str, Any] | None) -> Any:
    return None if value is None else tuple(value.items())


def from_pairs(value: Any) -> Any:
    """Anything else is left for the checks to refuse by name."""
    if isinstance(value, list | tuple) and all(map(_is_pair, value)):
        return dict(value)
    return value


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)


def write_loader(state: State) -> State:
    stored = plain_values.encode(state)
    if added := {name: value for name in _AMONG_PEERS if (value := stored.pop(name))}:
        stored["peers"] = (stored["peers"] or {}) | added
    stored |= {name: as_pairs(stored[name]) for name in _VARYING}
    stored["streams"] = tuple(stored["streams"])
    if (order := stored["order"]) is not None:
        order = {name: order.get(name) for name in (*state_checks.PLACE, "cut")}
        stored["order"] = order | {name: as_pairs(order[name]) for name in _VARYING_IN_ORDER}
    return stored


def read_loader(stored: Any, kind: str) -> State:
    """The inverse of `write_loader`. It is still to be checked."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if isinstance(stored, Mapping):
        lacking = {"peers": None, **_AMONG_PEERS, "is_old": version in (1, 2)}
        stored = {**lacking, **({"globals": ()} if version == 1 else {}), **stored}
    state = read(stored, kind, tuple(state_checks.LOADER))
    state |= {name: from_pairs(state[name]) for name in _VARYING}
    if isinstance(peers := state["peers"], dict) and peers.keys() & _AMONG_PEERS:
        state |= {name: peers.pop(name) for name in peers.keys() & _AMONG_PEERS}
        state["peers"] = peers or None
    if isinstance(state["streams"], tuple):
        state["streams"] = list(state["streams"])
    if isinstance(order := state["order"], dict):
        order |= {name: from_pairs(order[name]) for name in _VARYING_IN_ORDER if name in order}
        if state["midway"] is False:
            state["order"] = {name: order[name] for name in _BETWEEN_EPOCHS if name in order}
    if version == 1:
        _from_version_1(state)
    if version in (1, 2):
        _from_version_2(state)
    return state | {"version": VERSION}


def _from_version_1(state: State) -> None:
    """Then a weighted Mix moved on under any sampler, and no stream's own epoch was noted."""
    if isinstance(order := state["order"], dict):
        is_mix = isinstance(state["loader"], dict) and state["loader"].get("mix") is not None
        place = order if state["midway"] else order.get("cut")
        if isinstance(place, dict):
            place["moves_on"] = is_mix
    for cursor in state["streams"] if isinstance(state["streams"], list) else ():
        if isinstance(cursor, dict):
            cursor["epoch"] = None


def _from_version_2(state: Any) -> None:
    """Then streams were split by other rules, which hold for the rest of the saved epoch."""
    if not isinstance(state, dict):
        return
    state.setdefault("earlier", None)
    for cursor in streams if isinstance(streams := state.get("streams"), list | tuple) else ():
        if isinstance(cursor, dict):
            cursor |= {"places": None, "is_old": state.get("midway") is not False}
    if isinstance(peers := state.get("peers"), dict) and isinstance(peers.get("records"), dict):
        for inner in (peers.get("origin"), *peers["records"].values()):
            _from_version_2(inner)


def read(stored: Any, kind: str, fields: tuple[str, ...]) -> State:
    """A private copy of these fields of a stored state of this `kind`."""
    if not isinstance(stored, Mapping) or stored.get("format") != kind:
        raise StokerError(f"this is not the state of a {kind}: pass what its state_dict() returned")
    if stored.get("version") not in (1, 2, VERSION):
        raise StokerError(
            f"the state has format version {stored.get('version')!r}, and this release of stoker "
            f"reads versions 1 to {VERSION}; upgrade stoker"
        )
    state = {}
    for name in ("format", "version", *fields):
        if name not in stored:
            raise StokerError(f"the state is damaged: it has no {name!r}")
        try:
            state[name] = plain_values.decode(stored[name])
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise StokerError(
                f"the state is damaged: its {name!r} cannot be read: {error!r}"
            ) from None
    return state


def with_own_copy(stored: State, may_grow: bool) -> State:
    """`may_grow`: more ranks could carry on from it, and each of those will ask for its key."""
    rank, world = samplers.rank_and_world()
    later = range(rank, _RANKS_TO_GROW_TO, world) if may_grow else ()
    copies: dict[str, Any] = dict.fromkeys(map(str, later))
    if world > 1:
        copies[str(rank)] = as_pairs(stored)
    return stored | {"ranks": copies}


def own_copy(stored: Any) -> Any:
    """This rank's state, if it is in there; otherwise the state as it is."""
    copies = stored.get("ranks") if isinstance(stored, Mapping) else None
    if not isinstance(copies, Mapping):
        return stored
    own = from_pairs(copies.get(str(samplers.rank_and_world()[0])))
    # After a partial load, a rank that is new still has the copy that it came with.
    return own if isinstance(own, Mapping) and own.get("world") == stored.get("world") else stored


def with_globals(stored: State, states: Mapping[str, Any]) -> State:
    """The same state, with other states of the global generators."""
    entry = {"globals": as_pairs(plain_values.encode(dict(states)))}
    ranks = {n: own and as_pairs(dict(own) | entry) for n, own in stored["ranks"].items()}
    return stored | entry | {"ranks": ranks}
