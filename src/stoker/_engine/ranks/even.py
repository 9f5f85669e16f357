"""`even_ranks`: one rank's pass, cut short or drawn out to the steps that all ranks make."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from stoker._engine.epoch import END, Epoch
from stoker._engine.ranks.supplies import Supplies, SuppliesByCollective
from stoker._util.errors import StokerError

_COUNTING_SECONDS = 1.0  # For which a rank reads on, only to count what it drops.


class EvenRanks:
    """One rank's side of the agreement, for one pass."""

    def __init__(self, epoch: Epoch, supplies: Supplies | SuppliesByCollective) -> None:
        self._epoch, self._supplies, self._stats = epoch, supplies, epoch.loader_state.stats
        self._before = epoch.start
        self._has_run_out = False
        self._repeating: Any = None
        self._could_be_over = epoch.may_be_over
        epoch.position.ends_with_others = True

    def next(
        self, own: Callable[[], Any], ahead: Callable[[], int], again: Callable[[], Iterator[Any]]
    ) -> Any:
        """The next step's batch, or END.

        `own` gives this rank's next batch, `ahead` how many more are sure, and `again` a new pass.
        """
        position, samples = self._epoch.position, self._stats.samples
        batch = END if self._has_run_out else own()
        taken, self._has_run_out = position.delivered - self._before[0], batch is END
        if batch is END:
            step = taken + position.repeats - self._before[1] + 1
            return self._repeat(again) if self._supplies.takes_place(step, taken) else END
        if self._supplies.takes_place(taken, taken + max(0, ahead())):
            return batch
        del batch
        self._drop_the_rest(own, samples, is_first=taken == 1)
        return END

    def _drop_the_rest(self, own: Callable[[], Any], samples_before: int, is_first: bool) -> None:
        """One batch too many has been taken. A stream's others can be counted only by loading."""
        epoch, stats, order = self._epoch, self._stats, self._epoch.order
        batches, deadline = stats.batches - 1, time.monotonic() + _COUNTING_SECONDS
        with contextlib.suppress(Exception):  # Nobody is to get these samples.
            while time.monotonic() < deadline:
                if order.pull() is None if order else own() is END:
                    break
        loaded = stats.samples - samples_before
        epoch.log.take_back(loaded)
        stats.dropped += loaded + (order.position - epoch.rows_consumed if order else 0)
        stats.batches, stats.samples = batches, samples_before
        epoch.may_be_over = is_first and self._could_be_over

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
        raise StokerError(f'rank {dist.get_rank()} has no batch that even_ranks could "repeat"')

    def close(self) -> None:
        if self._repeating is not None:
            self._repeating.close()
        self._supplies.close()
