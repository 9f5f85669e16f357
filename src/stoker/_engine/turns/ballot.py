"""A meeting of all ranks at the start of a pass, to which some may never come."""

import time
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from stoker._checkpoint.rank_store import RankStore
from stoker._engine.turns.mailbox import RankMailbox

PATIENCE = 3.0  # Seconds for which a rank waits, while no other shows a sign of coming.
_LONGEST_NAP = 0.02


class _Status(NamedTuple):
    """What one rank has posted."""

    ballot: int = -1  # The one that it waits in.
    offer: Any = None
    passes: tuple[int, int] = (0, 0)  # Since its last collective: whole ones, then others.
    requests: int = 0  # Of the pass that it is in.
    steps_in: int | None = None  # That pass's epoch, if the loop runs collectives.


class Ballots:
    """Either all ranks learn of a meeting, or none does: the first to close a ballot decides it."""

    def __init__(self, mailbox: RankMailbox) -> None:
        self._mailbox, self._ballot = mailbox, 0
        self._status: _Status | None = None
        self._waited_in_vain: Any = None
        self.validated_at: int | None = None  # The count of collectives at the last validation.

    def _post(self, status: _Status) -> None:
        if status != self._status:
            self._status = status
            self._mailbox.post(f"status/{self._mailbox.rank}", status)

    def show(self, requests: int = 0, steps_in: int | None = None) -> None:
        """Tell those who wait what this rank is busy with."""
        self._post(_Status(requests=requests, steps_in=steps_in))

    def has_company(self) -> bool:
        """Whether the next rank has ever begun a pass. It is given a moment to."""
        deadline, mailbox = time.monotonic() + PATIENCE, self._mailbox
        while not (found := mailbox.read(f"status/{(mailbox.rank + 1) % mailbox.world}")):
            if time.monotonic() > deadline:
                break
            time.sleep(_LONGEST_NAP)
        return bool(found)

    def meet(self, offer: Any, epoch: int, passes: tuple[int, int], clock: Any) -> list[Any]:
        """Every rank's offer, or none if they are not all at the start of the same pass."""
        mailbox, since, before = self._mailbox, time.monotonic(), None
        try:
            while True:
                topic = f"ballot/{self._ballot}"
                if mailbox.is_settled(topic):
                    self._ballot += 1
                    if offers := mailbox.settle(topic, []):
                        return offers
                    continue
                self._post(_Status(self._ballot, offer, passes))
                everyone = mailbox.read_all("status") or []
                here = [one for one in everyone if one.ballot == self._ballot]
                busy = [one.requests for one in everyone]
                if busy != before and passes[0]:  # The others are still in the pass before.
                    since, before = time.monotonic(), busy
                waited = time.monotonic() - since
                if sum(one.passes == passes for one in here) == mailbox.world:
                    mailbox.settle(topic, [one.offer for one in here])
                elif (
                    any(one.passes > passes for one in here)
                    or any(one.steps_in == epoch for one in everyone)
                    or waited > PATIENCE
                    or (self._waited_in_vain == (clock, busy) and len(here) < 2)
                ):
                    if waited > PATIENCE:  # A rank that reads on alone waits only once.
                        self._waited_in_vain = clock, busy
                    self._ballot += 1
                    return mailbox.settle(topic, [])
                else:
                    time.sleep(min(_LONGEST_NAP, 0.0001 + waited / 8))
        finally:
            self.show()


_ballots: "weakref.WeakKeyDictionary[RankStore, dict[Hashable, Ballots]]"
_ballots = weakref.WeakKeyDictionary()


def ballots_of(store: RankStore, facts: Hashable) -> Ballots:
    """Loaders with the same `facts` share them, since ranks meet at one loader at a time."""
    known = _ballots.setdefault(store, {})
    return known.setdefault(facts, Ballots(RankMailbox(store, ("ballots", facts))))
