"""Refusing a state whose values no loader could have saved. Each refusal names the value."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from stoker._rng import generators
from stoker._util.errors import StokerError

# A test, a dict of rules by key, or a list with the one rule of all items.
Rule = Callable[[Any], bool] | dict[str, Any] | list[Any]


def _whole(value: Any) -> bool:
    return type(value) is int


def _count(value: Any) -> bool:
    return _whole(value) and 0 <= value < 1 << 63


def _seed(value: Any) -> bool:
    return _whole(value) and 0 <= value < 1 << 64


def _positive(value: Any) -> bool:
    return _count(value) and value > 0


def _flag(value: Any) -> bool:
    return type(value) is bool


def _mapping(value: Any) -> bool:
    return isinstance(value, dict)


def _or_none(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or test(value)


def _row(*tests: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def fits(value: Any) -> bool:
        is_row = isinstance(value, list | tuple) and len(value) == len(tests)
        return is_row and all(test(item) for test, item in zip(tests, value, strict=True))

    return fits


PLACE = {  # The keys of a place in an order, as `replay.save` gives it.
    "batches": _count,
    "samples": _count,
    "pulled": _count,
    "checks": _row(_or_none(_whole), _or_none(_whole)),
    "snapshot": _or_none(_mapping),
    "at_iter": _mapping,
    "at_pull": _mapping,
    "idle": _or_none(_count),
    "deals": [_row(_positive, _count, _count)],
    "moves_on": _flag,
}
_CURSOR = {
    "batches": _count,
    "check": _or_none(_count),
    "saved": _or_none(_mapping),
    "saved_at": _count,
    "generators": _or_none(_mapping),
    "ended": _flag,
    "epoch": _or_none(_whole),
    "places": _or_none(_mapping),
    "is_old": _flag,
}
_EPOCH = {  # What a state has in common with its record of an earlier epoch.
    "loader": _mapping,
    "rank": _count,
    "world": _positive,
    "in_order": _flag,
    "epoch": _count,
    "sampler_epoch": _or_none(_whole),
    "delivered": _count,
    "turn": _count,
    "streams": [_CURSOR],
    "peers": _or_none(_mapping),
}
_EARLIER = _EPOCH | {"finished": _flag, "earlier": _or_none(_mapping), "kept": _count}
_LOADER = _EPOCH | {
    "persistent": _flag,
    "generators": _mapping,
    "seeds": _mapping,
    "globals": _mapping,
    "midway": _flag,
    "base_seed": _or_none(_count),
    "round": _count,
    "out_of_turn": [_count],
    "is_old": _flag,
}


def refuse(path: str, value: Any, why: str = "") -> NoReturn:
    raise StokerError(f"the state is damaged: its {path} is {value!r:.50}{why and ', but '}{why}")


def _apply(rule: Rule, value: Any, path: str) -> None:
    if isinstance(rule, dict):
        _apply(_mapping, value, path)
        for name, inner in rule.items():
            inside = f"{path}[{name!r}]" if path else repr(name)
            if name not in value:
                raise StokerError(f"the state is damaged: it has no {inside}")
            _apply(inner, value[name], inside)
    elif isinstance(rule, list):
        _apply(lambda items: isinstance(items, list | tuple), value, path)
        for number, item in enumerate(value):
            _apply(rule[0], item, f"{path}[{number}]")
    elif not rule(value):
        refuse(path, value)


def check_loader(state: dict[str, Any], own: generators.Generators) -> None:
    """`own` are the generators of the loader and its sampler."""
    _apply(_LOADER, state, "")
    known = {**generators.GLOBALS, **own}
    if state["rank"] >= state["world"]:
        refuse("'rank'", state["rank"], f"its 'world' is {state['world']}")
    if unknown := state["globals"].keys() - generators.GLOBALS.keys():
        refuse("'globals'", unknown)
    for name in ("generators", "globals"):
        _check_generators(state[name], known, repr(name))
    if state["midway"]:
        _apply(_count, state["base_seed"], "'base_seed'")
    elif state["delivered"]:
        refuse("'delivered'", state["delivered"], "it is not 'midway'")
    _check_streams(state)
    if state["peers"] is not None:
        rule = {"steps": _count, "drop_last": _flag, "records": _mapping}
        _apply(rule | {"origin": _or_none(_mapping)}, state["peers"], "'peers'")
    if state["earlier"] is not None:
        _apply(_EARLIER, state["earlier"], "'earlier'")
    order = state["order"]
    if state["midway"] and not state["streams"]:
        _check_place(order, known, "'order'")
        _check_delivery(state, order)
    elif order is not None:
        _apply({"snapshot": _or_none(_mapping), "cut": _or_none(_mapping)}, order, "'order'")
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
            _apply(_mapping, drawn, inside)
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
        _apply({"batches": _count}, place["snapshot"], f"{path}['snapshot']")
        if (taken := place["snapshot"]["batches"]) > place["pulled"]:
            refuse(f"{path}['snapshot']['batches']", taken, "fewer were 'pulled'")


def _check_delivery(state: dict[str, Any], order: dict[str, Any]) -> None:
    early = state["out_of_turn"]
    if len(set(early)) < len(early) or not all(
        order["batches"] < n < order["pulled"] for n in early
    ):
        refuse("'out_of_turn'", early)
    if state["delivered"] != order["batches"] + len(early):
        refuse("'delivered'", state["delivered"], f"its 'order'['batches'] is {order['batches']}")


def check_counts(order: Mapping[str, Any], batch_size: int, length: int) -> None:
    """For torch's own batching, of an epoch of `length` batches."""
    batches, samples = order["batches"], order["samples"]
    if not max(-1, (batches - 1) * batch_size) < samples <= batches * batch_size:
        refuse("'order'['samples']", samples, f"it has {batches} batches of {batch_size}")
    if order["pulled"] > length + 1:
        refuse("'order'['pulled']", order["pulled"], f"an epoch has {length} batches")


def check_zip(state: Mapping[str, Any]) -> None:
    _apply({"names": [lambda name: isinstance(name, str)], "loaders": [_mapping]}, dict(state), "")
    if (progress := state["progress"]) is not None:
        count = len(state["loaders"])
        rule = {"restarts": _row(*[_count] * count), "seeds": _row(*[_seed] * count)}
        _apply(rule | {"steps": _count}, progress, "'progress'")
