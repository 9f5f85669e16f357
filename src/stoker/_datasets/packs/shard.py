"""One shard: an Arrow IPC file of one record batch, checked a megabyte at a time as it is read."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import Any

from stoker._datasets.packs.columns import ColumnWriter, find_cells, pyarrow
from stoker._datasets.packs.fields import Schema
from stoker._datasets.packs.manifest import CHUNK, ShardInfo, checksum
from stoker._system.mapping import map_part
from stoker._util.errors import StokerError


def write_shard(path: str, schema: Schema, samples: Iterable[Any]) -> ShardInfo:
    """Write samples that are in plain form, and see them onto the disk."""
    pa = pyarrow()
    writers = [ColumnWriter(column) for column in schema.columns]
    for sample in samples:
        schema.root.write(sample, writers)
    names = [column.name for column in schema.columns]
    batch = pa.RecordBatch.from_arrays([writer.finish() for writer in writers], names=names)
    with pa.OSFile(os.fsencode(path), "wb") as sink, pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
    checksums = "".join(map(checksum, _chunks(path)))
    return ShardInfo(os.path.basename(path), batch.num_rows, os.path.getsize(path), checksums)


def _chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def check_size(path: str, info: ShardInfo, where: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        raise StokerError(f"cannot read shard {where}: {error.strerror}") from error
    if status.st_size != info.bytes:
        problem = "truncated" if status.st_size < info.bytes else "corrupt"
        raise StokerError(
            f"{where} is {problem}: it has {status.st_size:,} bytes, not {info.bytes:,}"
        )
    return status


def verify(path: str, info: ShardInfo, where: str) -> None:
    check_size(path, info, where)
    for number, chunk in enumerate(_chunks(path)):
        _check_chunk(info, number, chunk, where)


def _check_chunk(info: ShardInfo, number: int, data: Any, where: str) -> None:
    if checksum(data) != info.checksums[8 * number : 8 * number + 8]:
        place = f"the bytes from {number * CHUNK:,} on"
        raise StokerError(f"{where} is corrupt: the checksum of {place} does not match")


class Shard:
    """A mapped shard file.

    `checked` has an entry for each chunk, through which processes share their checks.
    """

    def __init__(
        self,
        path: str,
        info: ShardInfo,
        schema: Schema,
        where: str,
        checked: memoryview | None = None,
    ) -> None:
        self.path, self.where, self._info = path, where, info
        status = self._status = check_size(path, info, where)
        # A check holds for this very file, and not for one that later takes its name.
        self._stamp = hash((status.st_ino, status.st_mtime_ns)) | 1
        self._checked = [0] * info.chunks if checked is None else checked
        self.unchecked = {n for n in range(info.chunks) if self._checked[n] != self._stamp}
        self._scattered = False
        pa = pyarrow()
        try:
            with open(path, "rb", buffering=0) as file:
                self._file = map_part(file.fileno(), 0, info.bytes)
            buffer = pa.py_buffer(self._file)
            self._address = buffer.address
            # Arrow's own metadata lies at both ends, and is checked before Arrow parses it.
            self._check(0, 1)
            self._check(info.bytes - 10, info.bytes)
            footer = int.from_bytes(self._file[-10:-6], "little")
            self._check(max(0, info.bytes - 18 - footer), info.bytes)
            self._check(0, min(info.bytes, 4 * footer + 4096))
            batch = pa.ipc.open_file(buffer).get_batch(0)
            batch.validate()
            if batch.num_rows != info.rows:
                raise ValueError(f"it has {batch.num_rows:,} rows, not {info.rows:,}")
            self.cells = [
                find_cells(column, values, self._file, buffer.address)
                for column, values in zip(schema.columns, batch.columns, strict=True)
            ]
        except (pa.ArrowException, OSError, ValueError, TypeError) as error:
            raise StokerError(f"{where} is not a shard of this pack: {error}") from error

    def has_changed(self) -> bool:
        """Whether the mapped file was cut or written to. Losing its name does it no harm."""
        try:
            now, then = os.stat(self.path), self._status
        except OSError:
            return False
        same = now.st_size == then.st_size and now.st_mtime_ns == then.st_mtime_ns
        return not same and now.st_ino == then.st_ino

    def check_row(self, row: int) -> None:
        """Verify every chunk that reading this row depends on."""
        check = self._check
        for _, data_at, step, ends, ends_at, present, present_at in self.cells:
            if present is not None:
                check(present_at + (row >> 3), present_at + (row >> 3) + 1)
            if ends is not None:
                check(ends_at + 8 * row, ends_at + 8 * row + 16)
                check(data_at + ends[row] * step, data_at + ends[row + 1] * step)
            elif step:
                check(data_at + row * step, data_at + (row + 1) * step)
            elif data_at:
                check(data_at + (row >> 3), data_at + (row >> 3) + 1)

    def _check(self, start: int, stop: int) -> None:
        first, last = start // CHUNK, (stop - 1) // CHUNK
        if first == last and first not in self.unchecked:
            return
        for chunk in range(max(first, 0), min(last + 1, self._info.chunks)):
            if chunk in self.unchecked and self._checked[chunk] != self._stamp:
                data = self._file[chunk * CHUNK : (chunk + 1) * CHUNK]
                if self._scattered:
                    self._advise(chunk * CHUNK, len(data), "MADV_WILLNEED")
                _check_chunk(self._info, chunk, data, self.where)
                self._checked[chunk] = self._stamp
            self.unchecked.discard(chunk)

    def expect_scattered_reads(self) -> None:
        """Stop the kernel from reading around each row what would be evicted unused."""
        self._scattered = True
        self._advise(0, len(self._file), "MADV_RANDOM")

    def _advise(self, start: int, size: int, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError, TypeError):  # Windows has no madvise.
            address = ctypes.c_void_p(self._address + start)
            ctypes.CDLL(None).madvise(address, ctypes.c_size_t(size), getattr(mmap, advice))
