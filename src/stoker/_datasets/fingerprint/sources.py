"""The record of what a store's samples were made from, and the check of what has changed since.

The record is a file of JSON lines: a head with the digests of the dataset's data, and then a line
for each file that a sample read. The head begins with the file's size, so that a cut shows.
"""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from stoker._datasets.fingerprint.libraries import users_file_of
from stoker._datasets.fingerprint.opened_files import (
    ABSENT,
    NO_SOURCE,
    FileWatch,
    Stamp,
    stamp_of,
)
from stoker._datasets.fingerprint.plain_data import MEMO, PlainData
from stoker._rng.generators import globals_preserved
from stoker._system.files import replace_file

_FORMAT = {"format": "stoker-sources", "version": 1}
_SIZE_KEY, _SIZE_DIGITS = b'{"size":', 20  # The number is padded, to be rewritten in place.
UNSEEN = b"[]\n"  # The line which says that samples read files whose names are not known.
_PACKS_FILES = {"manifest.json", "sources.jsonl"}
_FEW = 64
_AT_ONCE = 1 << 14
_SLOW_SECONDS = 1e-4  # for a `stat`; above it, threads overlap the waits


class SourceChanges(NamedTuple):
    """What differs from a record, and the samples that it may bear on. None means all."""

    reason: str = ""
    indices: list[int] | None = None


def lines_of(index: int, watch: FileWatch) -> list[bytes]:
    lines = [b"%s\n" % json.dumps([index, p, *stamp]).encode() for p, stamp in watch.stamps.items()]
    return [*lines, UNSEEN] if watch.missed_some else lines


class Survey:
    """What a dataset holds before it is read, and what the trial reads of it open."""

    def __init__(self, dataset: Any) -> None:
        self._since, self._data = time.time_ns(), PlainData(dataset)
        self.digests: dict[str, str | None] = dict(self._data.digests)
        self._memos: dict[str, str] = {}  # What an `lru_cache` holds after trial reads.
        self._source = dataset  # What trial reads go to.
        self.lines: list[bytes] = []
        self._written: set[str] = set()
        self._failures = self._successes = 0
        few = (text for run in self._data.texts if len(run) <= _FEW for text in run)
        like_paths = (text for text in few if len(text) < 4096 and re.search(r"[./\\]", text))
        paths = {text for text in like_paths if not NO_SOURCE.search(text)}
        stamps = {path: stamp_of(path) for path in paths | self._data.held_files}
        self._files = {path: stamp for path, stamp in stamps.items() if stamp and stamp[0] >= 0}

    @contextlib.contextmanager
    def watching(self, index: int) -> Iterator[FileWatch]:
        watch = FileWatch()
        self._failures += 1
        try:
            with watch:
                yield watch
            self._failures, self._successes = self._failures - 1, self._successes + 1
        finally:
            self.lines += lines_of(index, watch)
            self._written.update(map(os.path.abspath, watch.written))

    def settle(self, source: Any) -> None:
        """Call after reading. What that changed is a counter, a memo or a handle, and no data."""
        self._source, after = source, PlainData(source)
        has_imported = self._data.not_imported - after.not_imported
        self._data.uses_libraries |= after.uses_libraries
        self._data.literals |= after.literals
        for name, digest in after.digests.items():
            if name.startswith(MEMO):
                self._memos[name] = digest
            elif has_imported and name not in self.digests and not name.startswith("dataset"):
                self.digests[name] = digest
            elif name not in self._data.tables and digest != self._data.digests.get(name):
                self.digests[name] = None
        for path in filter(None, map(users_file_of, after.not_imported)):  # Other samples may.
            self._files[path] = stamp_of(path) or ABSENT
        for name, text in self._data.lone_texts.items():
            if self._written and os.path.abspath(text) in self._written:  # One run's or rank's log.
                self.digests[name] = None

    def save(self, path: str, lines: Iterable[bytes] = (), owner: str = "") -> None:
        """Write a record of this survey, with these further lines. A cache's is private."""
        head = {"owner": owner, "since": self._since, "data": self.digests, "files": self._files}
        other_keys = json.dumps(_FORMAT | head).encode()[1:]
        first = b"%s%*d, %s\n" % (_SIZE_KEY, _SIZE_DIGITS, 0, other_keys)
        pieces = itertools.chain([first], dict.fromkeys(self.lines), lines)
        replace_file(path, pieces, 0o600 if owner else 0o666)
        extend_record(path, b"")

    def adopted(self) -> list[bytes]:
        """The lines for samples that were stored without a record."""
        return [UNSEEN] if self.lines else []

    def changes(self, path: str, owner: str = "") -> SourceChanges:
        """Compare the dataset, and each file, with the record at `path`."""
        try:
            with open(path, "rb") as lines:
                head = json.loads(next(lines))
                if head | _FORMAT != head or head["owner"] != owner:
                    raise ValueError("it is another store's")
                if os.fstat(lines.fileno()).st_size < head["size"]:
                    raise ValueError("it was cut short")
                if name := _other_data(head["data"], self._memos | self.digests):
                    return SourceChanges(f"{name} has changed")
                return self._file_changes(head, lines)
        except (OSError, ValueError, TypeError, LookupError, StopIteration):
            return SourceChanges("the record of its sources is missing or damaged")

    def _file_changes(self, head: dict[str, Any], lines: Iterator[bytes]) -> SourceChanges:
        changed: dict[str, list[int]] = {}
        seen: set[int] = set()  # Hashes of the paths that samples read, which take less room.
        has_unseen, folder = self._data.uses_libraries, os.getcwd()
        while rows := json.loads(b"[%s]" % b",".join(itertools.islice(lines, _AT_ONCE))):
            has_unseen |= [] in rows
            stamps = _stamps(list({row[1] for row in rows if row}))
            seen.update(hash(os.path.normpath(os.path.join(folder, path))) for path in stamps)
            for index, path, *stamp in filter(None, rows):
                if self._differs(path, stamp, stamps[path]):
                    changed.setdefault(path, []).append(index)
        shared = (p for p, stamp in head["files"].items() if self._differs(p, stamp, stamp_of(p)))

        def is_unseen(path: str) -> bool:
            return hash(whole := os.path.abspath(path)) not in seen and whole not in self._written

        newer = self._newer(head["since"], is_unseen) if has_unseen else ()
        for path in itertools.chain(filter(is_unseen, shared), newer):
            return SourceChanges(f"{path} has changed")
        if not changed:
            return SourceChanges()
        more = f" and {len(changed) - 1:,} more files have" if len(changed) > 1 else " has"
        indices = sorted(set(itertools.chain.from_iterable(changed.values())))
        is_local = indices[0] >= 0 and self._opens_each_time(changed)
        return SourceChanges(f"{next(iter(changed))}{more} changed", indices if is_local else None)

    def _differs(self, path: str, then: list[int], now: Stamp | None) -> bool:
        # A dataset that can read nothing has lost its drive, and the store is all that is left.
        is_away = now == ABSENT and self._failures and not self._successes
        return not (is_away or now == tuple(then) or os.path.abspath(path) in self._written)

    def _opens_each_time(self, changed: dict[str, list[int]]) -> bool:
        """A file that a second read does not open was remembered, and any sample may draw on it."""
        kinds = {re.sub(r"\d+", "", path): path for path in changed}  # One of each numbered series.
        for path in kinds.values() if len(kinds) <= _FEW else ():
            for _ in range(2):
                index = changed[path][0]
                with (
                    globals_preserved(),
                    contextlib.suppress(Exception),
                    self.watching(index) as watch,
                ):
                    self._source[index]
            if path not in watch.stamps:
                return False
        return len(kinds) <= _FEW

    def _newer(self, since: int, is_unseen: Callable[[str], bool]) -> Iterator[str]:
        """The changed files that the dataset names, or whose folder and ending it names."""
        texts = {*itertools.chain(self._data.literals, *self._data.texts)}
        endings = {"." + text.rpartition(".")[2][:16].lower() for text in texts} | {""}
        named = _stamps([t for t in texts if t.strip("./\\") and len(t) < 4096 and is_unseen(t)])
        paths = set(self._data.literals)
        # A word of a vocabulary may name a folder by chance.
        for run in map(set, self._data.texts):
            is_of_paths = _FEW * sum(named.get(text) != ABSENT for text in run) >= len(run)
            paths.update(run if is_of_paths else (text for text in run if "." in text))
        named = {path: stamp for path, stamp in named.items() if path in paths}
        folders = {os.path.abspath(p) for p, stamp in named.items() if stamp and stamp[0] == -2}
        inside = [
            os.path.join(folder, name)
            for root in folders
            for folder, _, names in os.walk(root)
            if not _PACKS_FILES.issubset(names)
            for name in names
            if os.path.splitext(name)[1].lower() in endings
        ]
        for path, stamp in (named | _stamps(list(filter(is_unseen, inside)))).items():
            if stamp and stamp[0] >= 0 and stamp[2] > since and not NO_SOURCE.search(path):
                yield path


