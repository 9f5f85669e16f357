"""One loader's use of its cache in one process: its lookups, their counts, and what it admits."""

import contextlib
import functools
import io
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from stoker._file_cache import file_cache
from stoker._file_cache.cached_file import CachedFile
from stoker._file_cache.file_cache import MOST_FILE_BYTES, FileCache
from stoker._file_cache.hash_table import MOST_BYTES
from stoker._file_cache.results import Kept, packed
from stoker._file_cache.sources import Source, stamp

_ALL_SEEN_AFTER = 64  # Samples in a row that brought no new file.
_ENDLESS = 1 << 50  # The length that is assumed of a dataset without one.


@dataclass(frozen=True)
class CacheStats:
    """What the cache did for a loader."""

    hits: int = 0  # Files that came from the cache.
    misses: int = 0  # Small files that came from their drive.
    bytes: int = 0  # That the cache holds, for all ranks of the host.
    pixel_hits: int = 0  # Images that were not decoded again.

    def _then(self, later: "CacheStats") -> "CacheStats":
        return CacheStats(
            self.hits + later.hits,
            self.misses + later.misses,
            max(self.bytes, later.bytes),
            self.pixel_hits + later.pixel_hits,
        )


class CacheClient:
    """The cache as the libraries' readers use it. Threads share one.

    A file saves a wait on the drive for a fraction of the room that its pixels take. So pixels get
    only the room that the files still to come will not need, judged by the samples so far.
    """

    def __init__(self, cache: FileCache, dataset: Any) -> None:
        self._cache, self._store, self._dataset = cache, cache.entries, dataset
        self._hits = self._misses = self._pixel_hits = 0
        self._samples = self._new_bytes = self._last_new = 0
        self._thread = threading.local()

    def begin(self, samples: int) -> None:
        """Note that this thread starts some work, which brings that many new samples."""
        self._thread.last_path = None
        if self._samples - self._last_new >= _ALL_SEEN_AFTER:
            self._samples = self._new_bytes = self._last_new = 0
        self._samples += samples

    def take_stats(self) -> CacheStats:
        """The counts since the last call."""
        hits, misses, pixel_hits = self._hits, self._misses, self._pixel_hits
        self._hits -= hits
        self._misses -= misses
        self._pixel_hits -= pixel_hits
        return CacheStats(hits, misses, self._store.used(), pixel_hits)

    def _is_first(self, path: str) -> bool:
        """Whether an opening counts. A library may open its file twice in a row."""
        last, self._thread.last_path = vars(self._thread).get("last_path"), path
        return bool(path != last)

    def open_raw(self, path: Any) -> CachedFile | io.FileIO | None:
        """Open a file for a library that would do so in native code. None leaves errors to it."""
        try:
            if (file := self.find_file(name := os.fspath(path))) is not None:
                return file
            self.missed(name, (real := io.FileIO(name)).fileno())
            return real
        except (OSError, TypeError, ValueError):
            return None

    def find_file(self, name: str | bytes) -> CachedFile | None:
        try:
            path = file_cache.absolute(name if type(name) is str else os.fsdecode(name))
        except OSError:  # The working directory is gone.
            return None
        if (entry := self._cache.find(path)) is None:
            return None
        self._hits += self._is_first(path)
        return CachedFile(name, path, self._store, entry)

    def missed(self, name: str | bytes, descriptor: int) -> None:
        """Keep the file that was opened in place of a hit, if it is one to keep."""
        with contextlib.suppress(OSError):
            path, status = file_cache.absolute(os.fsdecode(name)), os.fstat(descriptor)
            if file_cache.is_small_file(path, status):
                self._misses += self._is_first(path)
                if self._cache.keep(path, descriptor, status):
                    self._new_bytes += status.st_size
                    self._last_new = self._samples

    def source(self, data: Any) -> Source | None:
        """The present version of a path, a file object or some bytes; None if it has none."""
        raw = data.raw if type(data) is io.BufferedReader else data
        try:
            if type(raw) is CachedFile:
                return None if raw.closed else Source(file_cache.digest_of(raw.entry))
            if type(raw) is io.BytesIO:
                return Source(xxh3_128_digest(raw.getvalue()))
            if type(raw) in (bytes, bytearray, memoryview, np.ndarray):
                return Source(xxh3_128_digest(raw))
            if type(raw) is io.FileIO or isinstance(raw, str | os.PathLike):
                where = raw.fileno() if type(raw) is io.FileIO else os.path.abspath(raw)
                return Source(stamp(where), where)
        except (OSError, ValueError):
            pass
        return None

    def find(self, source: Source | None, key: Any) -> Kept | None:
        """What has been kept of a source under a key of plain values."""
        if source is None or not source.is_current():
            return None
        if (entry := self._store.find(source.key(key))) is None:
            return None
        size = int.from_bytes(entry.label, "little")

        def read_into(view: Any, start: int) -> bool:
            data = self._store.read(entry, size + start, size + start + len(view))
            if data is not None:
                view[:] = data
            return data is not None

        if (description := self._store.read(entry, 0, size)) is None:
            return None
        self._pixel_hits += 1
        return Kept(description, read_into)

    def admits(self, source: Source | None, nbytes: int, seconds: float | None = None) -> bool:
        """Whether a result would be kept that has this size, and takes this long to make."""
        return source is not None and self.admits_pixels(max(nbytes, 1))

    def keep(
        self, source: Source | None, key: Any, value: Any, seconds: float, meta: Any = None
    ) -> bool:
        """Keep an array, a tensor or bytes that took `seconds` to make. False if it is not kept."""
        if source is None or (parts := packed(value, meta)) is None:
            return False
        if not self.admits(source, len(parts[1]), seconds) or not source.is_current():
            return False
        label, data = len(parts[0]).to_bytes(4, "little"), b"".join(parts)
        return self._store.add(source.key(key), label, data, self._cache.limit)

    def result(self, source: Source | None, key: Any, make: Callable[[], Any]) -> Any:
        """What `make()` gives: from the cache, or else made, timed and kept."""
        if (kept := self.find(source, key)) is not None and (value := kept.value()) is not None:
            return value
        start = time.perf_counter()
        value = make()
        self.keep(source, key, value, time.perf_counter() - start)
        return value

    def pixel_key(self, source: Any, decoder: Any) -> bytes | None:
        """The key of what `decoder`, a tuple of plain values, makes of a file object or an array.

        It follows from the encoded bytes, so it holds wherever they came from, and is never stale.
        """
        raw = source.raw if type(source) is io.BufferedReader else source
        if type(raw) is CachedFile:
            digest = file_cache.digest_of(raw.entry)
        elif type(raw) is io.BytesIO:
            digest = xxh3_128_digest(raw.getvalue())
        elif type(raw) is io.FileIO:
            if not 0 < (size := os.fstat(raw.fileno()).st_size) <= MOST_FILE_BYTES:
                return None
            digest = xxh3_128_digest(os.pread(raw.fileno(), size, 0))
        elif type(raw) is memoryview:
            digest = xxh3_128_digest(raw)
        else:
            return None
        return xxh3_128_digest(digest + repr(decoder).encode())

    def pixels(self, key: bytes) -> tuple[bytes, bytes] | None:
        """The pixels and their label."""
        if (entry := self._store.find(key)) is None:
            return None
        if (data := self._store.read(entry, 0, entry.size)) is None:
            return None
        self._pixel_hits += 1
        return data, entry.label

    def pixel_reader(self, key: bytes) -> Callable[[int, int], Any] | None:
        """A function from a range of the pixels' bytes to those bytes."""
        if self._store.on_disk:  # Damage has to show now, while the file can still be decoded.
            found = self.pixels(key)
            return found and (lambda start, stop: memoryview(found[0])[start:stop])
        if (entry := self._store.find(key)) is None:
            return None
        self._pixel_hits += 1
        return functools.partial(self._store.read, entry)

    def admits_pixels(self, nbytes: int) -> bool:
        reserved = self._new_bytes and self._new_bytes * self._length / max(1, self._samples)
        return 0 < nbytes <= MOST_BYTES and self._cache.has_room(nbytes, reserved)

    def keep_pixels(self, key: bytes, data: Any, label: bytes = b"") -> None:
        self._store.add(key, label, memoryview(data).cast("B"), self._cache.limit)

    @functools.cached_property
    def _length(self) -> int:
        try:
            return len(self._dataset)
        except Exception:
            return _ENDLESS
