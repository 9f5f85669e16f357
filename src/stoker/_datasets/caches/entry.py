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
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from stoker._datasets.arrays import array_type, dtype_name, is_simple, raw_bytes
from stoker._datasets.pickling import ValuePickler, is_plain_tensor

_PLAN_SIZE = struct.Struct("<I")
_WIDEST = 256  # A longer container is pickled whole.
_ATOMS = {int, float, str, bytes, bool, type(None)}
_Bytes = bytes | memoryview


def encode(sample: Any) -> bytes:
    arrays: list[Any] = []
    others: list[Any] = []
    plan = marshal.dumps(_split(sample, arrays, others), 2)  # Later versions vary with identity.
    return b"".join([_PLAN_SIZE.pack(len(plan)), plan, *arrays, _dump(others)])


def decode(entry: _Bytes) -> Any:
    plan = _plan(_head(entry))
    leaves = _load(entry[plan.size :])
    for number, kind, shape, start, _ in plan.arrays:
        leaves.insert(number, kind.read(entry, start, shape))
    return _join(plan.tree, leaves, tuple)


def decode_batch(entries: list[memoryview]) -> Any:
    """What the default collate makes of the samples, or NotImplemented if their plans differ."""
    head = _head(entries[0])
    if b"".join([entry[: len(head)] for entry in entries]) != head * len(entries):
        return NotImplemented
    plan = _plan(head)
    others = zip(*[_load(entry[plan.size :]) for entry in entries], strict=True)
    leaves = [default_collate(kind(one)) for kind, one in zip(plan.columns, others, strict=True)]
    for number, kind, shape, start, stop in plan.arrays:
        if kind.stacks and start < stop:
            batch = kind.stack([entry[start:stop] for entry in entries], shape)
        else:
            batch = default_collate([kind.read(entry, start, shape) for entry in entries])
        leaves.insert(number, batch)
    return _join(plan.tree, leaves, list)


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


def _join(tree: Any, leaves: list[Any], for_tuple: type) -> Any:
    """The inverse of `_split`. A sample's tuples become `for_tuple`, which in a batch is list."""
    if type(tree) is int:
        return leaves[tree]
    kind, keys, parts = tree
    items = [leaves[one] if type(one) is int else _join(one, leaves, for_tuple) for one in parts]
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    return for_tuple(items) if kind == "tuple" else items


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
    """A parsed plan. In its `tree`, each array and each other value is the number of a leaf."""

    def __init__(self, head: bytes) -> None:
        self.size = len(head)  # in the end, where the other values start
        self.arrays: list[tuple[Any, ...]] = []  # number, type, shape, start and end of each
        self.columns: list[type] = []  # what the default collate gets each other value in
        self.tree = self._numbered(marshal.loads(head[_PLAN_SIZE.size :]), list)

    def _numbered(self, plan: Any, column: type) -> Any:
        number = len(self.arrays) + len(self.columns)
        if plan is None:
            self.columns.append(column)
        elif plan[0] in ("tensor", "ndarray"):
            kind, shape, start = array_type(plan[0], plan[1]), plan[2], self.size
            self.size += math.prod(shape) * kind.carrier.itemsize
            self.arrays.append((number, kind, shape, start, self.size))
        else:  # The default collate leaves text in a list under a dict, and in a tuple elsewhere.
            column = list if plan[0] == "dict" else tuple
            return plan[0], plan[1], [self._numbered(part, column) for part in plan[2]]
        return number


_plan = functools.lru_cache(maxsize=1024)(_EntryPlan)
