"""A fast `np.load` for `.npy` and `.npz` files of numbers, and `np.fromfile` through the cache."""

import copy
import functools
import io
import math
import os
import re
import sys
import zipfile
from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib

from stoker._file_cache.cached_file import READING_MODULES, descriptor_of
from stoker._file_cache.client import CacheClient
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath, are_same
from stoker._speedups.runtime.watches import Calls, CodeWatch

_MAGIC = b"\x93NUMPY\x01\x00"
_HEAD_BYTES = 1 << 14  # One read gets a small file whole.
_MOST_HEADER = 2048
_MOST_MEMBER = 1 << 28  # It is held three times over for a moment.
_NUMBER = rb"(?:0|[1-9]\d{0,11})"
_HEADER = re.compile(
    rb"\{'descr': '([<>|](?:b1|[iu][1248]|f[248]|c8|c16))', 'fortran_order': (True|False), "
    rb"'shape': \((|%b,|%b(?:, %b){1,15})\), \} {0,999}\n" % (_NUMBER, _NUMBER, _NUMBER)
)


@functools.lru_cache(maxsize=1024)
def _parse(text: bytes) -> tuple[np.dtype[Any], tuple[int, ...], bool, int] | None:
    """A header's dtype, shape as stored, order and size; None unless numpy would write that."""
    if (match := _HEADER.fullmatch(text)) is None:
        return None
    shape = tuple(map(int, re.findall(rb"\d+", match[3])))
    is_fortran, count = match[2] == b"True", math.prod(shape)
    dtype = np.dtype(match[1].decode())
    return (dtype, shape[::-1] if is_fortran else shape, is_fortran, count) if count else None


def _read(file: Any) -> np.ndarray | None:
    head = file.read(_HEAD_BYTES)
    start = 10 + int.from_bytes(head[8:10], "little")
    header = _parse(head[10:start]) if head.startswith(_MAGIC) and start < _MOST_HEADER else None
    if header is None:
        return None
    dtype, shape, is_fortran, count = header
    nbytes = count * dtype.itemsize
    if start + nbytes <= len(head):
        array = np.frombuffer(head, dtype, count, start).copy()
    elif start + nbytes <= file.seek(0, os.SEEK_END):
        array = np.empty(count, dtype)
        file.seek(start)
        if file.readinto(array.view(np.uint8)) != nbytes:
            return None
    else:
        return None
    if _returns_views:
        array = array.reshape(shape)
    else:
        array.resize(shape, refcheck=False)
    return array.T if is_fortran else array


def _self_test() -> bool:
    global _returns_views
    values = np.arange(24).reshape(2, 3, 4)
    for array in (values, values.astype(">f4").T, values[0, 0] > 1, np.array(1j)):
        file = io.BytesIO()
        np.save(file, array)
        expected = _LOAD(io.BytesIO(file.getvalue()))
        if array is values:
            _returns_views = not expected.flags.owndata
        if not are_same(_read(io.BytesIO(file.getvalue())), expected):
            return False
    return True


def _load(file: Any, mmap_mode: Any, allow_pickle: Any) -> Any:
    """The fast path. It takes any `allow_pickle`, which has no bearing on numbers."""
    if mmap_mode is not None:
        return scope.decline("np.load with mmap_mode")
    if not isinstance(file, str | os.PathLike) or hasattr(file, "read"):
        return scope.decline("np.load of a file object")
    if not (_WATCH.holds() and _PATH.is_on()):
        return NotImplemented
    with open(os.fspath(file), "rb", buffering=0) as opened:
        if not opened.seekable():  # A pipe cannot be opened a second time.
            return _LOAD(io.BufferedReader(opened))
        array = _read(opened)
        if array is None and not opened.seek(0) and opened.read(2) == b"PK":
            return NotImplemented  # An archive, whose members have a hook of their own.
        if array is None:
            return scope.decline("np.load of another file than a plain array of numbers")
        return _PATH.checked(array, lambda: _load_again(opened))


def _load_again(opened: Any) -> Any:
    """What numpy reads from the same file, whose name another may have taken by now."""
    opened.seek(0)
    return _LOAD(io.BufferedReader(opened))


def _contents(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | None:
    """A member's bytes, if they are sound. zipfile reads them as if they were not compressed."""
    raw = copy.copy(member)
    raw.compress_type, raw.file_size = zipfile.ZIP_STORED, member.compress_size
    del raw.CRC
    try:
        with archive.open(raw) as file:
            data = file.read()
        if member.compress_type == zipfile.ZIP_DEFLATED:
            inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_DEFLATE)
            data = inflater.decompress(data, member.file_size + 1)
            if not inflater.eof:
                return None
    except Exception:  # numpy meets it again.
        return None
    return data if (len(data), isal_zlib.crc32(data)) == (member.file_size, member.CRC) else None


def _member(self: Any, key: Any) -> Any:
    if type(key) is not str or type(self.zip) is not zipfile.ZipFile or key in self.zip.NameToInfo:
        return NotImplemented
    member = self.zip.NameToInfo.get(f"{key}.npy")
    if member is None or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return NotImplemented
    if max(member.file_size, member.compress_size) > _MOST_MEMBER:
        return scope.decline("very large array in an .npz file")
    if self.max_header_size < _MOST_HEADER or not (_MEMBER_WATCH.holds() and _PATH.is_on()):
        return NotImplemented
    if (array := _read(io.BytesIO(_contents(self.zip, member) or b""))) is None:
        return scope.decline("np.load of another file than a plain array of numbers")
    return _PATH.checked(array, lambda: _MEMBER(self, key))


def _fromfile(cache: CacheClient, original: Any, /, file: Any, *more: Any, **options: Any) -> Any:
    if (opened := cache.open_raw(file)) is None:
        return original(file, *more, **options)
    with opened:
        descriptor_of(opened)  # From here on, `fileno` gives that one.
        return original(opened, *more, **options)


_returns_views = False  # As numpy's results are in some versions; the self-test finds out.
_PATH = FastPath("np.load", "numpy", _self_test)
# The module that defines `load` has moved between versions, but NpzFile has moved with it.
_HOME = sys.modules[np.lib.npyio.NpzFile.close.__module__]
_LOAD, _MEMBER = hooks.hook(_HOME, "load", _load), hooks.hook(_HOME, "NpzFile.__getitem__", _member)
_WATCH = CodeWatch(Calls((_LOAD,), inside=("numpy.lib.",)))
_MEMBER_WATCH = CodeWatch(Calls((_MEMBER,), inside=("numpy.lib.",)))
hooks.reader(np, "fromfile", _fromfile)
READING_MODULES.update(("numpy.lib.format", "numpy.lib._format_impl"))
