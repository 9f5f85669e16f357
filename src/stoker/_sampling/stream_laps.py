"""One reader's laps over a `Stream` that is a source of a `Mix`.

In each lap, the readers' shares hold every sample once between them. The shares are as equal as can
be known, and move round from lap to lap, so that a reader with a short one does not keep it.
"""

import math
from collections import defaultdict
from fractions import Fraction
from typing import Any

from stoker._sampling.reader import Reader
from stoker._sampling.shard_pieces import GOLDEN, Piece, stretch
from stoker._sampling.shard_reader import ShardReader
from stoker._sampling.shard_sizes import sizes_of
from stoker._sampling.stream import Stream


class StreamLaps:
    """An iterator over one lap, until `start_again` is called."""

    survives_errors = True

    def __init__(self, stream: Stream, reader: Reader, per_epoch: Fraction | None) -> None:
        """`per_epoch`: the samples that all readers take in an epoch, if that is known."""
        self._stream, self._reader, self._per_epoch = stream, reader, per_epoch
        self._lap: int | None = None  # The latest that has begun.
        self._sizes: tuple[int, ...] | None = None
        self._passes: list[ShardReader] = []  # Several only if they were dealt from other readers.

    def __next__(self) -> Any:
        if self._lap is None:
            self._begin()
        while len(self._passes) > 1:
            try:
                return next(self._passes[0])
            except StopIteration:
                del self._passes[0]
        return next(self._passes[0])

    def _known_sizes(self) -> tuple[int, ...]:
        if self._sizes is None:
            self._sizes = sizes_of(self._stream, self._reader.world)
        return self._sizes

    def _begin(self) -> None:
        """With no place to carry on from, a later epoch must still not begin at the head."""
        epoch = self._reader.epoch
        lap, offset = epoch, Fraction(epoch * GOLDEN % (1 << 32), 1 << 32)
        if epoch and self._per_epoch is not None and (total := sum(self._known_sizes())):
            lap, offset = divmod(epoch * self._per_epoch / total, 1)
        self._open(lap, offset)

    def start_again(self) -> None:
        assert self._lap is not None
        self._open(self._lap + 1, Fraction())

    def _open(self, lap: int, offset: Fraction) -> None:
        """Begin this reader's share of `lap`, at the part `offset` of it, and go round."""
        rank, world, worker, workers = self._reader[:4]
        part = (rank + lap) % world * workers + (worker + lap // world) % workers
        low, high = Fraction(part, world * workers), Fraction(part + 1, world * workers)
        middle, count, sizes = low + offset * (high - low), len(self._stream.shards), None
        if (world * workers > 1 or offset) and (known := self._known_sizes()):
            sizes = [known[shard] for shard in self._stream._order(lap)]
        else:
            middle = max(low, Fraction(math.floor(middle * count), count))
        pieces = stretch(count, sizes, middle, high) + stretch(count, sizes, low, middle)
        self._lap, self._passes = lap, [self._pass(lap, pieces)]

    def _pass(self, lap: int, pieces: list[Piece]) -> ShardReader:
        return ShardReader(self._stream, self._reader._replace(epoch=lap), 0, pieces)

    def laps_to_find_a_sample(self) -> int:
        """How many laps in a row must be empty to show that the stream is."""
        sizes = self._known_sizes()
        return 1 if sizes and not any(sizes) else self._reader.world * (self._reader.workers + 2)

    def state_dict(self) -> dict[str, Any]:
        passes = [one.state_dict() for one in self._passes]
        return {"lap": self._lap, "sizes": self._sizes, "passes": passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lap, self._sizes = state["lap"], state["sizes"]
        self._passes = [self._pass(0, []) for _ in state["passes"]]
        for one, saved in zip(self._passes, state["passes"], strict=True):
            one.load_state_dict(saved)

    @staticmethod
    def deal_again(copies: "list[StreamLaps]", reader: Reader) -> dict[str, Any]:
        """The state of `reader`, if it and its peers finish every lap that any copy has begun."""
        if not (laps := [one._lap for one in copies if one._lap is not None]):
            return copies[0].state_dict()
        sizes = next((one._sizes for one in copies if one._sizes is not None), None)
        left = defaultdict(list)
        for one in copies:
            one._sizes = sizes
            if one._lap is None:
                one._begin()
            while True:
                for state in one.state_dict()["passes"]:
                    left[state["epoch"]].append(state)
                if (one._lap or 0) >= max(laps):
                    break
                one.start_again()
        if sizes is None and reader.world * reader.workers > 1:
            sizes = sizes_of(copies[0]._stream, reader.world)
        passes = [ShardReader.deal_again(left[lap], reader, bool(sizes)) for lap in sorted(left)]
        passes[:-1] = [state for state in passes[:-1] if not state["is_spent"]]
        return {"lap": max(laps), "sizes": None, "passes": passes}
