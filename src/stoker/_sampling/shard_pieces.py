"""The part of an epoch's shards that a reader has left, and dealing such parts out."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

INDEX_BITS = 40  # A position is a shard's place in the epoch's order, above an index in that shard.
MOST_SHARDS = 1 << 23
GOLDEN = 0x9E3779B9  # Its multiples spread evenly over 32 bits.
_POINTS = 1 << 32


class Piece(NamedTuple):
    """Whole shards; or of one, the indices `only` and then each `step`-th from `start` on."""

    place: int
    shards: int = 1
    start: int = 0
    step: int = 1  # 0 if the piece ends with `only`.
    only: tuple[int, ...] = ()
    stop: int = 0  # Where the steps end, if before the shard does.
    low: int = 0  # Of the steps, it has those whose multiple of GOLDEN lies between these two.
    high: int = _POINTS

    @property
    def is_whole(self) -> bool:
        return self[2:] == (0, 1, (), 0, 0, _POINTS)

    @property
    def is_empty(self) -> bool:
        return not self.only and (not self.step or 0 < self.stop <= self.start)

    def indices(self) -> Iterator[int]:
        _, _, start, step, only, stop, low, high = self
        steps: Iterable[int] = range(start, stop or 1 << INDEX_BITS, step) if step else ()
        if high - low < _POINTS:
            steps = (index for index in steps if low <= index * GOLDEN % _POINTS < high)
        return itertools.chain(only, steps)

    def after(self, last: int) -> "Piece":
        """What is left once the index `last` has been read."""
        start = last + self.step if self.step and last >= self.start else self.start
        return self._replace(start=start, only=self.only[bisect.bisect(self.only, last) :])

    def part(self, number: int, parts: int) -> "Piece":
        start, step = self.start + number * self.step, self.step * parts
        return self._replace(start=start, step=step, only=tuple(self.only[number::parts]))


def stretch(count: int, sizes: list[int] | None, low: Fraction, high: Fraction) -> list[Piece]:
    """The part from `low` to `high` of `count` shards. Without their `sizes`, all count alike."""
    if sizes is not None:
        first, last, pieces = math.floor(low * sum(sizes)), math.floor(high * sum(sizes)), []
        for place, size in enumerate(sizes):
            if max(first, 0) < min(last, size):
                pieces.append(Piece(place, start=max(first, 0), stop=last if last < size else 0))
            first, last = first - size, last - size
        return pieces
    (first, head), (last, tail) = (divmod(int(x * count * _POINTS), _POINTS) for x in (low, high))
    if first == last:
        return [Piece(first, low=head, high=tail)] if head < tail else []
    whole = Piece(first + bool(head), last - first - bool(head))
    parts = (Piece(first, low=head), head), (whole, whole.shards), (Piece(last, high=tail), tail)
    return [piece for piece, is_there in parts if is_there]


def deal_evenly(pieces: list[Piece], number: int, parts: int) -> list[Piece]:
    """One of `parts` shares that are equal whatever the shards' sizes, as each has some of all."""
    single = (p._replace(place=p.place + n, shards=1) for p in pieces for n in range(p.shards))
    shares = (piece.part((number + n) % parts, parts) for n, piece in enumerate(single))
    return [share for share in shares if not share.is_empty]


def deal(pieces: list[Piece], number: int, parts: int) -> list[Piece]:
    """One of `parts` shares. A shard is read by several only if there are too few to go round."""
    partial = [piece for piece in pieces if not piece.is_whole]
    runs = [piece for piece in pieces if piece.is_whole]
    count = sum(run.shards for run in runs)
    if len(partial) + count < parts:
        single = partial + [Piece(run.place + n) for run in runs for n in range(run.shards)]
        if not (total := len(single)):
            return []
        share = single[number % total].part(
            number // total, len(range(number % total, parts, total))
        )
        return [] if share.is_empty else [share]
    # The first parts get more of the partial pieces, so the last get more of the whole shards.
    each, longer_from = count // parts, parts - count % parts
    first = number * each + max(0, number - longer_from)
    stop, shares = first + each + (number >= longer_from), partial[number::parts]
    for run in runs:
        if (low := max(first, 0)) < (high := min(stop, run.shards)):
            shares.append(Piece(run.place + low, high - low))
        first, stop = first - run.shards, stop - run.shards
    return shares


def with_positions(positions: Iterable[int], pieces: list[Piece]) -> list[Piece]:
    """Pieces that give these positions and then `pieces`, opening no shard twice in a row."""
    indices: defaultdict[int, list[int]] = defaultdict(list)
    for position in sorted(positions):
        indices[position >> INDEX_BITS].append(position & ((1 << INDEX_BITS) - 1))
    if pieces and (earlier := indices.get((head := pieces[0]).place)):
        is_later = earlier[-1] < (head.only[0] if head.only else head.start)
        if is_later and head.shards == 1:
            pieces = [head._replace(only=(*indices.pop(head.place), *head.only)), *pieces[1:]]
    return [Piece(place, step=0, only=tuple(only)) for place, only in indices.items()] + pieces
