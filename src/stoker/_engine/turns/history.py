"""The passes over one order, and which of them the next one follows."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stoker._checkpoint.position import Position
from stoker._engine.turns.epoch_check import EpochCheck
from stoker._inspect.model_parallel import splits_a_model

LONGEST_LOOK = 8  # More batches in a row than this make a loop.


@dataclass(eq=False)
class Pass:
    """What one pass has done so far."""

    epoch: int = 0
    clock: int | None = None  # The count of collectives at its start.
    passes: tuple[int, int] = (0, 0)  # Since the last collective: whole ones, then others.
    trains: bool = True  # Gradients were on at its start.
    is_owed: bool = False  # An earlier pass of this rank has read from its epoch.
    is_sure: bool = False  # It carries on an epoch that all ranks are in.
    requests: int = 0
    asked_at: int | None = None  # The count of collectives at a request, as late as matters.
    position: "weakref.ref[Position] | None" = None
    check: EpochCheck | None = None  # Where it was counted, until all ranks are seen to have it.
    nth: int = 0  # Its number there.
    ballot: int | None = None  # In which it has said that it is finished.
    is_open: bool = False
    is_finished: bool = False
    is_loop: bool = False
    is_joint: bool = False  # The loop ran a collective between two requests.
    is_aside: bool = False  # Training has gone on without it, though it may still be asked.

    def is_used(self) -> bool:
        """Whether it has used up its epoch, which a look at the first batch does not."""
        return self.is_finished or self.requests > (0 if self.is_sure else 1)

    def mark(self) -> tuple[Any, ...]:
        """By which other ranks know a whole pass without collectives."""
        return self.clock, self.passes, self.is_finished

    def passes_after(self, clock: int | None) -> tuple[int, int]:
        whole, others = self.passes
        if clock != self.clock:
            return 0, 0
        return (whole + 1, 0) if self.is_finished else (whole, others + (self.requests > 0))


@dataclass(eq=False)
class History:
    """The passes over one loader, or over all loaders that share a `DistributedSampler`.

    Several may be open at once. The next follows the one that was last asked, unless it is aside.
    """

    last: Pass = field(default_factory=Pass)
    rivals: list[Pass] = field(default_factory=list)  # Those that are not aside, oldest first.
    loader: str = ""
    check: EpochCheck = field(default_factory=EpochCheck)
    facts: Any = None  # By which other ranks know the order.
    asked: Pass | None = None
    streak: int = 0  # Its requests in a row,
    steps: int = 0  # and those of them that came after a collective.

    @cached_property
    def model_is_split(self) -> bool:
        return splits_a_model()

    def running(self) -> Pass:
        """The open pass that is likeliest to be the training loop's, or else the last."""
        still_open = (one for one in reversed(self.rivals) if one.is_open)
        return max(still_open, key=lambda one: one.is_joint, default=self.last)

    def begin(self, this: Pass) -> None:
        self.last, self.rivals = this, [*(one for one in self.rivals if one.is_open), this]

    def ask(self, this: Pass, has_stepped: bool) -> None:
        if self.asked is not this:
            self.asked, self.streak, self.steps = this, 0, 0
        self.streak, self.steps = self.streak + 1, self.steps + has_stepped
        this.is_loop |= self.streak > LONGEST_LOOK
        if this.is_aside:
            return
        self.last = this
        if len(self.rivals) == 1:
            return
        if this.clock is None and self.streak > LONGEST_LOOK:
            self._set_aside(this, [one for one in self.rivals if one.requests < this.requests])
        elif self.steps > 1:
            self._set_aside(this, self.rivals)

    def finish(self, this: Pass) -> None:
        this.is_finished = True
        if this.is_aside and this.clock is None and this.epoch >= self.last.epoch:
            this.is_aside = False
        if not this.is_aside and (this.is_joint or this.clock is None):
            self.last = this
            self._set_aside(this, self.rivals)

    def _set_aside(self, this: Pass, others: list[Pass]) -> None:
        for one in others:
            one.is_aside |= one is not this and (this.trains or not one.trains)
        self.rivals = [one for one in self.rivals if not one.is_aside]
