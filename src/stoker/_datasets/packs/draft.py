"""A pack in the making: finished shards, and a journal of the samples for the next one."""

import bisect
import contextlib
import itertools
import json
import marshal
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from stoker._datasets.fingerprint.sources import extend_record
from stoker._datasets.packs import manifest
from stoker._datasets.packs.fields import Schema
from stoker._datasets.packs.layout import (
    NONE,
    SampleLayout,
    from_document,
    join,
    layout_of,
    to_document,
)
from stoker._datasets.packs.manifest import Manifest, ShardInfo
from stoker._datasets.packs.plain import from_json, to_json, to_plain
from stoker._datasets.packs.shard import Shard, verify, write_shard
from stoker._system.places import remove
from stoker._util.errors import StokerError

SHARD_BYTES = 1 << 27
PROGRESS = "progress.json"
MARK = ".stoker-draft"  # An empty file, made first, which proves whose the folder is.
_UPLOADS = "uploads"  # The names of the shards whose upload has begun.
_OWN_NAME = re.compile(
    r"shard-\d{5,}(-1)?\.arrow|journal-\d+|writing|sources\.jsonl\.\w+\.stoker-draft|"
    + "|".join(map(re.escape, (PROGRESS, MARK, _UPLOADS, manifest.NAME, manifest.SOURCES)))
)
_FRAME = struct.Struct("<QQII")  # checksum and size of the rest, samples, size of the layout


def make_frame(samples: list[Any]) -> bytes:
    """A batch of plain samples as the journal holds it. Workers do this part."""
    layout = None
    for sample in samples:
        layout = join(layout, layout_of(sample))
    text = json.dumps(to_document(layout or NONE)).encode()
    body = text + marshal.dumps(samples, 4)
    count = len(samples)
    return _FRAME.pack(xxh3_64_intdigest(body, count), len(body), count, len(text)) + body


def samples_in(frame: bytes) -> list[Any]:
    """The samples of a frame, as a pack would give them."""
    data = memoryview(frame)[_FRAME.size + _FRAME.unpack_from(frame)[3] :]
    return [from_json(*to_json(plain)) for plain in marshal.loads(data)]


