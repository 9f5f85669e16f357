"""What `Mix` returns if any source is a stream, and one reader's pass over it."""

import contextlib
import math
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from stoker._rng.seeds import mix
from stoker._sampling.arguments import PerSource, batch_sizes_of, shares_of, size_of, whole_number
from stoker._sampling.foreign_reader import ForeignReader
from stoker._sampling.reader import Reader, given_ranks_of, ranks_of
from stoker._sampling.shard_reader import PLACE
from stoker._sampling.stream import IndexedStream, SplitStream, Stream
from stoker._util.errors import warn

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
        self._length = None if length is None else whole_number("length", length)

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
        return math.ceil(self._length / ranks_of(None, self)[1])

    def __bool__(self) -> bool:
        return True

    def _stoker_count_batches(self, workers: int, drop_last: bool) -> int:
        """This rank's batches under `batch_sizes`. They are as many in every epoch."""
        sizes, count = np.array(self._batch_sizes), 0
        for worker in range(workers):
            left = self._quota(len(self), Reader(worker=worker, workers=workers))
            picks = self._picks(worker, 0, ())
            while left > 0:
                ends = np.cumsum(sizes[next(picks)])
                count += int((ends <= left).sum())
                count += ends[-1] > left and left not in ends and not drop_last
                left -= int(ends[-1])
        return int(count)

    def _quota(self, samples: int, reader: Reader) -> int:
        """A worker's part of its rank's samples, in whole batches up to the last."""
        size = 1 if self._batch_sizes else reader.batch_size
        batches, rest = divmod(samples, size)
        own = len(range(reader.worker, batches, reader.workers)) * size
        return own + rest * (batches % reader.workers == reader.worker)

    def _picks(self, worker: int, start: int, gone: Sequence[int]) -> Iterator[np.ndarray]:
        """The source of each sample, or of each batch under `batch_sizes`. All ranks agree."""
        shares = np.array(self._shares, np.float64) / (self._batch_sizes or 1)
        shares[list(gone)] = 0
        live = np.flatnonzero(shares)
        bounds = np.cumsum(shares[live])[:-1] / shares.sum()
        while True:
            steps = np.arange(start, start := start + _PICKS_AT_ONCE, dtype=np.uint64)
            points = (steps * _GOLDEN + np.uint64(mix(0, worker))) / 2.0**64
            yield live[np.searchsorted(bounds, points, "right")]

    def _stoker_open(self, reader: Reader) -> "MixReader":
        return MixReader(self, reader._replace(epoch=self._epoch_for(reader)))

    def _stoker_can_deal_again(self) -> bool:
        return all(isinstance(source, Stream) for source in self._stoker_sources)

    def _stoker_deal_again(self, states: list[dict[str, Any]], reader: Reader) -> dict[str, Any]:
        left = None if self._length is None else sum(state["left"] for state in states)
        sources = [
            source._stoker_deal_again([state["sources"][number] for state in states], reader)
            for number, source in enumerate(self._stoker_sources)
        ]
        laps = [max(each) for each in zip(*(state["laps"] for state in states), strict=True)]
        return states[0] | {
            "left": left and self._quota(math.ceil(left / reader.world), reader),
            "laps": laps,
            "sources": sources,
            "has_read": [True] * len(sources),
            "gone": [],
            "rows": 0,
            "is_spent": left == 0,
        }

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


class MixReader:
    """An iterator that takes each sample from the source whose turn it is."""

    def __init__(self, dataset: StreamMix, reader: Reader) -> None:
        self.survives_errors = True
        self.source = 0  # Of the latest sample.
        self.latest: dict[int, Any] = {}  # Each source's last sample, to check a replay by.
        self._mix, self._reader = dataset, reader
        count = len(dataset._names)
        self._laps, self._has_read = [0] * count, [False] * count
        self._readers = [self._open(number) for number in range(count)]
        self._gone: list[int] = []  # Sources that have nothing for this reader.
        self._step = 0  # Picks made.
        self._rows = 0  # That the latest pick has yet to give.
        self._left: int | None = None
        if dataset._length is not None:
            self._left = dataset._quota(math.ceil(dataset._length / reader.world), reader)
        self._upcoming: list[int] = []
        self._has_failed = False
        self._times: dict[int, tuple[int, float]] = {}

    def _open(self, number: int) -> Any:
        source = self._mix._stoker_sources[number]
        if isinstance(source, Stream):
            return source._stoker_open(self._reader, self._laps[number])
        return ForeignReader(source, self._reader)

    def __iter__(self) -> "MixReader":
        return self

    def batch_size(self) -> int:
        """The samples that the next pick is for."""
        if not self._rows:
            if not self._upcoming:
                picks = self._mix._picks(self._reader.worker, self._step, self._gone)
                self._upcoming = next(picks)[::-1].tolist()
            self.source, self._step = self._upcoming.pop(), self._step + 1
            self._rows = self._mix._batch_sizes[self.source] if self._mix._batch_sizes else 1
        return self._rows

    def __next__(self) -> Any:
        while self._left != 0:
            if not self._rows:
                self.batch_size()
            number, started = self.source, time.perf_counter()
            try:
                sample = next(self._readers[number])
            except StopIteration:
                self._ran_out(number)
                continue
            except Exception as error:  # The same source is asked again, so weights still hold.
                self._has_failed = self._has_read[number] = True
                if not hasattr(error, PLACE):
                    with contextlib.suppress(Exception):
                        setattr(error, PLACE, (f"an item of source {self._name(number)}", None))
                raise
            count, seconds = self._times.get(number, (0, 0.0))
            self._times[number] = count + 1, seconds + time.perf_counter() - started
            self.latest[number], self._has_read[number], self._has_failed = sample, True, False
            self._rows -= 1
            self._left = self._left and self._left - 1
            return (sample, number) if self._mix._with_source else sample
        raise StopIteration

    def _name(self, number: int) -> str:
        return repr(self._mix._names[number])

    def _ran_out(self, number: int) -> None:
        if self._has_failed and not self._readers[number].survives_errors:
            self.survives_errors, self._left = False, 0  # Its error is then raised, not skipped.
        elif not self._has_read[number]:
            self._gone.append(number)
            self._upcoming, self._rows = [], 0
            if len(self._gone) == np.count_nonzero(self._mix._shares):
                self._left = 0
            warn(
                f"Source {self._name(number)} of the Mix has no samples for some workers, so it "
                "gets less than its weight. Give it more shards, or use fewer workers."
            )
        elif self._left is None:
            self._left = 0
        else:
            self._laps[number] += 1
            self._readers[number], self._has_read[number] = self._open(number), False

    def take_times(self) -> dict[int, tuple[int, float]]:
        times, self._times = self._times, {}
        return times

    def state_dict(self) -> dict[str, Any] | None:
        """None if some source keeps no state."""
        sources = [reader.state_dict() for reader in self._readers]
        if None in sources:
            return None
        return {
            "epoch": self._reader.epoch,
            "step": self._step,
            "source": self.source,
            "rows": self._rows,
            "left": self._left,
            "laps": self._laps[:],
            "has_read": self._has_read[:],
            "gone": self._gone[:],
            "sources": sources,
            "is_spent": self._left == 0,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader, self._upcoming = self._reader._replace(epoch=state["epoch"]), []
        self._step, self.source, self._rows = state["step"], state["source"], state["rows"]
        self._left, self._laps = state["left"], list(state["laps"])
        self._has_read, self._gone = list(state["has_read"]), list(state["gone"])
        for reader, saved in zip(self._readers, state["sources"], strict=True):
            reader.load_state_dict(saved)
