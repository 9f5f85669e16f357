"""`Buckets`: batches of samples of similar length, within a budget of tokens."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from stoker._sampling import length_spans
from stoker._sampling.arguments import given_ranks, per_source, whole_number
from stoker._sampling.mix import Mix
from stoker._sampling.reader import ranks_of

_MOST_SAMPLES = 1 << 32


class Buckets(Sampler[list[int]]):
    """A `batch_sampler` whose batches, once padded, have at most `max_tokens` tokens.

    Every sample comes once an epoch. It shards itself: all ranks make as many steps, on batches of
    similar cost. For a `Mix`, give a list or dict with each source's `lengths`.

    `rank` and `num_replicas` choose this process's share, as for a `DistributedSampler`.
    """

    __module__ = "stoker"
    _stoker_given_ranks: tuple[int, int] | None = None

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        max_samples: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        self._stoker_given_ranks = given_ranks(rank, num_replicas)
        self.max_tokens = whole_number("max_tokens", max_tokens, most=(1 << 31) - 1)
        self.max_samples = None if max_samples is None else whole_number("max_samples", max_samples)
        self.shuffle, self.seed = bool(shuffle), whole_number("seed", seed, least=0)
        self.epoch, self._epoch_is_set, self._passes = 0, False, 0
        self._by_source: Any = None
        if isinstance(lengths, Mapping):
            self._by_source = {name: self._checked(own, name) for name, own in lengths.items()}
            parts = list(self._by_source.values())
        elif isinstance(lengths, list | tuple) and lengths and np.ndim(lengths[0]):
            parts = self._by_source = [self._checked(own, n) for n, own in enumerate(lengths)]
        else:
            parts = [self._checked(lengths)]
        self._lengths = parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, int)])
        if not 0 < len(self._lengths) < _MOST_SAMPLES:
            raise ValueError(f"Buckets needs from 1 to {_MOST_SAMPLES - 1:,} lengths")
        self._checksum = zlib.crc32(self._lengths.data)
        self._mix: Mix | None = None  # One whose indices stand for other samples in each epoch.
        self._fixed_sizes: np.ndarray | None = None
        self._batch_count: int | None = None

    def _checked(self, lengths: Any, source: Any = ...) -> np.ndarray:
        of = "" if source is ... else f" of source {source!r}"
        array = np.asarray(lengths if hasattr(lengths, "__len__") else list(lengths))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iuf"):
            raise TypeError(f"the lengths{of} must be a list of whole numbers, one for each sample")
        for is_wrong, fault in (
            (lambda: array > self.max_tokens, f"more than max_tokens={self.max_tokens}"),
            (lambda: array < 0, "below 0"),
            (lambda: array.dtype.kind == "f" and array != np.floor(array), "no whole number"),
        ):
            if (wrong := np.flatnonzero(is_wrong())).size:
                more = f", like {wrong.size - 1:,} others" if wrong.size > 1 else ""
                length = array[wrong[0]]
                raise ValueError(f"sample {wrong[0]}{of} has length {length}: {fault}{more}")
        return np.maximum(array.astype(np.min_scalar_type(self.max_tokens)), 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's batches. Epochs are counted anyway if this is never called."""
        self.epoch, self._epoch_is_set = int(epoch), True

    @property
    def sampler(self) -> "Buckets":
        """Itself, since frameworks call `batch_sampler.sampler.set_epoch`."""
        return self

    def _stoker_bind(self, dataset: Any) -> None:
        """Check that the lengths are this dataset's, and follow it if it is a weighted Mix."""
        if isinstance(dataset, Mix) and self._by_source is not None:
            if dataset is self._mix:
                return
            named = per_source(dataset._names, "lengths", self._by_source)
            for (name, own), source in zip(named, dataset._sources, strict=True):
                _check_count(len(own), source, f"source {name!r}")
                if type(source) is Mix and source._is_weighted:
                    raise ValueError(
                        f"Buckets cannot follow source {name!r}, itself a weighted Mix"
                    )
            self._sources = [own for _, own in named]
            self._lengths = np.concatenate(self._sources)
            self._mix, self._fixed_sizes, self._batch_count = dataset, None, None
        elif hasattr(dataset, "__len__"):
            _check_count(len(self._lengths), dataset, "the dataset")

    def _stoker_mark(self) -> tuple[int, ...]:
        return self._checksum, self.max_tokens, self.max_samples or 0, self.shuffle, self.seed

    def _moving_mix(self) -> Mix | None:
        return self._mix if self._mix is not None and self._mix._is_weighted else None

    def _lengths_in(self, epoch: int) -> np.ndarray:
        mix = self._moving_mix()
        return self._lengths if mix is None else mix._lengths_in(self._sources, epoch)

    def _sizes(self, lengths: np.ndarray) -> np.ndarray:
        if self._fixed_sizes is None or self._moving_mix() is not None:
            limits = self.max_tokens, self.max_samples or self.max_tokens
            self._fixed_sizes = length_spans.batch_sizes(lengths, *limits, jitters=self.shuffle)
        return self._fixed_sizes

    def _count(self) -> int:
        """Batches over all ranks. It is the same in every epoch, as Lightning needs it to be."""
        if self._batch_count is None:
            lengths = self._lengths_in(0)
            self._batch_count = len(self._sizes(lengths))
            if (mix := self._moving_mix()) is not None:
                # Other epochs draw other samples, so leave room for six standard deviations.
                sources = zip(self._sources, mix._counts, strict=True)
                variance = sum(count % len(own) * float(own.var()) for own, count in sources)
                spare = 1 + 6 * math.sqrt(2 * variance) / float(lengths.sum(dtype=np.int64))
                self._batch_count = min(len(lengths), math.ceil(self._batch_count * spare) + 1)
        return self._batch_count

    def __len__(self) -> int:
        return math.ceil(self._count() / ranks_of(self)[1])

    def __iter__(self) -> Iterator[list[int]]:
        self._passes += 1
        yield from self._stoker_batches(0 if self._mix else self._passes - 1)

    def _stoker_batches(
        self, epoch: int, deals: Sequence[Sequence[int]] = (), skip: int = 0
    ) -> Iterator[list[int]]:
        """The epoch after other world sizes took their `deals`, and this one `skip` steps."""
        rank, world = ranks_of(self)
        count, lengths = self._count(), self._lengths_in(epoch)
        seed = [self.seed, self.epoch if self._epoch_is_set else epoch]
        rng = np.random.default_rng(seed) if self.shuffle else None
        sizes = self._sizes(lengths)
        order = length_spans.by_length(lengths, rng)
        spans = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)
        for earlier_world, steps, _ in deals:
            left = length_spans.steps(spans, count, earlier_world, rng)[steps:].reshape(-1, 2)
            spans, count = np.unique(left[left[:, 1] > 0], axis=0), 0
        for start, size in length_spans.steps(spans, count, world, rng)[skip:, rank]:
            yield order[start : start + abs(size)].tolist()


def _check_count(count: int, dataset: Any, name: str) -> None:
    if count != len(dataset):
        raise ValueError(f"Buckets has {count:,} lengths, but {name} has {len(dataset):,} samples")
