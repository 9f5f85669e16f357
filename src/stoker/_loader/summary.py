"""The summary of each loader that `stoker run` prints as a process ends."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from multiprocessing import util
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from stoker._engine.loader_state import loader_state_of
from stoker._engine.notices import Notices
from stoker._engine.settings import has_source_batches
from stoker._engine.stats import Stats
from stoker._inspect.callers import calling_line
from stoker._inspect.wrappers import dataset_name, shown_dataset
from stoker._launch import exit_report
from stoker._launch.options import Options
from stoker._sampling.samplers import rank_and_world
from stoker._system.host import auto_workers, available_memory
from stoker._util.sizes import format_bytes

_MOST_LOADERS = 32
_WORTH_A_FLAG = 1.35  # A gain that is smaller could be the error of its estimate.
_MOST_SAVED = 0.9  # Of the loading, since handing samples over takes time too.
_HANDOVER_SECONDS = 0.001  # For a batch from a worker.
_LEAKS = {"leak": "in loading", "copies": "by copied pages", "kept batches": "by kept batches"}


def rate(per_second: float, unit: str) -> str:
    """Such as "1,250 samples/s", or "0.4 samples/s" where a whole number would say too little."""
    figure = f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"
    return f"{figure} {unit}{'es' if unit == 'batch' else 's'}/s"


class LoaderSummary:
    """The totals of one loader, or of those that one line makes anew for each epoch."""

    def __init__(self, name: str, is_stream: bool, is_batched: bool) -> None:
        self._name, self._is_stream, self._is_batched = name, is_stream, is_batched
        self._earlier: Counter[str] = Counter()
        self.stats, self._notices = Stats(), Notices()
        self.options = Options()
        self.rank = self.length = 0

    def carry_on(self, stats: Stats, notices: Notices) -> None:
        if stats is not self.stats:
            self._earlier, self.stats, self._notices = self._totals(), stats, notices

    def _totals(self) -> Counter[str]:
        totals, notices = self._earlier.copy(), self._notices
        totals.update(self.stats.as_dict())
        totals.update(vars(self.stats._worker_time))
        totals.update(notices.read_times)
        totals.update(f"repairs/{one}" for one in sorted(notices.repairs))
        totals.update(f"leaks/{text}" for one, text in _LEAKS.items() if notices.has_told(one))
        return totals

    def text(self) -> str | None:
        """Other ranks than the first speak only of what went wrong."""
        totals = self._totals()
        faults = [f"{totals[n]:,} {n}" for n in ("skipped", "dropped", "repeated") if totals[n]]
        faults += [f"workers replaced: {totals['restarts']:,}"] * bool(totals["restarts"])
        faults += [f"memory grew {where}" for where in _group(totals, "leaks")]
        if not totals["batches"] or (self.rank and not faults):
            return None
        # Without batching, what the dataset gives is the loop's batch, of however many samples.
        unit, units = ("sample", "samples") if self._is_batched else ("batch", "batches")
        count, elapsed = totals[units], totals["elapsed_seconds"] or 1e-9
        parts = [f"speedups: {_shares(totals, 'speedups') or 'none'}"]
        if reads := totals["cache/hits"] + totals["cache/misses"]:
            size = format_bytes(self.stats.cache.bytes)
            parts.append(f"cache: {totals['cache/hits'] / reads:.0%} hits, {size}")
        slow, repairs = _shares(totals, "slow_paths"), "; ".join(_group(totals, "repairs"))
        lines = [
            f"stoker: {self._name}{f' on rank {self.rank}' if self.rank else ''}, "
            f"{self.stats.workers} workers: {count:,} {unit if count == 1 else units}, "
            f"{rate(count / elapsed, unit)}, "
            f"{min(1.0, totals['wait_seconds'] / elapsed):.0%} of the time waiting",
            "; ".join([*parts, *faults]),
            slow and f"left to the libraries: {slow}",
            repairs and f"repaired: {repairs}",
            *(self._advice(totals) if totals["wait_seconds"] > 1 else ()),
        ]
        return "\n  ".join(filter(None, lines))

    def _advice(self, totals: Counter[str]) -> Iterator[str]:
        """Each flag, with the gain that follows from the share of loading that it would save."""
        waited, elapsed = totals["wait_seconds"], totals["elapsed_seconds"]
        workers, cores = max(1, self.stats.workers), auto_workers()
        # The time for which loading goes on. Workers on torch's engine do not report it.
        loading = min(elapsed, totals["loading"] / workers or elapsed)
        loading = loading if self.stats.workers else waited

        def gain(saved_share: float) -> float:
            return float(elapsed / (elapsed - min(waited, loading * min(saved_share, _MOST_SAVED))))

        if self.stats.workers < cores and not self._is_stream:
            handover = _HANDOVER_SECONDS * totals["batches"] * (not self.stats.workers)
            if (more := gain(1 - workers / cores - handover / loading)) >= _WORTH_A_FLAG:
                yield f"To wait less, try --workers auto: about {more:.1f}x as fast."
        if totals["timed"]:
            epochs = totals["samples"] / (self.length or self.stats.epoch.samples or 1)
            needed = totals["decoded"] / totals["timed"] * loading * workers / (epochs or 1)
            held = min(1.0, available_memory() / 2 / (needed or 1))
            if (cached := gain(held * totals["served"] / totals["timed"])) >= _WORTH_A_FLAG:
                yield f"From the second epoch, --cache auto would be about {cached:.1f}x as fast."
        may_overlap = self.options.threads == 1 and not self._is_stream
        if may_overlap and gain(totals["blocked"] / (totals["reported"] or 1)) >= 2:
            yield "Workers mostly wait. If the dataset is thread-safe, try --threads 16."


def _group(totals: Counter[str], group: str) -> dict[str, int]:
    """The counts whose names begin with `group/`, the largest first."""
    names = ((name.partition("/"), count) for name, count in totals.most_common())
    return {name: count for (first, _, name), count in names if first == group}


def _shares(totals: Counter[str], group: str) -> str:
    samples, counts = max(1, totals["samples"]), _group(totals, group)
    return ", ".join(f"{name} {min(1, count / samples):.0%}" for name, count in counts.items())


_summaries: dict[int, dict[Any, LoaderSummary]] = {}  # By process, since a fork inherits it.


def follow(loader: Any, options: Options) -> None:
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
        name = f"{dataset_name(dataset)} ({os.path.basename(file)}:{line})"
        key = name, id(dataset)
        if key not in summaries and len(summaries) == _MOST_LOADERS:
            return
        is_stream = isinstance(dataset, IterableDataset)
        is_batched = getattr(loader, "batch_sampler", None) is not None or has_source_batches(
            dataset
        )
        summary = summaries.setdefault(key, LoaderSummary(name, is_stream, is_batched))
        with contextlib.suppress(Exception):  # A stream may count by reading itself.
            summary.length = 0 if is_stream else len(dataset)
    summary.carry_on(loader_state.stats, loader_state.notices)
    summary.options, summary.rank = options, rank_and_world()[0]


def _print_all() -> None:
    for summary in _summaries.pop(os.getpid(), {}).values():
        if text := summary.text():
            exit_report.say(text)