class Draft:
    """The folder of an unfinished pack. Opening it keeps what an earlier attempt left intact."""

    def __init__(self, folder: str) -> None:
        self.folder, self.version = folder, manifest.VERSION
        self.sources = self._path(manifest.SOURCES)
        self.about: dict[str, Any] = {}  # the dataset that the stored samples came from
        self._shards: list[tuple[ShardInfo, SampleLayout]] = []
        self._layout: SampleLayout | None = None
        self._journal_bytes = self.samples = 0
        os.makedirs(folder, exist_ok=True)
        open(self._path(MARK), "ab").close()
        self._recover()

    def _recover(self) -> None:
        path = self._path(PROGRESS)
        try:
            with open(path, "rb") as file:
                progress = manifest.unseal(file.read(), path)
            self.about, self.version = progress["about"], progress["version"]
            for entry in progress["shards"]:
                info = manifest.parse_shard(entry)
                verify(self._path(info.file), info, info.file)
                self._shards.append((info, from_document(entry["layout"])))
                self._count(info.rows, self._shards[-1][1])
        except (OSError, StokerError):
            pass  # What is missing or damaged is read again.
        if self.about:
            for count, layout, size, _ in self._frames():
                self._count(count, layout)
                self._journal_bytes += size
        with open(self._journal, "ab") as journal:
            journal.truncate(self._journal_bytes)

    def restart(self) -> None:
        self._shards, self._layout, self._journal_bytes, self.samples = [], None, 0, 0
        self._keep_only()

    def describe(self, about: dict[str, Any]) -> None:
        self.about = about
        self._save()

    def remove_if_empty(self) -> None:
        if not self.samples and not os.path.exists(self._path(_UPLOADS)):
            with contextlib.suppress(OSError):
                self.remove()

    def remove(self) -> None:
        """The folder stays if somebody else has put a file into it."""
        self._keep_only()
        remove(self._path(_UPLOADS), self._path(MARK))
        with contextlib.suppress(OSError):
            os.rmdir(self.folder)

    def note_upload(self, name: str) -> None:
        with open(self._path(_UPLOADS), "a") as uploads:
            print(name, file=uploads)

    def began_upload(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError), open(self._path(_UPLOADS)) as uploads:
            return name in uploads.read().split()
        return False

    def add(self, frame: bytes, lines: bytes = b"") -> int:
        """Journal a frame, after the lines of its sources, and return how many samples it has."""
        if lines:
            extend_record(self.sources, lines)
        _, _, count, layout_size = _FRAME.unpack_from(frame)
        with open(self._journal, "ab") as journal:
            journal.write(frame)
        self._count(count, from_document(json.loads(frame[_FRAME.size :][:layout_size])))
        self._journal_bytes += len(frame)
        if self._journal_bytes >= SHARD_BYTES:
            self._flush()
        return int(count)

    def finish(self) -> Manifest:
        self._flush()
        layout = self._layout or NONE
        # A late sample may have widened the layout. Other readers need one schema throughout.
        for number, (info, old) in enumerate(self._shards):
            if old != layout:
                samples = map(to_plain, self._read(number, range(info.rows)))
                # Under another name, so that a kill leaves one whole shard or the other.
                names = (f"shard-{number:05}.arrow", f"shard-{number:05}-1.arrow")
                path = self._path(names[info.file == names[0]])
                self._shards[number] = write_shard(path, Schema(layout), samples), layout
                self._save()
                os.unlink(self._path(info.file))
        done = Manifest(layout, tuple(info for info, _ in self._shards), self.about["code"])
        self._keep_only(PROGRESS, manifest.SOURCES, *(info.file for info in done.shards))
        self._write(manifest.NAME, done.to_bytes())
        return done

    def sample(self, index: int) -> Any:
        starts = [0, *itertools.accumulate(info.rows for info, _ in self._shards)]
        number = bisect.bisect_right(starts, index) - 1
        if number < len(self._shards):
            return next(self._read(number, [index - starts[number]]))
        plain = next(itertools.islice(self._journalled(), index - starts[number], None))
        return from_json(*to_json(plain))

    def _read(self, number: int, rows: Any) -> Iterator[Any]:
        info, layout = self._shards[number]
        schema, path = Schema(layout), self._path(info.file)
        shard = Shard(path, info, schema, path)
        for row in rows:
            shard.check_row(row)
            yield schema.root.sample(shard.cells, row)

    def _flush(self) -> None:
        if self._layout is None or not self._journal_bytes:
            return
        journal, path = self._journal, self._path(f"shard-{len(self._shards):05}.arrow")
        info = write_shard(path, Schema(self._layout), self._journalled())
        if info.rows + sum(shard.rows for shard, _ in self._shards) != self.samples:
            raise StokerError(f"{journal} changed while it was in use: pack again to resume")
        self._shards.append((info, self._layout))
        self._journal_bytes = 0
        self._save()
        os.unlink(journal)

    def _frames(self) -> Iterator[tuple[int, SampleLayout, int, memoryview]]:
        """Each intact frame, up to the first that is not: samples, layout, size and data."""
        if not os.path.exists(self._journal):
            return
        left = os.path.getsize(self._journal)
        with open(self._journal, "rb") as journal:
            while len(head := journal.read(_FRAME.size)) == _FRAME.size:
                expected, size, count, layout_size = _FRAME.unpack(head)
                body = journal.read(min(size, left))
                if not size or xxh3_64_intdigest(body, count) != expected:
                    return
                try:
                    layout = from_document(json.loads(body[:layout_size]))
                except ValueError:
                    return
                yield count, layout, len(head) + size, memoryview(body)[layout_size:]

    def _journalled(self) -> Iterator[Any]:
        return (sample for *_, data in self._frames() for sample in marshal.loads(data))

    def _count(self, samples: int, layout: SampleLayout) -> None:
        self.samples += samples
        self._layout = join(self._layout, layout)

    @property
    def _journal(self) -> str:
        return self._path(f"journal-{sum(info.rows for info, _ in self._shards)}")

    def _save(self) -> None:
        shards = [{**info._asdict(), "layout": to_document(its)} for info, its in self._shards]
        self._write(PROGRESS, manifest.seal({"about": self.about, "shards": shards}))

    def _write(self, name: str, data: bytes) -> None:
        with open(self._path("writing"), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self._path(name))

    def _keep_only(self, *names: str) -> None:
        for name in set(os.listdir(self.folder)) - {*names, MARK, _UPLOADS}:
            if _OWN_NAME.fullmatch(name):
                os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)


def is_draft(folder: str) -> bool:
    """Whether `folder` is empty, or is proven to be `pack`'s and holds nothing else."""
    if not os.path.isdir(folder):
        return False
    names = os.listdir(folder)
    if not all(map(_OWN_NAME.fullmatch, names)):
        return False
    if not names or MARK in names:
        return True
    try:  # stoker 0.1.0 made no mark.
        with open(path := os.path.join(folder, PROGRESS), "rb") as file:
            return bool(manifest.unseal(file.read(manifest.LARGEST + 1), path))
    except (OSError, StokerError):
        return False
