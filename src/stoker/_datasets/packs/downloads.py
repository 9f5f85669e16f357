"""The host's bounded cache of downloaded shards, which all its processes share."""

import collections
import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable, Iterator

import xxhash
from filelock import FileLock, Timeout

from stoker._datasets.packs.manifest import ShardInfo
from stoker._datasets.packs.object_store import ObjectStore
from stoker._datasets.packs.shard import verify
from stoker._system.places import own_folder, remove
from stoker._util.errors import StokerError
from stoker._util.sizes import parse_bytes

_THREADS = 4
# Named by URL and content, and by size, so that a download under way counts in full.
_ENTRY = re.compile(r"([0-9a-f]{32}-(\d+))\.(arrow|part)")
_EVICTED = ".evicted"  # Marks a shard that could not be removed, since Windows has it mapped.


def is_evicted(path: str) -> bool:
    """Whether whoever has mapped the shard should let go of it."""
    return not os.path.exists(path) or os.path.exists(path + _EVICTED)


def _evict(path: str) -> None:
    """Remove the file, or else ask its readers to let go, so that a later call can."""
    try:
        os.unlink(path)
    except PermissionError:
        open(path + _EVICTED, "wb").close()
    else:
        remove(path + _EVICTED)


class Downloads:
    """One process's downloader of shards into the cache. Its threads do not survive a fork."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._folder = own_folder("shards")
        os.makedirs(os.path.join(self._folder, "locks"), exist_ok=True)
        self.limit = self._read_limit()
        self._wanted: collections.deque[ShardInfo] = collections.deque()
        self._threads = threading.Semaphore(_THREADS)

    def _read_limit(self) -> int:
        if not (chosen := os.environ.get("STOKER_CACHE_LIMIT")):
            held = sum(size for _, size, _ in self._entries())
            return (shutil.disk_usage(self._folder).free + held) // 2
        try:
            return parse_bytes(chosen)
        except ValueError as error:
            raise StokerError(f"STOKER_CACHE_LIMIT: {error}") from None

    @contextlib.contextmanager
    def local_copy(self, info: ShardInfo) -> Iterator[str]:
        """The path of the shard, which nobody evicts until the block ends."""
        try:
            with self._lock(self._name(info)).acquire(poll_interval=0.01):
                self._fetch(info, needed=True)
                remove(self._path(info) + _EVICTED)
                yield self._path(info)
        except OSError as error:
            where = self._store.where(info.file)
            raise StokerError(f"cannot keep {where} in {self._folder}: {error}") from error

    def discard(self, info: ShardInfo) -> bool:
        with contextlib.suppress(OSError), self._lock(self._name(info)):
            os.unlink(self._path(info))
            return True
        return False

    def fetch_ahead(self, shards: Iterable[ShardInfo]) -> None:
        for info in shards:
            if not self._touch(info) and info not in self._wanted.copy():
                self._wanted.append(info)
                if self._threads.acquire(blocking=False):
                    threading.Thread(target=self._drain, name="stoker-fetch", daemon=True).start()

    def _drain(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                info = self._wanted.popleft()
                # Another process is at it, or the read that needs the shard will report this.
                with contextlib.suppress(OSError, StokerError), self._lock(self._name(info), 0):
                    self._fetch(info, needed=False)
        self._threads.release()

    def _fetch(self, info: ShardInfo, needed: bool) -> None:
        if self._touch(info):
            return
        partial = self._path(info, "part")
        with self._lock("room"):
            if not self._make_room(info) and not needed:
                return
            open(partial, "wb").close()
        try:
            where = self._store.where(info.file)
            self._store.download(info.file, partial, lambda: verify(partial, info, where))
            os.replace(partial, self._path(info))
            self._touch(info)
        finally:
            remove(partial)

    def _touch(self, info: ShardInfo) -> bool:
        """Mark the shard as just used, if it is here."""
        try:
            path = self._path(info)
            os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))
        except FileNotFoundError:
            return False
        return True

    def _make_room(self, info: ShardInfo) -> bool:
        """Remove abandoned downloads, then the shards used longest ago."""
        own = f"{self._name(info)}.part"
        entries = sorted(entry for entry in self._entries() if entry[2] != own)
        excess = sum(size for _, size, _ in entries) + info.bytes - self.limit
        for used, size, file in entries:
            if excess <= 0 and used:
                break
            with contextlib.suppress(Timeout, OSError), self._lock(file.partition(".")[0], 0):
                _evict(os.path.join(self._folder, file))
                excess -= size
        return excess <= 0

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        """When each file was last used (0 for an unfinished one), its full size, its name."""
        for file in os.scandir(self._folder):
            if match := _ENTRY.fullmatch(file.name):
                try:
                    used = file.stat().st_atime_ns if match[3] == "arrow" else 0
                except FileNotFoundError:  # Just finished, and about to be used.
                    used = time.time_ns()
                yield used, int(match[2]), file.name

    def _lock(self, name: str, timeout: float = -1) -> FileLock:
        return FileLock(os.path.join(self._folder, "locks", name), timeout)

    def _path(self, info: ShardInfo, ending: str = "arrow") -> str:
        return os.path.join(self._folder, f"{self._name(info)}.{ending}")

    def _name(self, info: ShardInfo) -> str:
        identity = (self._store.where(info.file) + info.checksums).encode(errors="replace")
        return f"{xxhash.xxh3_128_hexdigest(identity)}-{info.bytes}"
