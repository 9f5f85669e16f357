"""A hash of all that a value holds. Pickle does the walking, since it is quick on long lists."""

import contextlib
import ctypes
import io
import math
import pickle
import time
import types
from typing import Any

import numpy as np
import torch
import xxhash

from stoker._inspect.objects import fields, is_a, is_library

_SAMPLE_BYTES = 256 << 20  # A sample may refer to its whole dataset.
_PIECE_BYTES = 16 << 20
_Piece = ctypes.c_char * _PIECE_BYTES  # Making a type for each size would cost more than the hash.


class LimitReached(Exception):
    """A hash has taken all the bytes or the time that it may."""


class Sink:
    """The file that a `Hasher` pickles to."""

    def __init__(self, most_bytes: float = math.inf, deadline: float = math.inf) -> None:
        self.hash = xxhash.xxh3_64()
        self._room, self._deadline = most_bytes, deadline

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self._room -= len(data)
        if self._room < 0 or time.monotonic() > self._deadline:
            raise LimitReached


class Hasher(pickle.Pickler):
    """A pickler that hashes arrays whole, a library's objects as they pickle, others by field."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink, 4)
        self.fast = True  # Or equal values would differ by which of their parts are one object.
        self.is_whole = True  # Whether every part could be read.
        self._sink = sink
        self._seen: dict[int, tuple[int, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return self.reduce_tensor(value)
        if isinstance(value, np.ndarray):
            return self.reduce_array(value)
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return int, (value.dtype.str, value.tobytes())
        if id(value) in self._seen:
            return int, (self._seen[id(value)][0],)
        self._seen[id(value)] = len(self._seen), value
        return self.reduce_object(value)

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            return self._unreadable(tensor)
        if tensor.layout is not torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            return int, (sparse.indices(), sparse.values())
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address, count = tensor.data_ptr(), tensor.nbytes
        if count and not address:  # A subclass that only wraps other tensors.
            return self._unreadable(tensor)
        for start in range(0, count, _PIECE_BYTES):
            self._sink.write(memoryview(_Piece.from_address(address + start))[: count - start])
        return int, (str(tensor.dtype), *tensor.shape)

    def reduce_array(self, array: np.ndarray) -> Any:
        array = np.asarray(array)
        if array.dtype.hasobject:
            return int, (array.tolist(),)
        rows = np.atleast_1d(array.T if array.flags.f_contiguous else array)
        step = max(1, len(rows) * _PIECE_BYTES // max(1, rows.nbytes))
        for start in range(0, len(rows) if rows.nbytes else 0, step):
            self._sink.write(np.ascontiguousarray(rows[start : start + step]).ravel().view("u1"))
        return int, (array.dtype.str, *array.shape)

    def reduce_object(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return int, (value.__qualname__,)
        if is_a(value, "PIL.ImageFile", "ImageFile") and value.tile:  # Not ours to decode.
            file = value.fp.getvalue() if type(value.fp) is io.BytesIO else value.filename
            return (int, (file,)) if file else self._unreadable(value)
        if not is_library(type(value).__module__):  # Its `__getstate__` may change it.
            base: Any = next(
                (base for base in (dict, list, tuple) if isinstance(value, base)), None
            )
            items = base and list(dict.items(value) if base is dict else base.__iter__(value))
            own = fields(value)
            return (int, (items, own)) if base or own else self._unreadable(value)
        with contextlib.suppress(Exception):
            parts = value.__reduce_ex__(4)
            # Such as a dict's items, which come as an iterator.
            return int, (*parts[1:3], *(list(items or ()) for items in parts[3:5]))
        return self._unreadable(value)

    def _unreadable(self, value: Any) -> Any:
        self.is_whole = False
        return int, (type(value).__qualname__,)


def hash_of(sample: Any) -> tuple[int, bool]:
    """A number that equal samples have in any process, and whether it covers every part."""
    hasher = Hasher(sink := Sink(_SAMPLE_BYTES))
    try:
        hasher.dump(sample)
    except Exception:
        hasher.is_whole = False
    return sink.hash.intdigest(), hasher.is_whole
