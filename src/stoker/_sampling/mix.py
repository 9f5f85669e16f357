"""`Mix`: many datasets as one."""

import bisect
import itertools
import math
import numbers
import operator
import zlib
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from stoker._util.errors import warn

PerSource = Sequence[Any] | Mapping[Any, Any]


class Mix(Dataset[Any]):
    """Several map-style datasets as one, for a single `stoker.DataLoader`.

    By default an epoch holds every sample once. With `weights` (one per source) or
    `temperature` (shares follow `len(source) ** (1 / temperature)`), an epoch of `length`
    samples holds each source's exact share, and each source carries on where it stopped.
    With `batch_sizes` (one per source), every batch comes from a single source.
    `with_source` makes each sample `(sample, source number)`.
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
        indexed = hasattr(sources, "__getitem__") and not isinstance(sources, Sequence | Mapping)
        if indexed or isinstance(sources, Dataset):
            raise TypeError("Mix takes a list or dict of datasets, not a single dataset")
        named = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
        if not named:
            raise ValueError("Mix needs at least one source")
        self._names = list(named)
        self._sources = list(named.values())
        self._sizes = [_size(name, source) for name, source in named.items()]
        self._with_source = with_source
        self._batch_sizes = None
        if batch_sizes is not None:
            sizes = self._per_source("batch_sizes", batch_sizes)
            self._batch_sizes = [_positive(f"the batch size of source {n!r}", s) for n, s in sizes]
        total = sum(self._sizes) if length is None else _positive("length", length)
        shares = self._shares(weights, temperature)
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

    def _per_source(self, argument: str, values: PerSource) -> list[tuple[Any, Any]]:
        if isinstance(values, Mapping):
            known = set(self._names)
            if unknown := [name for name in values if name not in known]:
                raise ValueError(f"{argument} has an entry for {unknown[0]!r}, which is no source")
            if missing := [name for name in self._names if name not in values]:
                raise ValueError(f"{argument} has no entry for source {missing[0]!r}")
            return [(name, values[name]) for name in self._names]
        if not isinstance(values, Iterable) or isinstance(values, str | set):
            raise TypeError(f"{argument} needs a list or dict with one entry per source")
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        if len(values) != len(self._names):
            lacking = "".join(
                f": source {name!r} has none" for name in self._names[len(values) :][:1]
            )
            raise ValueError(
                f"{argument} has {len(values)} entries for {len(self._names)} sources{lacking}"
            )
        return list(zip(self._names, values, strict=True))

    def _shares(self, weights: PerSource | None, temperature: float | None) -> Sequence[float]:
        if temperature is not None:
            if weights is not None:
                raise ValueError("give Mix either weights or a temperature, not both")
            if not (isinstance(temperature, numbers.Real) and float(temperature) > 0):
                raise ValueError(f"temperature must be a number above 0, not {temperature!r}")
            largest = max(self._sizes)
            return [(size / largest) ** (1 / temperature) for size in self._sizes]
        if weights is None:
            return self._sizes
        shares = []
        for name, weight in self._per_source("weights", weights):
            if getattr(weight, "ndim", None) == 0:
                weight = weight.item()
            if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
                raise ValueError(
                    f"the weight of source {name!r} must be a finite number, 0 or more, "
                    f"not {weight!r}"
                )
            shares.append(float(weight))
        if not any(shares):
            raise ValueError("every source has the weight 0")
        return shares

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
                "This Mix is read by another loader, or through a wrapper such as Subset, so "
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


def _grouping(lengths: Any, places: np.ndarray) -> np.ndarray:
    """The stable sort of `places` by the run that each is in, given the runs' `lengths`."""
    runs = np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths)))  # Small ones sort fast.
    return np.argsort(np.repeat(runs, lengths)[places], kind="stable")


def _size(name: Any, source: Any) -> int:
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, IterableDataset | str | bytes) or not indexable:
        raise TypeError(
            f"source {name!r} ({type(source).__name__}) is not a map-style dataset: "
            "it needs __getitem__ and __len__"
        )
    if not len(source):
        raise ValueError(f"source {name!r} is empty")
    return len(source)


def _positive(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{what} must be a whole number, 1 or more, not {value!r}")
    return int(value)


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
