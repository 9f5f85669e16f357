"""The guards that run in the trainer, on its own observations and on the workers' notes."""

import contextlib
import copy
import math
import time
import zlib
from collections import defaultdict
from typing import Any

from stoker._checkpoint.cursor import Cursor
from stoker._engine.notices import Notices
from stoker._engine.stats import WorkerTime
from stoker._guards.cloned_generators import RepeatedRandomness
from stoker._guards.leaks import KeptBatches, LeakWatch
from stoker._guards.nested_lists import nested_lists_text
from stoker._guards.repeated_items import FirstItems, RepeatedItems
from stoker._guards.repeats import RepeatedStream, SetEpochWatch, are_varied, repeated_items_text
from stoker._protocol.messages import Note, WorkerSpec
from stoker._sampling.stream_mix import StreamMix
from stoker._util.errors import StokerError

_IDLE_EVIDENCE_SECONDS = 3.0
_IDLE_EVIDENCE_WORK_SECONDS = 2.0


class Guards:
    """A loader's guards. They outlive an epoch, since some faults show only in the next."""

    def __init__(self, notices: Notices) -> None:
        self.kept_batches = KeptBatches()
        self.set_epoch = SetEpochWatch()
        self._notices = notices
        self._randomness = RepeatedRandomness()
        self._streams: defaultdict[int, RepeatedStream] = defaultdict(RepeatedStream)
        self.repeated_items = RepeatedItems(0, set())
        self.stream_keeps_state = False  # In a persistent worker, which reading it has changed.
        self.disagreement: str | None = None  # Between workers, on a table that each has drawn.
        self._tables: dict[str, int] = {}  # The hashes of those, by name.
        self._repairs = False
        self._repeats_text: str | None = None  # A warning, for repeats that bring no error.
        self._source_names: list[Any] = []
        self.first_items: dict[str, int] = {}  # By source: a checksum of worker 0's first items.
        self.is_short_of_length: bool | None = None
        self.ranks_differ: bool | None = None
        self._leaks: LeakWatch | None = None
        self._epochs = 0
        self._idle_since: tuple[float, float, WorkerTime] | None = None

    def trainer_leaks(self, spec: WorkerSpec) -> LeakWatch:
        self._leaks = self._leaks or LeakWatch(spec.roots(), in_worker=False)
        return self._leaks

    def begin_epoch(self, spec: WorkerSpec) -> None:
        self._epochs += 1
        self._streams.clear()
        self.repeated_items = RepeatedItems(spec.workers, self.repeated_items.split_sources)
        self._repairs, self._repeats_text = spec.repairs, None
        self.disagreement = None
        self._tables.clear()
        self._source_names = spec.dataset._names if isinstance(spec.dataset, StreamMix) else []
        if self._epochs == 1:
            self._notices.once("nested lists", nested_lists_text(spec.dataset))
        if spec.is_stream and spec.threads > 1:
            self._notices.once(
                "stream threads",
                f"threads={spec.threads} has no effect: an IterableDataset gives its items one "
                "after another. Use more workers, or a map-style dataset.",
            )

    def note(self, note: Note) -> None:
        topic: Any = note.topic
        text = None
        if topic == "keeps state":
            self.stream_keeps_state = True
        elif topic == "repaired":
            self._notices.repairs.add(note.content)
        elif topic == "read times":
            self._notices.read_times.update(note.content)
        elif topic == "drawn table":
            name, number, error = note.content
            if self._tables.setdefault(name, number) != number:
                self.disagreement = error
        elif topic == "generators":
            text = self._randomness.add(note.worker, self._epochs, note.content)
        elif topic == "items":
            text = self._take_items(note.worker, note.content)
        else:
            text = note.content
        self._notices.once((topic, text) if topic == "warning" else topic, text)

    def _take_items(self, worker: int, items: FirstItems) -> str | None:
        self.repeated_items.add(worker, items)
        for source, hashes in items.hashes.items():
            has_all = items.has_all(source)
            if has_all and worker == 0 and are_varied(hashes):
                self.first_items.setdefault(self._name(source), zlib.crc32(repr(hashes).encode()))
            if has_all and (text := self._streams[source].add(worker, hashes)):
                self._repeats_text = text + self._concerning(source)
        raises = self._repairs and not self.repeated_items.split_sources
        return None if raises else self._repeats_text

    def _name(self, source: int) -> str:
        return f"source {self._source_names[source]!r}" if self._source_names else ""

    def _concerning(self, source: int) -> str:
        return f" This concerns {self._name(source)} of the Mix." if self._source_names else ""

    def repeat_error(self) -> StokerError:
        return StokerError(
            f"{repeated_items_text('All workers')} Or read it through stoker.Stream, or use "
            "num_workers=1. If the repeats are meant, pass repair=False."
            + self._concerning(self.repeated_items.source)
        )

    def vitals(self, spec: WorkerSpec, total: WorkerTime, waited: float) -> None:
        """Call as a worker reports. `waited` is the loop's total time in `next()`."""
        if spec.threads > 1:
            return
        now = time.monotonic()
        self._idle_since = self._idle_since or (now, waited, copy.copy(total))
        then, waited_then, total_then = self._idle_since
        elapsed, waited, recent = now - then, waited - waited_then, total.since(total_then)
        if elapsed < _IDLE_EVIDENCE_SECONDS or recent.reported < _IDLE_EVIDENCE_WORK_SECONDS:
            return
        self._idle_since = None
        if waited > elapsed / 2 and recent.blocked_share > 0.75:
            fix = (
                "Use more workers, or copy the data to faster storage."
                if spec.is_stream
                else "Pass threads=16 or so, if __getitem__ is thread-safe, to overlap the waits; "
                "or wrap the dataset in stoker.cached() to read each sample only once."
            )
            self._notices.once(
                "idle workers",
                f"The loop spends {min(waited / elapsed, 1):.0%} of its time waiting for batches, "
                f"while the workers are mostly idle, waiting on I/O. {fix}",
            )

    def stream_length(self, spec: WorkerSpec, batches: int) -> None:
        """Call after a whole pass over a stream. Its length is asked for only once."""
        if self.is_short_of_length is not None or not hasattr(type(spec.dataset), "__len__"):
            return
        self.is_short_of_length, promised = False, 0.0
        with contextlib.suppress(Exception):
            promised = len(spec.dataset) / (spec.batch_size or 1)
        expected = math.floor(promised) if spec.drop_last else math.ceil(promised)
        if batches < expected and not isinstance(spec.dataset, StreamMix):
            self.is_short_of_length = True
            cause = (
                "Each worker drops a short batch of its own: use drop_last=False, or count that in"
                if spec.drop_last and spec.workers > 1
                else "Count only this rank's samples in"
            )
            self._notices.once(
                "short stream",
                f"The stream gave {batches} batches, fewer than len(loader), which is {expected}. "
                f"Code that waits for the last one, such as Lightning's validation, never runs. "
                f"{cause} __len__, or remove __len__.",
            )

    def stream_shards(self, cursors: list[Cursor]) -> None:
        if not all(cursor.batches or cursor.ended for cursor in cursors):
            return
        empty = [cursor for cursor in cursors if not cursor.batches]
        # A handful of items, dealt out properly, also leaves workers with none.
        if empty and max(cursor.batches for cursor in cursors) > 2:
            self._notices.once(
                "few shards",
                f"{len(empty)} of {len(cursors)} workers got no items and sit idle: the stream "
                "has fewer shards than workers. Split the data into more shards, or use "
                f"num_workers={len(cursors) - len(empty)}.",
            )
