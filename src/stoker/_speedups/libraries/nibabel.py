"""The voxels that nibabel reads from compressed files: inflated by ISA-L, and through the cache."""

import contextlib
import io
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from isal import igzip_lib
from nibabel import arrayproxy, fileslice, openers

from stoker._file_cache.client import CacheClient
from stoker._file_cache.results import Kept
from stoker._file_cache.sources import Stamp
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch

_GZIP, _OTHERS = (".gz", ".mgz"), (".bz2", ".zst")
_BLOCK = 1 << 18  # It stays in the processor's cache between two steps.
_MOST_RATIO = 1032  # That deflate can reach.
_MOST_TRAILING = 1 << 20  # Bytes after the voxels that are inflated to reach the checksum.
_ERRORS: Any = OSError, EOFError, igzip_lib.IsalError


def _blocks(file: Any) -> Iterator[bytes]:
    """What a gzip file holds. Each of its members ends with a check, which may raise."""
    data = file.read(_BLOCK)
    while data:
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        yield inflater.decompress(data, _BLOCK)
        while not inflater.eof:
            data = file.read(_BLOCK) if inflater.needs_input else b""
            if not (block := inflater.decompress(data, _BLOCK)) and not (data or inflater.eof):
                raise EOFError
            yield block
        data = inflater.unused_data or file.read(_BLOCK)


def _inflate(path: str, offset: int, nbytes: int) -> np.ndarray | None:
    """Some bytes near the end of a gzip file; None unless all of the file is sound."""
    with contextlib.suppress(*_ERRORS), open(path, "rb", 0) as file:
        if offset + nbytes > _MOST_RATIO * file.seek(0, os.SEEK_END) or file.seek(0):
            return None
        view, at = (memory := np.empty(nbytes, np.uint8)).data, -offset
        for block in _blocks(file):
            start, stop = max(at, 0), min(at + len(block), nbytes)
            if start < stop:
                view[start:stop] = memoryview(block)[start - at : stop - at]
            if (at := at + len(block)) > nbytes + _MOST_TRAILING:
                return None
        return memory if at >= nbytes else None
    return None


def _array(proxy: Any, memory: Any) -> np.ndarray:
    return np.ndarray(proxy._shape, proxy._dtype, memory, order=proxy.order)


def _whole(proxy: Any, nbytes: int) -> Any:
    """All the voxels by the fast inflater, or NotImplemented."""
    if not (scope.current.sample.is_fast and proxy.file_like.endswith(_GZIP) and _PATH.is_on()):
        return NotImplemented
    is_checked = _PATH.is_due()
    before = _stamp_of(proxy.file_like) if is_checked else None
    if (memory := _inflate(proxy.file_like, int(proxy._offset), nbytes)) is None:
        return scope.decline("damaged or unusual gzip file")
    array = _array(proxy, memory)
    if is_checked and not _are_same(array, expected := _GET_UNSCALED(proxy, ())):
        if _stamp_of(proxy.file_like) == before:  # Else the two have read different files.
            _PATH.switch_off()
        return expected
    scope.take(_PATH.name)
    return array


def _stamp_of(path: str) -> Stamp | None:
    with contextlib.suppress(OSError):
        return Stamp.of(os.stat(path))
    return None


def _are_same(ours: Any, theirs: Any) -> bool:
    """As `paths.are_same`, without its copies of a large volume in another order."""
    facts = [
        (type(one), one.dtype, one.shape, one.strides, one.flags.num) for one in (ours, theirs)
    ]
    return facts[0] == facts[1] and bytearray.__eq__(theirs.base, ours.base.data) is True


class _KeptFile:
    """The voxels in a cache as the file from which nibabel reads the segments of a slice."""

    def __init__(self, kept: Kept, nbytes: int) -> None:
        self._kept, self._nbytes, self._at = kept, nbytes, 0
        self._start, self._window = 0, bytearray()

    def seek(self, at: int) -> None:
        self._at = at - self._start

    def read(self, size: int) -> bytes:
        if not 0 <= self._at <= len(self._window) - size:
            self._start, self._at = self._start + self._at, 0
            self._window = bytearray(min(max(size, 1 << 15), self._nbytes - self._start))
            if not self._kept.read_into(self._window, self._start):
                raise LookupError
        return bytes(self._window[self._at : self._at + size])


