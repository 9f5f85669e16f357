"""Saving and loading the state of a `Zip`, which holds a state for each of its loaders."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker._checkpoint import identity, replay, state_checks, state_format
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.position import Position
from stoker._checkpoint.state_format import State
from stoker._sampling import samplers
from stoker._util.errors import StokerError

_FORMAT = "stoker.Zip"


@dataclass
class ZipPosition:
    """How far the loop has got in one epoch of a Zip. The lists have an entry per loader."""

    restarts: list[int]
    seeds: list[int]  # Of its first pass, from which its restarts are seeded.
    steps: int = 0
    over: bool = False
    # While a step is being taken: where each loader that it has reached stood, and its restarts.
    before: dict[int, tuple[Position, int]] = field(default_factory=dict)

    @classmethod
    def fresh(cls, loaders: int) -> "ZipPosition":
        return cls([0] * loaders, [0] * loaders)

    def is_complete(self, positions: list[Position | None], cycles: bool) -> bool:
        """Whether the epoch is known to have no further step."""
        ended = [position is not None and position.is_over() for position in positions]
        if not cycles:
            return any(ended)
        return all(end or restarts for end, restarts in zip(ended, self.restarts, strict=True))


def header(mode: str) -> State:
    return {"format": _FORMAT, "version": state_format.VERSION, "mode": mode}


def save(
    members: Mapping[Any, Checkpointer], mode: str, progress: ZipPosition | None, end_epoch: bool
) -> State:
    positions = [member.resume.position for member in members.values()]
    progress = progress or ZipPosition([], [], over=True)
    over, restarts = end_epoch or progress.over, progress.restarts[:]
    if not (over or progress.before):
        over = progress.is_complete(positions, mode == "cycle")
    # After a timeout or an interrupt, some loaders are one batch ahead of the loop.
    for number, (position, count) in () if over else progress.before.items():
        positions[number], restarts[number] = position, count
    if not (over or progress.steps):
        replay.forecast([one.order for one in positions if one and one.order])
    places = zip(members.values(), positions, strict=True)
    counts = {"restarts": restarts, "seeds": progress.seeds[:], "steps": progress.steps}
    state = header(mode) | {
        "names": list(map(str, members)),
        "world": samplers.rank_and_world()[1],
        "loaders": tuple(member.save_at(position, over) for member, position in places),
        "progress": None if over else state_format.as_pairs(counts),
    }
    may_grow = all(identity.may_deal_again(member.index_sampler) for member in members.values())
    return state_format.with_own_copy(state, may_grow)


def read(
    members: Mapping[Any, Checkpointer], mode: str, stored: Mapping[str, Any]
) -> tuple[ZipPosition | None, list[State | None]]:
    """The Zip's position, if it is inside an epoch, and a checked state for each loader."""
    stored, names = state_format.own_copy(stored), list(map(str, members))
    own = state_format.read(stored, _FORMAT, ("names", "mode", "progress", "loaders"))
    counts = own["progress"] = state_format.from_pairs(own["progress"])
    state_checks.check_zip(own)
    if (own["names"], own["mode"], len(own["loaders"])) != (names, mode, len(names)):
        raise StokerError(
            f"the state is from another Zip: it has loaders {own['names']} and mode "
            f"{own['mode']!r}, and this one has {names} and {mode!r}"
        )
    states = []
    for (name, member), state in zip(members.items(), stored["loaders"], strict=True):
        try:
            states.append(member.read(state))
        except StokerError as error:
            raise StokerError(f"loader {name!r}: {error}") from None
    return counts and ZipPosition(counts["restarts"], counts["seeds"], counts["steps"]), states
