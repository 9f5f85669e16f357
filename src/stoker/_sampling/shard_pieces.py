"""The part of an epoch's shards that a reader has left, and dealing such parts out."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

INDEX_BITS = 40  # A position is a shard's place in the epoch's order, above an index in that shard.
MOST_SHARDS = 1 << 23


class Piece(NamedTuple):
    """Whole shards; or of one, the indices `only` and then each `step`-th from `start` on."""

    place: int
    shards: int = 1
    start: int = 0
    step: int = 1  # 0 if the piece ends with `only`.
    only: tuple[int, ...] = ()

    @property
    def is_whole(self) -> bool:
        return (self.start, self.step, self.only) == (0, 1, ())

    def part(self, number: int, parts: int) -> "Piece":
        start, step = self.start + number * self.step, self.step * parts
        return Piece(self.place, 1, start, step, tuple(self.only[number::parts]))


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
        return [share] if share.step or share.only else []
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
