"""What a loader's cache holds, and whether an entry may stand for its file."""

import contextlib
import os
import stat
import struct
import time
import weakref
from typing import Any

from xxhash import xxh3_64_digest, xxh3_128_digest

from stoker._file_cache.hash_table import HashTable, TableEntry
from stoker._system import host

MOST_FILE_BYTES = 16 << 20
_LABEL = struct.Struct("<16s8sq")  # Of a file: its bytes' digest, its identity, and its mtime.
_NOT_DATA = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")  # They change, or differ by process.
_REVIEW_BYTES = 32 << 20  # The cache grows by this much between two looks at the host's memory.
_REVIEW_SECONDS = 1.0

_caches: "list[weakref.ref[FileCache]]" = []  # Of this process.


def absolute(path: str) -> str:
    """The path from the root. It keeps any "..", whose meaning a symbolic link can change."""
    return path if path.startswith("/") else f"{os.getcwd()}/{path}"


def key_of(path: str) -> bytes:
    return xxh3_128_digest(path.encode("utf-8", "surrogatepass"))


def digest_of(entry: TableEntry) -> bytes:
    """The digest of a cached file's bytes."""
    return entry.label[:16]


def _identity(status: os.stat_result) -> bytes:
    """What all the names of one file have in common."""
    return xxh3_64_digest(b"%d %d" % (status.st_dev, status.st_ino))


def is_small_file(path: str, status: os.stat_result) -> bool:
    is_small = stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MOST_FILE_BYTES
    return is_small and not path.startswith(_NOT_DATA)


class FileCache:
    """The entries of files, by absolute path, and those of pixels, which share their room.

    What is true of this run alone is kept in RAM: `written` has the paths and identities of the
    files that it has changed, and `checked` those of a disk's entries that it has found current.
    """

    def __init__(
        self, entries: HashTable, limit: int, written: HashTable, checked: HashTable | None
    ) -> None:
        self.entries, self.limit = entries, limit
        self._written, self._checked = written, checked
        self._affordable = 0  # The size up to which the host had memory to spare.
        self._next_review = 0.0
        _caches.append(weakref.ref(self, _caches.remove))

    def __reduce__(self) -> Any:
        return FileCache, (self.entries, self.limit, self._written, self._checked)

    def find(self, path: str) -> TableEntry | None:
        key = key_of(path)
        if (entry := self.entries.find(key)) is None:
            return None
        label = entry.label if self._checked is None else self._check(self._checked, path, entry)
        if label is None or self._is_written(key, label[16:24]):
            self.entries.discard(entry)
            return None
        return entry

    def _check(self, checked: HashTable, path: str, entry: TableEntry) -> bytes | None:
        """The label with the identity that the file has now; None if the file has changed."""
        key = _check_key(path, entry.label)
        if (earlier := checked.find(key)) is not None:
            return earlier.label
        try:
            status = os.stat(path)
        except OSError:
            return None
        digest, _, mtime = _LABEL.unpack(entry.label)
        if (status.st_size, status.st_mtime_ns) != (entry.size, mtime):
            return None
        checked.add(key, label := _LABEL.pack(digest, _identity(status), mtime))
        return label

    def _is_written(self, key: bytes, identity: bytes) -> bool:
        written = self._written
        return bool(written.used() and (written.find(key) or written.find(identity * 2)))

    def keep(self, path: str, descriptor: int, status: os.stat_result) -> bool:
        """Copy a small file that has just been opened. False if it is not kept."""
        key, identity = key_of(path), _identity(status)
        if not self.has_room(status.st_size) or self._is_written(key, identity):
            return False
        try:
            data = os.pread(descriptor, status.st_size + 1, 0)
            label = _LABEL.pack(xxh3_128_digest(data), identity, status.st_mtime_ns)
        except (OSError, struct.error):  # The caller's own read reports a fault of the drive.
            return False
        # A writer is noted before it opens the file, so any that could have torn `data` shows now.
        if len(data) != status.st_size or self._is_written(key, identity):
            return False
        if not self.entries.add(key, label, data, self.limit):
            return False
        if self._checked is not None:
            self._checked.add(_check_key(path, label), label)
        return True

    def drop(self, path: str, only_if_held: bool) -> None:
        """For the rest of the run, leave a file to its drive, by whatever name it is opened."""
        entry = self.entries.find(key := key_of(path))
        if entry is None and only_if_held:
            return
        self._written.add(key)
        with contextlib.suppress(OSError):
            self._written.add(_identity(os.stat(path)) * 2)
        if entry is not None:  # Its size and mtime may not change, and a later run would trust it.
            self.entries.discard(entry)

    def has_room(self, nbytes: int, reserved: float = 0) -> bool:
        """Whether `nbytes` fit with `reserved` left over. In RAM, the host must spare them too."""
        used = self.entries.used()
        if used + nbytes + reserved > self.limit:
            return False
        if self.entries.on_disk or used + nbytes <= self._affordable:
            return True
        if time.monotonic() < self._next_review:
            return False
        # More than the tenth at which workers start to be replaced for their growth.
        spare = host.available_memory() - max(host.memory_limit() // 8, 256 << 20)
        self._affordable = used + min(spare, nbytes + _REVIEW_BYTES)
        if spare < nbytes:
            self._next_review = time.monotonic() + _REVIEW_SECONDS
        return spare >= nbytes


def drop_from_all(path: Any, only_if_held: bool) -> None:
    """Make every cache of this process drop a file."""
    for cache in filter(None, [reference() for reference in tuple(_caches)]):
        # The path may be a descriptor, or a mistake that the writer itself will report.
        with contextlib.suppress(TypeError, ValueError, OSError):
            cache.drop(absolute(os.fsdecode(path)), only_if_held)


def _check_key(path: str, label: bytes) -> bytes:
    """The key under which one version of a file's entry is noted as checked."""
    return xxh3_128_digest(key_of(path) + label)
