"""One reader's laps over a stream that is no `Stream`, as a source of a `Mix`."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from stoker._inspect.objects import is_a
from stoker._rng.generators import States, borrowed, capture_globals, changed, globals_preserved
from stoker._sampling import buffer_edits
from stoker._sampling.reader import Reader, announcing
from stoker._sampling.stream import SplitStream
from stoker._sampling.stream_state import StreamState, is_hugging_face
from stoker._util.errors import warn
from stoker._util.torch_private import make_worker_info, publish_worker_info

_FEW_ROWS = 1 << 12  # All workers can afford to read so many of a Hugging Face stream.
_SLOW_SECONDS = 10.0
_FIELDS = "own", "to_pass", "step", "lap", "epoch", "count", "is_done", "first", "start"


class ForeignReader:
    """An iterator over one lap, until `start_again` is called.

    The stream splits itself by worker. In each lap it is shown another worker's number, so that
    a worker with a short share does not keep it.
    """

    survives_errors = False

    def __init__(self, dataset: Any, reader: Reader) -> None:
        self.digest: Callable[[Any], int | None] | None = None
        self.trusts_state = True
        self._dataset, self._reader = dataset, reader
        self._step = 0  # Above 1, all workers read all of it and take items in turn.
        self.lap = 0
        self._reset()

    def _reset(self) -> None:
        self._own: dict[str, Any] | None = {}  # None if it has to be read up to its place.
        self._iterator: Iterator[Any] | None = None
        self._epoch: int | None = None  # That a Hugging Face stream has during this lap.
        self._count = self._to_pass = 0  # Items that were read in this lap, and are to be dropped.
        self._is_done = False
        self._first: int | None = None  # A digest of the lap's first item,
        self._start: States = {}  # and the generators that it drew from.

    def start_again(self) -> None:
        self.lap += 1
        self._reset()

    def laps_to_find_a_sample(self) -> int:
        return self._step + 1 if self._step > 1 else 1

    def __next__(self) -> Any:
        if self._is_done:
            raise StopIteration
        if self._iterator is None:
            self._prepare()
        info = get_worker_info()
        publish_worker_info(self._info)
        try:
            if self._iterator is None and (kept := self._open()):
                return kept[0]
            if self._to_pass:
                self._pass()
            self._to_pass = self._step - 1
            return self._next()
        except StopIteration:
            self._is_done = True
            raise
        finally:
            publish_worker_info(info)

    def _prepare(self) -> None:
        dataset, reader, info = self._dataset, self._reader, get_worker_info()
        self._step = self._step or (reader.workers if _is_short(dataset, reader) else 1)
        worker = (reader.worker + self.lap) % reader.workers
        if self._step > 1:
            info, self._to_pass = None, self._to_pass if self._count or self._own else worker
        elif info is not None and worker != reader.worker:
            info = make_worker_info(worker, reader.workers, info.seed, info.dataset)
        if is_hugging_face(dataset) and not reader.is_old:
            if self._epoch is None:
                self._epoch = dataset.epoch and (reader.epoch + self.lap or dataset.epoch)
            dataset = _in_epoch(dataset, self._epoch)
        self._info, self._state = info, StreamState(dataset)
        self._shown = reader._replace(worker=worker, epoch=reader.epoch + self.lap)

    def _open(self) -> tuple[Any, ...]:
        """Begin or pick up the lap. If that has read the item which is due, the result holds it."""
        read, own = self._count if self._own is None else 0, self._own or {}
        with announcing(self._shown), borrowed(self._start if read else {}):
            before = capture_globals()
            self._state.load(own)
            self._iterator = (self._state.carry_on if own else self._state.begin)(own)
            self._count -= read
            self._to_pass += read
            self._own = own
            is_passed = self._to_pass > 0
            self._to_pass = self._to_pass - 1 if is_passed else self._step - 1
            item = self._next()  # It may hold a Stream, and open that only now.
            if own or self.digest is None:
                return () if is_passed else (item,)
            first, self._first = self._first, self.digest(item)
            self._start = changed(before, capture_globals())
        if read and first != self._first and not _is_stored(self._dataset):
            self._to_pass = 0  # It does not go back to its beginning. Dropped items would be lost.
            return (item,)
        return () if is_passed else (item,)

    def _pass(self) -> None:
        started, count = time.monotonic(), self._to_pass
        while self._to_pass:
            self._to_pass -= 1
            self._next()
        if count >= self._step and time.monotonic() - started > _SLOW_SECONDS:
            warn(
                f"{type(self._dataset).__name__} has no state that says where it stopped, so the "
                "Mix reads it up to there again in each epoch, which is slow. Give it "
                "state_dict() and load_state_dict(), or read its shards through stoker.Stream."
            )

    def _next(self) -> Any:
        assert self._iterator is not None
        self._count += 1
        if not self._state.early:
            return next(self._iterator)
        try:
            return self._state.next_early(self._iterator)
        except StopIteration:
            if not self._state.was_at_end():
                raise
        self._state.load({})
        self._iterator, self._count = self._state.begin({}), 0
        return self._next()

    def state_dict(self) -> dict[str, Any]:
        """Its "own" is None if only reading could bring the stream back here."""
        state = {name: getattr(self, name if name == "lap" else f"_{name}") for name in _FIELDS}
        if self._iterator is not None:
            is_ours = isinstance(self._dataset, SplitStream)
            with contextlib.nullcontext() if is_ours else buffer_edits.noted_in(None):
                own = self._state.take(self._iterator, False) if self.trusts_state else None
            state |= {"own": own, "start": self._start if own is None else {}}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & _FIELDS:
            setattr(self, name if name == "lap" else f"_{name}", state[name])


def _is_stored(dataset: Any) -> bool:
    """Whether it is known to read the same files in each pass, if in another order."""
    if is_a(dataset, "webdataset", "DataPipeline"):
        return not any(is_a(stage, "webdataset", "ResampledShards") for stage in dataset.pipeline)
    return is_hugging_face(dataset)


def _in_epoch(dataset: Any, epoch: int) -> Any:
    """A Hugging Face stream's copies share one epoch, but their laps need not begin together."""
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), _epoch=epoch)
    return twin


def _is_short(dataset: Any, reader: Reader) -> bool:
    """Whether it is a Hugging Face stream with too few shards for the workers, or a small one."""
    if not is_hugging_face(dataset) or reader.workers == 1:
        return False
    shards, split = dataset.n_shards, getattr(dataset, "_distributed", None)
    shards = shards // split.world_size if split and not shards % split.world_size else shards
    if shards < reader.workers or reader.is_old or shards > 31:
        return shards < reader.workers
    info, rows = get_worker_info(), _FEW_ROWS // shards
    publish_worker_info(make_worker_info(0, shards, 0, dataset))  # This gives the first shard.
    try:
        with globals_preserved():
            return sum(1 for _ in itertools.islice(_in_epoch(dataset, 0), rows)) < rows
    finally:
        publish_worker_info(info)
