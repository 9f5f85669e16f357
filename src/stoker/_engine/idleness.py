"""Whether too few batches are in flight, going by how long the workers have nothing to do."""

from collections.abc import Iterable

_WINDOW = 32  # Batches.
# Shares of the time that may be idle before further batches are worth their memory:
_OF_THE_BUSIEST = 0.15  # On a shared host, cores take turns at being a third slower.
_ON_AVERAGE = 0.25
_ON_AVERAGE_IF_UNEVEN = 0.02
_CHANCE = 0.3  # Of one batch's time, which a short window may lose by bad luck.


class Idleness:
    """The parts of a split batch end at different times, and the early workers wait for the last.

    If the same worker is always last, as on a slower core, more batches in flight gain nothing.
    So the average is tolerated more than the busiest worker's idle time, until samples have
    proved to be uneven.
    """

    def __init__(self, workers: int) -> None:
        self._idle = [0.0] * workers
        self._since: float | None = None  # Start-up does not count.
        self._batches = 0

    def add(self, idle_workers: Iterable[int], seconds: float) -> None:
        """The loop has waited for a batch while these workers had no task."""
        for worker in idle_workers:
            self._idle[worker] += seconds

    def wants_more(self, now: float, is_uneven: bool) -> bool:
        """Call as each batch is delivered."""
        wanted = False
        if self._since is not None:
            self._batches += 1
            seconds = now - self._since
            least, average = min(self._idle), sum(self._idle) / len(self._idle)
            excess = max(
                least - seconds * _OF_THE_BUSIEST,
                average - seconds * (_ON_AVERAGE_IF_UNEVEN if is_uneven else _ON_AVERAGE),
            )
            wanted = excess > _CHANCE * seconds / self._batches
        if wanted or self._since is None or self._batches == _WINDOW:
            self._idle = [0.0] * len(self._idle)
            self._since, self._batches = now, 0
        return wanted
