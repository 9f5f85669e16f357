"""Resuming one of stoker's own streams with another number of workers or ranks.

Every copy's place is worked out, and what they have left is dealt to the new copies. Another rank's
place comes from the record that it posted. If that is older than the state, or missing, the rank's
batches since are read again to find it: all ranks are taken to have made the same number of steps.
"""

from typing import Any

import torch.distributed as dist

from stoker._checkpoint.cursor import Cursor
from stoker._checkpoint.rank_records import RankRecords
from stoker._checkpoint.state_format import State, as_pairs
from stoker._sampling.reader import Reader
from stoker._sampling.stream import SplitStream
from stoker._util.errors import StokerError

Copy = dict[str, Any] | None  # The state of a copy's iterator. None once it has ended.


def can_deal(dataset: Any) -> bool:
    return isinstance(dataset, SplitStream) and dataset._stoker_can_deal_again()


def layout_of(state: State) -> Reader:
    size = state["loader"]["batch size"] or 1
    return Reader(state["rank"], state["world"], 0, len(state["streams"]), state["epoch"], size)


def cursors_for(dataset: Any, state: State, new: Reader) -> tuple[list[Cursor], int, bool]:
    """The cursors and the turn of the rank `new`, and whether no rank has anything left."""
    old = layout_of(state)
    if new.world == old.world:
        copies, turn = _copies_of(dataset, state, new.rank)
        if (new.workers, new.batch_size) == (len(copies), old.batch_size):
            return list(map(_cursor, copies)), turn, _are_spent(copies)
        new = new._replace(rank=0, world=1)
    else:
        copies = [one for rank in range(old.world) for one in _copies_of(dataset, state, rank)[0]]
    left = [one for one in copies if one is not None]
    readers = (new._replace(worker=worker) for worker in range(new.workers))
    dealt = [dataset._stoker_deal_again(left, reader) if left else None for reader in readers]
    return list(map(_cursor, dealt)), 0, _are_spent(copies)


def _cursor(copy: Copy) -> Cursor:
    return Cursor(ended=True) if copy is None else Cursor(saved={"iterator": copy})


def _are_spent(copies: list[Copy]) -> bool:
    return all(copy is None or copy["is_spent"] for copy in copies)


def record_of(state: State) -> dict[str, Any]:
    return {name: state[name] for name in ("delivered", "turn", "streams")}


def posted_records(posted: RankRecords, rank: int, world: int, steps: int) -> dict[str, Any]:
    """The other ranks' latest records up to `steps`. Several processes may act as one rank."""
    records: dict[str, Any] = {}
    for process in range(dist.get_world_size() if dist.is_initialized() else 0):
        if len(records) < world - 1 and process != dist.get_rank():
            record = next((r for r in posted.read(process, steps) if r["delivered"] <= steps), None)
            if record and record["ranks"][0] != rank and record["ranks"][1] == world:
                records[str(record["ranks"][0])] = record_of(record)
    return records


def with_peers(stored: State, states: list[State | None]) -> State:
    """A stored state with the records of all ranks' `states`, which a framework has kept."""
    if not stored.get("midway") or not stored.get("streams"):
        return stored
    peers = dict(stored.get("peers") or {"drop_last": False, "origin": None})
    known = [one for one in states if one and one["midway"]]
    peers["records"] = {str(one["rank"]): record_of(one) for one in known}
    peers["steps"] = stored["delivered"]
    return stored | {"peers": as_pairs(peers), "ranks": {}}


def _start_of(dataset: Any, state: State, rank: int) -> dict[str, Any]:
    """A rank's record as of the moment that the state's own run began in this epoch."""
    layout, origin = layout_of(state)._replace(rank=rank), state["peers"]["origin"]
    if origin is None:
        return {"delivered": 0, "turn": 0, "streams": [Cursor()._asdict()] * layout.workers}
    cursors, turn, _ = cursors_for(dataset, origin, layout)
    steps = origin["peers"]["steps"] if origin["peers"] else origin["delivered"]
    delivered = steps if origin["world"] == layout.world else 0
    return {"delivered": delivered, "turn": turn, "streams": [one._asdict() for one in cursors]}


def _copies_of(dataset: Any, state: State, rank: int) -> tuple[list[Copy], int]:
    peers, behind = state["peers"], 0
    if rank == state["rank"]:
        record = record_of(state)
    elif peers is None or not state["in_order"]:
        raise StokerError(
            f"the state does not say where rank {rank} stood; resume with {state['world']} ranks, "
            "each from its own state"
        )
    else:
        record = peers["records"].get(str(rank)) or _start_of(dataset, state, rank)
        behind = peers["steps"] - record["delivered"]
    layout = layout_of(state)._replace(rank=rank, workers=len(record["streams"]))
    iterators: list[Any] = []
    for worker, cursor in enumerate(map(Cursor.of, record["streams"])):
        iterator = None if cursor.ended else dataset._stoker_open(layout._replace(worker=worker))
        if iterator is not None:
            if cursor.saved:
                iterator.load_state_dict(cursor.saved["iterator"])
            for _ in range(cursor.batches - cursor.saved_at):
                _pass_batch(dataset, iterator, layout.batch_size)
        iterators.append(iterator)
    turn = record["turn"]
    while behind > 0 and any(iterator is not None for iterator in iterators):
        if (iterator := iterators[turn]) is not None:
            count, size = _pass_batch(dataset, iterator, layout.batch_size)
            iterators[turn] = iterator if count == size else None
            behind -= count == size or (count > 0 and not peers["drop_last"])
        turn = (turn + 1) % len(iterators)
    return [None if one is None else one.state_dict() for one in iterators], turn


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
