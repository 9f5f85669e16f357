"""One loader's use of its cache in one process: the interface for readers, and its counts."""

import contextlib
import functools
import io
import itertools
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from stoker._file_cache.cached_file import CachedFile
from stoker._file_cache.file_cache import LABEL, FileCache
from stoker._file_cache.hash_table import MOST_BYTES
from stoker._file_cache.results import Kept, packed
from stoker._file_cache.room import kind_of
from stoker._file_cache.sources import Source, Stamp, Unexamined
from stoker._file_cache.versions import MOST_FILE_BYTES, FileSource, absolute, copy_key, key_of

_NOT_DATA = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")  # They change, or differ by process.
_CONTENTS = (bytes, bytearray, memoryview, np.ndarray)


@dataclass(frozen=True)
class CacheStats:
    """What the cache did for a loader."""

    hits: int = 0  # Files that came from the cache.
    misses: int = 0  # Small files that came from their drive.
    bytes: int = 0  # That the cache holds, for all ranks of the host.
    pixel_hits: int = 0  # Images, frames, chunks and other results that were not decoded again.

    def _then(self, later: "CacheStats") -> "CacheStats":
        return CacheStats(
            self.hits + later.hits,
            self.misses + later.misses,
            later.bytes if type(later) is _FirstOfEpoch else max(self.bytes, later.bytes),
            self.pixel_hits + later.pixel_hits,
        )


class _FirstOfEpoch(CacheStats):
    """Counts after which the cache may be smaller. Within an epoch it only grows."""


class _Work(threading.local):
    """What a thread has done in its present sample."""

    number = 0
    last_path: str | None = None
    has_encoded = False
    last_kept: FileSource | None = None  # A decoder is likely to ask for it next.


