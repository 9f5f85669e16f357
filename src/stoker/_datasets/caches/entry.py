"""A cached sample as bytes: its plan, then its arrays, then its other values.

The plan is the sample's structure, with each array's dtype and shape. Samples of one structure
begin with the same plan, so a batch of them is read by column.
"""

from __future__ import annotations

import functools
import io
import marshal
import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from stoker._datasets.arrays import array_type, dtype_name, is_simple, raw_bytes
from stoker._datasets.pickling import ValueUnpickler, is_plain_tensor, reduce_tensor

_PLAN_SIZE = struct.Struct("<I")
_WIDEST = 256  # A longer container is pickled whole.
_ATOMS = {int, float, str, bytes, bool, type(None)}


def encode(sample: Any) -> bytes:
    arrays: list[Any] = []
    others: list[Any] = []
    plan = marshal.dumps(_split(sample, arrays, others), 2)  # Later versions vary with identity.
    return b"".join([_PLAN_SIZE.pack(len(plan)), plan, *arrays, _dump(others)])


def decode(entry: memoryview) -> Any:
    plan = _plan(_head(entry))
    return plan.root.sample(entry, _load(entry[plan.size :]))


def decode_batch(entries: list[memoryview]) -> Any:
    """What the default collate makes of the samples, or NotImplemented if their plans differ."""
    head = _head(entries[0])
    if b"".join([entry[: len(head)] for entry in entries]) != head * len(entries):
        return NotImplemented
    plan = _plan(head)
    others = zip(*[_load(entry[plan.size :]) for entry in entries], strict=True)
    return plan.root.batch(entries, list(others), list)


def _head(entry: memoryview) -> bytes:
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


class _TensorPickler(pickle.Pickler):
    """A pickler that writes plain tensors compactly."""

    def reducer_override(self, value: Any) -> Any:
        return reduce_tensor(value) if is_plain_tensor(value) else NotImplemented


def _load(data: memoryview) -> Any:
    return ValueUnpickler(data, []).load() if data[0] == pickle.PROTO[0] else marshal.loads(data)


def _dump(others: list[Any]) -> bytes:
    if _ATOMS.issuperset(map(type, others)):
        return marshal.dumps(others, 2)  # quicker than a pickle, both ways
    try:
        _TensorPickler(buffer := io.BytesIO(), 5).dump(others)
    except (pickle.PicklingError, AttributeError):  # A class from a notebook or a function.
        return cloudpickle.dumps(others, 5)
    return buffer.getvalue()


class _EntryPlan:
    """A parsed plan: a tree of readers, one for each part of a sample."""

    def __init__(self, head: bytes) -> None:
        self.size = len(head)  # in the end, where the other values start
        self._others = 0
        self.root = self._node(marshal.loads(head[_PLAN_SIZE.size :]))

    def _node(self, plan: Any) -> _ValueReader | _ArrayReader | _ContainerReader:
        if plan is None:
            self._others += 1
            return _ValueReader(self._others - 1)
        if plan[0] in ("tensor", "ndarray"):
            array = _ArrayReader(plan[0], plan[1], plan[2], self.size)
            self.size = array.stop
            return array
        return _ContainerReader(plan[0], plan[1], [self._node(item) for item in plan[2]])


_plan = functools.lru_cache(maxsize=1024)(_EntryPlan)


class _ValueReader:
    """A reader of a value that is neither an array nor a container of arrays."""

    def __init__(self, number: int) -> None:
        self._number = number

    def sample(self, entry: memoryview, others: list[Any]) -> Any:
        return others[self._number]

    def batch(self, entries: list[memoryview], others: Sequence[Any], column: type) -> Any:
        return default_collate(column(others[self._number]))


class _ArrayReader:
    """A reader of an array or a tensor at a fixed place in an entry."""

    def __init__(self, kind: str, dtype: str, shape: tuple[int, ...], start: int) -> None:
        self._type, self._shape, self._start = array_type(kind, dtype), shape, start
        self.stop = start + math.prod(shape) * self._type.carrier.itemsize

    def sample(self, entry: memoryview, others: Any) -> Any:
        return self._type.read(entry, self._start, self._shape)

    def batch(self, entries: list[memoryview], others: Sequence[Any], column: type) -> Any:
        start, stop = self._start, self.stop
        if not self._type.stacks or start == stop:
            return default_collate([self.sample(entry, None) for entry in entries])
        return self._type.stack([entry[start:stop] for entry in entries], self._shape)


class _ContainerReader:
    """A reader of a dict, list or tuple, whose items have readers of their own."""

    def __init__(self, kind: str, keys: tuple[str, ...], nodes: list[Any]) -> None:
        self._kind, self._keys, self._nodes = kind, keys, nodes

    def sample(self, entry: memoryview, others: list[Any]) -> Any:
        items = [node.sample(entry, others) for node in self._nodes]
        if self._kind == "dict":
            return dict(zip(self._keys, items, strict=True))
        return tuple(items) if self._kind == "tuple" else items

    def batch(self, entries: list[memoryview], others: Sequence[Any], column: type) -> Any:
        # The default collate leaves text in a list under a dict, and in a tuple elsewhere.
        column = list if self._kind == "dict" else tuple
        items = [node.batch(entries, others, column) for node in self._nodes]
        return dict(zip(self._keys, items, strict=True)) if self._kind == "dict" else items
