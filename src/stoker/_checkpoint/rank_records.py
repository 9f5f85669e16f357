"""Each rank's records of its last few steps, which any rank can read without waiting for it.

They lie in the process group's key-value store. A collective could not serve: a checkpoint may be
taken in a signal handler, while another rank is inside `backward` or already dead.
"""

import contextlib
import itertools
import pickle
from collections.abc import Hashable, Iterator
from typing import Any

from stoker._checkpoint.rank_store import rank_store

_runs = itertools.count()


class RankRecords:
    """A ring of records. Every rank makes one at the same point of the program, alike."""

    def __init__(self, depth: int, name: str = "", run: Hashable = None) -> None:
        """The keys of a `name` are reused, so `run` tells this one's records from earlier ones."""
        self._depth, self._name, self._store = depth, name, rank_store()
        self._run = next(_runs) if run is None else run

    def _key(self, rank: int, step: int) -> str:
        return f"records/{self._name}/{rank}/{step % self._depth}"

    def post(self, step: int, record: Any, confirm: bool = True) -> int:
        """Replace this rank's record of `depth` steps ago, and return the new one's size."""
        if self._store is None:
            return 0
        data = pickle.dumps((self._run, record))
        self._store.put(self._key(self._store.rank, step), data)
        if confirm:  # Unlike a write, this is answered, so the record has then arrived.
            self._store.follow()
        return len(data)

    def read(self, rank: int, step: int) -> Iterator[Any]:
        """The records that a rank has posted, beginning with that of `step`, if it is there."""
        if self._store is None:
            return
        for key in (self._key(rank, step - back) for back in range(self._depth)):
            # The store may have died with its host, and a long record may be half written.
            with contextlib.suppress(RuntimeError, pickle.UnpicklingError, EOFError):
                self._store.follow()
                for run, record in map(pickle.loads, self._store.get(key) or ()):
                    if run == self._run:
                        yield record
