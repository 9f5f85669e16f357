"""One reader's pass over its share of a `Stream`, through a shuffle buffer."""

import array
import contextlib
import itertools
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker._rng.seeds import mix
from stoker._sampling.buffer_edits import SlotLog
from stoker._sampling.reader import Reader
from stoker._sampling.shard_pieces import INDEX_BITS, Piece, deal, deal_evenly, with_positions
from stoker._util.errors import StokerError

PLACE = "_stoker_place"  # An attribute of an error: a phrase and a key for the failed sample.
_DRAWS_AT_ONCE = 1024
_INDEX_MASK = (1 << INDEX_BITS) - 1


@dataclass
class Failed:
    """A stand-in for a sample that raised. The error is raised in that sample's turn."""

    error: Exception
    where: str
    key: tuple[Any, int]
    ends_shard: bool = False

    def labelled(self) -> Exception:
        shard, index = self.key
        where = self.where + (", and any later samples of that shard" if self.ends_shard else "")
        is_plain = isinstance(shard, Hashable) and type(shard).__module__ in ("builtins", "pathlib")
        with contextlib.suppress(Exception):  # A frozen dataclass takes no attribute.
            setattr(self.error, PLACE, (where, (shard if is_plain else repr(shard), index)))
        return self.error


class ShardReader(Iterator[Any]):
    """An iterator whose state is the positions in its buffer, and the pieces not read yet.

    The buffer holds one sample even with no shuffling. So a shard's end is known once its last
    sample has been given out, and a resumed run does not open it again.
    """

    survives_errors = True

    def __init__(
        self, stream: Any, reader: Reader, lap: int, pieces: list[Piece] | None = None
    ) -> None:
        self._stream, self._reader = stream, reader
        self._capacity = max(1, stream.shuffle_buffer)
        pieces = _share([Piece(0, len(stream.shards))], reader) if pieces is None else pieces
        self._load(reader.epoch, _salt(mix(stream.seed, lap), reader), 0, pieces, b"")

    def _load(self, epoch: int, salt: int, drawn: int, pieces: list[Piece], buffer: bytes) -> None:
        self._epoch, self._salt, self._drawn = epoch, salt, drawn
        self._pieces = deque(pieces)
        self._positions = array.array("q", buffer)
        self._samples: list[Any] = []
        self._last = -1  # The latest index that was read of the first piece.
        self._items: Iterator[tuple[int, Any]] | None = None
        self._draws: list[float] = []
        self._log = SlotLog()

    def __next__(self) -> Any:
        items, samples, positions = self._items or self._start(), self._samples, self._positions
        if not samples:
            raise StopIteration
        at = 0
        if self._capacity > 1:
            at = int((self._draws or self._draw()).pop() * len(samples))
            self._drawn += 1
            if (slots := self._log.slots) is not None:
                slots.append(at)
        sample = samples[at]
        if (item := next(items, None)) is not None:
            positions[at], samples[at] = item
        else:
            positions[at], samples[at] = positions[-1], samples[-1]
            del positions[-1], samples[-1]
        if type(sample) is Failed:
            raise sample.labelled()
        return sample

    def _draw(self) -> list[float]:
        if len(self._log.slots or ()) > self._capacity:
            self._log.slots = None
        chunk, used = divmod(self._drawn, _DRAWS_AT_ONCE)
        draws = np.random.default_rng([self._salt, chunk]).random(_DRAWS_AT_ONCE)
        self._draws = draws[used:][::-1].tolist()
        return self._draws

    def _start(self) -> Iterator[tuple[int, Any]]:
        """Fill the buffer: first with what a saved one held, each sample in its old place."""
        saved, pieces, self._log.slots = self._positions, list(self._pieces), None
        self._pieces = deque(with_positions(saved, pieces))
        items = self._items = self._read()
        found = dict(itertools.islice(items, len(saved)))
        if missing := [position for position in saved if position not in found]:
            failed = next((one for one in found.values() if type(one) is Failed), None)
            self._items, self._pieces, self._last = None, deque(pieces), -1
            cause = f" At {failed.where} it raised {failed.error!r}." if failed else ""
            raise StokerError(
                "cannot resume the Stream: a shard no longer gives the sample at position "
                f"{missing[0] & _INDEX_MASK}.{cause}"
            )
        self._samples += [found[position] for position in saved]
        for position, sample in itertools.islice(items, max(0, self._capacity - len(saved))):
            saved.append(position)
            self._samples.append(sample)
        return items

    def _read(self) -> Iterator[tuple[int, Any]]:
        select = self._stream._opener(self._reader._replace(epoch=self._epoch))
        pieces = self._pieces
        while pieces:
            if (piece := pieces[0]).shards > 1:
                pieces[0] = Piece(piece.place + 1, piece.shards - 1)
                pieces.appendleft(piece := Piece(piece.place))
            base = piece.place << INDEX_BITS
            for self._last, sample in select(piece.place, piece.indices()):
                yield base | self._last, sample
            pieces.popleft()
            self._last = -1

    def state_dict(self) -> dict[str, Any]:
        pieces = list(self._pieces)
        if self._last >= 0:
            rest = pieces[0].after(self._last)
            pieces[:1] = [] if rest.is_empty else [rest]
        buffer = self._log.saved(self._positions)
        return _state(self._epoch, self._salt, self._drawn, pieces, buffer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load(state["epoch"], state["salt"], state["drawn"], _pieces(state), state["buffer"])

    @staticmethod
    def deal_again(
        states: list[dict[str, Any]], reader: Reader, evenly: bool = False
    ) -> dict[str, Any]:
        left = [
            piece
            for state in states
            for piece in with_positions(array.array("q", state["buffer"]), _pieces(state))
        ]
        salt = _salt(mix(states[0]["salt"], states[0]["drawn"]), reader)
        state = _state(states[0]["epoch"], salt, 0, _share(left, reader, evenly), b"")
        return state | {"is_spent": not left}


def _share(pieces: list[Piece], reader: Reader, evenly: bool = False) -> list[Piece]:
    split = deal_evenly if evenly else deal
    return split(split(pieces, reader.rank, reader.world), reader.worker, reader.workers)


def _salt(seed: int, reader: Reader) -> int:
    return mix(mix(mix(seed, reader.epoch), reader.rank), reader.worker) >> 1


def _state(epoch: int, salt: int, drawn: int, pieces: list[Piece], buffer: Any) -> dict[str, Any]:
    state = {"epoch": epoch, "salt": salt, "drawn": drawn, "buffer": buffer}
    return state | {"pieces": list(map(tuple, pieces)), "is_spent": not (pieces or buffer)}


def _pieces(state: dict[str, Any]) -> list[Piece]:
    return [Piece(*row)._replace(only=tuple(row[4])) for row in state["pieces"]]
