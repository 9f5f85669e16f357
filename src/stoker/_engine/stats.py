"""What `loader.stats()` reports."""

import copy
import operator
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any

from stoker._file_cache.client import CacheStats


@dataclass(frozen=True)
class SourceStats:
    """Totals for one source of a Mix."""

    samples: int = 0
    seconds: float = 0.0  # Inside the source's `__getitem__`, over all workers.


@dataclass
class Rates:
    """What a loader delivered over some time, and how long the loop waited for it."""

    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0  # That the loop spent inside `iter()` and `next()`.
    elapsed_seconds: float = 0.0  # From each epoch's `iter()` to its latest `next()`.

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.elapsed_seconds if self.elapsed_seconds else 0.0

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_seconds / self.elapsed_seconds) if self.elapsed_seconds else 0.0

    def _totals(self) -> tuple[Any, ...]:
        return self.batches, self.samples, self.wait_seconds, self.elapsed_seconds

    def as_dict(self) -> dict[str, float]:
        """Flat numbers, for any logger."""
        names = *(one.name for one in fields(Rates)), "samples_per_second", "wait_share"
        return {name: getattr(self, name) for name in names}


@dataclass
class WorkerTime:
    """The seconds that a loader's workers have spent on tasks."""

    loading: float = 0.0
    reported: float = 0.0  # The part that workers have reported on, which they do now and then.
    blocked: float = 0.0  # Of that part, neither computing nor waiting for a core.

    @property
    def blocked_share(self) -> float:
        return self.blocked / self.reported if self.reported else 0.0

    def since(self, earlier: "WorkerTime") -> "WorkerTime":
        return WorkerTime(*map(operator.sub, astuple(self), astuple(earlier)))


@dataclass
class Stats(Rates):
    """Totals over all of a loader's epochs."""

    peak_bytes: int = 0  # The most that batches in flight took, with the one in use.
    restarts: int = 0  # Workers that died, stuck or outgrew their memory, and were replaced.
    skipped: list[Any] = field(default_factory=list)  # Indices, each listed once.
    sources: dict[Any, SourceStats] = field(default_factory=dict)  # For a Mix.
    speedups: dict[str, int] = field(default_factory=dict)  # Samples that took each fast path.
    slow_paths: dict[str, int] = field(default_factory=dict)  # Samples that did not, by reason.
    cache: CacheStats = CacheStats()  # noqa: RUF009 (it is frozen)
    dropped: int = 0  # Samples that even_ranks="stop" left out.
    repeated: int = 0  # Samples that even_ranks="repeat" delivered again.
    workers: int = 0  # Of the latest epoch, which is of interest with num_workers="auto".
    _before_epoch: Rates = field(default_factory=Rates, repr=False)
    _worker_time: WorkerTime = field(default_factory=WorkerTime, repr=False)

    @property
    def epoch(self) -> Rates:
        """The figures of the current epoch, or of the last one."""
        return Rates(*map(operator.sub, self._totals(), self._before_epoch._totals()))

    def as_dict(self) -> dict[str, float]:
        """Flat numbers for any logger, under names such as "cache/hits"."""
        groups = {
            "epoch": self.epoch.as_dict(),
            "cache": vars(self.cache),
            "speedups": self.speedups,
            "slow_paths": self.slow_paths,
            **{f"sources/{name}": vars(source) for name, source in self.sources.items()},
        }
        counts = "peak_bytes", "restarts", "dropped", "repeated", "workers"
        return {
            **super().as_dict(),
            **{name: getattr(self, name) for name in counts},
            "skipped": len(self.skipped),
            **{f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release pickled other fields.
        vars(self).update({name: state.get(name, one) for name, one in vars(Stats()).items()})

    def _copy(self) -> "Stats":
        return replace(self, **{name: copy.copy(value) for name, value in vars(self).items()})

    def _begin_epoch(self) -> None:
        self._before_epoch = Rates(*self._totals())

    def _add_wait(self, waited: float, elapsed: float) -> None:
        self.wait_seconds += waited
        self.elapsed_seconds += elapsed
