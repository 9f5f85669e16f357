"""Reading one copy of an iterable dataset, and picking it up again where it stood."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from stoker._engine.board import Board
from stoker._engine.failures import Blame, summary
from stoker._engine.messages import Job, Skip
from stoker._errors import StokerError
from stoker._order.cursor import Cursor
from stoker._order.generators import capture_globals, restore_globals
from stoker._order.samplers import is_stateful
from stoker._probes.repeats import digest

_NOTHING = object()


def _is_hugging_face(dataset: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(dataset).__mro__)


def _state_loses_samples(dataset: Any) -> bool:
    """A Hugging Face stream leaves its shuffle buffer out of its state, so it is replayed."""
    pending = [getattr(dataset, "_ex_iterable", None)] if _is_hugging_face(dataset) else []
    while pending:
        if (stage := pending.pop()) is not None:
            if type(stage).__name__.startswith("BufferShuffled"):
                return True
            pending += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False


class Stream:
    def __init__(self, job: Job, board: Board, in_worker: bool) -> None:
        self.skips: list[Skip] = []
        self.watch: Callable[[Any], None] | None = None
        self.ended = False
        self._job = job
        self._board = board
        self._in_worker = in_worker
        self._iterator: Iterator[Any] = iter(())
        self._batches = self._items = 0
        self._check: int | None = None
        self._last: Any = _NOTHING
        self._peeked: list[Any] = []
        self._keeps_state = not _state_loses_samples(job.dataset)
        self._next_save = 0.0
        self._resumed = False

    def open(self, cursor: Cursor | None, collate: Callable[[Any], Any]) -> None:
        """Start an epoch, or pick one up at `cursor`."""
        dataset, cursor = self._job.dataset, cursor or Cursor()
        if cursor.ended:
            self.ended, self._batches, self._check = True, cursor.batches, cursor.check
            if cursor.saved is None:
                return
        saved = copy.deepcopy(cursor.saved) or {}
        if "dataset" in saved:
            dataset.load_state_dict(saved["dataset"])
            if _is_hugging_face(dataset):
                dataset._stoker_resumed = True
        elif _is_hugging_face(dataset) and vars(dataset).pop("_stoker_resumed", False):
            dataset.load_state_dict(None)  # It would start every epoch from the loaded state.
        if cursor.generators is not None and self._in_worker:
            restore_globals(cursor.generators)
        if cursor.ended:
            return
        self._iterator = iter(dataset)
        if "iterator" in saved and cursor.batches:
            self._iterator.load_state_dict(saved["iterator"])  # type: ignore[attr-defined]
        if saved and not cursor.batches:
            self._peeked = [item for _, item in zip(range(1), self._iterator, strict=False)]
            if not self._peeked:  # The state said "at the end", and the next epoch is wanted.
                self.open(None, collate)
        if cursor.batches:
            self._resumed = True
            self._batches = cursor.saved_at
            self._replay(cursor, collate)

    def _replay(self, cursor: Cursor, collate: Callable[[Any], Any]) -> None:
        if self._batches == cursor.batches:
            self._check = cursor.check
            return
        watch, self.watch = self.watch, None
        while self._batches < cursor.batches and not self.ended:
            try:
                items = list(self.items(0))
                if items and self._in_worker:
                    collate(items if self._job.batched else items[0])  # For its random draws.
            except Exception:  # It was reported when it first happened.
                continue
        self.skips.clear()
        self.watch = watch
        check = self._check if self._in_worker else self._digest_last()
        if self._batches != cursor.batches or check is None or check != cursor.check:
            reason = "its items cannot be compared" if check is None else "it gave other items"
            raise StokerError(
                f"cannot pick {type(self._job.dataset).__name__} up after {cursor.batches} "
                f"batches: replayed from the same seed, {reason}, so samples could be lost or "
                "repeated. Make it repeatable, or give it state_dict() and load_state_dict()."
            )

    def items(self, task: int) -> Iterator[Any]:
        """The items of the next batch; none if the stream is used up."""
        if self.ended:
            return
        self._batches += 1
        self._last, failure, count = _NOTHING, None, 0
        size = self._job.batch_size or 1
        while count < size:
            self._board.enter(task, count)
            try:
                self._last = self._peeked.pop() if self._peeked else next(self._iterator)
            except StopIteration:
                self.ended = True
                self._batches -= not self._items and not self._resumed
                if failure is not None:
                    self.skips.pop()
                    lost = "The stream cannot go on after it, so it was not skipped."
                    raise Blame(failure, f"{self._where()} {lost}") from None
                return
            except Exception as error:
                # A stream that only ever raises must still come to an end.
                if not self._job.skips_errors or len(self.skips) > 10 + size:
                    raise Blame(error, self._where()) from None
                failure = error
                name = f"item {self._items} of {type(self._job.dataset).__name__}"
                self.skips.append(Skip(self._items, name, summary(error)))
                self._items += 1
                continue
            failure = None
            count += 1
            self._items += 1
            if self.watch is not None:
                self.watch(self._last)
            if count == size and self._in_worker:
                self._digest_last()  # Before a collate function can change the item.
            yield self._last

    def take(self) -> list[Any]:
        """As `items`, for the trainer, where nothing watches each item."""
        if self._job.skips_errors or self._peeked or self.ended:
            return list(self.items(0))
        size, items = self._job.batch_size or 1, []
        self._batches += 1
        try:
            items.extend(itertools.islice(self._iterator, size))
        except Exception as error:
            self._items += len(items)
            raise Blame(error, self._where()) from None
        self._items += len(items)
        self.ended = len(items) < size
        if not self.ended:
            self._last = items[-1]
        return items

    def _where(self) -> str:
        name = type(self._job.dataset).__name__
        return f"It was raised by {name} after {self._items} items of this epoch."

    def is_whole(self, count: int) -> bool:
        """Whether `count` items make a batch to deliver."""
        return count > 0 and not (self._job.drop_last and count < (self._job.batch_size or 1))

    def _digest_last(self) -> int | None:
        if self._last is not _NOTHING:
            self._check = digest(self._last)
        return self._check

    def cursor(self) -> Cursor:
        """Where the stream stands. A state that is dear to take is taken less often."""
        cursor = Cursor(self._batches, self._check, ended=self.ended)
        started = time.perf_counter()
        if not self._in_worker:
            cursor = cursor._replace(check=self._digest_last())
        elif started < self._next_save and not self.ended:
            return cursor
        saved = self._own_state()
        if saved is None and not self.ended:
            return cursor
        generators = capture_globals() if self._in_worker else None
        took = time.perf_counter() - started
        self._next_save = started + 20 * took if took > 0.005 else 0.0
        return cursor._replace(saved=saved, saved_at=self._batches, generators=generators)

    def _own_state(self) -> dict[str, Any] | None:
        if not self._keeps_state or self._peeked:
            return None
        owners = {"dataset": self._job.dataset, "iterator": self._iterator}
        if self._iterator is self._job.dataset:
            del owners["iterator"]
        try:
            states = {n: o.state_dict() for n, o in owners.items() if is_stateful(o)}
        except Exception:  # Nobody may ever ask for the state; a replay serves if they do.
            states = {}
        self._keeps_state = bool(states)
        return states or None
