"""The ranks' agreement on whether a step of a pass under `even_ranks` takes place.

Each rank posts how many batches it is sure to have, which prefetching tells it ahead of the loop.
"""

import contextlib
import os
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from stoker._engine.epoch import Epoch
from stoker._engine.supervisor import stall_seconds
from stoker._engine.turns.mailbox import RankMailbox
from stoker._util.errors import LoaderTimeoutError, StokerError

_LONGEST_NAP = 0.02


class Supply(NamedTuple):
    """What one rank has posted."""

    number: int  # Of the pass.
    batches: int
    is_final: bool
    has_left: bool = False  # Its loop broke off. Unless that is final, it may begin the pass again.


class Supplies:
    """The agreement through the store, which waits only when a rank's next batch is in doubt."""

    def __init__(self, epoch: Epoch, mailbox: RankMailbox, number: int) -> None:
        self._epoch, self._mailbox, self._number = epoch, mailbox, number
        self._stops = epoch.settings.options.even_ranks == "stop"
        self._topic, self._pid = f"even/{number % 2}", os.getpid()
        self._agreed = 0  # Steps that are known to take place.
        own = mailbox.posted.get(f"{self._topic}/{mailbox.rank}")
        # Another rank may still be taking the same look at the first batches as this one took.
        self._post(Supply(number, own[1] if own and own[0] == number else 0, False))

    def _post(self, supply: Supply) -> None:
        self._posted = supply
        self._mailbox.post(f"{self._topic}/{self._mailbox.rank}", tuple(supply))

    def takes_place(self, step: int, sure: int) -> bool:
        """Whether a step takes place. This rank is `sure` of so many batches, or has run out."""
        if step > sure:
            if not self._posted.is_final:
                self._post(Supply(self._number, sure, True))
            return not self._stops and self._is_agreed(step)
        if sure > self._posted.batches and 2 * self._posted.batches <= step + sure:
            self._post(Supply(self._number, sure, False))
        if not self._stops or self._is_agreed(step):
            return True
        self._post(self._posted._replace(is_final=True))
        return False

    def _is_agreed(self, step: int) -> bool:
        """Wait until all ranks have that many batches, or under "repeat" until any has."""
        if step <= self._agreed:
            return True
        started, nap, is_reported = time.monotonic(), 0.00005, False
        turn = self._epoch.turn
        while not turn.is_alone:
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
            advice = "Every rank must iterate over this loader, the same number of times."
            if timeout and waited > timeout:
                raise LoaderTimeoutError(f"DataLoader timed out: {text}")
            if waited > stall_seconds() and open_ranks and supplies[open_ranks[0]].has_left:
                raise StokerError(f"{text} That rank broke off its pass. {advice}")
            if waited > stall_seconds() and not is_reported:
                is_reported, notices = True, self._epoch.loader_state.notices
                notices.report_at_once("even ranks", f"{text} It keeps waiting. {advice}")
            time.sleep(nap := min(_LONGEST_NAP, max(nap, waited / 8)))
            if open_ranks and nap == _LONGEST_NAP:
                # That rank waits in a collective which this loop would by now have joined.
                is_stuck = self._mailbox.read(f"stuck/{open_ranks[0]}") == [self._number]
                turn.is_alone = is_stuck and not turn.has_stepped()
        return self._stops

    def _supplies(self) -> list[Supply]:
        """None until every rank has begun this pass. One that is in a later pass has left it."""
        number = self._number
        supplies = list(map(Supply._make, self._mailbox.read_all(self._topic) or []))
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

    def close(self) -> None:
        if not self._posted.is_final and self._pid == os.getpid():
            is_final = not self._epoch.turn.was_a_look()
            with contextlib.suppress(RuntimeError, ValueError):  # The group may be gone by now.
                self._post(self._posted._replace(is_final=is_final, has_left=True))


class SuppliesByCollective:
    """The agreement of a process group that has no store, as MPI's: a collective at each step."""

    def __init__(self, epoch: Epoch) -> None:
        self._stops = epoch.settings.options.even_ranks == "stop"

    def takes_place(self, step: int, sure: int) -> bool:
        with torch.inference_mode(False):  # The back end fills it from a thread that is outside.
            flag = torch.tensor([int(step <= sure)], device="cpu")
            dist.all_reduce(flag, dist.ReduceOp.MIN if self._stops else dist.ReduceOp.MAX)
        return bool(flag)

    def close(self) -> None:
        pass
