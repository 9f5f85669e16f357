"""Activity and memory over time, in a fixed number of bins that widen as the run goes on."""

from dataclasses import dataclass, field

BINS = 480
_MOST_TRACKS = 96

# Rank, loader and worker. The training loop has no loader, and in-process loading no worker.
TrackKey = tuple[int, int | None, int | None]


@dataclass
class Track:
    """One process's busy time and memory in each bin."""

    busy: list[float] = field(default_factory=lambda: [0.0] * BINS)
    memory: list[int | None] = field(default_factory=lambda: [None] * BINS)
    first: float = float("inf")
    last: float = 0.0


class Timeline:
    """A track for each process, over shared bins."""

    def __init__(self) -> None:
        self.origin = 0.0
        self.width = 0.005
        self.tracks: dict[TrackKey, Track] = {}

    def add(self, key: TrackKey, spans: list[list[float]], now: float, memory: int | None) -> None:
        if key not in self.tracks and len(self.tracks) >= _MOST_TRACKS:
            return
        track = self.tracks.setdefault(key, Track())
        while now - self.origin >= BINS * self.width:
            self._widen()
        for start, end, seconds in spans:
            start, end = max(0.0, start - self.origin), max(0.0, end - self.origin)
            track.first, track.last = min(track.first, start), max(track.last, end)
            for at in range(self._bin(start), self._bin(end) + 1):
                overlap = min(end, (at + 1) * self.width) - max(start, at * self.width)
                track.busy[at] += seconds * overlap / (end - start) if end > start else 0
        if memory is not None:
            track.memory[self._bin(now - self.origin)] = memory

    def _bin(self, seconds: float) -> int:
        return max(0, min(BINS - 1, int(seconds / self.width)))

    def _widen(self) -> None:
        self.width *= 2
        for track in self.tracks.values():
            busy = [track.busy[at] + track.busy[at + 1] for at in range(0, BINS, 2)]
            memory = [track.memory[at + 1] or track.memory[at] for at in range(0, BINS, 2)]
            track.busy = busy + [0.0] * (BINS // 2)
            track.memory = memory + [None] * (BINS // 2)
