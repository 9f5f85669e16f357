"""Resuming one of stoker's own streams with another number of workers or ranks.

Every copy's place is worked out, and what they have left is dealt to the new copies. Another rank's
place comes from the record that it posted. If that is older than the state, or missing, the rank's
batches since are read again to find it: all ranks are taken to have made the same number of steps.

A Mix's streams go from one epoch into the next in the same way, since workers seldom outlive an
epoch. The training process keeps the `earlier` one as a record like that of a state in mid-epoch.
"""

import copy
import math
from typing import Any

import torch.distributed as dist

from stoker._checkpoint.cursor import Cursor
from stoker._checkpoint.rank_records import RankRecords
from stoker._checkpoint.state_format import State, as_pairs
from stoker._sampling.mix_reader import carried
from stoker._sampling.reader import Reader
from stoker._sampling.stream import SplitStream
from stoker._sampling.stream_mix import StreamMix
from stoker._util.errors import StokerError

Copy = dict[str, Any] | None  # The state of a copy's iterator. None if it has nothing left.
_MOST_EPOCHS_KEPT = 8


def can_deal(dataset: Any) -> bool:
    return isinstance(dataset, SplitStream) and dataset._stoker_can_deal_again()


def layout_of(state: State) -> Reader:
    size = state["loader"]["batch size"] or 1
    copies, is_old = len(state["streams"]), any(one["is_old"] for one in state["streams"])
    return Reader(state["rank"], state["world"], 0, copies, state["epoch"], size, is_old)


def cursors_for(dataset: Any, state: State, new: Reader) -> tuple[list[Cursor], int, bool]:
    """The cursors and the turn of the rank `new`, and whether no rank has anything left."""
    old = layout_of(state)
    new = new._replace(is_old=old.is_old)
    ranks = [new.rank] if new.world == old.world else range(old.world)
    by_rank, turns = zip(*(_copies_of(dataset, state, rank) for rank in ranks), strict=True)
    left = [one for copies in by_rank for one in copies if one is not None]
    is_spent = all(one["is_spent"] for one in left)
    if new.world == old.world:
        if (new.workers, new.batch_size) == (len(by_rank[0]), old.batch_size):
            return [_cursor(one, old) for one in by_rank[0]], turns[0], is_spent
        new = new._replace(rank=0, world=1)
    readers = (new._replace(worker=worker) for worker in range(new.workers))
    dealt = [dataset._stoker_deal_again(left, reader) if left else None for reader in readers]
    return [_cursor(one, old) for one in dealt], 0, is_spent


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


def carried_into(dataset: Any, earlier: State | None, new: Reader) -> list[Cursor]:
    """The cursors with which the rank `new` starts the epoch of a Mix after `earlier`."""
    if earlier is None:
        return [Cursor()] * new.workers
    old = layout_of(earlier)
    if old[:4] == new[:4]:
        cursors = list(map(Cursor.of, earlier["streams"]))
    elif can_deal(dataset):
        cursors = cursors_for(dataset, earlier, new._replace(batch_size=old.batch_size))[0]
    elif new.rank != old.rank and new.world == old.world:
        raise StokerError(
            f"the state is specific to rank {old.rank}, because it holds that rank's place in a "
            f"source that is no Stream, and this is rank {new.rank}; save and load a state on "
            "every rank"
        )
    else:  # Only the stream itself could tell what its places mean for other readers.
        return [Cursor()] * new.workers
    started = []
    for worker, cursor in enumerate(cursors):
        reader = new._replace(worker=worker)
        saved = cursor.places or cursor.saved
        state = saved["iterator"] if saved else _open(dataset, earlier, reader).state_dict()
        started.append(_cursor(carried(dataset, state, reader), new))
    return started


def _cursor(copy: Copy, layout: Reader) -> Cursor:
    saved = None if copy is None else {"iterator": copy}
    return Cursor(saved=saved, ended=copy is None, is_old=layout.is_old)


def _open(dataset: Any, state: State, reader: Reader) -> Any:
    """An iterator as it was at the start of the state's epoch, whatever `set_epoch` did since."""
    then = copy.copy(dataset)
    then._epoch_is_set = dataset._epoch_is_set or bool(state["sampler_epoch"])
    then.epoch = state["sampler_epoch"] or 0
    return then._stoker_open(reader._replace(epoch=state["epoch"]))


def record_of(state: State) -> dict[str, Any]:
    return {name: state[name] for name in ("delivered", "turn", "streams")}


