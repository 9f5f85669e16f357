"""Reading h5py's compressed datasets by chunk: inflated by ISA-L, and through the cache."""

import bisect
import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5f, h5fd, h5g, h5i, h5t, h5z
from h5py._hl import dataset as library
from isal import igzip_lib

from stoker._file_cache.client import CacheClient
from stoker._file_cache.sources import Source
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch

_LEAST_CHUNK = 1 << 13  # Bytes. On less, Python's overhead outweighs the gain.
_MOST_REMEMBERED = 4096
_GZIP, _SHUFFLED = [h5z.FILTER_DEFLATE], [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE]
# By a number that HDF5 gives no other opening of a file: its version, as it was first seen.
_sources: collections.OrderedDict[Any, Any] = collections.OrderedDict()
# By that version, or else by that number, and by a dataset's address.
_layouts: collections.OrderedDict[Any, Any] = collections.OrderedDict()


def _positions(index: Any, length: int) -> range | list[int] | None:
    """What an index selects along one axis; None unless it is plain, valid and not empty."""
    if type(index) is int or isinstance(index, np.integer):
        return range(at := int(index) % length, at + 1) if -length <= index < length else None
    if type(index) is slice:
        ends = index.start, index.stop, index.step
        if all(end is None or type(end) is int or isinstance(end, np.integer) for end in ends):
            return range(length)[index] or None if index.step is None or index.step > 0 else None
    if type(index) is np.ndarray and index.dtype.kind in "iu":
        index = index.tolist()
    if type(index) is list and set(map(type, index)) == {int}:
        is_rising = all(one < two for one, two in itertools.pairwise([-1, *index, length]))
        return index if is_rising else None
    return None


def _pieces(positions: range | list[int], side: int) -> list[tuple[int, Any, slice]]:
    """For each chunk along an axis: its start, what is taken from it, and where that goes."""
    pieces, done = [], 0
    while done < len(positions):
        start = positions[done] // side * side
        part = positions[done : (stop := bisect.bisect_left(positions, start + side, done))]
        if isinstance(part, range):
            taken: Any = slice(part[0] - start, part[-1] - start + 1, part.step)
        else:
            taken = np.array(part) - start
        pieces.append((start, taken, slice(done, stop)))
        done = stop
    return pieces


class _Layout(NamedTuple):
    """How a dataset is stored."""

    shape: tuple[int, ...]
    sides: tuple[int, ...]  # Of a chunk.
    nbytes: int  # Of a chunk.
    dtype: np.dtype[Any]
    is_gzip: bool
    is_shuffled: bool
    room: int  # For chunks, in HDF5's own memory.


def _layout_of(dataset: Any) -> _Layout | None:
    """None unless it has large, compressed chunks of plain numbers, in a file that is only read."""
    settings = dataset._dcpl
    if settings.get_layout() != h5d.CHUNKED or not (count := settings.get_nfilters()):
        return None
    shape, sides, dtype = dataset.shape, settings.get_chunk(), dataset.dtype
    nbytes = math.prod(sides) * dtype.itemsize
    if dtype.kind not in "iuf" or not dtype.isnative or dtype.itemsize > 8 or dtype.metadata:
        return None
    if 0 in shape or nbytes < _LEAST_CHUNK or dataset.id.get_type() != h5t.py_create(dtype):
        return None
    if h5i.get_file_id(dataset.id).get_intent() != h5f.ACC_RDONLY:
        return None
    codes, _, values, _ = zip(*map(settings.get_filter, range(count)), strict=True)
    is_shuffled = list(codes) == _SHUFFLED and values[0] == (dtype.itemsize,)
    room = dataset.id.get_access_plist().get_chunk_cache()[1]
    dtype = np.dtype(dtype.str)  # Unlike the dataset's, a result's names no byte order.
    return _Layout(
        shape, sides, nbytes, dtype, is_shuffled or list(codes) == _GZIP, is_shuffled, room
    )


