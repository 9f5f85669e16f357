"""How a pass finds the same pass on the other ranks."""

import os
from weakref import WeakKeyDictionary

import torch

from stoker._checkpoint.rank_store import has_other_ranks, rank_store
from stoker._engine.epoch import Epoch
from stoker._engine.ranks.even import EvenRanks
from stoker._engine.ranks.guards import RankGuards
from stoker._engine.ranks.supplies import Supplies, SuppliesByCollective
from stoker._engine.turns.mailbox import RankMailbox, mailbox_of
from stoker._engine.turns.turn import Turn

# By mailbox: the latest pass's number, and its turn after any open ones that have the same number.
_earlier: "WeakKeyDictionary[RankMailbox, tuple[int, list[Turn]]]" = WeakKeyDictionary()


def meet_ranks(epoch: Epoch) -> tuple[EvenRanks | None, RankGuards | None]:
    settings, spec, trains = epoch.settings, epoch.spec, torch.is_grad_enabled()
    if settings.made_at is None or not has_other_ranks():
        return None, None
    is_evened = bool(settings.options.even_ranks) and (trains or not settings.evens_only_training)
    if (store := rank_store()) is None:
        return EvenRanks(epoch, SuppliesByCollective(epoch)) if is_evened else None, None
    kind = type(spec.dataset).__name__
    # All ranks make their evened passes in one order. Other passes may be one rank's alone, so
    # those need more to tell them apart. A mistake there can only cost a warning, or some time.
    facts: tuple[object, ...] = kind, settings.options.even_ranks
    if not is_evened:
        file, line = settings.made_at
        facts = kind, os.path.basename(file), line, spec.batch_size, trains
    mailbox = mailbox_of(store, epoch.loader_state, facts)
    number = _number(mailbox, epoch)
    even = EvenRanks(epoch, Supplies(epoch, mailbox, number)) if is_evened else None
    return even, RankGuards(epoch, mailbox, number, is_evened)


def _number(mailbox: RankMailbox, epoch: Epoch) -> int:
    """The pass's number on all ranks. A look, which may be one rank's alone, uses none up."""
    number, turns = _earlier.get(mailbox, (0, []))
    if turns:
        # A stream's length may differ by epoch, and a resumed pass is shorter.
        is_as_long = epoch.order is not None or turns[-1].epoch == epoch.turn.epoch
        if not (all(map(Turn.was_a_look, turns)) and is_as_long and epoch.turn.is_fresh):
            number, turns = number + 1, []
    _earlier[mailbox] = number, [*filter(Turn.is_open, turns), epoch.turn]
    return number
