"""One reader's pass over a Mix of streams, and the state that it leaves to the next epoch."""

import contextlib
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from stoker._sampling.foreign_reader import ForeignReader
from stoker._sampling.reader import Reader
from stoker._sampling.shard_reader import PLACE
from stoker._sampling.stream import Stream
from stoker._sampling.stream_laps import StreamLaps
from stoker._util.errors import StokerError

State = dict[str, Any]
_BY_SOURCE = "given", "earlier", "limits", "in_lap"
_NOTHING = object()


class MixReader(Iterator[Any]):
    """An iterator that takes each sample from the source whose turn it is.

    Without a length, it ends when a source has given a whole lap's worth. For one that carries
    on from the last epoch, that is the rest of its lap and the start of the next.
    """

    def __init__(self, dataset: Any, reader: Reader) -> None:
        """The `reader`'s epoch is the one in which the sources were begun."""
        self.survives_errors = True
        self.source = 0  # Of the latest sample.
        self.latest: dict[int, Any] = {}  # Each source's last sample, to check a replay by.
        self._mix, self._reader = dataset, reader
        self._parts = (shares := dataset._scaled_shares()) / shares.sum()
        count = len(dataset._names)
        self._given = [0] * count  # Samples in this epoch.
        self._in_lap = [0] * count
        self._earlier = [False] * count  # Whether the lap began in an earlier epoch.
        self._limits: list[int | None] = [None] * count  # Of `_given`.
        self._empty_laps = [0] * count  # In a row.
        self._gone: list[int] = []  # Sources that are no longer picked.
        self._step = 0  # Picks made.
        self._rows = 0  # That the latest pick has yet to give.
        self._left: int | None = dataset._quota_of(reader)
        self._upcoming: list[int] = []
        self._has_failed = False
        self._times: dict[int, tuple[int, float]] = {}
        self._readers = [self._open(number) for number in range(count)]

    def _open(self, number: int) -> Any:
        source, length = self._mix._stoker_sources[number], self._mix._length
        if not isinstance(source, Stream):
            return ForeignReader(source, self._reader)
        return StreamLaps(source, self._reader, length and length * Fraction(self._parts[number]))

    def _foreign(self) -> list[ForeignReader]:
        return [one for one in self._readers if isinstance(one, ForeignReader)]

    def compare_by(self, digest: Callable[[Any], int | None]) -> None:
        """Let sources without a state be recognised when they are opened again."""
        for one in self._foreign():
            one.digest = digest

    def distrust_states(self) -> bool:
        """Leave the sources' own states out from now on. False if they were left out already."""
        trusting = [one for one in self._foreign() if one.trusts_state]
        for one in trusting:
            one.trusts_state = False
        return bool(trusting)

    def is_split_by_source(self) -> bool:
        """Whether no other reader may give the latest sample, and only its source sees to that."""
        return isinstance(one := self._readers[self.source], ForeignReader) and not one.lap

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
            if self._given[number] == self._limits[number]:
                self._left = 0
                break
            try:
                sample = next(self._readers[number], _NOTHING)
            except Exception as error:  # The same source is asked again, so weights still hold.
                self._has_failed = True
                self._given[number] += 1
                self._in_lap[number] += 1
                if not hasattr(error, PLACE):
                    where = f"an item of source {self._mix._names[number]!r}"
                    with contextlib.suppress(Exception):
                        setattr(error, PLACE, (where, None))
                raise
            if sample is _NOTHING:
                if self._has_failed and not self._readers[number].survives_errors:
                    self._give_up()  # Its error is then raised, not skipped.
                else:
                    self._ran_out(number)
                continue
            count, seconds = self._times.get(number, (0, 0.0))
            self._times[number] = count + 1, seconds + time.perf_counter() - started
            self.latest[number], self._has_failed = sample, False
            self._given[number] += 1
            self._in_lap[number] += 1
            self._rows -= 1
            self._left = self._left and self._left - 1
            return (sample, number) if self._mix._with_source else sample
        raise StopIteration

    def _give_up(self) -> None:
        self.survives_errors, self._left = False, 0

    def _ran_out(self, number: int) -> None:
        source, size = self._readers[number], self._in_lap[number]
        self._empty_laps[number] = 0 if size else self._empty_laps[number] + 1
        if not size and self._empty_laps[number] >= source.laps_to_find_a_sample():
            self._give_up()
            text = f"source {self._mix._names[number]!r} of the Mix has no samples"
            rank, world, worker, workers = self._reader[:4]
            if world * workers > 1 and isinstance(source, ForeignReader):
                text += (
                    f" for worker {worker} of rank {rank}, so it cannot get its weight. Give it "
                    "more shards, use fewer workers, or read it through stoker.Stream."
                )
            raise StokerError(text)
        if self._left is None and not self._earlier[number]:
            self._left = 0
            return
        if self._left is None and self._given[number]:
            self._limits[number] = max(size, self._given[number])
        source.start_again()
        self._in_lap[number], self._earlier[number] = 0, False

    def take_times(self) -> dict[int, tuple[int, float]]:
        times, self._times = self._times, {}
        return times

    def state_dict(self) -> State:
        """It "is_rough" if some source keeps no state. It then serves only for the next epoch."""
        sources = [reader.state_dict() for reader in self._readers]
        return {
            "epoch": self._reader.epoch,
            "reader": self._reader[:4],
            "step": self._step,
            "source": self.source,
            "rows": self._rows,
            "left": self._left,
            **{name: getattr(self, f"_{name}")[:] for name in _BY_SOURCE},
            "sources": sources,
            "is_spent": self._left == 0,
            "is_rough": any(one.get("own", {}) is None for one in sources),
        }

    def load_state_dict(self, state: State) -> None:
        self._reader, self._upcoming = self._reader._replace(epoch=state["epoch"]), []
        self._step, self.source, self._rows = state["step"], state["source"], state["rows"]
        self._left = state["left"]
        for name in state.keys() & _BY_SOURCE:
            setattr(self, f"_{name}", list(state[name]))
        self._readers = [self._open(number) for number in range(len(self._readers))]
        for reader, saved in zip(self._readers, state["sources"], strict=True):
            reader.load_state_dict(saved)

    @classmethod
    def deal_again(cls, dataset: Any, states: list[State], reader: Reader) -> State:
        """The state of `reader`, if it and its peers take over what these have left."""
        copies = [cls(dataset, Reader(*state["reader"])) for state in states]
        for copy, state in zip(copies, states, strict=True):
            copy.load_state_dict(state)
        parts, sources = reader.world * reader.workers, range(len(dataset._names))
        dealt: State = {name: [] for name in (*_BY_SOURCE, "sources")}
        for n in sources:
            laps = StreamLaps.deal_again([copy._readers[n] for copy in copies], reader)
            latest = [one for one in states if one["sources"][n]["lap"] == laps["lap"]]
            limits = [one["limits"][n] for one in states if one["limits"][n] is not None]
            given = sum(one["given"][n] for one in states) // parts
            limit = sum(limits) * len(states) // len(limits) // parts if limits else None
            dealt["sources"].append(laps)
            dealt["given"].append(given)
            dealt["limits"].append(limit and max(limit, given))
            dealt["in_lap"].append(sum(one["in_lap"][n] for one in latest) // parts)
            dealt["earlier"].append(all(one["earlier"][n] for one in states))
        return states[0] | dealt | cls._left_for(dataset, states, reader)

    @staticmethod
    def _left_for(dataset: Any, states: list[State], reader: Reader) -> State:
        left: int | None = sum(state["left"] or 0 for state in states)
        if dataset._length is None and not all(state["is_spent"] for state in states):
            left = None
        own = left and dataset._quota(-(-left // reader.world), reader)
        return {"left": own, "rows": 0, "is_spent": left == 0}


def carried(dataset: Any, state: State, reader: Reader) -> State:
    """The state at the start of the epoch after the one that has reached `state`."""
    count, left = len(dataset._names), dataset._quota_of(reader)
    return state | {
        "step": 0 if dataset._batch_sizes else state["step"],  # Or `len(loader)` would vary.
        "rows": 0,
        "left": left,
        "is_spent": left == 0,
        "given": [0] * count,
        "earlier": [True] * count,
        "limits": [None] * count,
    }