class _Chunks:
    """The chunks of one open dataset. It holds as many as HDF5 itself would."""

    def __init__(self, layout: _Layout, source: Source | None, address: Any) -> None:
        self.shape, self.sides, self.nbytes, self.dtype = layout[:4]
        self.is_gzip, self._is_shuffled, self.room = layout[4:]
        self._source, self._key = source, ("h5py", h5py.version.hdf5_version, address)
        self._held: dict[tuple[int, ...], np.ndarray] = {}

    def read(self, dataset: Any, axes: list[Any], result: np.ndarray) -> bool:
        """Fill the result, which has every axis. False leaves the selection to h5py."""
        cache = scope.cache() if self._source is not None else None
        for piece in itertools.product(*map(_pieces, axes, self.sides)):
            corner, taken, place = zip(*piece, strict=True)
            if (chunk := self._held.pop(corner, None)) is None:
                if cache is not None and self._read_kept(cache, corner, taken, result[place]):
                    continue
                if (chunk := self._decode(dataset, corner, cache)) is None:
                    return False
            result[place] = chunk[taken]
            self._held[corner] = chunk
            if len(self._held) * self.nbytes > self.room:
                del self._held[next(iter(self._held))]
        return True

    def _read_kept(self, cache: CacheClient, corner: Any, taken: Any, part: np.ndarray) -> bool:
        if (kept := cache.find(self._source, (self._key, corner))) is None:
            return False
        first, *others = taken
        if isinstance(first, slice):
            start, stop, first = first.start, first.stop, slice(None, None, first.step)
        else:
            start, stop, first = first[0], first[-1] + 1, first - first[0]
        if part.shape == (stop - start, *kept.shape[1:]) and part.flags.c_contiguous:
            return kept.read_into(part.view(np.uint8), start * kept.strides[0])
        if (rows := kept.rows(start, stop)) is not None:
            part[...] = rows[(first, *others)]
        return rows is not None

    def _decode(self, dataset: Any, corner: Any, cache: CacheClient | None) -> np.ndarray | None:
        start, chunk = time.perf_counter(), None
        box = tuple(slice(at, at + side) for at, side in zip(corner, self.sides, strict=True))
        if self.is_gzip and scope.current.sample.is_fast and _PATH.is_on():
            chunk = self._inflate(dataset, corner)
        if chunk is not None:
            inside = tuple(
                slice(length - at) for length, at in zip(self.shape, corner, strict=True)
            )
            chunk = _PATH.checked(chunk[inside], lambda: _GETITEM(dataset, box), _have_same_bits)
        elif cache is not None and cache.admits(self._source, self.nbytes):
            chunk = _GETITEM(dataset, box)
        if chunk is not None and cache is not None:
            seconds, chunk = time.perf_counter() - start, np.ascontiguousarray(chunk)
            cache.keep(self._source, (self._key, corner), chunk, seconds)
        return chunk

    def _inflate(self, dataset: Any, corner: Any) -> np.ndarray | None:
        """A chunk; None if it was never written, is damaged, or is stored in another way."""
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        try:
            skipped, stored = dataset.id.read_direct_chunk(corner)
            data = inflater.decompress(stored, self.nbytes + 1)
        except Exception:
            return None
        # ISA-L does not hold a stream to the window that its first byte declares.
        if skipped or not inflater.eof or len(data) != self.nbytes or stored[0] != 0x78:
            return None
        memory = np.frombuffer(data, np.uint8)
        if self._is_shuffled:
            planes = memory.reshape(self.dtype.itemsize, -1)
            memory = np.empty(planes.shape[::-1], np.uint8)
            for number, plane in enumerate(planes):
                memory[:, number] = plane
        return memory.view(self.dtype).reshape(self.sides)


def _have_same_bits(ours: np.ndarray, theirs: Any) -> bool:
    return (ours.dtype, ours.shape, ours.tobytes()) == (
        theirs.dtype,
        theirs.shape,
        theirs.tobytes(),
    )


def _remembered(memo: collections.OrderedDict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    memo[key] = value = memo.pop(key) if key in memo else make()
    if len(memo) > _MOST_REMEMBERED:
        memo.popitem(last=False)
    return value


def _source_of(cache: CacheClient, dataset: Any) -> Source | None:
    file = h5i.get_file_id(dataset.id)
    if file.get_intent() != h5f.ACC_RDONLY or file.get_access_plist().get_driver() != h5fd.SEC2:
        return None
    return cache.source_of_descriptor(file.name, file.get_vfd_handle())


def _chunks_of(dataset: Any) -> _Chunks | None:
    """HDF5 keeps parts of an open file in memory, so a later version must not count as its own."""
    place, source = h5g.get_objinfo(dataset.id), None
    if (cache := scope.cache()) is not None:
        source = _remembered(_sources, place.fileno, lambda: _source_of(cache, dataset))
    file = source.identity if source is not None and source.is_current() else place.fileno
    if (layout := _remembered(_layouts, (file, place.objno), lambda: _layout_of(dataset))) is None:
        return None
    # h5py would have made this reader, which decides its error once the file is closed.
    is_usual = dataset._fast_read_ok and dataset._fast_reader
    is_usual = is_usual and dataset.shape == layout.shape  # `refresh` may have found another.
    return _Chunks(layout, source, place.objno) if is_usual else None


def _read(dataset: Any, chunks: _Chunks, args: Any) -> Any:
    indices, rank = list(args) if type(args) is tuple else [args], len(chunks.shape)
    at = next((n for n, index in enumerate(indices) if index is ...), len(indices))
    del indices[at : at + 1]
    indices[at:at] = [slice(None)] * (rank - len(indices))
    axes: list[Any] = list(map(_positions, indices, chunks.shape))
    if len(indices) != rank or None in axes or sum(type(axis) is list for axis in axes) > 1:
        return NotImplemented
    shape = list(map(len, axes))
    kept = [n for n, i in zip(shape, indices, strict=True) if not isinstance(i, int | np.integer)]
    if not chunks.read(dataset, axes, (result := np.empty(kept, chunks.dtype)).reshape(shape)):
        return NotImplemented
    return result if kept else result[()]


def _getitem(self: Any, args: Any) -> Any:
    """h5py holds its lock meanwhile, and its own read reports whatever goes wrong here."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
        if not self._readonly or (chunks := self._cache_props.get(__name__, True)) is None:
            return NotImplemented
        if not (self.id.valid and _WATCH.holds()):
            return NotImplemented
        if chunks is True:
            self._cache_props[__name__] = None
            if (chunks := _chunks_of(self)) is None:
                return NotImplemented
            # If HDF5 can hold all of the dataset, nothing is quicker from the second read on.
            if math.prod(chunks.shape) * chunks.dtype.itemsize > chunks.room:
                self._cache_props[__name__] = chunks
        return _read(self, chunks, args)
    return NotImplemented


_PATH = FastPath("HDF5 chunk", "h5py")
_GETITEM = hooks.hook(library, "Dataset.__getitem__", _getitem, reads=True)
_WATCH = CodeWatch(Calls(classes=(library.Dataset,), methods="_fast_reader", inside=()))
