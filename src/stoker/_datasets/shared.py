"""Bytes that are held once for all the processes of one host."""

from __future__ import annotations

import itertools
import mmap
import pickle
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any, NamedTuple

from stoker._system.files import FilePool, UnnamedFile, next_start
from stoker._system.mapping import map_part
from stoker._util.errors import StokerError

_SHARE_FROM = 1 << 18  # A smaller block is cheaper to copy than to map.
_pool = FilePool(UnnamedFile.in_memory)


class _Part(NamedTuple):
    """The place of a block in a shared file."""

    file: UnnamedFile
    start: int
    size: int


class Block:
    """Bytes that child processes share and that an ordinary pickle copies."""

    def __init__(self, store: bytes | bytearray | _Part, writable: bool = False) -> None:
        self._store, self._writable = store, writable
        if isinstance(store, _Part):
            self.view = map_part(store.file.open().fd, store.start, store.size, writable)
        else:
            self.view = memoryview(bytearray(store) if writable else store)

    @classmethod
    def of(cls, pieces: Iterable[Any], writable: bool = False, always_share: bool = False) -> Block:
        """Join contiguous buffers, holding only one of them at a time."""
        small, views = bytearray(), (memoryview(piece) for piece in pieces)
        for view in views:
            if len(small) + view.nbytes >= (1 if always_share else _SHARE_FROM):
                block = cls(_write(itertools.chain([memoryview(small), view], views)), writable)
                # A page that only a worker has touched would count as its private memory.
                block.view[:: mmap.PAGESIZE].tobytes()
                return block
            small += view.tobytes()
        return cls(bytes(small), writable)

    def __reduce__(self) -> Any:
        return Block.of, ([self.view.tobytes()], self._writable)

    def _stoker_reduce_for_cluster(self) -> Any:
        """Read-only bytes stay in Ray's object store, where a node holds them once."""
        if self.view.readonly:
            return Block, (pickle.PickleBuffer(self.view),)
        return self.__reduce__()

    def __deepcopy__(self, memo: Any) -> Block:
        return self


def _write(views: Iterable[memoryview]) -> _Part:
    with _pool.next_file() as (file, _):
        start, size = next_start(file.open()), 0
        for view in views:
            try:
                file.open().write_at(start + size, view)
            except OSError as error:
                raise StokerError(
                    f"cannot hold {size + view.nbytes:,} bytes in shared memory: {error}"
                ) from error
            size += view.nbytes
    return _Part(file, start, size)


reduction.ForkingPickler.register(Block, lambda block: (Block, (block._store, block._writable)))