def _size_of(proxy: Any) -> int:
    """The bytes of the voxels; 0 unless a plain proxy would read them from a compressed file."""
    path, shape, dtype = proxy.file_like, proxy._shape, proxy._dtype
    is_compressed = type(path) is str and path.endswith(_GZIP + _OTHERS)
    if not is_compressed or type(proxy) is not arrayproxy.ArrayProxy or proxy._keep_file_open:
        return 0
    is_usual = shape and min(shape) > 0 and proxy._offset >= 0 and not dtype.hasobject
    return int(math.prod(map(int, shape)) * dtype.itemsize) if is_usual and _WATCH.holds() else 0


def _key_of(proxy: Any, nbytes: int) -> Any:
    return "nibabel", proxy.file_like[-3:], int(proxy._offset), nbytes


def _get_scaled(cache: CacheClient, original: Any, self: Any, dtype: Any, slicer: Any) -> Any:
    """Make floats of cached integers block by block, which saves a pass over the memory."""
    is_cast = (
        dtype is not None and type(slicer) is tuple and not slicer and self._dtype.kind in "iu"
    )
    is_cast = is_cast and dtype in (np.float32, np.float64) and np.can_cast(self._dtype, dtype)
    if is_cast and (self._slope, self._inter) == (1, 0) and (nbytes := _size_of(self)):
        if (kept := cache.find(cache.source(self.file_like), _key_of(self, nbytes))) is None:
            return original(self, dtype, slicer)
        result = np.empty_like(_array(self, memory := np.empty(nbytes, np.uint8)), dtype)
        flat, size = result.reshape(-1, order=self.order), self._dtype.itemsize
        for start in range(0, nbytes, _BLOCK):
            block = memory[: min(_BLOCK, nbytes - start)]
            if not kept.read_into(block, start):
                break
            flat[start // size : (start + _BLOCK) // size] = block.view(self._dtype)
        else:
            return result
    return original(self, dtype, slicer)


def _get_unscaled(self: Any, slicer: Any) -> Any:
    if not (nbytes := _size_of(self)):
        return NotImplemented
    shape, dtype = self._shape, self._dtype
    try:
        slicers = [fileslice.canonical_slicers(one, shape, False) for one in (slicer, ())]
    except Exception:  # nibabel says what is wrong.
        return NotImplemented
    is_whole = slicers[0] == slicers[1]
    if (cache := scope.cache()) is None:
        return _whole(self, nbytes) if is_whole else NotImplemented
    source, key = cache.source(self.file_like), _key_of(self, nbytes)
    kept, start = cache.find(source, key), time.perf_counter()
    if kept is None and (is_whole or cache.admits(source, nbytes)):
        if (array := _whole(self, nbytes)) is NotImplemented:
            try:
                array = _GET_UNSCALED(self, ())
            except Exception:  # A slice may end before the damage.
                return NotImplemented
        cache.keep(source, key, array, time.perf_counter() - start)
        if is_whole:
            return array
        file: Any = io.BytesIO(array.tobytes("A"))
    elif kept is None:
        return NotImplemented
    elif is_whole:
        memory = np.empty(nbytes, np.uint8)
        return _array(self, memory) if kept.read_into(memory) else NotImplemented
    else:
        file = _KeptFile(kept, nbytes)
    try:
        return fileslice.fileslice(file, slicer, shape, dtype, 0, self.order)
    except Exception:
        return NotImplemented


_PATH = FastPath("gzip volume", "nibabel")
_GET_UNSCALED = hooks.hook(arrayproxy, "ArrayProxy._get_unscaled", _get_unscaled, reads=True)
hooks.code_reader(arrayproxy, "ArrayProxy._get_scaled", _get_scaled)
_WATCH = CodeWatch(
    Calls(
        (_GET_UNSCALED,),
        (arrayproxy.ArrayProxy, openers.ImageOpener),
        "_get_scaled",
        inside=("nibabel.arrayproxy", "nibabel.openers"),
    )
)
