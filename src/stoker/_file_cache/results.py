"""A reader's result as it lies in the cache: a pickled description, and then its memory."""

import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch


class ResultLayout(NamedTuple):
    """What it takes to make an array or a tensor of some bytes."""

    dtype: Any  # torch's for a tensor, numpy's for an array, and None for bytes.
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    is_writeable: bool = True


def _itemsize(layout: ResultLayout) -> int:
    return 1 if layout.dtype is None else int(layout.dtype.itemsize)


def _span(layout: ResultLayout) -> int:
    """The bytes from the first element to the end of the last."""
    steps = zip(layout.shape, layout.strides, strict=True)
    return sum((n - 1) * step for n, step in steps) + _itemsize(layout) if all(layout.shape) else 0


def packed(value: Any, meta: Any = None) -> tuple[bytes, Any] | None:
    """A result's description and its memory; None if it is not of a kind that can be kept."""
    memory: Any
    if type(value) is bytes:
        layout, memory = ResultLayout(None, (len(value),), (1,)), value
    elif type(value) is np.ndarray and not value.dtype.hasobject and value.itemsize:
        layout = ResultLayout(value.dtype, value.shape, value.strides, value.flags.writeable)
        if min(value.strides, default=0) < 0 or _span(layout) % value.itemsize:
            return None
        count = _span(layout) // value.itemsize
        memory = np.lib.stride_tricks.as_strided(value, (count,), (value.itemsize,)).view(np.uint8)
    elif type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
        size = value.itemsize
        layout = ResultLayout(
            value.dtype, tuple(value.shape), tuple(n * size for n in value.stride())
        )
        memory = memory_of(value, _span(layout))
    else:
        return None
    fields = _name_of(layout.dtype), *layout[1:]
    return pickle.dumps((fields, meta), 4), memory


def _name_of(dtype: Any) -> Any:
    """A plain dtype of numpy's as text, which is quick to load and outlasts numpy's versions."""
    is_plain = isinstance(dtype, np.dtype) and np.dtype(dtype.str) is dtype
    return dtype.str if is_plain else dtype


def _empty(layout: ResultLayout) -> tuple[Any, Any]:
    """A new result, and its memory as bytes."""
    dtype, shape, strides, _ = layout
    if isinstance(dtype, torch.dtype):
        steps = [stride // dtype.itemsize for stride in strides]
        tensor = torch.empty_strided(shape, steps, dtype=dtype, device="cpu")
        return tensor, memory_of(tensor, _span(layout))
    array = np.empty(shape, dtype, "F" if strides[:1] < strides[-1:] else "C")
    if array.strides == strides:
        return array, array.reshape(-1, order="A").view(np.uint8)
    memory = np.empty(_span(layout), np.uint8)
    return np.ndarray(shape, dtype, memory, 0, strides), memory


def memory_of(tensor: torch.Tensor, size: int) -> Any:
    """A tensor's bytes, while it lives. Its `numpy` would forbid the caller to resize it."""
    interface = {"data": (tensor.data_ptr(), False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if size else bytearray()


class Kept:
    """A result in the cache. Each read makes a new copy, or fails if the entry is lost by now."""

    def __init__(
        self, description: bytes, read_into: Callable[[int, Any], bool], size: int
    ) -> None:
        fields, self.meta = pickle.loads(description)
        dtype, self.shape, self.strides, self._is_writeable = fields
        self.dtype = np.dtype(dtype) if type(dtype) is str else dtype
        self._read_into, self._start, self._nbytes = (
            read_into,
            len(description),
            size - len(description),
        )

    @property
    def _layout(self) -> ResultLayout:
        return ResultLayout(self.dtype, self.shape, self.strides, self._is_writeable)

    def read_into(self, buffer: Any, start: int = 0) -> bool:
        """Fill a contiguous array, tensor or buffer with the result's memory from byte `start`."""
        if isinstance(buffer, torch.Tensor):
            memory = memory_of(buffer, buffer.nbytes)
            return buffer.is_contiguous() and self.read_into(memory, start)
        view = memoryview(buffer)
        if not 0 <= start <= self._nbytes - view.nbytes:
            raise IndexError(f"{view.nbytes} bytes from {start} are not within the result")
        return not view.nbytes or self._read_into(self._start + start, view.cast("B"))

    def value(self) -> Any:
        """The whole result, with the dtype, shape and strides that it had."""
        return self._read(self._layout, 0)

    def rows(self, start: int, stop: int, axis: int = 0) -> Any:
        """A range along the axis that is outermost in memory, with the strides of the whole."""
        if not 0 <= start <= stop <= self.shape[axis]:
            raise IndexError(f"rows {start} to {stop} are not within {self.shape[axis]}")
        shape = list(self.shape)
        shape[axis] = stop - start
        part = self._layout._replace(shape=tuple(shape))
        return self._read(part, start * self.strides[axis] if start < stop else 0)

    def _read(self, layout: ResultLayout, start: int) -> Any:
        if layout.dtype is None:
            data = bytearray(layout.shape[0])
            return bytes(data) if self.read_into(data, start) else None
        value, memory = _empty(layout)
        if not self.read_into(memory, start):
            return None
        if not layout.is_writeable:
            value.flags.writeable = False
        return value
