"""stoker's part of the process group's key-value store."""

import contextlib
import multiprocessing.util
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from stoker._system.files import replace_file
from stoker._system.host import has_joined
from stoker._util.torch_private import default_store

_PIECE_BYTES = 4 << 20  # The store drops a client that sends over 8 MiB at once.
_stores: "weakref.WeakKeyDictionary[Any, RankStore | None]" = weakref.WeakKeyDictionary()


def has_other_ranks() -> bool:
    return has_joined() and dist.group.WORLD is not None and dist.get_world_size() > 1


def rank_store() -> "RankStore | None":
    """The present group's store; None without other ranks, and under MPI, which has none."""
    if not has_other_ranks():
        return None
    if (group := dist.group.WORLD) not in _stores:
        try:
            _stores[group] = RankStore(group)
        except RuntimeError:
            _stores[group] = None
    return _stores[group]


class RankStore:
    """Values that every rank can read, with no collective and no wait.

    The store may outlive a failed job, so each start of the job has a generation of keys. A rank
    that finds its own name in the latest one opens the next, and the others follow it there.
    """

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.world = weakref.ref(group), group.rank(), group.size()
        store = self._store
        self.generation, self._is_new_here = -1, False
        self._exist: set[str] = set()
        self.follow()
        if not self._is_new_here:
            store.set(self._key("", 1), "")
            self.follow()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self._folder = None
        if isinstance(store, dist.FileStore):
            name = self._store.compare_set("stoker/folder", "", os.urandom(8).hex()).decode()
            path = Path(f"{store.path}.stoker-{name}").absolute()  # type: ignore[attr-defined]
            self._folder = _Folder(path, self.rank, self.world)

    @property
    def _store(self) -> Any:
        """Not kept, since a store frees its port or its file only when nothing refers to it."""
        if (group := self._group()) is None or group is not dist.group.WORLD:
            raise RuntimeError("the process group has been destroyed")
        return default_store()

    @property
    def _values(self) -> Any:
        return self._folder or self._store

    def _key(self, name: str, later: int = 0) -> str:
        return f"stoker/{self.world}/{self.generation + later}/{name}"

    def follow(self) -> int:
        """Go to the latest generation, and return it."""
        while self._store.check([self._key("", 1)]):
            self.generation += 1
            self._is_new_here = self._store.add(self._key(f"rank/{self.rank}"), 1) == 1
        return self.generation

    def put(self, name: str, data: bytes) -> None:
        key, piece = self._key(name), len(data) if self._folder else _PIECE_BYTES
        self._values.set(key, data[:piece])
        for start in range(piece, len(data), piece):
            self._values.append(key, data[start : start + piece])

    def get(self, *names: str) -> list[bytes] | None:
        """None until all of them have been put."""
        keys = list(map(self._key, names))
        if not self._exist.issuperset(keys):
            if not self._values.check(keys):
                return None
            self._exist.update(keys)
        return self._values.multi_get(keys)

    def settle(self, name: str, data: bytes) -> bytes:
        """What the first rank to come gave."""
        return self._store.compare_set(self._key(name), "", data)

    def is_settled(self, name: str) -> bool:
        return self._store.check([self._key(name)])


class _Folder:
    """A file for each key, beside a `file://` store, which would keep every value ever set."""

    def __init__(self, path: Path, rank: int, world: int) -> None:
        self._path = path
        with _as_a_store_fails():
            path.mkdir(0o700, exist_ok=True)
            (path / f"left-{rank}").unlink(missing_ok=True)
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` has started.
        multiprocessing.util.Finalize(None, _leave, (path, rank, world), exitpriority=0)

    def set(self, key: str, data: bytes) -> None:
        with _as_a_store_fails():
            replace_file(str(self._path / _file_name(key)), [data])

    def check(self, keys: list[str]) -> bool:
        with _as_a_store_fails():  # A listing, since NFS remembers that a file was missing.
            return set(os.listdir(self._path)).issuperset(map(_file_name, keys))

    def multi_get(self, keys: list[str]) -> list[bytes]:
        with _as_a_store_fails():
            return [(self._path / _file_name(key)).read_bytes() for key in keys]


def _file_name(key: str) -> str:
    return key.replace("/", "_")


@contextlib.contextmanager
def _as_a_store_fails() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"the folder beside the file:// store failed: {error}") from error


def _leave(path: Path, rank: int, world: int) -> None:
    with contextlib.suppress(OSError):
        (path / f"left-{rank}").touch()
        if len(list(path.glob("left-*"))) >= world:
            shutil.rmtree(path)
