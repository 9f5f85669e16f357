"""One loader's use of its cache in one process: its lookups, their counts, and what it admits."""

import contextlib
import functools
import io
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_digest

from stoker._file_cache import file_cache
from stoker._file_cache.cached_file import CachedFile
from stoker._file_cache.file_cache import MOST_FILE_BYTES, FileCache
from stoker._file_cache.hash_table import MOST_BYTES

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
            if (file := self.find(name := os.fspath(path))) is not None:
                return file
            self.missed(name, (real := io.FileIO(name)).fileno())
            return real
        except (OSError, TypeError, ValueError):
            return None

    def find(self, name: str | bytes) -> CachedFile | None:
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
