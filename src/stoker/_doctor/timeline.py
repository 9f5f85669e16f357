"""Activity and memory over time, in a fixed number of bins that widen as the run goes on."""

from dataclasses import dataclass, field

BINS = 480
_MOST_LANES = 96

# Rank, loader and worker. The training loop has no loader, and in-process loading no worker.
LaneKey = tuple[int, int | None, int | None]


@dataclass
class Lane:
    busy: list[float] = field(default_factory=lambda: [0.0] * BINS)
    memory: list[int | None] = field(default_factory=lambda: [None] * BINS)
    first: float = float("inf")
    last: float = 0.0


class Timeline:
    def __init__(self) -> None:
        self.origin = 0.0
        self.width = 0.005
        self.lanes: dict[LaneKey, Lane] = {}

    def add(self, key: LaneKey, spans: list[list[float]], now: float, memory: int | None) -> None:
        if key not in self.lanes and len(self.lanes) >= _MOST_LANES:
            return
        lane = self.lanes.setdefault(key, Lane())
        while now - self.origin >= BINS * self.width:
            self._widen()
        for start, end, seconds in spans:
            start, end = max(0.0, start - self.origin), max(0.0, end - self.origin)
            lane.first, lane.last = min(lane.first, start), max(lane.last, end)
            for at in range(self._bin(start), self._bin(end) + 1):
                overlap = min(end, (at + 1) * self.width) - max(start, at * self.width)
                lane.busy[at] += seconds * overlap / (end - start) if end > start else 0
        if memory is not None:
            lane.memory[self._bin(now - self.origin)] = memory

    def _bin(self, seconds: float) -> int:
        return max(0, min(BINS - 1, int(seconds / self.width)))

    def _widen(self) -> None:
        self.width *= 2
        for lane in self.lanes.values():
            busy = [lane.busy[at] + lane.busy[at + 1] for at in range(0, BINS, 2)]
            memory = [lane.memory[at + 1] or lane.memory[at] for at in range(0, BINS, 2)]
            lane.busy = busy + [0.0] * (BINS // 2)
            lane.memory = memory + [None] * (BINS // 2)
