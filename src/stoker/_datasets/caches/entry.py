"""A cached sample as bytes: its plan, then its arrays, then its other values.

The plan is the sample's structure, with each array's dtype and shape. Samples of one structure
begin with the same plan, so a batch of them is read by column.
"""

import functools
import io
import marshal
import math
import pickle
import struct
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from stoker._datasets.arrays import ArrayType, array_type, dtype_name, is_simple, raw_bytes
from stoker._datasets.pickling import ValuePickler, is_plain_tensor

_PLAN_SIZE = struct.Struct("<I")
_WIDEST = 256  # A longer container is pickled whole.
_ATOMS = {int, float, str, bytes, bool, type(None)}
_ARRAYS = ("tensor", "ndarray")
_Bytes = bytes | memoryview


def encode(sample: Any) -> bytes:
    arrays: list[Any] = []
    others: list[Any] = []
    plan = marshal.dumps(_split(sample, arrays, others), 2)  # Later versions vary with identity.
    return b"".join([_PLAN_SIZE.pack(len(plan)), plan, *arrays, _dump(others)])


def decode(entry: _Bytes) -> Any:
    plan = _plan(_head(entry))
    arrays = [kind.read(entry, start, shape) for kind, shape, start, _ in plan.arrays]
    return _join(plan.tree, iter(arrays), iter(_load(entry[plan.size :])), None)


def decode_batch(entries: list[memoryview]) -> Any:
    """What the default collate makes of the samples, or NotImplemented if their plans differ."""
    head = _head(entries[0])
    if b"".join([entry[: len(head)] for entry in entries]) != head * len(entries):
        return NotImplemented
    plan, arrays = _plan(head), []
    for kind, shape, start, stop in plan.arrays:
        if kind.stacks and start < stop:
            arrays.append(kind.stack([entry[start:stop] for entry in entries], shape))
        else:
            arrays.append(default_collate([kind.read(entry, start, shape) for entry in entries]))
    others = zip(*[_load(entry[plan.size :]) for entry in entries], strict=True)
    return _join(plan.tree, iter(arrays), others, list)


def _head(entry: _Bytes) -> bytes:
    return bytes(entry[: _PLAN_SIZE.size + _PLAN_SIZE.unpack_from(entry)[0]])


def _split(value: Any, arrays: list[Any], others: list[Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        others.append(value)
        return None
    if kind is torch.Tensor and not value.__dict__:
        try:  # One call checks what `is_plain_tensor` does, which would cost a third of a write.
            array = value.numpy()
        except (TypeError, RuntimeError):
            pass
        else:
            arrays.append(array if array.flags.c_contiguous else array.tobytes())
            return "tensor", dtype_name(value.dtype), array.shape
    if is_plain_tensor(value):
        arrays.append(raw_bytes(value))
        return "tensor", dtype_name(value.dtype), tuple(value.shape)
    if kind is np.ndarray and is_simple(value):
        arrays.append(raw_bytes(value))
        return "ndarray", value.dtype.str, value.shape
    if kind is dict and len(value) <= _WIDEST and all(type(key) is str for key in value):
        return "dict", tuple(value), [_split(item, arrays, others) for item in value.values()]
    if kind in (tuple, list) and len(value) <= _WIDEST and not set(map(type, value)) <= _ATOMS:
        return kind.__name__, (), [_split(item, arrays, others) for item in value]
    others.append(value)
    return None


def _join(plan: Any, arrays: Iterator[Any], others: Iterator[Any], column: type | None) -> Any:
    """The inverse of `_split`. For a batch, each of `others` is collated as such a `column`."""
    if plan is None:
        return next(others) if column is None else default_collate(column(next(others)))
    kind, keys, parts = plan
    if kind in _ARRAYS:
        return next(arrays)
    # The default collate leaves text in a list under a dict, and in a tuple elsewhere.
    column = column and (list if kind == "dict" else tuple)
    items = [_join(part, arrays, others, column) for part in parts]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return tuple(items) if kind == "tuple" and column is None else items


def _load(data: _Bytes) -> Any:
    return pickle.loads(data) if data[0] == pickle.PROTO[0] else marshal.loads(data)


def _dump(others: list[Any]) -> bytes:
    if _ATOMS.issuperset(map(type, others)):
        return marshal.dumps(others, 2)  # quicker than a pickle, both ways
    try:
        ValuePickler(buffer := io.BytesIO()).dump(others)
    except (pickle.PicklingError, AttributeError):  # A class from a notebook or a function.
        return cloudpickle.dumps(others, 5)
    return buffer.getvalue()


class _EntryPlan:
    """A parsed plan, with the type, shape, start and end of each array in an entry."""

    def __init__(self, head: bytes) -> None:
        self.tree = marshal.loads(head[_PLAN_SIZE.size :])
        self.size = len(head)  # in the end, where the other values start
        self.arrays: list[tuple[ArrayType, tuple[int, ...], int, int]] = []
        self._place_arrays(self.tree)

    def _place_arrays(self, plan: Any) -> None:
        if plan and plan[0] in _ARRAYS:
            kind, shape, start = array_type(plan[0], plan[1]), plan[2], self.size
            self.size += math.prod(shape) * kind.carrier.itemsize
            self.arrays.append((kind, shape, start, self.size))
        elif plan:
            for part in plan[2]:
                self._place_arrays(part)


_plan = functools.lru_cache(maxsize=1024)(_EntryPlan)
