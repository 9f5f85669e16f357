"""How far the loop has got in an epoch."""

import copy
from collections.abc import Callable
from typing import Any

from stoker._checkpoint import replay
from stoker._checkpoint.cursor import Cursor
from stoker._checkpoint.rank_records import RankRecords
from stoker._sampling.reader import Reader, ranks_of
from stoker._sampling.sampler_iterator import IndexBatch, SamplerIterator


class Position:
    """A place in one epoch, by what the loop has received and never by what was prefetched."""

    def __init__(
        self, order: SamplerIterator | None, epoch_owner: Any, epoch: int, layout: Reader
    ) -> None:
        """`epoch_owner` is the sampler or the stream that `set_epoch` is called on, if any."""
        self.order = order  # None for an iterable dataset.
        self.epoch = epoch
        self.layout = layout  # Of a stream's copies.
        self.base_seed = 0
        self.round = 0  # Earlier epochs that the same persistent workers served.
        self.delivered = 0
        self.finished = False
        self.is_restored = False
        self.may_be_over = False  # Restored from a state that the last batch may have come before.
        self.opens_twice = False  # torch calls the sampler's `iter()` again once workers run.
        self.cursors: list[Cursor] = [Cursor()] * layout.workers
        self.turn = 0  # The copy of a stream that the next batch comes from.
        self.live_cursor: Callable[[int], Cursor] | None = None  # A stream's, without workers.
        # While the loop asks for a batch, and after that was interrupted: the `mark` from before.
        self.before: tuple[Any, ...] | None = None
        self.ends_with_others = False  # Under `even_ranks`, only all ranks together end an epoch.
        self.repeats = 0  # Steps that this rank has made beyond its own batches.
        self.records: RankRecords | None = None  # Where the ranks post their streams' places.
        self.origin: dict[str, Any] | None = None  # The state that one of stoker's streams resumed.
        self.earlier: dict[str, Any] | None = None  # The epoch that a Mix of streams carries on.
        self._epoch_owner = epoch_owner
        self._overruled: int | None = None  # The owner's epoch before a state set another.
        self._last: IndexBatch | None = None
        self._out_of_turn: dict[int, IndexBatch] = {}
        self.note_stream_epoch()

    def note_stream_epoch(self) -> None:
        self._stream_epoch = self.owner_epoch()

    def owner_epoch(self) -> int | None:
        return None if self._epoch_owner is None else int(self._epoch_owner.epoch)

    def begun_epoch(self) -> int | None:
        if self.order is None:
            return self._stream_epoch
        return self.owner_epoch() if self.order.at_pull is None else self.order.sampler_epoch

    def advance(self, index_batch: IndexBatch) -> None:
        self.delivered += 1
        if not self._out_of_turn and index_batch.number == self.delivered - 1:
            self._last = index_batch
            return
        self._out_of_turn = self._out_of_turn | {index_batch.number: index_batch}  # See `mark`.
        while (due := self._last.number + 1 if self._last else 0) in self._out_of_turn:
            self._last = self._out_of_turn.pop(due)

    def advance_stream(self, copy: int, cursor: Cursor, delivered: bool) -> None:
        cursors = self.cursors[:]  # See `mark`.
        cursors[copy] = cursors[copy].then(cursor)
        self.cursors, self.turn = cursors, (copy + 1) % len(cursors)
        self.delivered += delivered

    def mark(self) -> tuple[Any, ...]:
        """All that a batch changes. Nothing is copied, so changes must make new containers."""
        return self.delivered, self.turn, self.cursors, self._last, self._out_of_turn

    def received(self) -> int:
        """Batches that the loop has got, without one that is on its way to it."""
        return self.delivered if self.before is None else self.before[0]

    def as_received(self) -> "Position":
        if self.before is None:
            return self
        was = copy.copy(self)
        was.delivered, was.turn, was.cursors, was._last, was._out_of_turn = self.before
        return was

    def frozen(self) -> "Position":
        """A copy that later batches do not move, unless it has a `live_cursor`."""
        frozen = copy.copy(self)
        frozen.cursors, frozen._out_of_turn = self.cursors[:], dict(self._out_of_turn)
        return frozen

    def detached(self) -> "Position":
        """A copy for the next epoch to follow, which refers to no dataset or sampler."""
        copied = self.frozen()
        copied.epoch = self.order.epoch if self.order else self.epoch
        copied.order = copied.live_cursor = copied._epoch_owner = None
        return copied

    def is_over(self) -> bool:
        if self.order and not (self.finished or self.ends_with_others) and self.before is None:
            self.finished = self.order.ends_after(self.delivered)
        return self.finished

    def following_epoch(self) -> int:
        """The epoch of the next pass. After a look at the first batch, that is this one again."""
        epoch = self.order.epoch if self.order else self.epoch
        return epoch + (self.finished or self.delivered > 1)

    def record(self) -> dict[str, Any]:
        """A stream's place, as another rank needs it."""
        cursors = [self.live_cursor(self.delivered)] if self.live_cursor else self.cursors
        streams = [cursor._replace(generators=None).stored() for cursor in cursors]
        ranks = self.layout[:2]
        return {"delivered": self.delivered, "turn": self.turn, "streams": streams, "ranks": ranks}

    def save(self, carries_over: bool, over: bool | None) -> dict[str, Any]:
        """`carries_over`: the same copies of a stream serve the next epoch.

        `over` overrules the position's own view of whether its epoch has ended.
        """
        if self.live_cursor is not None:
            self.cursors[0] = self.live_cursor(self.delivered)
        order, cursors = self.order, self.cursors if self.order is None else []
        if over is None:
            have_ended = order is None and all(one.ended for one in cursors)
            over = self.is_over() or (have_ended and not self.ends_with_others)
        epoch, begun = order.epoch if order else self.epoch, self.begun_epoch()
        saved = None
        if over:
            saved = order and replay.save_end(order)
            cursors = [one.next_epoch() for one in cursors] if carries_over else []
            now = self.owner_epoch()
            begun = begun + 1 if begun and now == begun else now  # At 0 nobody may be counting.
        elif order is not None:
            saved = replay.save(order, self._last)
        return {
            "midway": not over,
            "epoch": epoch + over,
            "sampler_epoch": begun,
            "base_seed": self.base_seed,
            "round": self.round,
            "delivered": 0 if over else self.delivered,
            "out_of_turn": [] if over else sorted(self._out_of_turn),
            "turn": 0 if over else self.turn,
            "order": saved,
            "streams": [cursor.stored() for cursor in cursors],
        }

    def follow(self, ended: dict[str, Any]) -> None:
        """Become the start of the epoch after one that ended in an earlier run."""
        asked = self.owner_epoch()
        if self.order is not None and ended["order"] is not None:
            replay.follow(self.order, ended["order"])
        self._restore(ended, asked or ended["sampler_epoch"] or None)  # At 0, nobody has set it.
        self._overruled = None

    def _restore(self, state: dict[str, Any], epoch: int | None) -> None:
        self.is_restored = True
        if self._epoch_owner is not None and epoch not in (None, self._epoch_owner.epoch):
            self._overruled = self.owner_epoch()
            self._epoch_owner.set_epoch(epoch)
        self.note_stream_epoch()
        if len(state["streams"]) == len(self.cursors):  # Or no stream was read yet.
            self.cursors = list(map(Cursor.of, state["streams"]))

    def resume(self, state: dict[str, Any], deals_again: bool) -> None:
        """Move to the middle of an epoch. `deals_again`: the number of ranks has changed."""
        self.base_seed, self.round = state["base_seed"], state["round"]
        self.delivered, self.turn = state["delivered"], state["turn"]
        self.may_be_over = bool(self.delivered or (self.order and state["order"]["deals"]))
        self._restore(state, state["sampler_epoch"])
        if self.order is None:
            return
        same_rank = ranks_of(self.order.index_sampler)[0] == state["rank"]
        old_world = state["world"] if deals_again else None
        self._last = replay.resume(self.order, state["order"], old_world, same_rank)
        self.delivered = 0 if deals_again else self.delivered
        self._out_of_turn = replay.withdraw(self.order, state["out_of_turn"])

    def hand_epoch_back(self) -> None:
        """The restored epoch had nothing left, so the user's `set_epoch` was for the next one."""
        asked, begun, self._overruled = self._overruled, self.begun_epoch(), None
        if asked is not None and begun is not None and self.owner_epoch() == begun:
            self._epoch_owner.set_epoch(max(asked, begun + 1))
