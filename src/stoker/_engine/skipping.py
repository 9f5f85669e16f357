"""`on_error="skip"`: reporting bad samples, giving up on too many, and finding substitutes."""

import contextlib
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from stoker._engine.loader_state import LoaderState
from stoker._engine.notices import log
from stoker._protocol.messages import Skip, WorkerSpec
from stoker._sampling.mix import Mix
from stoker._sampling.sampler_iterator import IndexBatch
from stoker._util.errors import StokerError
from stoker._util.plain_values import hashable
from stoker._worker.wrappers import describe_batch, show_key

_TOLERATED_FAILURES = 10
_SMALL_DATASET = 200  # A smaller one may lose as many samples as one of this size, up to those ten.
_LEAST_SAMPLES_JUDGED = 1000  # A run of bad samples at the very start is no verdict on the rest.
_FIRST_SUMMARY = 1000  # Skips. An epoch may never end, so there is one at each power of ten too.
_CAUSES_SHOWN = 5
_INDICES_SHOWN = 8
_MOST_CAUSES = 100


class _Cause:
    """Skips that were raised alike, on the same line."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.count = 0
        self.names: list[str] = []

    def add(self, name: str) -> None:
        self.count += 1
        if len(self.names) < _INDICES_SHOWN:
            self.names.append(name)

    def __str__(self) -> str:
        names = ", ".join(self.names) + (", ..." if self.count > len(self.names) else "")
        return f"  {self.count} ({names}), such as: {self.reason}"


class Skipping:
    """One epoch's skipped samples: it counts and reports them, and finds substitutes."""

    def __init__(self, spec: WorkerSpec, loader_state: LoaderState, limit: float) -> None:
        self._spec = spec
        self._loader_state = loader_state
        self._limit = limit
        self._tolerated = min(_TOLERATED_FAILURES, round(limit * _SMALL_DATASET))
        self._failures = self._read = self._substitutes = 0
        self._last_good: Any = None
        self._causes: dict[str, _Cause] = {}
        self._new: set[Hashable] = set()  # Of a stream: skips that no earlier epoch had.
        self._is_summary_due = False
        self._next_summary = _FIRST_SUMMARY

    def record(
        self, index_batch: IndexBatch, skips: Sequence[Skip], loaded: int, worker: int = 0
    ) -> None:
        """Raises once too many samples have failed. A negative `loaded` takes some back."""
        self._read += loaded + len(skips)
        self._failures += len(skips)
        for skip in skips:
            self._report(index_batch, skip, worker)
        if loaded > 0 and not self._spec.is_stream:
            rows = {skip.row for skip in skips}
            self._last_good = [
                [key for row, key in enumerate(index_batch.keys) if row not in rows]
                if rows
                else index_batch.keys
            ]
        if self._failures >= self._next_summary:
            self._next_summary = 10 * self._failures
            self.sum_up(may_warn=True)
        if skips and self._failures > max(self._tolerated, self._limit * self._judged()):
            raise StokerError(
                'on_error="skip" gives up: more samples have failed than '
                f"skip_limit={self._limit:g} allows. Raise it if the data really has so many bad "
                f"ones; otherwise look at the code or the storage.\n{self._summary()}"
            )

    def _judged(self) -> int:
        with contextlib.suppress(TypeError, NotImplementedError):
            return max(self._read, min(len(self._spec.dataset), _LEAST_SAMPLES_JUDGED))
        return self._read

    def _report(self, index_batch: IndexBatch, skip: Skip, worker: int) -> None:
        loader_state = self._loader_state
        identity: Hashable
        if skip.key is not None:
            index, identity, name = skip.key, skip.key, skip.where
        elif self._spec.is_stream:
            index, identity = skip.row, (worker, skip.row, skip.reason)
            name = f"item {index} in worker {worker}" if self._spec.workers else f"item {index}"
        else:
            index = index_batch.keys[skip.row] if self._spec.batched else index_batch.keys
            index = index.tolist() if hasattr(index, "tolist") else index
            name, identity = f"sample {show_key(index)}", hashable(index)
        cause = _cause_of(skip.reason) if len(self._causes) < _MOST_CAUSES else ""
        self._causes.setdefault(cause, _Cause(skip.reason)).add(name + skip.files)
        if identity in loader_state.skipped_before and identity not in self._new:
            return
        if self._spec.is_stream and skip.key is None:
            self._new.add(identity)  # A replaced worker may count its items from 0 again.
        self._is_summary_due |= bool(loader_state.skipped_before)
        loader_state.skipped_before.add(identity)
        loader_state.stats.skipped.append(index)
        text = f"Skipped {skip.where}{skip.files}: {skip.reason}"
        loader_state.notices.once("skip", f"{text}\nFurther skips are summed up after the epoch.")

    def sum_up(self, may_warn: bool) -> None:
        """Report the epoch's skips so far, if one of them has not been reported yet."""
        if not self._is_summary_due:
            return
        if may_warn:
            self._loader_state.notices.report("skips", self._summary())
        else:
            log.warning("%s", self._summary())

    def _summary(self) -> str:
        self._is_summary_due = False
        causes = sorted(self._causes.values(), key=lambda cause: -cause.count)
        lines = [f"Skipped {self._failures} of the {self._read} samples read in this epoch:"]
        lines += map(str, causes[:_CAUSES_SHOWN])
        if others := sum(cause.count for cause in causes[_CAUSES_SHOWN:]):
            lines.append(f"  {others} for other reasons")
        if self._substitutes:
            lines.append(f"Batches left empty, which got a substitute: {self._substitutes}.")
        lines.append("stats().skipped lists them all.")
        return "\n".join(lines)

    def substitutes(self, upcoming: Iterable[Any]) -> Iterator[Any]:
        """Keys to try in the place of a batch that has no sample left."""
        yield from self._last_good or ()
        yield from upcoming
        with contextlib.suppress(TypeError, NotImplementedError):
            dataset = self._spec.dataset
            for index in range(min(len(dataset), 2 * _TOLERATED_FAILURES)):
                key = dataset._locate(index, 0, False) if isinstance(dataset, Mix) else index
                yield [key] if self._spec.batched else key

    def report_substitute(self, index_batch: IndexBatch, keys: Any) -> None:
        self._substitutes += 1
        self._loader_state.notices.once(
            "substitute",
            f"Every sample of batch {index_batch.number} was skipped. So that all ranks keep the "
            f"same number of batches, {describe_batch(keys)} is repeated as its substitute.",
        )

    def no_substitute(self, index_batch: IndexBatch) -> StokerError:
        return StokerError(
            f"every sample of batch {index_batch.number} failed, and so did all that were tried "
            f"as its substitute.\n{self._summary()}"
        )


def _cause_of(reason: str) -> str:
    """An exception's type and line, without the message, which tends to name the sample."""
    return re.sub(r"^([\w.]+):.*(\(.*, line \d+\))$", r"\1 \2", reason, flags=re.DOTALL)
