"""The bytes by which arrays, tables, open files and small values count in a digest of data."""

import bisect
import contextlib
import functools
import io
import mmap
import os
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from stoker._datasets.arrays import is_dense, is_simple, raw_bytes
from stoker._datasets.fingerprint.opened_files import NO_SOURCE
from stoker._datasets.tables.frames import as_array, as_frame
from stoker._inspect.objects import is_a, package_of

# A larger array is copied a part at a time, and is not read if it is mapped.
_PIECE_BYTES = 1 << 24
_BUFFERS = (np.ndarray, np.generic, torch.Tensor, bytearray, memoryview, mmap.mmap)
_SMALL = (int, float, str, bytes, range, slice, torch.dtype, np.dtype, np.ufunc)
_SMALL_PACKAGES = ("datetime", "decimal", "fractions", "uuid", "array")
_LIBRARY = re.compile(r"\.so[.\d]*$")
_ARROW = "pyarrow", "Array", "ChunkedArray"
_OF_LIBRARIES = (
    ("pandas", "DataFrame", "Series", "Index", "Categorical", "Timestamp", "Timedelta"),
    ("polars", "DataFrame", "Series"),
    (*_ARROW, "Table", "RecordBatch"),
    ("PIL.Image", "Image"),
    ("h5py", "HLObject"),
    ("sqlite3", "Connection", "Cursor"),
    ("zipfile", "ZipFile"),
    ("tarfile", "TarFile"),
    ("re", "Pattern"),
    ("enum", "Enum"),
)


class _FileMapping(NamedTuple):
    """A range of addresses, and the part of a file that is mapped there."""

    start: int
    stop: int
    offset: int
    path: str
    is_written: bool


class Leaves:
    """A reader of such values. Of those whose data is in a file, it notes the file instead."""

    def __init__(self) -> None:
        self.files: set[str] = set()

    @staticmethod
    def takes(value: Any) -> bool:
        kind = type(value)
        return (
            issubclass(kind, (*_BUFFERS, *_SMALL, os.PathLike, io.IOBase))
            or kind in (types.BuiltinFunctionType, types.MappingProxyType)
            or package_of(kind) in _SMALL_PACKAGES
            or any(is_a(value, *classes) for classes in _OF_LIBRARIES)
        )

    def pieces(self, value: Any) -> Iterator[Any]:
        """Bytes, and lists of further values."""
        if isinstance(value, _BUFFERS):
            yield from self._array(value)
        elif isinstance(value, os.PathLike):
            yield [os.fspath(value)]
        elif isinstance(value, types.BuiltinFunctionType):  # such as `labels.get`
            yield [value.__name__, value.__self__]
        elif isinstance(value, types.MappingProxyType):
            yield [dict(value)]
        elif isinstance(value, io.BytesIO | io.StringIO):
            yield [value.getvalue()]
        elif (path := _file_of(value)) is not None:
            if isinstance(path, str | os.PathLike):
                self.files.add(os.fspath(path))
                yield [path, value.name if is_a(value, "h5py", "HLObject") else None]
        elif is_a(value, "PIL.Image", "Image"):
            yield [value.mode, value.size, value.tobytes()]
        elif is_a(value, "pandas", "Series", "Index", "Categorical"):
            yield [value.to_numpy(), getattr(value, "index", None)]
        elif (frame := as_frame(value)) is not None:
            yield [frame.names, frame.columns, frame.saved_index]
        elif is_a(value, *_ARROW):
            for chunk in getattr(value, "chunks", [value]):
                buffers = [one for one in chunk.buffers() if one is not None and one.size]
                place = buffers and self._place(buffers[-1].address)
                yield [(place, chunk.offset, len(chunk)) if place else as_array(chunk)]
        else:
            yield [as_array(value) if is_a(value, "polars", "Series") else repr(value)]

    def _array(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor) and not is_dense(value):
            if value.is_nested:
                yield list(value.unbind())
            else:
                merged = value.to_sparse().coalesce()
                yield [merged.indices(), merged.values(), tuple(value.shape)]
            return
        if isinstance(value, np.ma.MaskedArray):
            yield [value.mask]
        is_tensor = isinstance(value, torch.Tensor)
        if not is_tensor:
            is_numpy = isinstance(value, np.generic | np.ndarray)
            value = np.asarray(value if is_numpy else memoryview(value))
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        if value.nbytes > _PIECE_BYTES and (
            place := self._place(value.data_ptr() if is_tensor else value.ctypes.data)
        ):
            yield [place, value.stride() if is_tensor else value.strides]
        elif not (is_tensor or is_simple(value)):
            names = value.dtype.names
            yield [value[name] for name in names] if names else value.ravel().tolist()
        elif value.nbytes > _PIECE_BYTES:
            step = max(1, len(value) * _PIECE_BYTES // value.nbytes)
            yield from (raw_bytes(value[at : at + step]) for at in range(0, len(value), step))
        else:
            yield raw_bytes(value)

    def _place(self, address: int) -> tuple[str, int] | None:
        """The file that is mapped at an address, and the offset in it."""
        at = bisect.bisect_right(self._maps, address, key=lambda one: one.start) - 1
        if at < 0 or address >= (found := self._maps[at]).stop:
            return None
        self.files.add(found.path)
        return found.path, found.offset + address - found.start

    @functools.cached_property
    def _maps(self) -> list[_FileMapping]:
        found = []
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for line in map(os.fsdecode, lines):
                span, rights, offset, *_, path = line.rstrip("\n").split(maxsplit=5)
                if path.startswith("/") and not _LIBRARY.search(path) and os.path.isfile(path):
                    start, stop = (int(one, 16) for one in span.split("-"))
                    found.append(_FileMapping(start, stop, int(offset, 16), path, rights == "rw-s"))
        return found

    def note_opaque(self, kind: type) -> None:
        """A native object, which shows no fields, may read any file that is open or mapped."""
        if package_of(kind) not in ("torch", "stoker"):
            self.files.update(self._open_files)

    @functools.cached_property
    def _open_files(self) -> list[str]:
        opened = [
            one.path for one in psutil.Process().open_files() if getattr(one, "mode", "") == "r"
        ]
        mapped = [one.path for one in self._maps if not one.is_written]
        return [path for path in opened + mapped if not NO_SOURCE.search(path)]


def _file_of(value: Any) -> Any:
    """The path that an open reader reads, which is None if the value is no reader."""
    if isinstance(value, io.IOBase):
        return (value.readable() and getattr(value, "name", None)) or False
    if is_a(value, "h5py", "HLObject"):
        return value.file.filename
    if is_a(value, "sqlite3", "Connection", "Cursor"):
        return getattr(value, "connection", value).execute("PRAGMA database_list").fetchone()[2]
    if is_a(value, "PIL.Image", "Image"):  # Until it is loaded.
        return value.filename or None if getattr(value, "tile", None) else None
    if is_a(value, "zipfile", "ZipFile") or is_a(value, "tarfile", "TarFile"):
        return getattr(value, "filename", None) or getattr(value, "name", False)
    return None
