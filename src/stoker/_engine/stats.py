"""What `loader.stats()` reports."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class SourceStats:
    """Totals for one source of a Mix."""

    samples: int = 0
    seconds: float = 0.0  # Inside the source's `__getitem__`, over all workers.


@dataclass
class Stats:
    """Totals over all of a loader's epochs."""

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0  # That the loop spent inside `next()`.
    peak_bytes: int = 0  # The most that batches in flight took, with the one in use.
    restarts: int = 0  # Workers that died, stuck or outgrew their memory, and were replaced.
    skipped: list[Any] = field(default_factory=list)  # Indices, each listed once.
    sources: dict[Any, SourceStats] = field(default_factory=dict)  # For a Mix.
    speedups: dict[str, int] = field(default_factory=dict)  # Samples that took each fast path.
    slow_paths: dict[str, int] = field(default_factory=dict)  # Samples that did not, by reason.

    def _copy(self) -> "Stats":
        return replace(self, **{name: copy.copy(value) for name, value in vars(self).items()})

    def _add_speedups(self, taken: dict[str, int], declined: dict[str, int]) -> None:
        for totals, counts in ((self.speedups, taken), (self.slow_paths, declined)):
            for name, samples in counts.items():
                totals[name] = totals.get(name, 0) + samples

    def _add_sources(self, names: list[Any], times: dict[int, tuple[int, float]]) -> None:
        for source, (samples, seconds) in times.items():
            before = self.sources.get(names[source], SourceStats())
            self.sources[names[source]] = SourceStats(
                before.samples + samples, before.seconds + seconds
            )
