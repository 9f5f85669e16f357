"""What `Mix` returns if any source is a stream."""

import contextlib
import math
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from stoker._rng.seeds import mix
from stoker._sampling.arguments import PerSource, batch_sizes_of, length_of, shares_of, size_of
from stoker._sampling.mix_reader import MixReader
from stoker._sampling.old_mix_reader import OldMixReader
from stoker._sampling.reader import Reader, given_ranks_of, ranks_of
from stoker._sampling.stream import IndexedStream, SplitStream, Stream

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread evenly over any stretch.
_PICKS_AT_ONCE = 1024


class StreamMix(SplitStream):
    """Several sources as one `IterableDataset`, which takes from each by its weight."""

    def __init__(
        self,
        named: dict[Any, Any],
        weights: PerSource | None,
        temperature: float | None,
        length: int | None,
        batch_sizes: PerSource | None,
        with_source: bool,
    ) -> None:
        self._names, self._with_source = list(named), with_source
        self._stoker_sources: list[Any] = [
            source if isinstance(source, IterableDataset) else IndexedStream(source, name, number)
            for number, (name, source) in enumerate(named.items())
        ]
        self._stoker_given_ranks = _common_ranks(named)
        sizes = [_size_if_known(name, source) for name, source in named.items()]
        if temperature is not None and 0 in sizes:
            name = self._names[sizes.index(0)]
            raise ValueError(f"a temperature needs lengths, and source {name!r} has none")
        sizes = [1] * len(sizes) if 0 in sizes else sizes
        self._shares = list(shares_of(self._names, sizes, weights, temperature))
        self._batch_sizes = batch_sizes_of(self._names, batch_sizes)
        self._length = None if length is None else length_of(length)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order, here and in each source that has this method."""
        super().set_epoch(epoch)
        for source in self._stoker_sources:
            if callable(set_epoch := getattr(source, "set_epoch", None)):
                set_epoch(epoch)

    def __len__(self) -> int:
        """This rank's samples in an epoch."""
        if self._length is None:
            raise TypeError("a Mix of streams has no len() unless it is given a length")
        return -(-self._length // ranks_of(None, self)[1])

    def __bool__(self) -> bool:
        return True

    def _stoker_count_batches(self, workers: int, drop_last: bool) -> int:
        """This rank's batches under `batch_sizes`. They are as many in every epoch."""
        sizes, count = np.array(self._batch_sizes), 0
        for worker in range(workers):
            left = self._quota(len(self), Reader(worker=worker, workers=workers))
            jump, taken = self._jump(worker, left)
            picks, count, left = self._picks(worker, jump, ()), count + jump, left - taken
            while left > 0:
                ends = np.cumsum(sizes[next(picks)])
                count += int((ends <= left).sum())
                count += bool(ends[-1] > left and left not in ends and not drop_last)
                left -= int(ends[-1])
        return count

    def _jump(self, worker: int, samples: int) -> tuple[int, int]:
        """A number of batches that have nearly so many `samples`, and how many they do have."""
        live, edges = self._edges(())
        sizes = [(self._batch_sizes or [])[source] for source in live]
        mean = float(np.diff(edges / 2.0**64, prepend=0, append=1) @ sizes)
        steps, back, start = int(samples / mean), _PICKS_AT_ONCE // 2, mix(0, worker)
        if steps < _PICKS_AT_ONCE * 8 * len(live):
            return 0, 0
        while (steps := steps - back) > 0:
            floors = [
                _sum_of_floors(steps, int(_GOLDEN), start - edge, 1 << 64)
                for edge in (0, *edges.tolist(), 1 << 64)
            ]
            counts = map(operator.sub, floors, floors[1:])
            if (taken := sum(map(operator.mul, counts, sizes))) <= samples:
                return steps, taken
            back *= 2
        return 0, 0

    def _quota_of(self, reader: Reader) -> int | None:
        return self._length and self._quota(-(-self._length // reader.world), reader)

    def _quota(self, samples: int, reader: Reader) -> int:
        """A worker's part of its rank's samples, in whole batches up to the last."""
        size = 1 if self._batch_sizes else reader.batch_size
        batches, rest = divmod(samples, size)
        own = len(range(reader.worker, batches, reader.workers)) * size
        return own + rest * (batches % reader.workers == reader.worker)

    def _edges(self, gone: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The sources that are picked, and the points below 2**64 that part their shares."""
        shares = self._scaled_shares() / (self._batch_sizes or 1)
        shares[list(gone)] = 0
        live = np.flatnonzero(shares)
        bounds = (np.cumsum(shares[live])[:-1] / shares.sum() * 2.0**64).tolist()
        return live, np.array([min(int(bound), (1 << 64) - 1) for bound in bounds], np.uint64)

    def _scaled_shares(self) -> np.ndarray:
        """By a power of two, which is exact, so that their sum cannot overflow."""
        return np.ldexp(np.array(self._shares, np.float64), -math.frexp(max(self._shares))[1])

    def _picks(self, worker: int, start: int, gone: Sequence[int]) -> Iterator[np.ndarray]:
        """The source of each sample, or of each batch under `batch_sizes`. All ranks agree."""
        live, edges = self._edges(gone)
        while True:
            steps = np.arange(start, start := start + _PICKS_AT_ONCE, dtype=np.uint64)
            points = steps * _GOLDEN + np.uint64(mix(0, worker))
            yield live[np.searchsorted(edges, points, "right")]

    def _stoker_open(self, reader: Reader) -> MixReader:
        kind = OldMixReader if reader.is_old else MixReader
        return kind(self, reader._replace(epoch=self._epoch_for(reader)))

    def _stoker_can_deal_again(self) -> bool:
        return all(isinstance(source, Stream) for source in self._stoker_sources)

    def _stoker_deal_again(self, states: list[dict[str, Any]], reader: Reader) -> dict[str, Any]:
        return (OldMixReader if reader.is_old else MixReader).deal_again(self, states, reader)

    def _stoker_mark(self) -> str:
        marks = [
            one._stoker_mark() if isinstance(one, SplitStream) else type(one).__name__
            for one in self._stoker_sources
        ]
        names = [name if isinstance(name, str | int) else None for name in self._names]
        text = repr((names, marks, self._shares, self._length, self._batch_sizes))
        return f"{len(names)} sources, checksum {zlib.crc32(text.encode()):08x} of names and shares"


def _common_ranks(named: dict[Any, Any]) -> tuple[int, int] | None:
    """The `rank` and `num_replicas` that any source was given, which then hold for all."""
    given = {given_ranks_of(source): name for name, source in named.items()}
    given.pop(None, None)
    if len(given) > 1:
        told = " and ".join(f"source {name!r} has {ranks}" for ranks, name in given.items())
        raise ValueError(f"the sources of a Mix must agree on (rank, num_replicas), but {told}")
    return next(iter(given), None)


def _size_if_known(name: Any, source: Any) -> int:
    if not isinstance(source, IterableDataset):
        return size_of(name, source)
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(source)  # type: ignore[arg-type]
    return 0


def _sum_of_floors(count: int, slope: int, start: int, divisor: int) -> int:
    """The sum of `(start + n * slope) // divisor` for n below `count`, by Euclid's steps."""
    total = 0
    while count:
        total += slope // divisor * (count * (count - 1) // 2) + start // divisor * count
        slope, start = slope % divisor, start % divisor
        count, start = divmod(slope * count + start, divisor)
        slope, divisor = divisor, slope
    return total
