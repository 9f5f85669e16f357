"""Which version of each file a cache holds results of, and whether the file still is that one.

A small file's identity is the digest of its bytes. A large one's is drawn at random.
"""

import contextlib
import itertools
import os
import stat
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from xxhash import xxh3_128_digest

from stoker._file_cache import writers
from stoker._file_cache.guards import FileGuards, Guard
from stoker._file_cache.hash_table import HashTable, TableEntry, Tables
from stoker._file_cache.reports import EVERYTHING, Reports
from stoker._file_cache.sources import Source, Stamp

MOST_FILE_BYTES = 16 << 20  # Of a small file.
# A record's label is the identity and these: the kind, and whether the stamp was settled. Its data
# is the stamp, the guard's tick and watch, the number of its slots, the slots, and the path.
_LABEL = struct.Struct("<16sB?14x")
_RECORD = struct.Struct("<QqqQQII")
_SAMPLE = 64  # Files whose status is checked at an epoch's start.
_THREADS = 32  # That wait for the drive then.


def absolute(path: str) -> str:
    """The path from the root. It keeps any "..", whose meaning a symbolic link can change."""
    return path if path.startswith("/") else f"{os.getcwd()}/{path}"


def key_of(path: str) -> bytes:
    return xxh3_128_digest(path.encode("utf-8", "surrogatepass"))


def copy_key(identity: bytes, key: bytes) -> bytes:
    """The key of a small file's own bytes, from that of its path. Equal files each have theirs."""
    return xxh3_128_digest(identity + key)


def record_of(
    identity: bytes, kind: int, stamp: Stamp, is_settled: bool, path: str, guard: Guard | None
) -> tuple[bytes, bytes]:
    """A record's label and data."""
    tick, watch, slots = guard or (0, 0, ())
    data = _RECORD.pack(*stamp, tick, watch, len(slots)) + struct.pack(f"<{len(slots)}I", *slots)
    return _LABEL.pack(identity, kind, is_settled), data + os.fsencode(path)


class FileSource(Source):
    """One version of a file."""

    identity = b""  # Until it is examined.
    guard: Guard | None = None
    is_settled = is_saved = _is_outdated = False
    _held_at = -1  # The tick at which its guard last held.

    def __init__(self, versions: "Versions", path: str, kind: int, stamp: Stamp) -> None:
        self.path, self.kind, self.stamp = path, kind, stamp
        self._versions = versions

    def is_current(self) -> bool:
        if self._is_outdated or not Source.is_current(self):
            return False
        if (guard := self.guard) is not None:
            guards = self._versions.guards
            tick = guards.reports.catch_up()
            if tick is not None and (tick == self._held_at or guards.holds(guard, self.path)):
                self._held_at = tick
                return True
        self._is_outdated = not self._versions.recheck(self)
        return not self._is_outdated

    def save(self) -> None:
        if not self.is_saved:
            self._versions.save(self)

    def has_its_name(self) -> bool:
        """Whether the path still leads to this file. A new file may get a removed one's inode."""
        try:
            is_alike = os.stat(self.path).st_ino == self.stamp.inode
            return is_alike and not self._versions.guards.is_of_another(self.guard, self.path)
        except OSError:
            return False


