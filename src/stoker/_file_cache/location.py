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

from stoker._file_cache import migration, reports
from stoker._file_cache.file_cache import FileCache
from stoker._file_cache.hash_table import VERSION, HashTable, Tables, version_of, write_header
from stoker._file_cache.room import Room
from stoker._file_cache.versions import Versions
from stoker._system import host, meeting
from stoker._system.files import UnnamedFile
from stoker._system.places import make_private, refuse_if_others_can_write
from stoker._util.errors import warn

FILE_NAME = "files.stoker-cache"
_ENTRY_TABLES, _RECORD_TABLES = 8, 4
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
    job = job or meeting.job()

    def in_memory(purpose: str, count: int) -> Tables:
        files = (_in_memory(job, f"{name} {purpose} {number}") for number in range(count))
        return Tables(HashTable(file, on_disk=False) for file in files)

    try:
        if folder is None:
            stored, (outdated, *tables) = None, in_memory("entries", 1 + _ENTRY_TABLES)
            free = host.available_memory()
        else:
            stored, outdated, *tables = _in_folder(folder)
            free = shutil.disk_usage(folder).free
        entries, changes = Tables(tables), reports.join(_in_memory(job, f"{name} reports"))
        known = in_memory(f"known by {changes.name}", _RECORD_TABLES)
        limit = (entries.used() + free) // 2 if size == "auto" else int(size)
        versions = Versions(changes, known, stored, outdated)
        return FileCache(entries, versions, Room(entries, limit, _in_memory(job, f"{name} room")))
    except OSError as error:
        warn(f"The DataLoader runs without its cache, since none could be made: {error}.")
        return None


_open_once = functools.cache(_open)


def _in_memory(job: str | None, purpose: str) -> UnnamedFile:
    """A file that vanishes with its last user, even by a kill."""
    name = xxh3_128_digest(os.fsencode(f"{job} {purpose}"))

    def make() -> UnnamedFile:
        write_header(file := UnnamedFile.in_memory(), name)
        return file

    def join(address: str, start: int) -> UnnamedFile | None:
        file = UnnamedFile.reopen(address)
        return file if version_of(file, name) == VERSION else None

    if job is None or not os.path.isdir("/proc/self/fd"):
        return make()
    return meeting.meet(name.hex(), join, make, lambda file: (file, 0))


def _in_folder(folder: str) -> list[HashTable]:
    """The tables of the records, of the outdated identities, and of the entries."""
    path = os.path.join(folder, FILE_NAME)
    paths = [path, f"{path}.outdated", *(f"{path}.{number}" for number in range(_ENTRY_TABLES))]
    make_private(path, *paths, older := f"{path}.version-1")
    with FileLock(f"{path}.lock", mode=0o600):
        if (file := _opened(path)) is not None and version_of(file) == 1:
            os.replace(path, older)
        tables = [HashTable(_table_at(one), on_disk=True) for one in paths]
        if (file := _opened(older)) is not None:
            migration.move(HashTable(file, True, version=1), tables[0], Tables(tables[2:]))
            os.unlink(older)
    return tables


def _opened(path: str) -> UnnamedFile | None:
    """Workers get the descriptor, so it is no matter to them what becomes of the name."""
    with contextlib.suppress(FileNotFoundError):
        file = UnnamedFile(os.open(path, os.O_RDWR))
        refuse_if_others_can_write(path)  # It may have appeared since the first look.
        return file
    return None


def _table_at(path: str) -> UnnamedFile:
    folder = os.path.dirname(path)
    if (file := _opened(path)) is not None:
        if (version := version_of(file)) == VERSION:
            return file
        fault = f"has format version {version}, and this stoker reads {VERSION}"
        fault = "has a damaged header" if version is None else fault
        warn(f"The cache in {folder} {fault}. It is not used, and is filled anew.")
    descriptor, draft = tempfile.mkstemp(prefix=f"{FILE_NAME}.", dir=folder)  # For one user.
    try:
        write_header(file := UnnamedFile(descriptor))
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    return file
