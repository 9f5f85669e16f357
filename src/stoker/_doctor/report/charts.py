"""What the page's two charts show, in seconds and bytes. The template draws it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from stoker._doctor.run import Run
from stoker._doctor.timeline import Track

_SHADES = 6


class ChartRow(NamedTuple):
    """One training loop or worker."""

    name: str
    is_loop: bool
    track: Track


class Charts:
    """A run's timeline, ready to be drawn."""

    def __init__(self, run: Run) -> None:
        order = {None: 0} | {number: at for at, number in enumerate(run.loaders, 1)}
        tracks, self._bin_seconds = run.timeline.tracks, run.timeline.width
        self.rows = []
        for rank, loader, worker in sorted(tracks, key=lambda key: (key[0], order[key[1]], key[2])):
            name = "training loop" if loader is None else f"worker {worker}"
            if loader is not None and len(run.loaders) > 1:
                name = f"L{order[loader]} {name}"
            if len(run.ranks) > 1:
                name = f"rank {rank} {name.removeprefix('training ')}"
            if (track := tracks[rank, loader, worker]).last:
                self.rows.append(ChartRow(name, loader is None, track))
        self.seconds = max([self._bin_seconds, *(row.track.last for row in self.rows)])
        self.peak = max((one or 0 for row in self.rows for one in row.track.memory), default=0)

    @staticmethod
    def ticks(top: float, count: int) -> list[float]:
        """About `count` round numbers from 0 to `top`."""
        unit = 10 ** math.floor(math.log10(top / count))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= top / count)
        return [step * at for at in range(int(top / step) + 1)]

    def bands(self, track: Track) -> Iterator[tuple[float, float, float]]:
        """The start, end and busy share of each stretch of bins that are about equally busy."""
        at, width = 0, self._bin_seconds
        shades = (min(_SHADES, round(_SHADES * busy / width)) for busy in track.busy)
        for shade, bins in itertools.groupby(shades):
            start, at = at, at + len(list(bins))
            if shade:
                yield start * width, min(at * width, track.last), shade / _SHADES

    def memory(self, track: Track) -> list[tuple[float, int]]:
        """The time and the bytes of each reading."""
        times = (min(self.seconds, (at + 0.5) * self._bin_seconds) for at in itertools.count())
        return [(t, size) for t, size in zip(times, track.memory, strict=False) if size is not None]
