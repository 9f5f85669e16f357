"""The summary of each loader that `stoker run` prints as a process ends."""

import os
from collections import Counter
from multiprocessing import util
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from stoker._engine.loader_state import loader_state_of
from stoker._engine.stats import Stats
from stoker._inspect.callers import calling_line
from stoker._inspect.wrappers import shown_dataset
from stoker._launch import exit_report
from stoker._launch.options import Options
from stoker._sampling.samplers import rank_and_world
from stoker._system.host import auto_workers
from stoker._util.sizes import format_bytes

_MOST_LOADERS = 32
_WORTH_A_FLAG = 0.1  # The share of the time spent waiting.
_FROM_FILES = ("jpeg", "np.load", "torch.load")


def rate(per_second: float, unit: str) -> str:
    """Such as "1,250 samples/s", or "0.4 samples/s" where a whole number would say too little."""
    figure = f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"
    return f"{figure} {unit}{'es' if unit == 'batch' else 's'}/s"


class LoaderSummary:
    """The totals of one loader, or of those that one line makes anew for each epoch."""

    def __init__(self, name: str, is_stream: bool) -> None:
        self._name, self._is_stream = name, is_stream
        self._earlier: Counter[str] = Counter()
        self.stats = Stats()
        self.workers = 0
        self.options = Options()
        self.rank = 0

    def carry_on(self, stats: Stats) -> None:
        if stats is not self.stats:
            self._earlier, self.stats = self._totals(), stats

    def _totals(self) -> Counter[str]:
        totals = self._earlier.copy()
        totals.update(self.stats.as_dict())
        totals.update(vars(self.stats._worker_time))
        return totals

    def text(self) -> str | None:
        """Other ranks than the first speak only of what was lost."""
        totals = self._totals()
        lost = [f"{totals[n]:,} {n}" for n in ("skipped", "dropped", "repeated") if totals[n]]
        if not totals["batches"] or (self.rank and not lost):
            return None
        samples, elapsed = totals["samples"], totals["elapsed_seconds"] or 1e-9
        waiting = min(1.0, totals["wait_seconds"] / elapsed)
        taken = [
            f"{name.partition('/')[2]} {min(1, count / max(1, samples)):.0%}"
            for name, count in totals.most_common()
            if name.startswith("speedups/")
        ]
        parts = [f"speedups: {', '.join(taken) or 'none'}"]
        if reads := totals["cache/hits"] + totals["cache/misses"]:
            size = format_bytes(self.stats.cache.bytes)
            parts.append(f"cache: {totals['cache/hits'] / reads:.0%} hits, {size}")
        lines = [
            f"stoker: {self._name}{f' on rank {self.rank}' if self.rank else ''}, "
            f"{self.stats.workers} workers: {samples:,} samples, "
            f"{samples / elapsed:,.0f} samples/s, "
            f"{waiting:.0%} of the time waiting",
            "; ".join([*parts, *lost]),
        ]
        if waiting >= _WORTH_A_FLAG and totals["wait_seconds"] > 1 and (flag := self._flag(totals)):
            lines.append(f"To wait less, try {flag}.")
        return "\n  ".join(lines)

    def _flag(self, totals: Counter[str]) -> str | None:
        options, is_blocked = self.options, totals["blocked"] > totals["reported"] / 2
        reads_files = any(totals[f"speedups/{name}"] for name in _FROM_FILES)
        is_cached = options.cache or options.cache_path
        is_heavy = totals["wait_seconds"] / totals["batches"] > 0.001
        if self.workers < auto_workers() and is_heavy and not self._is_stream:
            return "--workers auto"
        if not is_cached and (reads_files or is_blocked):
            return "--cache auto"
        if is_blocked and options.threads == 1 and not self._is_stream:
            return "--threads 16, if the dataset is thread-safe"
        return None


_summaries: dict[int, dict[Any, LoaderSummary]] = {}  # By process, since a fork inherits it.


def follow(loader: Any, workers: int, options: Options) -> None:
    """Call as each epoch begins."""
    if not exit_report.is_wanted() or get_worker_info() is not None:
        return
    if os.getpid() not in _summaries:
        exit_report.note_loader()
        _summaries[os.getpid()] = {}
        util.Finalize(None, _print_all, exitpriority=5)  # multiprocessing's children skip atexit.
    summaries, loader_state = _summaries[os.getpid()], loader_state_of(loader)
    summary = next((one for one in summaries.values() if one.stats is loader_state.stats), None)
    if summary is None:
        dataset = shown_dataset(loader)
        file, line = loader_state.setup.made_at or calling_line()
        name = f"{type(dataset).__name__} ({os.path.basename(file)}:{line})"
        key = name, id(dataset)
        if key not in summaries and len(summaries) == _MOST_LOADERS:
            return
        is_stream = isinstance(dataset, IterableDataset)
        summary = summaries.setdefault(key, LoaderSummary(name, is_stream))
    summary.carry_on(loader_state.stats)
    summary.workers, summary.options, summary.rank = workers, options, rank_and_world()[0]


def _print_all() -> None:
    for summary in _summaries.pop(os.getpid(), {}).values():
        if text := summary.text():
            exit_report.say(text)
