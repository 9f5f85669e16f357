"""`Stream`: shards that all ranks and workers read between them, each sample once."""

import itertools
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from stoker._sampling.arguments import given_ranks, whole_number
from stoker._sampling.reader import Reader, announced, current_reader, nested_reader
from stoker._sampling.samplers import rank_and_world
from stoker._sampling.shard_pieces import MOST_SHARDS
from stoker._sampling.shard_reader import Failed, ShardReader
from stoker._sampling.whole_shards import alone

_MOST_FAILURES_IN_A_ROW = 100  # A shard that only ever raises must still come to an end.
Opener = Callable[[int, Iterator[int]], Iterator[tuple[int, Any]]]


class SplitStream(IterableDataset[Any]):
    """A stream that splits itself among ranks and workers, and counts its epochs unless told."""

    epoch = 0
    _epoch_is_set = False
    _passes = 0
    _ranks: tuple[int, int] | None = None
    _stoker_given_ranks: tuple[int, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Epochs are counted anyway if this is never called."""
        self.epoch, self._epoch_is_set = int(epoch), True

    def __iter__(self) -> Iterator[Any]:
        reader = current_reader(self._passes, self._ranks)
        if announced.reader is None and nested_reader() is None:
            self._passes += 1
        if self._stoker_given_ranks is not None and not reader.is_dealt:
            rank, world = self._stoker_given_ranks
            reader = reader._replace(rank=rank, world=world)
        return self._stoker_open(reader)

    def _epoch_for(self, reader: Reader) -> int:
        return self.epoch if self._epoch_is_set else reader.epoch

    def __getstate__(self) -> dict[str, Any]:
        ranks = rank_and_world()  # A spawned worker of another loader could not find them out.
        return vars(self) | {"_ranks": ranks if ranks[1] > 1 else self._ranks}

    def _stoker_open(self, reader: Reader) -> Any:
        """An iterator with `state_dict` and `load_state_dict`, which reads nothing until asked."""
        raise NotImplementedError

    def _stoker_can_deal_again(self) -> bool:
        return True

    def _stoker_deal_again(self, states: list[dict[str, Any]], reader: Reader) -> dict[str, Any]:
        """The state of `reader`, if it and its peers take over what these iterators have left."""
        raise NotImplementedError

    def _stoker_mark(self) -> str:
        """What must be the same for a saved position to mean the same."""
        raise NotImplementedError


class Stream(SplitStream):
    """An `IterableDataset` over `shards`, whose samples `read(shard)` yields.

    An epoch has every sample once, over all ranks and workers. With a `shuffle_buffer` of that many
    samples in each worker, shards and samples come in a new order each epoch. `read` must give the
    same samples in the same order whenever it is called, each as a new object.

    `rank` and `num_replicas` choose this process's share, as for a `DistributedSampler`.
    """

    __module__ = "stoker"

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        shuffle_buffer: int = 0,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        if isinstance(shards, str | bytes | Mapping) or not isinstance(shards, Iterable):
            raise TypeError(f"shards must be a list, such as of paths, not {shards!r:.100}")
        if isinstance(shards, set | frozenset):
            raise TypeError("shards must have the same order on every rank: pass sorted(shards)")
        if not callable(read):
            raise TypeError(f"read must be a function that yields a shard's samples, not {read!r}")
        self.shards = list(itertools.islice(shards, MOST_SHARDS + 1))
        if not 0 < len(self.shards) <= MOST_SHARDS:
            raise ValueError(f"a Stream needs from 1 to {MOST_SHARDS:,} shards")
        self.read = read
        self.shuffle_buffer = whole_number(
            "shuffle_buffer", shuffle_buffer, least=0, most=sys.maxsize
        )
        self.seed = whole_number("seed", seed, least=0)
        self._stoker_given_ranks = given_ranks(rank, num_replicas)

    def _stoker_open(self, reader: Reader, lap: int = 0) -> ShardReader:
        return ShardReader(self, reader._replace(epoch=self._epoch_for(reader)), lap)

    def _stoker_deal_again(self, states: list[dict[str, Any]], reader: Reader) -> dict[str, Any]:
        return ShardReader.deal_again(states, reader)

    def _stoker_mark(self) -> str:
        paths = (one for one in self.shards if isinstance(one, str | os.PathLike))
        names = os.fsencode("/".join(os.path.basename(path).partition("?")[0] for path in paths))
        return (
            f"{len(self.shards)} shards with checksum {zlib.crc32(names):08x} of their names, "
            f"shuffle_buffer={self.shuffle_buffer} and seed={self.seed}"
        )

    def _order(self, epoch: int) -> Any:
        count, rng = len(self.shards), np.random.default_rng([self.seed, epoch])
        return rng.permutation(count) if self.shuffle_buffer else range(count)

    def _opener(self, reader: Reader) -> Opener:
        """A function from a place in the epoch and rising indices, to each index and its sample."""
        order = self._order(reader.epoch)

        def select(place: int, wanted: Iterator[int]) -> Iterator[tuple[int, Any]]:
            pairs = self._select(self.shards[order[place]], wanted)
            return pairs if reader.is_old else alone(pairs, reader)

        return select

    def _select(self, shard: Any, wanted: Iterator[int]) -> Iterator[tuple[int, Any]]:
        if (target := next(wanted, -1)) < 0:
            return
        for index, sample in enumerate(self._samples(shard)):
            if index == target:
                yield index, sample
                if (target := next(wanted, -1)) < 0:
                    return
            elif type(sample) is Failed and sample.ends_shard:  # It may not have failed for others.
                yield target, sample

    def _samples(self, shard: Any) -> Iterator[Any]:
        """Each sample, or a `Failed` in its place. Some iterators go on after they have raised."""
        samples, index, failures, failed = None, 0, 0, None
        while failures < _MOST_FAILURES_IN_A_ROW:
            try:
                samples = iter(self.read(shard)) if samples is None else samples
                for sample in samples:
                    if failed is not None:
                        yield failed
                        failed, failures = None, 0
                    yield sample
                    index += 1
                break
            except Exception as error:
                if failed is not None:
                    yield failed
                failed = Failed(error, f"position {index} of shard {shard!r:.200}", (shard, index))
                index, failures = index + 1, failures + 1
                if samples is None:
                    break
        if failed is not None:
            failed.ends_shard = True
            yield failed


class IndexedStream(Stream):
    """A map-style dataset as a stream, in a new order each epoch."""

    def __init__(self, dataset: Any, name: Any, seed: int) -> None:
        super().__init__([name], iter, seed=seed)
        self.dataset = dataset

    def _stoker_mark(self) -> str:
        return f"{len(self.dataset)} samples"

    def _opener(self, reader: Reader) -> Opener:
        order = np.arange(len(self.dataset), dtype=np.min_scalar_type(len(self.dataset)))
        np.random.default_rng([self.seed, reader.epoch]).shuffle(order)

        def select(place: int, wanted: Iterator[int]) -> Iterator[tuple[int, Any]]:
            for index in itertools.takewhile(len(order).__gt__, wanted):
                try:
                    sample = self.dataset[key := int(order[index])]
                except Exception as error:
                    name = self.shards[0]
                    sample = Failed(error, f"sample {key} of source {name!r}", (name, key))
                yield index, sample

        return select
