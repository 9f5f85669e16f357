"""Saving the place in an epoch's order, and getting back to it without loading a sample."""

import contextlib
import copy
import itertools
from collections import deque
from typing import Any

from stoker._rng import generators
from stoker._rng.seeds import key_number
from stoker._sampling import rank_shares, samplers
from stoker._sampling.sampler_iterator import IndexBatch, SamplerIterator, Snapshot
from stoker._util.errors import StokerError

Saved = dict[str, Any]


def save(order: SamplerIterator, last: IndexBatch | None) -> Saved:
    """The place once `last` and every batch before it are delivered."""
    if order.at_pull is None and order.snapshot() and not order.waits_for_set_epoch():
        order.peek()  # Until it begins, a sampler's own state may be left over from the last epoch.
    at_pull, idle = order.at_pull, None
    if at_pull is None:  # Nothing is drawn yet: it would be drawn from here.
        sharded = samplers.sharder(order.index_sampler) is not None
        fixed = not samplers.shuffles(order.index_sampler) or (order.predictable and sharded)
        now = generators.capture(order.watched)
        at_pull, idle = {} if fixed else order.forecast or now, generators.checksum(now)
    return {
        "batches": last.number + 1 if last else 0,
        "samples": last.position + last.rows if last else 0,
        "pulled": order.pulled + order.exhausted,
        "checks": [order.first_check, last and key_number(last.indices)],
        "snapshot": last.snapshot if last else order.first_snapshot or order.snapshot(),
        "at_iter": order.at_iter,
        "at_pull": at_pull,
        "idle": idle,
        "deals": order.deals,
        "moves_on": order.moves_on,
    }


def save_end(order: SamplerIterator) -> Saved:
    """What a sampler with a state of its own carries into its next epoch."""
    if order.exhausted or not order.snapshots:
        snapshot = order.snapshot()
        return {"snapshot": snapshot if snapshot and "sampler" in snapshot else None, "cut": None}
    # Given a state from the middle, it would go on from there. So it is left in the middle again.
    cut = save(order, None) | {"snapshot": order.snapshots[0], "batches": order.pulled}
    cut["checks"] = [None, None]
    return {"snapshot": cut["snapshot"], "cut": cut}


def follow(order: SamplerIterator, ended: Saved) -> None:
    """Make `order` the epoch after one that ended in an earlier run."""
    order.follows_restored = True
    if ended["cut"] is None:
        _load(order.sampler, "sampler", ended["snapshot"])
        return
    scratch = SamplerIterator(order.index_sampler, False, None, 0)
    with generators.preserved(order.watched):
        _replay(scratch, ended["cut"], same_rank=False)


def forecast(orders: list[SamplerIterator]) -> None:
    """Note what each order will draw from, if they make their first draws one after another."""
    idle = [order for order in orders if order.at_pull is None and order.predictable]
    with contextlib.ExitStack() as stack:
        for order in idle:
            stack.enter_context(order.continuation.in_force())
            order.forecast = generators.capture(order.watched)
            stack.enter_context(generators.preserved(order.watched))
            next(rank_shares.whole(order.sampler), None)


def resume(
    order: SamplerIterator, saved: Saved, old_world: int | None, same_rank: bool
) -> IndexBatch | None:
    """Move to where `save` was called, and return the last batch delivered before it.

    With an `old_world`, what that many ranks had left is dealt out anew.
    """
    order.moves_on = saved["moves_on"]
    order.deals = [list(one) for one in saved["deals"]]
    if old_world is not None and saved["batches"]:
        order.deals.append([old_world, saved["batches"], saved["samples"]])
    if old_world is not None:
        saved = saved | {"batches": 0, "samples": 0, "pulled": 0, "checks": [None, None]}
    if saved["idle"] == generators.checksum(generators.capture(order.watched)):
        # The user has restored the generators, so the first draw can come when it is due.
        follow(order, {"snapshot": saved["snapshot"], "cut": None})
        with generators.preserved(order.watched):
            generators.restore(order.watched, saved["at_iter"])
            order.open()
        return None
    # A draw that was still to come moves the sampler's own generators, and so does its own state.
    moving = order.own_generators if saved["idle"] is not None or saved["snapshot"] else {}
    with generators.preserved({n: g for n, g in order.watched.items() if n not in moving}):
        return _replay(order, saved, same_rank)