def extend_record(path: str, lines: bytes) -> None:
    """Add lines to a record, and then to its size. One that was cut short stays so."""
    with open(path, "r+b") as record, contextlib.suppress(ValueError):  # Its head is damaged.
        size = int(record.read(len(_SIZE_KEY) + _SIZE_DIGITS).removeprefix(_SIZE_KEY))
        size = max(size, record.seek(0, os.SEEK_END)) + record.write(lines)
        record.seek(len(_SIZE_KEY))
        record.write(b"%*d" % (_SIZE_DIGITS, size))


def kept_lines(path: str, changes: SourceChanges) -> Iterator[bytes]:
    """The lines of the record at `path` that `changes` leave true."""
    if changes.indices is not None:
        gone = {b"[%d" % index for index in changes.indices}
        with open(path, "rb") as lines:
            rest = itertools.islice(lines, 1, None)
            yield from (line for line in rest if line.partition(b",")[0] not in gone)


def _other_data(then: dict[str, str | None], now: dict[str, str | None]) -> str:
    """The name of a value that differs, apart from those that reading changes."""
    restless = {name for side in (then, now) for name, digest in side.items() if digest is None}
    # Such a value may gain and lose parts, and the items of such a list may move.
    parts = tuple(name + mark for name in restless for mark in ".[")
    items = tuple(f"{name}[{digit}" for name in restless for digit in range(10))
    for name in {**then, **now}:
        if name.startswith(MEMO) and name not in then:  # It was made while files were watched.
            continue
        differs = name not in restless and then.get(name) != now.get(name)
        if differs and not name.startswith(items if name in then and name in now else parts):
            return name
    return ""


def _stamps(paths: list[str]) -> dict[str, Stamp | None]:
    began = time.perf_counter()
    stamps: dict[str, Stamp | None] = {}
    for count, path in enumerate(paths):
        if count % _FEW == 8 and time.perf_counter() - began > count * _SLOW_SECONDS:
            with ThreadPoolExecutor(32) as pool:
                rest = paths[count:]
                return stamps | dict(zip(rest, pool.map(stamp_of, rest), strict=True))
        stamps[path] = stamp_of(path)
    return stamps
