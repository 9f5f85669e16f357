"""One reader's pass over a stream that is not stoker's, as a source of a `Mix`."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from stoker._sampling.reader import Reader, announcing
from stoker._sampling.stream_state import StreamState, is_hugging_face
from stoker._util.torch_private import publish_worker_info


class ForeignReader:
    """An iterator that has the stream's own state, where that keeps one."""

    survives_errors = False

    def __init__(self, dataset: Any, reader: Reader) -> None:
        self._reader = reader
        self._state = StreamState(dataset)
        self._saved: dict[str, Any] = {}
        self._iterator: Iterator[Any] | None = None
        # Hugging Face gives nothing to the workers beyond its shards. Here all read it, in turn.
        is_short = is_hugging_face(dataset) and _shards_of_rank(dataset) < reader.workers
        self._step = reader.workers if is_short else 1
        self._to_pass = reader.worker if is_short else 0

    def __next__(self) -> Any:
        if self._step == 1:
            return self._next()
        info = get_worker_info()
        publish_worker_info(None)
        try:
            while self._to_pass:
                self._to_pass -= 1
                self._next()
            self._to_pass = self._step - 1
            return self._next()
        finally:
            publish_worker_info(info)

    def _next(self) -> Any:
        if self._iterator is None:
            start = self._state.carry_on if self._saved else self._state.begin
            with announcing(self._reader):  # It may hold a Stream, and open that lazily.
                self._state.load(self._saved)
                self._iterator = start(self._saved)
                return self._next()
        if not self._state.early:
            return next(self._iterator)
        try:
            return self._state.next_early(self._iterator)
        except StopIteration:
            if not self._state.was_at_end():
                raise
        self._saved, self._iterator = {}, None
        return self._next()

    def state_dict(self) -> dict[str, Any] | None:
        """None if only a replay could bring the stream back here."""
        saved = self._saved if self._iterator is None else self._state.take(self._iterator, False)
        return None if saved is None else {"own": saved, "to_pass": self._to_pass}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self._to_pass = state["own"], state["to_pass"]


def _shards_of_rank(dataset: Any) -> int:
    shards, split = dataset.n_shards, getattr(dataset, "_distributed", None)
    return shards // split.world_size if split and not shards % split.world_size else shards