def posted_records(
    posted: RankRecords, rank: int, world: int, steps: int, most: float
) -> dict[str, Any]:
    """The other ranks' records from about `steps`, and no later than `most`.

    Several processes may act as one rank.
    """
    records: dict[str, Any] = {}
    for process in range(dist.get_world_size() if dist.is_initialized() else 0):
        if len(records) < world - 1 and process != dist.get_rank():
            record = next((r for r in posted.read(process, steps) if r["delivered"] <= most), None)
            if record and record["ranks"][0] != rank and record["ranks"][1] == world:
                records[str(record["ranks"][0])] = record_of(record)
    return records


def with_peers(stored: State, states: list[State | None]) -> State:
    """A stored state with the records of all ranks' `states`, which a framework has kept."""
    if not stored.get("midway") and (earlier := _earlier_in(stored)):
        records = {str(one["rank"]): record_of(one) for one in map(_earlier_in, states) if one}
        if len(records) == earlier["world"]:
            del records[str(earlier["rank"])]
            told = {"steps": earlier["delivered"], "drop_last": False, "origin": None}
            earlier = earlier | {"peers": told | {"records": records}, "earlier": None, "kept": 0}
        return stored | {"peers": as_pairs({"earlier": earlier}), "ranks": {}}
    if not stored.get("midway") or not stored.get("streams"):
        return stored
    peers = {"drop_last": False, "origin": None} | dict(stored.get("peers") or ())
    known = [one for one in states if one and one["midway"]]
    peers["records"] = {str(one["rank"]): record_of(one) for one in known}
    peers["steps"] = stored["delivered"]
    return stored | {"peers": as_pairs(peers), "ranks": {}}


def _earlier_in(stored: State | None) -> Any:
    return dict(stored.get("peers") or ()).get("earlier") if stored else None


def _start_of(dataset: Any, state: State, rank: int) -> dict[str, Any]:
    """A rank's record as of the moment that the state's own run began in this epoch."""
    layout, origin = layout_of(state)._replace(rank=rank), state["peers"]["origin"]
    if origin is None:
        cursors = carried_into(dataset, state["earlier"], layout)
        streams = [one._replace(is_old=layout.is_old).stored() for one in cursors]
        return {"delivered": 0, "turn": 0, "streams": streams}
    cursors, turn, _ = cursors_for(dataset, origin, layout)
    steps = origin["peers"]["steps"] if origin["peers"] else origin["delivered"]
    delivered = steps if origin["world"] == layout.world else 0
    return {"delivered": delivered, "turn": turn, "streams": [one.stored() for one in cursors]}


def _copies_of(dataset: Any, state: State, rank: int) -> tuple[list[Copy], int]:
    peers, behind = state["peers"], 0.0
    if rank == state["rank"]:
        record = record_of(state)
    elif peers is None or not (state["in_order"] or state.get("finished")):
        raise StokerError(
            f"the state does not say where rank {rank} stood; resume with {state['world']} ranks, "
            "each from its own state"
        )
    else:
        record = peers["records"].get(str(rank)) or _start_of(dataset, state, rank)
        behind = math.inf if state.get("finished") else peers["steps"] - record["delivered"]
    layout = layout_of(state)._replace(rank=rank, workers=len(record["streams"]))
    cursors = list(map(Cursor.of, record["streams"]))
    iterators, ended = [], [cursor.ended for cursor in cursors]
    for worker, cursor in enumerate(cursors):
        iterators.append(iterator := _open(dataset, state, layout._replace(worker=worker)))
        if cursor.saved and "iterator" in cursor.saved:
            iterator.load_state_dict(cursor.saved["iterator"])
        for _ in range(0 if cursor.ended else cursor.batches - cursor.saved_at):
            _pass_batch(dataset, iterator, layout.batch_size)
    turn = record["turn"]
    while behind > 0 and not all(ended):
        if not ended[turn]:
            count, size = _pass_batch(dataset, iterators[turn], layout.batch_size)
            ended[turn] = count < size
            behind -= count == size or (count > 0 and not peers["drop_last"])
        turn = (turn + 1) % len(iterators)
    # A Mix's copy that has ended still has places, for the next epoch.
    keeps = isinstance(dataset, StreamMix) and not layout.is_old
    pairs = zip(iterators, ended, strict=True)
    return [one.state_dict() if keeps or not is_over else None for one, is_over in pairs], turn


def _pass_batch(dataset: Any, iterator: Any, size: int) -> tuple[int, int]:
    """Read a batch and drop it. The result is its samples, and how many were wanted."""
    size, count = iterator.batch_size() if getattr(dataset, "_batch_sizes", None) else size, 0
    while count < size:
        try:
            next(iterator)
            count += 1
        except StopIteration:
            break
        except StokerError:
            raise
        except Exception:  # That rank has skipped it, or it would have got no further.
            continue
    return count, size
