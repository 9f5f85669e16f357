"""How far the loop has got in an epoch."""

from collections.abc import Callable
from typing import Any

from stoker._order import samplers
from stoker._order.cursor import Cursor
from stoker._order.order import Order, Ticket


class Position:
    """Counts what the loop received, never what was prefetched."""

    def __init__(self, order: Order | None, epoch: int, copies: int) -> None:
        self.order = order  # None for an iterable dataset.
        self.epoch = epoch
        self.base_seed = 0
        self.round = 0  # Earlier epochs that the same persistent workers served.
        self.delivered = 0
        self.finished = False
        self.is_restored = False
        self.opens_twice = False  # As stock's first iterator does, once its workers run.
        self.cursors: list[Cursor] = [Cursor()] * copies
        self.turn = 0  # The copy of a stream that the next batch comes from.
        self.live_cursor: Callable[[], Cursor] | None = None
        self._last: Ticket | None = None
        self._out_of_turn: dict[int, Ticket] = {}

    def advance(self, ticket: Ticket) -> None:
        self.delivered += 1
        if not self._out_of_turn and ticket.number == self.delivered - 1:
            self._last = ticket
            return
        self._out_of_turn[ticket.number] = ticket
        while (due := self._last.number + 1 if self._last else 0) in self._out_of_turn:
            self._last = self._out_of_turn.pop(due)

    def advance_stream(self, copy: int, cursor: Cursor, delivered: bool) -> None:
        self.cursors[copy] = self.cursors[copy].then(cursor)
        self.delivered += delivered
        self.turn = (copy + 1) % len(self.cursors)

    def is_over(self) -> bool:
        if self.order is not None and not self.finished:
            self.finished = self.order.ends_after(self.delivered)
        return self.finished

    def following_epoch(self) -> int:
        """A look at the first batch does not use up an epoch of a Mix."""
        epoch = self.order.epoch if self.order else self.epoch
        return epoch + (self.finished or self.delivered > 1)

    def save(self, carries_over: bool, end_epoch: bool = False) -> dict[str, Any]:
        """`carries_over`: the same copies of a stream serve the next epoch."""
        if self.live_cursor is not None:
            self.cursors[0] = self.live_cursor()
        over = self.is_over() or end_epoch
        cursors = self.cursors if self.order is None else []
        state: dict[str, Any] = {"base_seed": self.base_seed, "round": self.round, "order": None}
        if self.order is not None:
            state["order"] = self.order.save(self._last, sorted(self._out_of_turn))
            if over:
                state["order"] = {
                    "sampler_epoch": state["order"]["sampler_epoch"],
                    "sampler": self.order.sampler_state(),
                }
        elif over:
            cursors = [c.next_epoch() or Cursor() for c in cursors] if carries_over else []
        return state | {
            "epoch": self.following_epoch() if over else self.epoch,
            "midway": not over,
            "delivered": 0 if over else self.delivered,
            "turn": 0 if over else self.turn,
            "streams": [cursor._asdict() for cursor in cursors],
        }

    def resume(self, state: dict[str, Any]) -> None:
        self.is_restored = True
        self.base_seed, self.round = state["base_seed"], state["round"]
        self.delivered, self.turn = state["delivered"], state["turn"]
        if self.order is None:
            self.cursors = [Cursor(**cursor) for cursor in state["streams"]]
            return
        rank, world = samplers.rank_and_world(self.order.index_sampler)
        moved = world != state["world"] and self.order.can_deal_again()
        self._last = self.order.resume(
            state["order"], state["world"] if moved else world, rank == state["rank"]
        )
        if moved:
            self.delivered = 0
        else:
            self._out_of_turn = self.order.withdraw(state["order"]["out_of_turn"])
