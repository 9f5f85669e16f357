"""Each rank's records of its last few steps, which any rank can read without waiting for it.

They lie in the process group's key-value store. A collective could not serve: a checkpoint may be
taken in a signal handler, while another rank is inside `backward` or already dead.
"""

import contextlib
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from stoker._util.torch_private import default_store

_PIECE_BYTES = 4 << 20  # The store drops a client that sends over 8 MiB at once.
_runs = itertools.count()


class RankRecords:
    """A ring of records. Every rank makes one at the same point of the program, alike."""

    def __init__(self, depth: int, name: str = "", run: int | None = None) -> None:
        """The keys of a `name` are reused, so `run` tells this one's records from earlier ones."""
        self._depth, self._name = depth, name
        self._run = next(_runs) if run is None else run

    def _key(self, rank: int, step: int) -> str:
        return f"stoker/records{self._name}/{rank}/{step % self._depth}"

    def post(self, step: int, record: Any, confirm: bool = True) -> int:
        """Replace this rank's record of `depth` steps ago, and return the new one's size."""
        data = pickle.dumps((self._run, record))
        store, key = default_store(), self._key(dist.get_rank(), step)
        store.set(key, data[:_PIECE_BYTES])
        for start in range(_PIECE_BYTES, len(data), _PIECE_BYTES):
            store.append(key, data[start : start + _PIECE_BYTES])
        if confirm:  # Unlike a write, this is answered, so the record has then arrived.
            store.check([key])
        return len(data)

    def read(self, rank: int, step: int) -> Iterator[Any]:
        """The records that a rank has posted, beginning with that of `step`, if it is there."""
        for key in (self._key(rank, step - back) for back in range(self._depth)):
            # The store may have died with its host, and a long record may be half written.
            with contextlib.suppress(RuntimeError, pickle.UnpicklingError, EOFError):
                if default_store().check([key]):
                    run, record = pickle.loads(default_store().get(key))
                    if run == self._run:
                        yield record
