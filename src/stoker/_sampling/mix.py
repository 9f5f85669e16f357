"""`Mix`: many datasets as one."""

import bisect
import itertools
import math
import operator
import zlib
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from stoker._sampling.arguments import PerSource, batch_sizes_of, length_of, shares_of, size_of
from stoker._sampling.stream_mix import StreamMix
from stoker._util.errors import warn


class Mix(Dataset[Any]):
    """Several datasets as one, for a single `stoker.DataLoader`.

    By default an epoch holds every sample once. With `weights` (one per source) or
    `temperature` (shares follow `len(source) ** (1 / temperature)`), an epoch of `length`
    samples holds each source's exact share, and each source carries on where it stopped.
    With `batch_sizes` (one per source), every batch comes from a single source.
    `with_source` makes each sample `(sample, source number)`.

    If a source is an `IterableDataset`, so is the result. Its epoch ends with the first source to
    run out, or else after `length` samples, and its sources too carry on where they stopped.
    """

    __module__ = "stoker"
    _warned_of_fixed_indices = False

    def __init__(
        self,
        sources: Iterable[Any] | Mapping[Any, Any],
        weights: PerSource | None = None,
        *,
        temperature: float | None = None,
        length: int | None = None,
        batch_sizes: PerSource | None = None,
        with_source: bool = False,
    ) -> None:
        named = _named(sources)
        if type(self) is Mix and any(isinstance(one, IterableDataset) for one in named.values()):
            # Not in `__new__`, which would hide these arguments from editors and LightningCLI.
            streams: Any = self
            streams.__class__ = StreamMix
            streams.__init__(named, weights, temperature, length, batch_sizes, with_source)
            return
        self._names = list(named)
        self._sources = list(named.values())
        self._sizes = [size_of(name, source) for name, source in named.items()]
        self._with_source = with_source
        self._batch_sizes = batch_sizes_of(self._names, batch_sizes)
        total = sum(self._sizes) if length is None else length_of(length)
        shares = shares_of(self._names, self._sizes, weights, temperature)
        self._counts = _apportion(total, shares)
        self._starts = [0, *itertools.accumulate(self._counts)]
        # A shuffled epoch takes its share from all over a source, which may be sorted by class.
        pairs = zip(self._counts, self._sizes, strict=True)
        self._strides = [_even_stride(size) if count % size else 1 for count, size in pairs]
        self._table = None
        if max(total, *self._sizes) < 1 << 31 and Mix not in map(type, self._sources):
            columns = self._starts[:-1], self._counts, self._sizes, self._strides
            self._table = np.array(columns, np.int64)
        self._is_weighted = self._counts != self._sizes
        self._reads_by_index = 0
        names = [name if isinstance(name, str | int) else None for name in self._names]
        self._checksum = zlib.crc32(repr((names, self._sizes, self._counts)).encode())
        self._warn_of_unread(shares)

    def _warn_of_unread(self, shares: Sequence[float]) -> None:
        sources = zip(self._names, shares, self._counts, strict=True)
        if unread := [name for name, share, count in sources if share and not count]:
            more = f", and neither are {len(unread) - 1} more" if len(unread) > 1 else ""
            warn(
                f"The share of source {unread[0]!r} rounds to 0 of an epoch's {len(self)} samples, "
                f"so it is never read{more}. Raise its weight, or the Mix's length."
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: Any, epoch: int, spread: bool) -> tuple[int, Any]:
        """The source, and the index in it, that `index` stands for in `epoch`."""
        index, length = operator.index(index), self._starts[-1]
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for a Mix of length {length}")
        index %= length
        source = bisect.bisect_right(self._starts, index) - 1
        count, size = self._counts[source], self._sizes[source]
        lap, inner = divmod(epoch * count + index - self._starts[source], size)
        if spread:
            inner = inner * self._strides[source] % size
        if type(nested := self._sources[source]) is Mix:
            return source, nested._locate(inner, lap, spread)
        return source, inner

    def _locate_all(self, indices: Any, epoch: int, spread: bool) -> list[tuple[int, Any]]:
        """`_locate` for a batch; at once for a long one, which would cost more than light rows."""
        if self._table is not None and type(indices) is list and len(indices) >= 32:
            array = np.array(indices)
            plain = array.dtype == np.int64 and array.ndim == 1 and 0 <= epoch < 1 << 31
            if plain and array.min() >= 0 and array.max() < len(self):
                sources = np.searchsorted(self._table[0], array, "right") - 1
                starts, counts, sizes, strides = self._table[:, sources]
                inner = (epoch * counts + array - starts) % sizes * (strides if spread else 1)
                return list(zip(sources.tolist(), (inner % sizes).tolist(), strict=True))
        return [self._locate(index, epoch, spread) for index in indices]

    def _lengths_in(self, lengths: list[np.ndarray], epoch: int) -> np.ndarray:
        """For each index in a shuffled `epoch`, its sample's entry in its source's `lengths`."""
        sources = zip(lengths, self._counts, self._sizes, self._strides, strict=True)
        return np.concatenate(
            [
                own[(epoch * count % size + np.arange(count)) % size * stride % size]
                for own, count, size, stride in sources
            ]
        )

    def _laps(self, source: int, epoch: int) -> np.ndarray:
        """How many of a source's samples in `epoch` belong to each of its passes over it."""
        count, size = self._counts[source], self._sizes[source]
        ends = np.arange(size - epoch * count % size, count, size)
        return np.diff(ends, prepend=0, append=count)

    def _lap_by_lap(self, source: int, places: np.ndarray, epoch: int) -> np.ndarray:
        """Put shuffled `places` of a source's share in an order that uses it up before a repeat."""
        laps = self._laps(source, epoch)
        return places[_grouping(laps, places)] if len(laps) > 1 else places

    def _in_laps(self, order: np.ndarray, epoch: int) -> np.ndarray:
        """`_lap_by_lap` for every source, each of which keeps its steps in a shuffled `order`."""
        laps = np.concatenate([self._laps(source, epoch) for source in range(len(self._sizes))])
        if len(laps) > len(self._sizes):
            order[_grouping(self._counts, order)] = order[_grouping(laps, order)]
        return order

    def __getitem__(self, index: Any) -> Any:
        # The loader locates each index itself, since only it knows the epoch.
        if type(index) is not tuple:
            index = self._locate(index, 0, False)
            self._note_read_by_index()
        source, inner = index
        sample = self._sources[source][inner]
        return (sample, source) if self._with_source else sample

    def _note_read_by_index(self) -> None:
        """A look at some samples is fine. A worker, or a second pass, means another loader."""
        if self._reads_by_index < 0 or not (self._is_weighted or self._batch_sizes):
            return
        self._reads_by_index += 1
        if self._reads_by_index <= len(self) and get_worker_info() is None:
            return
        self._reads_by_index = -1
        losses = ["its batch_sizes have no effect"] if self._batch_sizes else []
        if self._leaves_samples_out():
            losses.append("every epoch reads the same part of each large source")
        if losses:
            warn(
                "This Mix is read by another loader, or inside a wrapper that is no Subset, so "
                f"{' and '.join(losses)}. Give the Mix itself to stoker.DataLoader, and split or "
                "wrap its sources instead."
            )

    def _leaves_samples_out(self) -> bool:
        """Whether one epoch holds only a part of some source."""
        return any(
            count and (count < size or (type(source) is Mix and source._leaves_samples_out()))
            for source, count, size in zip(self._sources, self._counts, self._sizes, strict=True)
        )

    def _warn_of_fixed_indices(self, sampler: str) -> None:
        if not self._warned_of_fixed_indices and self._leaves_samples_out():
            self._warned_of_fixed_indices = True
            warn(
                f"This Mix's sampler, a {sampler}, may rely on what each index holds, so index i "
                "stays mix[i] and every epoch reads the same part of each large source. Raise the "
                "Mix's length until each source's share covers it, or use shuffle= or a "
                "DistributedSampler."
            )


