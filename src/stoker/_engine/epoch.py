"""The books of one pass, kept alike with workers and without."""

import inspect
from collections.abc import Sequence
from typing import Any

from stoker._checkpoint.position import Position
from stoker._engine.loader_state import LoaderState
from stoker._engine.settings import LoaderSettings
from stoker._engine.skipping import Skipping
from stoker._engine.stats import SourceStats
from stoker._engine.turns.turn import Turn
from stoker._guards.dataset_changes import Changes
from stoker._launch import exit_report
from stoker._protocol.messages import Skip
from stoker._sampling.passes import PassLog
from stoker._sampling.reader import Reader
from stoker._sampling.sampler_iterator import IndexBatch
from stoker._sampling.samplers import rank_and_world, sharder
from stoker._speedups.runtime import session
from stoker._util.errors import StokerError

END = object()  # In the place of a batch, once the epoch has none left.
_ENOUGH_TIMED = 5.0  # Seconds of loading.
_NO_ROWS: frozenset[int] = frozenset()


class Epoch:
    """One pass over a loader: its position, guards and statistics."""

    def __init__(
        self, settings: LoaderSettings, loader_state: LoaderState, served: Position | None = None
    ) -> None:
        self.settings = settings
        self.spec = settings.spec
        self.loader_state = loader_state
        loader_state.has_begun = True
        self.turn = Turn(settings, loader_state)
        self.position = settings.checkpointer(loader_state).begin_epoch(served, self.turn.epoch)
        self.order = self.position.order
        self.start = self.position.delivered, self.position.repeats
        self.skipping: Skipping | None = None
        if self.spec.skips_errors:
            self.skipping = Skipping(self.spec, loader_state, float(settings.options.skip_limit))
        # An end may show only when it is read, so a state can have been taken after the last batch.
        self.may_be_over = self.position.may_be_over
        self.log = loader_state.log = PassLog(self.order, self.spec.dataset)
        self.changes: Changes | None = None  # For workers that persist.
        self.rows_consumed = 0
        self.last_indices: Any = None
        if self.order is not None:
            self.rows_consumed = self.order.position - sum(one.rows for one in self.order.waiting)
        self._requested = self._closing = False
        loader_state.guards.begin_epoch(self.spec)
        if settings.options.backend == "ray" and self.spec.workers and settings.cache:
            self.spec.node_cache = settings.cache, loader_state.name
        else:
            self.spec.cache = loader_state.cache_for(settings.cache)
        is_advised = exit_report.is_wanted() and not settings.cache
        self.spec.times_reads = (
            is_advised and loader_state.notices.read_times["timed"] < _ENOUGH_TIMED
        )
        session.prepare(self.spec.speedups, self.spec.cache)  # Not in each forked worker.

    def reader(self, worker: int) -> Reader:
        """Which copy of a stream a worker has."""
        ranks = rank_and_world() if self.settings.splits_ranks else (0, 1)
        copies, size = max(1, self.spec.workers), self.spec.batch_size or 1
        return Reader(*ranks, worker, copies, self.position.epoch, size)

    def before_request(self) -> None:
        """Note a request. The first begins the epoch, as `set_epoch` may come after `iter()`."""
        self.turn.request(self.position)
        if self._requested:
            return
        self._requested = True
        resume = self.loader_state.resume
        resume.continuation.catch_up()  # The script may have restored its generators by now.
        if resume.position is self.position:
            resume.loaded = None
        iterates = getattr(self.spec.dataset, "__iter__", None) if self.order is None else None
        if not self.spec.workers and inspect.isgeneratorfunction(iterates):
            self.position.note_stream_epoch()  # Only now does that stream begin.
        if self.turn.moves_sampler and self.turn.epoch:
            self.loader_state.notices.repairs.add("set_epoch was not called")
        if not (self.turn.moves_sampler or self.settings.is_restart):  # Or no `set_epoch` is due.
            watch = self.loader_state.guards.set_epoch
            text = watch.begin_epoch(sharder(self.settings.index_sampler))
            self.loader_state.notices.once("set_epoch", text)

    def consumed(self, index_batch: IndexBatch) -> None:
        """Move past a batch that was delivered, or that raised in its turn."""
        self.may_be_over = False
        if self.order is not None:
            self.position.advance(index_batch)
            self.rows_consumed += index_batch.rows
            self.last_indices = index_batch.indices

    def delivered(
        self,
        index_batch: IndexBatch,
        batch: Any,
        rows: int,
        skips: Sequence[Skip],
        substitute: bool,
    ) -> None:
        loader_state = self.loader_state
        loader_state.stats.batches += 1
        loader_state.stats.samples += rows
        if substitute:
            self.log.add_substitute(rows)
        else:
            skipped = frozenset(skip.row for skip in skips) if skips else _NO_ROWS
            self.log.add(index_batch, rows, skipped, self.spec.batched)
        if text := loader_state.guards.kept_batches.add(batch):
            loader_state.notices.once("kept batches", text)

    def in_place_of(self, stop: StopIteration, story: str) -> Exception:
        """The error to raise for a `StopIteration` that did not mark a stream's end."""
        text = "StopIteration was raised while a batch was loading"
        if self.spec.repairs:
            error = StokerError(f"{text}, which would end the epoch in silence.\n{story}")
            error.__cause__ = stop
            return error
        self.loader_state.notices.once(
            "StopIteration",
            f"{text}. As with torch's loader, a for loop takes it for the end of the epoch, and "
            f"the other batches are lost.\n{story}",
        )
        self.loader_state.notices.flush()
        return stop

    def add_source_times(self, times: dict[int, tuple[int, float]]) -> None:
        totals, names = self.loader_state.stats.sources, self.spec.dataset._names
        for source, (samples, seconds) in times.items():
            before = totals.get(names[source], SourceStats())
            totals[names[source]] = SourceStats(before.samples + samples, before.seconds + seconds)

    def finish(self) -> None:
        self.position.finished = True
        if self.may_be_over:
            self.position.hand_epoch_back()
        self.loader_state.guards.set_epoch.end_epoch()
        if self.skipping is not None:
            self.skipping.sum_up(may_warn=not self._closing)
        self.turn.finish(may_raise=not self._closing)

    def close(self) -> None:
        self._closing = True
        if self.skipping is not None:
            self.skipping.sum_up(may_warn=False)
        if self.order is not None:
            if self.order.exhausted and self.position.is_over():
                self.finish()
            self.order.close()
