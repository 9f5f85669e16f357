"""`even_ranks`: the ranks' agreement on how many steps a pass has.

Each rank posts how many batches it is sure to have, which prefetching tells it ahead of the loop.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stoker._engine.epoch import END, Epoch
from stoker._engine.ranks.mailbox import RankMailbox
from stoker._engine.supervisor import stall_seconds
from stoker._util.errors import LoaderTimeoutError, StokerError

_COUNTING_SECONDS = 1.0  # For which a rank reads on, only to count what it drops.
_LONGEST_NAP = 0.02


class Supply(NamedTuple):
    """What one rank has posted."""

    number: int  # Of the pass.
    batches: int
    is_final: bool
    has_left: bool = False  # Its loop broke off.


class EvenRanks:
    """One rank's side of the agreement, for one pass."""

    def __init__(self, epoch: Epoch, mailbox: RankMailbox) -> None:
        self._epoch, self._mailbox, self._stats = epoch, mailbox, epoch.loader_state.stats
        self._stops = epoch.settings.even_ranks == "stop"
        self._before = epoch.position.delivered, epoch.position.repeats
        self._topics = [f"even/{mailbox.number % 2}/{rank}" for rank in range(mailbox.world)]
        self._posted = Supply(mailbox.number, 0, False)
        self._pid = os.getpid()
        self._agreed = 0  # Steps that are known to take place.
        self._repeating: Any = None
        self._could_be_over = epoch.may_be_over
        epoch.position.ends_with_others = True
        self._post(self._posted)

    def _post(self, supply: Supply) -> None:
        self._posted = supply
        self._mailbox.post(self._topics[self._mailbox.rank], tuple(supply))

    def next(
        self, own: Callable[[], Any], ahead: Callable[[], int], again: Callable[[], Iterator[Any]]
    ) -> Any:
        """The next step's batch, or END.

        `own` gives this rank's next batch, `ahead` how many more are sure, and `again` a new pass.
        """
        position, samples = self._epoch.position, self._stats.samples
        batch = END if self._posted.is_final else own()
        taken = position.delivered - self._before[0]
        if batch is END:
            if not self._posted.is_final:
                self._post(Supply(self._mailbox.number, taken, True))
            step = taken + position.repeats - self._before[1] + 1
            return self._repeat(again) if not self._stops and self._takes_place(step) else END
        sure = taken + ahead()
        if sure > self._posted.batches and 2 * self._posted.batches <= taken + sure:
            self._post(Supply(self._mailbox.number, sure, False))
        if not self._stops or self._takes_place(taken):
            return batch
        del batch
        self._drop_the_rest(own, samples)
        return END

    def _takes_place(self, step: int) -> bool:
        """Wait until all ranks have that many batches, or under "repeat" until any has."""
        if step <= self._agreed:
            return True
        started, nap, is_reported = time.monotonic(), 0.00005, False
        while True:
            supplies = self._supplies()
            if supplies:
                self._agreed = (min if self._stops else max)(one.batches for one in supplies)
            if step <= self._agreed:
                return True
            short = [rank for rank, one in enumerate(supplies) if one.batches < step]
            open_ranks = [rank for rank in short if not supplies[rank].is_final]
            if supplies and (len(open_ranks) < len(short) if self._stops else not open_ranks):
                self._warn_if_left(supplies, step)
                return False
            waited, timeout = time.monotonic() - started, self._epoch.settings.timeout
            who = f"rank {open_ranks[0]}" if open_ranks else "a rank that has not begun this pass"
            text = f"even_ranks has waited {waited:.0f} s for batch {step} of {who}."
            if timeout and waited > timeout:
                raise LoaderTimeoutError(f"DataLoader timed out: {text}", seconds=timeout)
            if waited > stall_seconds() and not is_reported:
                is_reported, notices = True, self._epoch.loader_state.notices
                advice = "Every rank must iterate over this loader, the same number of times."
                notices.report_at_once("even ranks", f"{text} It keeps waiting. {advice}")
            time.sleep(nap := min(_LONGEST_NAP, max(nap, waited / 8)))

    def _supplies(self) -> list[Supply]:
        """None until every rank has begun this pass. One that is in a later pass has left it."""
        number, posted = self._mailbox.number, self._mailbox.read(*self._topics) or []
        supplies = list(map(Supply._make, posted))
        if any(one.number < number for one in supplies):
            return []
        return [one if one.number == number else Supply(number, 0, True) for one in supplies]

    def _warn_if_left(self, supplies: list[Supply], step: int) -> None:
        for rank, one in enumerate(supplies):
            if one.has_left and one.batches < step and self._stops:
                self._epoch.loader_state.notices.once(
                    "left",
                    f"Rank {rank} broke off its pass over the loader, so with even_ranks this one "
                    f"ends after {step - 1} batches. All ranks must iterate over it alike.",
                )

    def _drop_the_rest(self, own: Callable[[], Any], samples_before: int) -> None:
        """One batch too many has been taken. A stream's others can be counted only by loading."""
        epoch, stats, order = self._epoch, self._stats, self._epoch.order
        batches, deadline = stats.batches - 1, time.monotonic() + _COUNTING_SECONDS
        self._post(self._posted._replace(is_final=True))
        with contextlib.suppress(Exception):  # Nobody is to get these samples.
            while time.monotonic() < deadline:
                if order.pull() is None if order else own() is END:
                    break
        loaded = stats.samples - samples_before
        epoch.log.take_back(loaded)
        stats.dropped += loaded + (order.position - epoch.rows_consumed if order else 0)
        stats.batches, stats.samples = batches, samples_before
        epoch.may_be_over = self._agreed == 0 and self._could_be_over

    def _repeat(self, again: Callable[[], Iterator[Any]]) -> Any:
        for is_new in (self._repeating is None, True):
            if is_new:
                self._repeating = again()
            counts = self._repeating.epoch.loader_state.stats
            before = counts.samples
            if (batch := next(self._repeating, END)) is not END:
                rows = counts.samples - before
                self._epoch.position.repeats += 1
                self._epoch.may_be_over = False
                self._epoch.log.add_substitute(rows)
                self._stats.batches += 1
                self._stats.samples += rows
                self._stats.repeated += rows
                return batch
        raise StokerError(f'rank {self._mailbox.rank} has no batch that even_ranks could "repeat"')

    def close(self) -> None:
        if self._repeating is not None:
            self._repeating.close()
        if not self._posted.is_final and self._pid == os.getpid():
            with contextlib.suppress(RuntimeError, ValueError):  # The group may be gone by now.
                self._post(self._posted._replace(is_final=True, has_left=True))
