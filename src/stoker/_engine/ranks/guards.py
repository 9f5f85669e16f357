"""The guards against ranks that get the same samples, or unequal numbers of batches."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from stoker._checkpoint.rank_records import RankRecords
from stoker._checkpoint.stream_deal import can_deal
from stoker._engine import watchdog
from stoker._engine.epoch import Epoch
from stoker._engine.notices import log
from stoker._engine.turns.mailbox import RankMailbox
from stoker._guards.repeats import digest
from stoker._inspect.model_parallel import splits_a_model
from stoker._rng.seeds import key_number
from stoker._sampling import samplers
from stoker._sampling.reader import given_ranks_of
from stoker._util.errors import StokerError

_BATCHES_COMPARED = 3
_STUCK_SECONDS = 2.0
_RECORDS_KEPT = 8
_TWINS_KEPT = 4  # A script may make a new loader for each epoch.
_RECORD_BYTES_A_STEP = 1 << 18  # Larger records are posted less often.


def _unless_the_store_is_gone(method: Callable[..., None]) -> Callable[..., None]:
    """Run a method under the lock, until a rank that has finished takes the store with it."""

    @functools.wraps(method)
    def guarded(self: "RankGuards", *arguments: Any) -> None:
        if self._has_store and self._pid == os.getpid():
            try:
                with self._lock:
                    method(self, *arguments)
            except StokerError:
                raise
            except (RuntimeError, ValueError):
                self._has_store = False

    return guarded


class RankGuards:
    """One pass's guards. They also post the places of stoker's own streams, for a saved state."""

    limit = 2.0

    def __init__(self, epoch: Epoch, mailbox: RankMailbox, number: int, is_evened: bool) -> None:
        self._epoch, self._mailbox, self._number = epoch, mailbox, number
        self._guards, self._notices = epoch.loader_state.guards, epoch.loader_state.notices
        self._trains = torch.is_grad_enabled()
        self._has_store, self._pid, self._lock = True, os.getpid(), threading.RLock()
        self._is_evened = is_evened
        self._is_settled = is_evened  # Whether nothing more is to be said of the counts.
        self._batches = self._batches_at_look = self._next_record = 0
        self._unmoved_seconds = 0.0
        self._first_batches: list[tuple[int, int | None]] = []
        self._posted: dict[str, int] = {}
        order = epoch.order
        is_meant = order is not None and (
            samplers.sharder(order.index_sampler) or not samplers.shuffles(order.index_sampler)
        )
        is_meant = is_meant or any(
            map(given_ranks_of, (epoch.spec.dataset, order and order.sampler))
        )
        self._compares = self._trains and not is_meant and self._guards.ranks_differ is None
        if can_deal(epoch.spec.dataset):
            name = f"{mailbox.kind}-{mailbox.twin % _TWINS_KEPT}"
            position, is_told = epoch.position, epoch.spec.dataset._epoch_is_set
            run = mailbox.twin, position.owner_epoch() if is_told else position.epoch
            position.records = RankRecords(_RECORDS_KEPT, name, run)
        watchdog.add(self)

    def after_batch(self, batch: Any) -> None:
        self._batches += 1
        watchdog.keep_running()
        if self._epoch.position.records is not None and self._batches >= self._next_record:
            self._post_place()
        if not self._compares:
            return
        if self._epoch.order is not None and len(self._first_batches) < _BATCHES_COMPARED:
            self._first_batches.append((key_number(self._epoch.last_indices), digest(batch)))
        if self._batches.bit_count() == 1 or self._batches == _BATCHES_COMPARED:
            self._compare_samples(False)

    @_unless_the_store_is_gone
    def _post_place(self) -> None:
        position = self._epoch.position
        assert position.records is not None
        size = position.records.post(position.delivered, position.record(), confirm=False)
        self._next_record = self._batches + size // _RECORD_BYTES_A_STEP

    @_unless_the_store_is_gone
    def _compare_samples(self, has_ended: bool) -> None:
        marks, mailbox = dict(self._guards.first_items), self._mailbox
        if len(self._first_batches) >= (1 if has_ended else _BATCHES_COMPARED):
            marks[""] = key_number(repr(self._first_batches))
        if marks != self._posted:
            mailbox.post(f"samples/{mailbox.rank}", marks)
            self._posted = marks
        if not marks or not (neighbour := mailbox.read(f"samples/{(mailbox.rank or 2) - 1}")):
            return
        if not (same := marks.items() & neighbour[0].items()):
            self._compares = "" not in marks or "" not in neighbour[0]  # A Mix may yet add some.
            return
        if everyone := mailbox.read_all("samples"):
            names = [name for name, _ in same.intersection(*(one.items() for one in everyone))]
            self._compares, self._guards.ranks_differ = False, not names
            if names and not splits_a_model():
                self._notices.report_at_once("same samples", self._same_samples_text(min(names)))

    def _same_samples_text(self, source: str) -> str:
        fix = (
            "Give the loader a DistributedSampler."
            if self._epoch.order is not None
            else "Split the stream by rank as well as by worker: read its shards through "
            "stoker.Stream, or use split_dataset_by_node for a Hugging Face stream and "
            "nodesplitter=split_by_node for WebDataset."
        )
        name = f"{source} of " if source else ""
        return (
            f"All {self._mailbox.world} ranks receive the same samples from {name}"
            f"{type(self._epoch.spec.dataset).__name__}, so each trains on duplicates of the "
            f"others' data. {fix}"
        )

    @_unless_the_store_is_gone
    def look(self, waited: float) -> None:
        """Compare with the other ranks from the watchdog's thread, as the loop may be stuck."""
        self._epoch.turn.look()
        is_loading = self._epoch.loader_state.waiting_since is not None
        has_moved, self._batches_at_look = self._batches != self._batches_at_look, self._batches
        self._unmoved_seconds = 0.0 if has_moved or is_loading else self._unmoved_seconds + waited
        if self._is_evened and self._unmoved_seconds and self._epoch.turn.has_stepped():
            self._is_evened = False  # Once is enough, for a rank that reads alone meanwhile.
            self._mailbox.post(f"stuck/{self._mailbox.rank}", self._number)
        if self._compares and self._batches < 1 << 12:
            self._compare_samples(False)
        if self._trains or self._unmoved_seconds >= _STUCK_SECONDS:
            self._compare_counts(self._notices.report_at_once)

    def _shortest(self) -> tuple[int, int] | None:
        """The batches and the rank of the shortest pass that is known to have ended."""
        posted = self._mailbox.read(f"ended/{self._number % 2}")
        return posted[0][1:] if posted and posted[0][0] == self._number else None

    def _compare_counts(self, say: Callable[[str, str], None]) -> None:
        if not self._is_settled and (ended := self._shortest()) and ended[0] < self._batches:
            self._is_settled = True
            say("uneven ranks", _uneven_text(*ended, self._batches, self._mailbox.rank))

    @_unless_the_store_is_gone
    def end(self) -> None:
        """This rank's pass has come to its end."""
        mailbox, ended = self._mailbox, None if self._is_settled else self._shortest()
        if not self._is_settled and (ended is None or self._batches < ended[0]):
            mailbox.post(f"ended/{self._number % 2}", (self._number, self._batches, mailbox.rank))
        if self._compares:
            self._compare_samples(True)
        if self._trains and ended is not None and ended[0] != self._batches:
            fewer, more = sorted([ended, (self._batches, mailbox.rank)])
            self._notices.report("uneven ranks", _uneven_text(*fewer, *more))
        self._is_settled = True

    def close(self) -> None:
        watchdog.remove(self)
        self._leave()

    @_unless_the_store_is_gone
    def _leave(self) -> None:
        self._epoch.turn.look(is_open=False)
        if self._trains:  # The loop may be leaving because a collective has failed.
            self._compare_counts(lambda topic, text: log.warning("%s", text))


def _uneven_text(fewer: int, short_rank: int, more: int, long_rank: int) -> str:
    return (
        f"The ranks have unequal numbers of batches: rank {short_rank} ended after {fewer} "
        f"batches, while rank {long_rank} went on to {more}. A collective in the loop, such as "
        'in DDP, then hangs. Pass even_ranks="stop" or "repeat" to the DataLoader, or '
        "--even-ranks to stoker run."
    )
