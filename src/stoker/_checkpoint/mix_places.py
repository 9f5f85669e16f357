"""Carrying the places of a Mix's streams from one epoch into the next.

The training process does it, since workers seldom outlive an epoch. It keeps the `earlier` epoch
as a record like that of a state in mid-epoch, from which any rank's start can be worked out.
"""

from typing import Any

from stoker._checkpoint.state_format import State
from stoker._sampling.stream_mix import StreamMix

_MOST_EPOCHS_KEPT = 8


def carries(dataset: Any) -> bool:
    return isinstance(dataset, StreamMix)


def ended_epoch(own: State, peers: State | None, earlier: State | None) -> State | None:
    """The record of an epoch, from this rank's part of it. None if it leaves no places.

    Where another rank has posted nothing, its place follows from the epochs before. Only a few
    of those are kept.
    """
    if any(cursor["is_old"] for cursor in own["streams"]):
        return None
    if peers is None or len(peers["records"]) == own["world"] - 1:
        return own | {"peers": peers, "earlier": None, "kept": 0}
    before = peers["origin"]["earlier"] if peers["origin"] else earlier
    kept = before["kept"] + 1 if before else 1
    if kept > _MOST_EPOCHS_KEPT:
        return own | {"peers": None, "earlier": None, "kept": kept}
    return own | {"peers": peers, "earlier": None if peers["origin"] else earlier, "kept": kept}
