"""A shuffle that reads a few shards at a time, for packs that outgrow the cache or the RAM."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from stoker._system.host import has_joined
from stoker._util.errors import StokerError

_WINDOW = 8
_Run = tuple[int, int, int]  # shard, first index, index after the last


class ShardSampler(DistributedSampler[int]):
    """A sampler that shuffles the shards, and then the samples of a few shards at a time.

    It is a DistributedSampler because frameworks leave those in place, and call their `set_epoch`.
    """

    _is_given_ranks = True

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        window: int | None = None,
    ) -> None:
        self._is_given_ranks = num_replicas is not None or rank is not None
        self._alone = not (self._is_given_ranks or has_joined())
        if self._alone:
            num_replicas, rank = 1, 0
        super().__init__(dataset, num_replicas, rank, True, seed, drop_last)
        if window is None:
            # One window is being read, the one before it finished, and the next one fetched.
            room = dataset._shards().room()
            window = _WINDOW if room is None else max(1, min(_WINDOW, room // 3))
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        self._window = window

    def _adopt_process_group(self) -> None:
        """A trainer may start the process group after the sampler was made."""
        if self._alone and has_joined():
            self._split(None, None)

    def _split(self, rank: int | None, num_replicas: int | None) -> None:
        epoch, self._alone = self.epoch, False
        super().__init__(self.dataset, num_replicas, rank, True, self.seed, self.drop_last)
        self.epoch = epoch

    @property
    def _stoker_given_ranks(self) -> tuple[int, int] | None:
        self._adopt_process_group()
        return (self.rank, self.num_replicas) if self._is_given_ranks else None

    @_stoker_given_ranks.setter
    def _stoker_given_ranks(self, ranks: tuple[int, int]) -> None:
        self._is_given_ranks = True
        self._split(*ranks)

    def __len__(self) -> int:
        self._adopt_process_group()
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        return _ShardSamplerIterator(self)

    def _settings(self) -> dict[str, int]:
        """What the order follows from, beside the epoch and the rank."""
        self._adopt_process_group()
        return {
            "version": 1,
            "seed": int(self.seed),
            "window": self._window,
            "num_replicas": self.num_replicas,
            "length": self.num_samples,
        }

    def _indices(self, epoch: int, skip: int) -> Iterator[int]:
        """The epoch's order from place `skip` on. No shard is fetched for what lies before."""
        self._adopt_process_group()
        shards = self.dataset._shards()  # type: ignore[attr-defined]
        runs, room = self._runs(shards.starts, epoch), shards.room()
        windows = [runs[at : at + self._window] for at in range(0, len(runs), self._window)]
        reach = 2 if room is None or room >= 3 * self._window else 1
        for number, window in enumerate(windows):
            if skip >= (size := sum(stop - start for _, start, stop in window)):
                skip -= size
                continue
            soon = itertools.chain(*windows[number : number + reach])
            if room is None or room >= 2 * self._window:
                shards.fetch_ahead([shard for shard, _, _ in soon])
            indices = np.concatenate([np.arange(start, stop) for _, start, stop in window])
            self._random(epoch, 1 + self.rank, number).shuffle(indices)
            for part in np.array_split(indices[skip:], 1 + size // 65536):
                yield from part.tolist()
            skip = 0

    def _runs(self, starts: list[int], epoch: int) -> list[_Run]:
        """Lay the shuffled shards end to end, and cut out a rank's equal part."""
        first, last = self.rank * self.num_samples, (self.rank + 1) * self.num_samples
        runs, at = [], 0
        order = self._random(epoch, 0, 0).permutation(len(starts) - 1).tolist()
        for shard in itertools.cycle(order):
            if at >= last:
                break
            rows = starts[shard + 1] - starts[shard]
            start, stop = max(first - at, 0), min(last - at, rows)
            if start < stop:
                runs.append((shard, starts[shard] + start, starts[shard] + stop))
            at += rows
        # Neighbours then meet their common shard at the same time, and share its download.
        return runs[::-1] if self.rank % 2 else runs

    def _random(self, epoch: int, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, epoch % 2**64, *stream])


class _ShardSamplerIterator(Iterator[int]):
    """One epoch, which a loader can save and resume. It reads the epoch at the first pull."""

    def __init__(self, sampler: ShardSampler) -> None:
        self._sampler, self._given = sampler, 0
        self._epoch: int | None = None
        self._indices: Iterator[int] | None = None

    def __next__(self) -> int:
        if self._indices is None:
            if self._epoch is None:
                self._epoch = int(self._sampler.epoch)
            self._indices = self._sampler._indices(self._epoch, self._given)
        index = next(self._indices)
        self._given += 1
        return index

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank, so that one rank's checkpoint serves them all."""
        return {**self._sampler._settings(), "epoch": self._epoch, "given": self._given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._sampler._settings().items():
            if state.get(name) != value:
                raise StokerError(
                    f"cannot resume: the shard sampler's {name} was {state.get(name)}, "
                    f"and now it is {value}"
                )
        self._epoch, self._given, self._indices = state["epoch"], state["given"], None