def _named(sources: Any) -> dict[Any, Any]:
    indexed = hasattr(sources, "__getitem__") and not isinstance(sources, Sequence | Mapping)
    if indexed or isinstance(sources, Dataset):
        raise TypeError("Mix takes a list or dict of datasets, not a single dataset")
    named = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
    if not named:
        raise ValueError("Mix needs at least one source")
    return named


def _grouping(lengths: Any, places: np.ndarray) -> np.ndarray:
    """The stable sort of `places` by the run that each is in, given the runs' `lengths`."""
    runs = np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths)))  # Small ones sort fast.
    return np.argsort(np.repeat(runs, lengths)[places], kind="stable")


def _apportion(total: int, shares: Sequence[float]) -> list[int]:
    """Whole counts that add up to `total`; the largest remainders are rounded up."""
    whole = sum(map(Fraction, shares))
    exact = [Fraction(share) * total / whole for share in shares]
    counts = [int(quota) for quota in exact]
    by_remainder = sorted(range(len(counts)), key=lambda source: counts[source] - exact[source])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


def _even_stride(size: int) -> int:
    """A step that visits all of `size` places, with any run of steps spread evenly."""
    golden = max(1, round(size * (math.sqrt(5) - 1) / 2))
    return next(step for step in itertools.count(golden) if math.gcd(step, size) == 1)
