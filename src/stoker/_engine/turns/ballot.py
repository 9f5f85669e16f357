"""A meeting of all ranks at the start of a pass, to which some may never come."""

import itertools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from stoker._checkpoint.rank_store import RankStore
from stoker._engine.turns.mailbox import RankMailbox

PATIENCE = 3.0  # Seconds for which a rank waits, while no other shows a sign of coming.
_LONGEST_NAP = 0.02
_COUNTS_SHOWN = 32


class _Status(NamedTuple):
    """What one rank has posted."""

    ballot: int = -1  # The one that it waits in.
    offer: Any = None
    passes: tuple[int, int] = (0, 0)  # Since its last collective: whole ones, then others.
    requests: int = 0  # Of the pass that it is in.
    steps_in: int | None = None  # That pass's epoch, if the loop runs collectives.
    after: Any = None  # Where it is not waiting: the pass after which it has left the offer.


class Ballots:
    """Either all ranks learn of a meeting, or none does: the first to close a ballot decides it."""

    joint_passes = 0  # Of this process, over any loader.

    def __init__(self, mailbox: RankMailbox) -> None:
        self._mailbox, self._ballot = mailbox, 0
        self._status: _Status | None = None
        self._waited_in_vain: Any = None
        self.validated_at: int | None = None  # The count of collectives at the last validation.
        self._read_at: int | None = None  # `joint_passes` at the last whole pass without steps.
        # For each n, how many loaders have begun an nth pass with collectives, and on all ranks.
        self._begun: dict[int, int] = {}
        self.confirmed: Counter[int] = Counter()

    def _post(self, status: _Status) -> None:
        if status != self._status:
            self._status = status
            self._mailbox.post(f"status/{self._mailbox.rank}", status)

    def show(self, requests: int = 0, steps_in: int | None = None) -> None:
        """Tell those who wait what this rank is busy with."""
        self._post(_Status(requests=requests, steps_in=steps_in))

    def stand(self, offer: Any, after: Any) -> int:
        """Leave the offer in the next ballot, so that nobody need wait for this rank."""
        while self._mailbox.is_settled(f"ballot/{self._ballot}"):
            self._ballot += 1
        self._post(_Status(self._ballot, offer, after=after))
        return self._ballot

    def was_taken(self, offer: Any, ballot: int) -> bool:
        """Whether the others have met without this rank, and all made the offer that it left."""
        mailbox, topic = self._mailbox, f"ballot/{ballot}"
        if not mailbox.is_settled(topic):
            return False
        self._ballot = max(self._ballot, ballot + 1)
        return set(mailbox.settle(topic, [])) == {offer}

    def show_steps(self, nth: int, change: int = 1) -> None:
        """Tell the others that a loader has begun its `nth` pass with collectives in the loop."""
        Ballots.joint_passes += 1
        self._begun[nth] = self._begun.pop(nth, 0) + change
        latest = dict(itertools.islice(reversed(self._begun.items()), _COUNTS_SHOWN))
        self._mailbox.post(f"steps/{self._mailbox.rank}", latest)

    def have_all_stepped(self, nth: int, waits: bool) -> bool:
        """Whether every rank has begun such a pass, beyond those that were confirmed before."""

        def have() -> bool:
            everyone = self._mailbox.read_all("steps") or [{}]
            return all(one.get(nth, 0) > self.confirmed[nth] for one in everyone)

        return _comes_true(have) if waits else have()

    def has_trained_since(self) -> bool:
        """Whether a pass with collectives has begun since this was last asked."""
        before, self._read_at = self._read_at, Ballots.joint_passes
        return before not in (None, self._read_at)

    def has_company(self) -> bool:
        """Whether the next rank has ever begun a pass."""
        mailbox = self._mailbox
        return _comes_true(lambda: mailbox.read(f"status/{(mailbox.rank + 1) % mailbox.world}"))

    def meet(
        self, offer: Any, epoch: int, passes: tuple[int, int], clock: Any, after: Any = None
    ) -> list[Any]:
        """Every rank's offer, or none if they are not all at the start of the same pass.

        A rank that has left the same offer `after` the same pass need not come.
        """
        mailbox, since, before = self._mailbox, time.monotonic(), None
        try:
            while True:
                topic = f"ballot/{self._ballot}"
                if mailbox.is_settled(topic):
                    self._ballot += 1
                    if (offers := mailbox.settle(topic, [])) and offers[mailbox.rank] == offer:
                        return offers
                    continue
                self._post(_Status(self._ballot, offer, passes))
                everyone = mailbox.read_all("status") or []
                present = [one for one in everyone if one.ballot == self._ballot]
                here = [one for one in present if one.after is None]
                agreed = sum(one.after == after and one.offer == offer for one in present if after)
                busy = [one.requests for one in everyone]
                if busy != before and passes[0]:  # The others are still in the pass before.
                    since, before = time.monotonic(), busy
                waited = time.monotonic() - since
                if agreed + sum(one.passes == passes for one in here) == mailbox.world:
                    mailbox.settle(topic, [one.offer for one in present])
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


def _comes_true(condition: Callable[[], Any]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not (is_true := bool(condition())) and time.monotonic() < deadline:
        time.sleep(_LONGEST_NAP / 4)
    return is_true


_ballots: "weakref.WeakKeyDictionary[RankStore, dict[Hashable, Ballots]]"
_ballots = weakref.WeakKeyDictionary()


def ballots_of(store: RankStore, facts: Hashable) -> Ballots:
    """Loaders with the same `facts` share them, since ranks meet at one loader at a time."""
    known = _ballots.setdefault(store, {})
    return known.setdefault(facts, Ballots(RankMailbox(store, ("ballots", facts))))
