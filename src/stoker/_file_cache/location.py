"""Making a loader's cache: in RAM or in a folder, and shared among the ranks of a host."""

import collections
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from typing import NamedTuple

from filelock import FileLock
from xxhash import xxh3_128_digest

from stoker._file_cache.file_cache import FileCache
from stoker._file_cache.hash_table import HashTable
from stoker._system import host, meeting
from stoker._system.files import UnnamedFile
from stoker._system.places import make_private, refuse_if_others_can_write
from stoker._util.errors import warn

FILE_NAME = "files.stoker-cache"
_made: "collections.Counter[CacheOptions]" = collections.Counter()


class CacheOptions(NamedTuple):
    """What a loader asks of its cache."""

    size: int | str  # Bytes, or "auto".
    folder: str | None
    purpose: str | None  # Tells a rank's caches apart. None: one cache for all of its loaders.


def open_cache(options: CacheOptions) -> FileCache | None:
    """The cache for these options; None, with a warning, if none can be made.

    It reaches a worker by a fork, or among the arguments of a new process. A rank's first cache
    with these options is the other ranks' first too, and so on.
    """
    return _open_once(options) if options.purpose is None else _open(options)


@functools.lru_cache(maxsize=4)
def open_on_node(options: CacheOptions, job: str) -> FileCache | None:
    """In a worker on another host: the cache that it shares with that host's others of `job`."""
    return _open(options, job)


def _open(options: CacheOptions, job: str | None = None) -> FileCache | None:
    if sys.platform == "win32":
        warn("The DataLoader runs without its cache, which is not available on Windows.")
        return None
    size, folder, _ = options
    _made[options] += 1
    name = f"{options} {job or _made[options]}"
    in_memory = functools.partial(_in_memory, job or meeting.job())
    try:
        if folder is None:
            entries, checked = in_memory(f"{name} entries"), None
            free = host.available_memory()
        else:
            entries, checked = _in_folder(folder), in_memory(f"{name} checked")
            free = shutil.disk_usage(folder).free
        limit = (entries.used() + free) // 2 if size == "auto" else int(size)
        return FileCache(entries, limit, in_memory(f"{name} written"), checked)
    except OSError as error:
        warn(f"The DataLoader runs without its cache, since none could be made: {error}.")
        return None


_open_once = functools.cache(_open)


def _in_memory(job: str | None, purpose: str) -> HashTable:
    """A store that vanishes with its last user, even by a kill."""
    name = xxh3_128_digest(os.fsencode(f"{job} {purpose}"))

    def make() -> HashTable:
        HashTable.format(file := UnnamedFile.in_memory(), name)
        return HashTable(file, on_disk=False)

    def join(address: str, start: int) -> HashTable | None:
        file = UnnamedFile.reopen(address)
        return None if HashTable.fault(file, name) else HashTable(file, on_disk=False)

    if job is None or not os.path.isdir("/proc/self/fd"):
        return make()
    return meeting.meet(name.hex(), join, make, lambda store: (store.file, 0))


def _in_folder(folder: str) -> HashTable:
    path = os.path.join(folder, FILE_NAME)
    make_private(path)
    with FileLock(f"{path}.lock", mode=0o600):
        # Workers get the descriptor, so it is no matter to them what becomes of the name.
        with contextlib.suppress(FileNotFoundError):
            file = UnnamedFile(os.open(path, os.O_RDWR))
            refuse_if_others_can_write(path)  # It may have appeared since the first look.
            if (fault := HashTable.fault(file)) is None:
                return HashTable(file, on_disk=True)
            warn(f"The cache in {folder} {fault}. It is not used, and is filled anew.")
        descriptor, draft = tempfile.mkstemp(prefix=f"{FILE_NAME}.", dir=folder)  # For one user.
        try:
            HashTable.format(file := UnnamedFile(descriptor))
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise
    return HashTable(file, on_disk=True)
