"""Finishing the epoch of a Mix of streams that a state of version 1 or 2 was saved in.

Then each reader kept one share of a source, and began it again by itself. Those states hold
places in such shares, so only the same rules give the rest of their epoch.
"""

from typing import Any

import numpy as np

from stoker._sampling.foreign_reader import ForeignReader
from stoker._sampling.mix_reader import MixReader, State
from stoker._sampling.reader import Reader
from stoker._sampling.shard_reader import ShardReader
from stoker._sampling.stream import Stream


class OldMixReader(MixReader):
    """A `MixReader` with the laps and the state of those versions."""

    def __init__(self, dataset: Any, reader: Reader) -> None:
        self._laps = [0] * len(dataset._names)
        super().__init__(dataset, reader)

    def _open(self, number: int) -> Any:
        if isinstance(source := self._mix._stoker_sources[number], Stream):
            return source._stoker_open(self._reader, self._laps[number])
        return ForeignReader(source, self._reader)

    def _ran_out(self, number: int) -> None:
        if not self._in_lap[number]:
            self._gone.append(number)
            self._upcoming, self._rows = [], 0
            if len(self._gone) == np.count_nonzero(self._mix._shares):
                self._left = 0
        elif self._left is None:
            self._left = 0
        else:
            self._laps[number] += 1
            self._readers[number], self._in_lap[number] = self._open(number), 0

    def state_dict(self) -> State:
        has_read = list(map(bool, self._in_lap))
        own = {"laps": self._laps[:], "has_read": has_read, "gone": self._gone[:]}
        return super().state_dict() | own

    def load_state_dict(self, state: State) -> None:
        self._laps, self._gone = list(state["laps"]), list(state["gone"])
        super().load_state_dict(state | {"in_lap": list(map(int, state["has_read"]))})

    @classmethod
    def deal_again(cls, dataset: Any, states: list[State], reader: Reader) -> State:
        sources = zip(*(state["sources"] for state in states), strict=True)
        laps = [max(each) for each in zip(*(state["laps"] for state in states), strict=True)]
        dealt = {"sources": [ShardReader.deal_again(list(each), reader) for each in sources]}
        dealt |= {"laps": laps, "has_read": [True] * len(laps), "gone": []}  # type: ignore[list-item]
        return states[0] | dealt | cls._left_for(dataset, states, reader)
