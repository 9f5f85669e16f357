"""Refusing a state whose values no loader could have saved. Each refusal names the value."""

from collections.abc import Mapping
from typing import Any, NoReturn

from stoker._rng import generators
from stoker._util.errors import StokerError

# A rule is a class, a range of whole numbers, None, a set of rules of which one must hold, a tuple
# with a rule for each item, a list with the one rule of all items, or a dict of rules by key.
_COUNT, _POSITIVE, _SEED = range(1 << 63), range(1, 1 << 63), range(1 << 64)
PLACE = {  # The keys of a place in an order, as `replay.save` gives it.
    "batches": _COUNT,
    "samples": _COUNT,
    "pulled": _COUNT,
    "checks": ({int, None}, {int, None}),
    "snapshot": {dict, None},
    "at_iter": dict,
    "at_pull": dict,
    "idle": {_COUNT, None},
    "deals": [(_POSITIVE, _COUNT, _COUNT)],
    "moves_on": bool,
}
_CURSOR = {
    "batches": _COUNT,
    "check": {_COUNT, None},
    "saved": {dict, None},
    "saved_at": _COUNT,
    "generators": {dict, None},
    "ended": bool,
    "epoch": {int, None},
    "places": {dict, None},
    "is_old": bool,
}
_EPOCH = {  # What a state has in common with its record of an earlier epoch.
    "loader": dict,
    "rank": _COUNT,
    "world": _POSITIVE,
    "in_order": bool,
    "epoch": _COUNT,
    "sampler_epoch": {int, None},
    "delivered": _COUNT,
    "turn": _COUNT,
    "streams": [_CURSOR],
    "peers": {dict, None},
}
_EARLIER = _EPOCH | {"finished": bool, "earlier": {dict, None}, "kept": _COUNT}
LOADER = _EPOCH | {
    "persistent": bool,
    "generators": dict,
    "seeds": dict,
    "globals": dict,
    "midway": bool,
    "base_seed": {_COUNT, None},
    "round": _COUNT,
    "out_of_turn": [_COUNT],
    "order": {dict, None},
    "earlier": {dict, None},
    "is_old": bool,
}


def refuse(path: str, value: Any, why: str = "") -> NoReturn:
    raise StokerError(f"the state is damaged: its {path} is {value!r:.50}{why and ', but '}{why}")


def _fits(rule: Any, value: Any) -> bool:
    if isinstance(rule, set):
        return any(_fits(one, value) for one in rule)
    if isinstance(rule, tuple):
        is_row = isinstance(value, list | tuple) and len(value) == len(rule)
        return is_row and all(map(_fits, rule, value))
    if rule is int or isinstance(rule, range):
        return type(value) is int and (not isinstance(rule, range) or value in rule)
    return value is None if rule is None else isinstance(value, rule)


def _apply(rule: Any, value: Any, path: str) -> None:
    if isinstance(rule, dict):
        _apply(dict, value, path)
        for name, inner in rule.items():
            inside = f"{path}[{name!r}]" if path else repr(name)
            if name not in value:
                raise StokerError(f"the state is damaged: it has no {inside}")
            _apply(inner, value[name], inside)
    elif isinstance(rule, list):
        _apply({list, tuple}, value, path)
        for number, item in enumerate(value):
            _apply(rule[0], item, f"{path}[{number}]")
    elif not _fits(rule, value):
        refuse(path, value)


