"""The keys of the process group's store that belong to one pass over one loader."""

import os
import pickle
import zlib
from collections import Counter
from typing import Any

import torch.distributed as dist

from stoker._engine.settings import LoaderSettings
from stoker._util.torch_private import default_store

_passes: Counter[str] = Counter()


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class RankMailbox:
    """A place to post values and to read other ranks', with no collective and no wait.

    Ranks know a loader by the line that made it, and a pass by counting those of that line.
    """

    def __init__(self, settings: LoaderSettings) -> None:
        (file, line), spec = settings.made_at, settings.spec
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # The store may outlive a failure.
        facts = os.path.basename(file), line, type(spec.dataset).__name__, spec.batch_size, restarts
        self.name = f"/{zlib.crc32(ascii((facts, settings.even_ranks)).encode()):08x}"
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.number = _passes[self.name]
        _passes[self.name] += 1
        self._exist: set[str] = set()

    def post(self, topic: str, value: Any) -> None:
        default_store().set(f"stoker{self.name}/{topic}", pickle.dumps(value))

    def read(self, *topics: str) -> list[Any] | None:
        """None until all of them have been posted."""
        store, keys = default_store(), [f"stoker{self.name}/{topic}" for topic in topics]
        if not self._exist.issuperset(keys):
            if not store.check(keys):
                return None
            self._exist.update(keys)
        return list(map(pickle.loads, store.multi_get(keys)))