class Versions:
    """The records of files, by absolute path.

    `known` has this run's, with their guards, and `stored` those of a cache on a disk. `outdated`
    has the identities whose results, and the keys whose entries, are still to be removed.
    """

    def __init__(
        self, reports: Reports, known: Tables, stored: HashTable | None, outdated: HashTable
    ) -> None:
        self.guards = FileGuards(reports)
        self._known, self._stored, self._outdated = known, stored, outdated
        self.tables = [*known, outdated, *([] if stored is None else [stored])]

    def __reduce__(self) -> Any:
        return Versions, (self.guards.reports, self._known, self._stored, self._outdated)

    def find(self, path: str) -> FileSource | None:
        """The file's present version, if there is a record of it."""
        key = key_of(path)
        for table in (self._known.of(key), self._stored):
            if table is not None and (source := self._load(table, table.find(key), path)):
                return source if source.is_current() else None
        return None

    def _load(self, table: HashTable, entry: TableEntry | None, path: str = "") -> Any:
        if entry is None or (data := table.read(entry)) is None:
            return None
        identity, kind, is_settled = _LABEL.unpack(entry.label)
        *stamp, tick, watch, count = _RECORD.unpack_from(data)
        path = path or os.fsdecode(data[_RECORD.size + 4 * count :])
        source = FileSource(self, path, kind, Stamp(*stamp))
        source.identity, source.is_settled, source.is_saved = identity, is_settled, True
        if count:
            source.guard = Guard(tick, watch, struct.unpack_from(f"<{count}I", data, _RECORD.size))
        return source

    def examine(self, source: FileSource, descriptor: int | None = None) -> bytes | None:
        """Guard a source and give it its identity, or confirm the one that it has.

        None if the file has changed, or may be changing. Else the bytes that had to be read.
        """
        guards, own = self.guards, None
        try:
            place = guards.locate(source.path)
            status = os.stat(source.path) if place is None else place.status
            if not stat.S_ISREG(status.st_mode) or Stamp.of(status)[:2] != source.stamp[:2]:
                return None
            if place is None and self._is_same(source, Stamp.of(status)):
                source.guard = None
                return b""
            is_probed, is_small = writers.can_tell(status), status.st_size <= MOST_FILE_BYTES
            is_read = is_small and not self._is_same(source, Stamp.of(status))
            if descriptor is None and (is_probed or is_read):
                descriptor = own = os.open(source.path, os.O_RDONLY | os.O_NONBLOCK)
            guard = place and guards.guard(place)
            if descriptor is not None and is_probed and guards.has_writer(guard, descriptor):
                return None
            stamp = Stamp.of(os.stat(source.path if descriptor is None else descriptor))
            is_settled, data = stamp.is_settled(), b""
            if stamp != Stamp.of(status):
                return None
            if not self._is_same(source, stamp):
                if is_small and descriptor is not None:
                    identity = xxh3_128_digest(data := os.pread(descriptor, stamp.size + 1, 0))
                else:
                    identity = os.urandom(16)
                if source.identity not in (b"", identity) or len(data) != is_small * stamp.size:
                    return None
                source.identity = identity
            source.stamp, source.is_settled, source.guard = stamp, is_settled, guard
            return data
        except OSError:  # The reader's own attempt reports it.
            return None
        finally:
            if own is not None:
                os.close(own)

    def _is_same(self, source: FileSource, stamp: Stamp) -> bool:
        """Whether a stamp proves that a source's file has not changed."""
        was_written = self.guards.was_written(source.guard)
        return source.is_settled and source.stamp == stamp and not was_written

    def recheck(self, source: FileSource) -> bool:
        """Whether a file without a quiet guard is unchanged. Its record follows the answer."""
        before = source.stamp, source.is_settled, source.guard
        if self.examine(source) is None:
            self._forget(source.identity, key_of(source.path))
            return False
        has_reports = self.guards.reports.catch_up() is not None  # Or other ranks' guards stay.
        is_news = before[:2] != (source.stamp, source.is_settled)
        if source.is_saved and (is_news or (has_reports and before[2] != source.guard)):
            self.save(source, is_news)
        return True

    def save(self, source: FileSource, is_news: bool = True) -> None:
        """Write a source's record. Unless it is news, only its guard has changed."""
        key, facts = key_of(source.path), (source.kind, source.stamp, source.is_settled)
        stored = self._stored if is_news else None
        for table, guard in ((self._known.of(key), source.guard), (stored, None)):
            if table is not None:
                if (entry := table.find(key)) is not None:
                    self._replace(table, entry, source.identity)
                with contextlib.suppress(struct.error):  # A time far in the future.
                    table.add(key, *record_of(source.identity, *facts, source.path, guard))
        source.is_saved = True
        for name in (
            (source.identity, copy_key(source.identity, key)) if self._outdated.used() else ()
        ):
            if (entry := self._outdated.find(name)) is not None:
                self._outdated.discard(entry)

    def _replace(self, table: HashTable, entry: TableEntry, identity: bytes) -> None:
        table.discard(entry)
        if entry.label[:16] != identity:
            self._outdated.add(entry.label[:16])
            self._outdated.add(copy_key(entry.label[:16], entry.key))

    def agree(self, source: FileSource) -> FileSource | None:
        """Of the identities that processes have drawn for a large file, the first one's source."""
        key = key_of(source.path)
        facts = source.identity, source.kind, source.stamp, source.is_settled, source.path
        with contextlib.suppress(struct.error):
            (table := self._known.of(key)).add(key, *record_of(*facts, source.guard))
            if (first := self._load(table, table.find(key), source.path)) is not None:
                if self._stored is not None and first.identity == source.identity:
                    self._stored.add(key, *record_of(*facts, None))
                return first if first.is_current() else None
        return None

    def _forget(self, identity: bytes, key: bytes) -> None:
        for table in (self._known.of(key), self._stored):
            if table is not None and (entry := table.find(key)) and entry.label[:16] == identity:
                self._replace(table, entry, b"")

    def take_outdated(self) -> set[bytes]:
        entries = list(self._outdated.entries())
        for entry in entries:
            self._outdated.discard(entry)
        return {entry.key for entry in entries}

    def check_run(self) -> None:
        """Find what other hosts have changed, of which the kernel reports nothing."""
        if self._check(self._known, True):
            self.guards.reports.note(EVERYTHING)  # For the sources that readers hold.

    def check_stored(self, is_short_of_room: bool) -> None:
        """Find what has changed since earlier runs. A missing file's drive may come back."""
        if self._stored is not None:
            self._check(Tables([self._stored]), is_short_of_room)

    def _check(self, tables: Tables, drops_missing: bool) -> bool:
        """Check a sample of the files, and all if one has changed. True if that was unreported."""

        def has_changed(source: FileSource) -> bool:
            try:
                stamp = Stamp.of(os.stat(source.path))
            except OSError:
                return drops_missing
            return source.stamp != stamp or self.guards.was_written(source.guard)

        def sources(sample: int | None) -> Any:
            share = sample and -(-sample // len(tables))
            for table in tables:
                entries = itertools.islice(table.entries(share), share)
                yield from (s for one in entries if (s := self._load(table, one)) and s.path)

        def is_quiet(source: FileSource) -> bool:
            return source.guard is not None and self.guards.is_quiet(source.guard)

        if not (sample := list(sources(_SAMPLE))):
            return False
        self.guards.reports.catch_up()
        with ThreadPoolExecutor(_THREADS) as pool:

            def changed(some: list[FileSource]) -> list[FileSource]:
                start = time.perf_counter()
                first = [source for source in some[:1] if has_changed(source)]
                answers: Any = map(has_changed, some[1:])
                if time.perf_counter() - start > 1e-4:  # Else threads cost more than they save.
                    with contextlib.suppress(RuntimeError):  # The main thread has ended.
                        answers = pool.map(has_changed, some[1:])
                return first + list(itertools.compress(some[1:], answers))

            found = changed(sample)
            is_unreported = any(map(is_quiet, found))
            rest = (s for s in sources(None) if is_unreported or not is_quiet(s))
            while found and (some := list(itertools.islice(rest, 1024))):
                for source in changed(some):
                    self.recheck(source)
        return is_unreported