def check_loader(state: dict[str, Any], own: generators.Generators) -> None:
    """`own` are the generators of the loader and its sampler."""
    _apply(LOADER, state, "")
    known = {**generators.GLOBALS, **own}
    if state["rank"] >= state["world"]:
        refuse("'rank'", state["rank"], f"its 'world' is {state['world']}")
    if unknown := state["globals"].keys() - generators.GLOBALS.keys():
        refuse("'globals'", unknown)
    for name in ("generators", "globals"):
        _check_generators(state[name], known, repr(name))
    if state["midway"]:
        _apply(_COUNT, state["base_seed"], "'base_seed'")
    elif state["delivered"]:
        refuse("'delivered'", state["delivered"], "it is not 'midway'")
    _check_streams(state)
    if state["peers"] is not None:
        rule = {"steps": _COUNT, "drop_last": bool, "records": dict}
        _apply(rule | {"origin": {dict, None}}, state["peers"], "'peers'")
    if state["earlier"] is not None:
        _apply(_EARLIER, state["earlier"], "'earlier'")
    order = state["order"]
    if state["midway"] and not state["streams"]:
        _check_place(order, known, "'order'")
        early, batches = state["out_of_turn"], order["batches"]
        if len(set(early)) < len(early) or not all(batches < n < order["pulled"] for n in early):
            refuse("'out_of_turn'", early)
        if state["delivered"] != batches + len(early):
            refuse("'delivered'", state["delivered"], f"its 'order'['batches'] is {batches}")
    elif order is not None:
        _apply({"snapshot": {dict, None}, "cut": {dict, None}}, order, "'order'")
        if order["cut"] is not None:
            _check_place(order["cut"], known, "'order'['cut']")


def _check_generators(states: Mapping[str, Any], known: generators.Generators, path: str) -> None:
    for name in states.keys() & known.keys():
        try:
            with generators.preserved({name: known[name]}):
                generators.restore(known, {name: states[name]})
        except Exception:  # Each library refuses a state in its own way.
            refuse(f"{path}[{name!r}]", states[name], "that is no state of this generator")


def _check_streams(state: dict[str, Any]) -> None:
    streams = state["streams"]
    for number, cursor in enumerate(streams):
        path = f"'streams'[{number}]"
        is_known = cursor["saved"] is not None or cursor["ended"]
        if cursor["saved_at"] > (cursor["batches"] if is_known else 0):
            refuse(f"{path}['saved_at']", cursor["saved_at"], "no state was saved there")
        _check_generators(cursor["generators"] or {}, generators.GLOBALS, f"{path}['generators']")
        for name in ("at_iter", "at_first"):
            drawn, inside = (cursor["saved"] or {}).get(name, {}), f"{path}['saved'][{name!r}]"
            _apply(dict, drawn, inside)
            _check_generators(drawn, generators.GLOBALS, inside)
    if state["turn"] >= max(1, len(streams)):
        refuse("'turn'", state["turn"], f"it has {len(streams)} 'streams'")


def _check_place(place: Any, known: generators.Generators, path: str) -> None:
    _apply(PLACE, place, path)
    for name in ("at_iter", "at_pull"):
        _check_generators(place[name], known, f"{path}[{name!r}]")
    if place["batches"] > place["pulled"]:
        refuse(f"{path}['batches']", place["batches"], f"only {place['pulled']} were 'pulled'")
    if place["snapshot"]:
        _apply({"batches": _COUNT}, place["snapshot"], f"{path}['snapshot']")
        if (taken := place["snapshot"]["batches"]) > place["pulled"]:
            refuse(f"{path}['snapshot']['batches']", taken, "fewer were 'pulled'")


def check_counts(order: Mapping[str, Any], batch_size: int, length: int) -> None:
    """For torch's own batching, of an epoch of `length` batches."""
    batches, samples = order["batches"], order["samples"]
    if not max(-1, (batches - 1) * batch_size) < samples <= batches * batch_size:
        refuse("'order'['samples']", samples, f"it has {batches} batches of {batch_size}")
    if order["pulled"] > length + 1:
        refuse("'order'['pulled']", order["pulled"], f"an epoch has {length} batches")


def check_zip(state: Mapping[str, Any]) -> None:
    _apply({"names": [str], "loaders": [dict]}, dict(state), "")
    if (progress := state["progress"]) is not None:
        count = len(state["loaders"])
        rule = {"restarts": (_COUNT,) * count, "seeds": (_SEED,) * count}
        _apply(rule | {"steps": _COUNT}, progress, "'progress'")
