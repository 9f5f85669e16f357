"""`on_error="skip"`: reporting bad samples, giving up on too many, and finding substitutes."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stoker._engine.ledger import Ledger
from stoker._engine.messages import Job, Skip
from stoker._engine.wrappers import describe_batch
from stoker._errors import StokerError
from stoker._order.mix import Mix
from stoker._order.order import Ticket

_TOLERATED_FAILURES = 10
_TOLERATED_SHARE = 0.05
_LEAST_SAMPLES_JUDGED = 1000  # A run of bad samples at the very start is no verdict on the rest.
_WARNINGS = 10  # Later ones are logged.


class Skipping:
    """One epoch's account."""

    def __init__(self, job: Job, ledger: Ledger) -> None:
        self._job = job
        self._ledger = ledger
        self._failures = self._read = 0
        self._last_good: Any = None
        self._last_skip = ""

    def record(self, ticket: Ticket, skips: Sequence[Skip], loaded: int) -> None:
        """Raises once so many samples fail that the data cannot be what is wrong."""
        self._read += loaded + len(skips)
        self._failures += len(skips)
        for skip in skips:
            self._report(ticket, skip)
            self._last_skip = f"The last was {skip.where}: {skip.reason}"
        if loaded and not self._job.is_stream:
            rows = {skip.row for skip in skips}
            self._last_good = [
                [key for row, key in enumerate(ticket.keys) if row not in rows]
                if rows
                else ticket.keys
            ]
        if skips and self._failures > max(_TOLERATED_FAILURES, _TOLERATED_SHARE * self._judged()):
            raise StokerError(
                f'on_error="skip" gives up: {self._failures} of the {self._read} samples read in '
                f"this epoch failed, more than {_TOLERATED_FAILURES} and more than "
                f"{_TOLERATED_SHARE:.0%}. So many point at the code or the storage, not the data. "
                f"{self._last_skip}"
            )

    def _judged(self) -> int:
        with contextlib.suppress(TypeError, NotImplementedError):
            return max(self._read, min(len(self._job.dataset), _LEAST_SAMPLES_JUDGED))
        return self._read

    def _report(self, ticket: Ticket, skip: Skip) -> None:
        ledger = self._ledger
        if skip.where in ledger.skipped_before:
            return
        ledger.skipped_before.add(skip.where)
        if self._job.is_stream:
            index = skip.row
        else:
            index = ticket.keys[skip.row] if self._job.batched else ticket.keys
        ledger.stats.skipped.append(index.tolist() if hasattr(index, "tolist") else index)
        topic = "skip", min(len(ledger.skipped_before), _WARNINGS)
        ledger.notices.report(topic, f"Skipped {skip.where}: {skip.reason}")

    def substitutes(self, upcoming: Iterable[Any]) -> Iterator[Any]:
        """Keys to try in the place of a batch that has no sample left."""
        yield from self._last_good or ()
        yield from upcoming
        with contextlib.suppress(TypeError, NotImplementedError):
            dataset = self._job.dataset
            for index in range(min(len(dataset), 2 * _TOLERATED_FAILURES)):
                key = dataset._locate(index, 0, False) if isinstance(dataset, Mix) else index
                yield [key] if self._job.batched else key

    def report_substitute(self, ticket: Ticket, keys: Any) -> None:
        self._ledger.notices.report(
            "substitute",
            f"Every sample of batch {ticket.number} was skipped. So that all ranks keep the same "
            f"number of batches, {describe_batch(keys)} is repeated as its substitute.",
        )

    def no_substitute(self, ticket: Ticket) -> StokerError:
        return StokerError(
            f"every sample of batch {ticket.number} failed, and so did all that were tried as its "
            f"substitute. {self._last_skip}"
        )
