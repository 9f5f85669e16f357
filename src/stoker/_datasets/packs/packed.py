"""`Packed`: a pack as a dataset."""

import functools
import os
import struct
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, Sampler

from stoker._datasets.keys import position, positions
from stoker._datasets.packs.columns import pyarrow
from stoker._datasets.packs.manifest import read_local
from stoker._datasets.packs.object_store import ObjectStore, locate
from stoker._datasets.packs.shard import check_size
from stoker._datasets.packs.shard_sampler import ShardSampler
from stoker._datasets.packs.shard_set import RemoteShardSet, ShardSet
from stoker._datasets.shared import Block
from stoker._util.errors import StokerError

_SHARE_CHECKS_FROM = 16  # chunks; each worker may as well check a smaller pack for itself
# What reading a shard can raise if its checksums match and its content is nonsense.
_NONSENSE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError),
    *(SyntaxError, RecursionError, MemoryError, struct.error),
)


class Packed(Dataset[Any]):
    """The samples that `stoker.pack` wrote to a folder, or to a URL that fsspec can read.

    `transform` is applied to each sample on every read.
    """

    __module__ = "stoker"

    def __init__(
        self, path_or_url: str | os.PathLike[str], *, transform: Callable[[Any], Any] | None = None
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        pyarrow()
        self._place, is_url = locate(path_or_url)
        self._transform = transform
        self._store = ObjectStore(self._place) if is_url else None
        self._manifest = self._store.read_manifest() if self._store else read_local(self._place)
        self._length = self._manifest.samples
        if self._store is None:
            for info in self._manifest.shards:
                check_size(path := os.path.join(self._place, info.file), info, path)
        chunks = sum(info.chunks for info in self._manifest.shards)
        self._checked = Block.of(
            [bytes(8 * chunks)], writable=True, always_share=chunks >= _SHARE_CHECKS_FROM
        )
        self._shard_set: ShardSet | None = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        index = position(index, self._length)
        shards = self._shards()
        shard, row = shards.locate(index)
        try:
            sample = shards.schema.root.sample(shard.cells, row)
        except _NONSENSE as error:
            raise StokerError(f"{shard.where} is corrupt: row {row}: {error!r}") from error
        return sample if self._transform is None else self._transform(sample)

    def shard_sampler(
        self,
        *,
        seed: int = 0,
        window: int | None = None,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> Sampler[int]:
        """Shuffles the shards, then the samples of `window` shards at a time.

        Each rank gets as many samples as every other, from shards of its own. The remaining
        arguments, and `set_epoch`, are those of torch's `DistributedSampler`.
        """
        return ShardSampler(self, num_replicas, rank, seed, drop_last, window)

    def _stoker_batch(self, keys: Any) -> Any:
        if self._transform is not None or type(self).__getitem__ is not Packed.__getitem__:
            return NotImplemented
        indices = positions(keys, self._length)
        if indices is None:
            return NotImplemented
        shards = self._shards()
        return shards.schema.root.batch(shards.locate_all(indices), list)

    def _shards(self) -> ShardSet:
        shards = self._shard_set
        if shards is None or shards.pid != os.getpid():  # A new worker checks each file anew.
            checked = self._checked.view.cast("q") if self._length else memoryview(b"")
            if self._store is None:
                where = functools.partial(os.path.join, self._place)
                shards = self._shard_set = ShardSet(where, self._manifest, checked)
            else:
                shards = self._shard_set = RemoteShardSet(self._store, self._manifest, checked)
        return shards

    def _stoker_pack_folder(self) -> str | None:
        """The folder that each node of a Ray cluster has to see."""
        return self._place if self._store is None else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_shard_set": None}

    def __repr__(self) -> str:
        return f"<stoker.Packed: {self._length:,} samples at {self._place}>"
