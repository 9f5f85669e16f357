"""Where each rank's training loaders stood after Lightning's last finished step."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker._checkpoint.rank_records import RankRecords
from stoker._integrations.adoption import is_adopted, resumes_unasked
from stoker._loader.data_loader import DataLoader
from stoker._loader.zip import Zip
from stoker._system.host import has_joined

Places = dict[int, dict[str, Any]]  # By the loader's number among the training loaders.
_BYTES_A_STEP = 1 << 18  # Larger places are posted less often.


def is_ours(loader: Any) -> bool:
    """Whether its state is stoker's. A subclass with one of its own is left to Lightning."""
    state_dict = getattr(type(loader), "state_dict", None)
    return state_dict in (DataLoader.state_dict, Zip.state_dict)


def stateful_loaders(combined: Any) -> Iterator[tuple[int, Any]]:
    for number, loader in enumerate(combined.flattened if combined is not None else ()):
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            yield number, loader


def _places(combined: Any, end_epoch: bool) -> Places:
    return {
        number: loader._stoker_state(end_epoch)
        for number, loader in stateful_loaders(combined)
        if is_ours(loader) and (not is_adopted(loader) or resumes_unasked(loader))
    }


class _Mark(NamedTuple):
    """The places after a batch. Lightning settles only on loading which of them applies."""

    batches: int  # Handed to the training step since the loaders were set up.
    step: Places  # If the epoch goes on.
    epoch: Places  # If it does not.


class PositionTracker:
    """Marks the places after every batch, since a checkpoint may be taken at any moment."""

    def __init__(self, loop: Any, behind: int) -> None:
        """The loaders stand `behind` batches before the place that training goes on from."""
        self._loop, self._combined = loop, loop._combined_loader
        self._behind = behind
        self._batches = 0
        self._fetching_for: int | None = None  # The count of finished steps at the last fetch.
        self._before_reading_ahead: Places = {}
        self._next_post = -behind
        self._records = None
        if loop.trainer.world_size > 1 and has_joined():
            # Ranks meet at each step of the optimizer, and may drift apart in between.
            self._records = RankRecords(depth=loop.trainer.accumulate_grad_batches + 2)
        self._latest: _Mark | None = None
        self._note(None, self._finished_steps())
        self._before_step: _Mark | None = self._latest

    def _finished_steps(self) -> int:
        return self._loop.epoch_loop.batch_progress.total.processed

    def follows(self, fetcher: Any) -> bool:
        """Whether it is the training loop's fetcher. The same loaders may serve for validation."""
        return fetcher is self._loop._data_fetcher

    def before_reading(self, fetcher: Any) -> None:
        """Catch up, and note the places if Lightning reads ahead, as it does with no length."""
        while self._behind:
            self._behind -= 1
            next(fetcher.iterator, None)
        if fetcher.length is None:
            self._before_reading_ahead = _places(self._combined, False)

    @contextlib.contextmanager
    def fetching(self, fetcher: Any) -> Iterator[None]:
        """Around each handing of a batch to the step. One step may take several."""
        earlier, finished = self._fetching_for, self._finished_steps()
        if earlier != finished:
            self._before_step, self._fetching_for = self._latest, finished
        try:
            yield
        except StopIteration:
            self._fetching_for = earlier
            raise
        self._batches += 1
        self._note(fetcher, finished + 1)

    def _mark(self, fetcher: Any) -> _Mark:
        epoch = _places(self._combined, True)
        if getattr(fetcher, "batches", None):
            step = self._before_reading_ahead
        else:
            # `limit_train_batches`, or a longer loader beside it, ends an epoch before the loader.
            step = epoch if fetcher and fetcher.done else _places(self._combined, False)
        return _Mark(self._batches - self._behind, step, epoch)

    def _note(self, fetcher: Any, step: int) -> None:
        self._latest = None
        # A place that cannot be saved is an error for a checkpoint, and none for training.
        with contextlib.suppress(Exception):
            mark = self._latest = self._mark(fetcher)
            is_due = mark.batches >= self._next_post or fetcher.done
            if self._records is not None and is_due and not self._loop.trainer.is_global_zero:
                self._next_post = mark.batches + self._records.post(step, mark) // _BYTES_A_STEP

    def entries(self) -> list[dict[str, Any]]:
        """What a checkpoint holds: on the first rank an entry for each, elsewhere only its own."""
        fetcher, progress = self._loop._data_fetcher, self._loop.epoch_loop.batch_progress
        finished = self._finished_steps()
        in_step = self._fetching_for == finished  # Lightning will run that step again.
        # All ranks' marks are of one moment, so that generators which were alike still are.
        noted = self._before_step if in_step else self._latest if self._records else None
        own = noted or self._mark(fetcher)
        has_ended = progress.is_last_batch and not in_step and not getattr(fetcher, "batches", None)
        is_of_last_epoch = (
            noted is not None and noted.batches > 0 and not progress.current.processed
        )
        wanted = max(0, own.batches)

        def entry(mark: _Mark) -> dict[str, Any]:
            if has_ended or is_of_last_epoch:
                return {"step": mark.epoch, "epoch": mark.epoch}
            return {"step": mark.step, "epoch": mark.epoch, "behind": wanted - mark.batches}

        entries = [entry(own)]
        if self._records is not None and self._loop.trainer.is_global_zero:
            for rank in range(1, self._loop.trainer.world_size):
                mark = _newest(self._records.read(rank, finished), wanted)
                entries.append(entry(mark) if mark else entry(own) | {"borrowed": True})
        return entries


def _newest(marks: Iterator[_Mark], most_batches: int) -> _Mark | None:
    best = None
    for mark in marks:
        if mark.batches == most_batches:
            return mark
        if mark.batches < most_batches and (best is None or mark.batches > best.batches):
            best = mark
    return best