class CacheClient:
    """The cache as the libraries' readers use it. Threads share one.

    A key is a plain value that has the reader's name, its library's version, and each option that
    bears on the result. Every method takes None for a source, and then does nothing.
    """

    def __init__(self, cache: FileCache, dataset: Any) -> None:
        self._entries, self._versions, self._room = cache.entries, cache.versions, cache.room
        self._dataset = dataset
        self._hits = self._misses = self._pixel_hits = 0
        self._epoch_start = 0.0
        self._work, self._numbers = _Work(), itertools.count(int.from_bytes(os.urandom(4), "big"))
        self.left_open: list[weakref.ref[CachedFile]] = []  # By samples that have ended.

    def begin(self, samples: int) -> None:
        """Note that this thread starts some work, which brings that many new samples."""
        work = self._work
        work.number, work.last_path, work.has_encoded = next(self._numbers), None, False
        self._room.count_samples(samples)

    def end_batch(self) -> None:
        """Tie the files that are still open to the real ones, which may change before long."""
        for _ in range(len(self.left_open)):
            if (file := self.left_open.pop()()) is not None:
                file.pin()

    def note_encoding(self) -> None:
        """Note that this sample has encoded something, so bytes that it decodes may be its own."""
        self._work.has_encoded = True

    def take_stats(self) -> CacheStats:
        """The counts since the last call."""
        hits, misses, pixel_hits = self._hits, self._misses, self._pixel_hits
        self._hits -= hits
        self._misses -= misses
        self._pixel_hits -= pixel_hits
        last, self._epoch_start = self._epoch_start, self._room.epoch_start
        kind = CacheStats if last == self._epoch_start else _FirstOfEpoch
        return kind(hits, misses, min(self._entries.used(), self._room.limit), pixel_hits)

    def source(self, data: Any) -> Source | None:
        """The present version of a path, a file object or some bytes; None if it has none."""
        raw = data.raw if type(data) is io.BufferedReader else data
        if type(raw) is CachedFile:
            return None if raw.closed else raw.source
        with contextlib.suppress(OSError, ValueError, TypeError, BufferError):
            if type(raw) is io.BytesIO or type(raw) in _CONTENTS:
                return self._of_contents(raw.getvalue() if type(raw) is io.BytesIO else raw)
            if type(raw) is io.FileIO and type(raw.name) in (str, bytes) and not raw.writable():
                if (source := self.source_of_descriptor(raw.name, raw.fileno())) is not None:
                    source.ends_with(raw)
                return source
            if isinstance(raw, str | os.PathLike):
                return self._of_file(absolute(os.fsdecode(raw)), None)
        return None

    def source_of_descriptor(self, name: str | bytes, descriptor: int) -> Source | None:
        """The present version of a file that is open for reading, if it still has that name."""
        with contextlib.suppress(OSError):
            return self._of_file(absolute(os.fsdecode(name)), descriptor)
        return None

    def _of_contents(self, data: Any) -> Source:
        source = Source(xxh3_128_digest(data), kind_of(bytes(memoryview(data).cast("B")[:2])))
        if self._work.has_encoded or self._room.has_seen_all(self._length):
            source.may_keep = self._room.is_seen_again(source.identity, self._work.number)
        return source

    def _of_file(self, path: str, descriptor: int | None) -> Source | None:
        known, self._work.last_kept = self._work.last_kept, None
        if known is None or known.path != path or not known.is_current():
            known = self._versions.find(path)
        if known is not None:
            is_same = descriptor is None or known.stamp == Stamp.of(os.fstat(descriptor))
            return known if is_same else None
        source = self._new_source(path, os.stat(path if descriptor is None else descriptor))
        if source is None:
            return None
        is_large = source.stamp.size > MOST_FILE_BYTES
        is_full = not is_large and self._room.used() + source.stamp.size > self._room.limit
        if is_full or not source.may_keep:  # Its refusals still tell `Room` what is wanted.
            return Unexamined(source.kind, source.may_keep)
        if self._versions.examine(source, descriptor) is None:
            return None
        return self._versions.agree(source) if is_large else source

    def _new_source(self, path: str, status: os.stat_result) -> FileSource | None:
        if not stat.S_ISREG(status.st_mode) or not status.st_size or path.startswith(_NOT_DATA):
            return None
        kind = kind_of(os.path.splitext(path)[1][:5].rstrip("0123456789"), status.st_dev)
        source = FileSource(self._versions, path, kind, stamp := Stamp.of(status))
        if self._room.is_new(stamp.changed):
            what = key_of(path) + repr(stamp).encode()
            source.may_keep = self._room.is_seen_again(what, self._work.number)
        return source

    def find(self, source: Source | None, key: Any) -> Kept | None:
        """What has been kept of a source."""
        if source is None:
            return None
        table = self._entries.of(digest := source.key(key))
        if (entry := table.find(digest)) is None or not source.is_current():
            return None
        start = LABEL.unpack(entry.label)[1]
        if (description := table.read(entry, 0, start)) is None:
            return None
        source.save()
        self._pixel_hits += 1
        if type(source) is FileSource and source.stamp.size <= MOST_FILE_BYTES:
            self._hits += self._is_first(source.path)  # The reader may never open it.
        read_into = functools.partial(table.read_into, entry)
        return Kept(description, read_into, entry.size)

    def admits(self, source: Source | None, nbytes: int, seconds: float | None = None) -> bool:
        """Whether a result would be kept that has this size, and takes this long to make."""
        if source is None or not source.may_keep or nbytes > MOST_BYTES:
            return False
        if seconds is not None:
            self._room.note_time(2 * source.kind + 1, nbytes, seconds)
        room = self._entries[0].room_for(nbytes)
        return (
            self._room.admits(2 * source.kind + 1, room, self._length)
            and type(source) is not Unexamined
        )

    def keep(
        self, source: Source | None, key: Any, value: Any, seconds: float, meta: Any = None
    ) -> bool:
        """Keep an array, a tensor or bytes that took `seconds` to make. False if it is not kept."""
        if source is None or (parts := packed(value, meta)) is None:
            return False
        if not self.admits(source, sum(map(len, parts)), seconds) or not source.is_current():
            return False
        return self._add(source, source.key(key), 2 * source.kind + 1, *parts)

    def _add(self, source: Source, key: bytes, row: int, description: bytes, data: Any) -> bool:
        room = self._room
        label = LABEL.pack(source.identity, len(description), row, int(room.level(row)))
        room.note_wanted(row, len(data))
        source.save()  # First, so that a kill leaves no entry that nobody would find outdated.
        return self._entries.of(key).add(key, label, description, data, fits=room.is_within_limit)

    def result(self, source: Source | None, key: Any, make: Callable[[], Any]) -> Any:
        """What `make()` gives: from the cache, or else made, timed and kept."""
        if (kept := self.find(source, key)) is not None and (value := kept.value()) is not None:
            return value
        start = time.perf_counter()
        value = make()
        self.keep(source, key, value, time.perf_counter() - start)
        return value

    def _is_first(self, path: str) -> bool:
        """Whether an opening counts. A library may open its file twice in a row."""
        last, self._work.last_path = self._work.last_path, path
        return path != last

    def open_raw(self, path: Any) -> CachedFile | io.FileIO | None:
        """Open a file for a library that would do so in native code. None leaves errors to it."""
        try:
            if (file := self.find_file(name := os.fspath(path))) is not None:
                return file
            start = time.perf_counter()
            real = io.FileIO(name)
        except (OSError, TypeError, ValueError):
            return None
        if self.missed(name, real.fileno(), start) and (file := self.find_file(name)) is not None:
            real.close()
            return file
        return real

    def find_file(self, name: str | bytes) -> CachedFile | None:
        try:
            path = absolute(name if type(name) is str else os.fsdecode(name))
        except OSError:  # The working directory is gone.
            return None
        if (source := self._versions.find(path)) is None:
            return None
        table = self._entries.of(key := copy_key(source.identity, key_of(path)))
        if (entry := table.find(key)) is None:
            return None
        self._hits += self._is_first(path)
        return CachedFile(name, source, table, entry)

    def missed(self, name: str | bytes, descriptor: int, start: float) -> bool:
        """Keep a small file that was opened, since `start`, in place of a hit."""
        try:
            path, status = absolute(os.fsdecode(name)), os.fstat(descriptor)
        except OSError:
            return False
        if status.st_size > MOST_FILE_BYTES or (source := self._new_source(path, status)) is None:
            return False
        self._misses += self._is_first(path)
        row, room = 2 * source.kind, self._entries[0].room_for(status.st_size)
        if not source.may_keep or not self._room.admits(row, room, self._length):
            return False
        if not (data := self._versions.examine(source, descriptor)):
            return False
        self._work.last_kept = source
        self._room.note_time(row, len(data), time.perf_counter() - start)
        return self._add(source, copy_key(source.identity, key_of(path)), row, b"", data)

    @functools.cached_property
    def _length(self) -> int | None:
        try:
            return len(self._dataset)
        except Exception:
            return None