def _replay(order: SamplerIterator, saved: Saved, same_rank: bool) -> IndexBatch | None:
    snapshot, batches = saved["snapshot"], saved["batches"]
    jumps = batches > 0 and order.can_jump()
    order.epoch = order.owner_epoch() or order.epoch
    _start(order, saved, batches - 1 if jumps else 0)
    order.pulled = batches - 1 if jumps else snapshot["batches"] if snapshot and batches else 0
    last = None
    if batches > order.pulled:
        last = _skip_to(order, saved, same_rank)
    elif batches:
        order.position = saved["samples"]
        last = IndexBatch(batches - 1, order.position, 0, None, None, snapshot)
    elif snapshot:
        first, expected = order.peek(), saved["checks"][0]
        if first is None or (same_rank and expected not in (None, order.first_check)):
            # That state was left over from the last epoch, which a second `iter()` forgets.
            order.waiting.clear()
            order.pulled = order.position = 0
            _start(order, saved | {"snapshot": None}, 0)
    if batches:
        order.first_check = saved["checks"][0] if same_rank else None
    # A sampler that begins lazily must do so now, while the generators are as they were.
    begun = order.pulled + (last is None or last.indices is None) * bool(saved["at_pull"])
    while order.pulled < max(saved["pulled"], begun if batches else 1) and not order.exhausted:
        if (index_batch := order.next_index_batch()) is not None:
            order.waiting.append(index_batch)
    return last


def _start(order: SamplerIterator, saved: Saved, skip: int) -> None:
    order.at_iter, order.at_pull = saved["at_iter"], saved["at_pull"]
    generators.restore(order.watched, saved["at_pull"] | saved["at_iter"])
    _load(order.sampler, "sampler", saved["snapshot"])
    order.start(skip)
    if order.at_iter:
        generators.restore(order.watched, saved["at_pull"])
    _load(order.iterator, "iterator", saved["snapshot"])


def _load(owner: Any, name: str, snapshot: Snapshot | None) -> None:
    if snapshot and name in snapshot:
        if not samplers.is_stateful(owner):
            raise StokerError(f"the state is from a {name} with a state_dict, and this has none")
        owner.load_state_dict(copy.deepcopy(snapshot[name]))


def _skip_to(order: SamplerIterator, saved: Saved, same_rank: bool) -> IndexBatch:
    batches, checks = saved["batches"], saved["checks"]
    true = True
    if not order.pulled and batches > 1:
        true = order.next_index_batch() is not None and checks[0] in (None, order.first_check)
    last = None
    if not order.exhausted:
        items = (batches - 1 - order.pulled) * (order.batch_size or 1)
        next(itertools.islice(order.iterator, items, items), None)
        order.pulled = batches - 1
        last = order.next_index_batch()
    if last is None or (same_rank and not (true and key_number(last.indices) == checks[1])):
        raise StokerError(
            f"cannot resume: replaying the {type(order.sampler).__name__} does not give the order "
            "that was saved. Its seed or data differ, or it has state of its own: then give it "
            "state_dict() and load_state_dict()."
        )
    order.position = saved["samples"]
    return last._replace(position=order.position - last.rows)


def withdraw(order: SamplerIterator, numbers: list[int]) -> dict[int, IndexBatch]:
    """Take out the batches that had been delivered out of turn."""
    gone = {one.number: one for one in order.waiting if one.number in numbers}
    order.waiting = deque(one for one in order.waiting if one.number not in gone)
    return gone
