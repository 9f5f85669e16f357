"""`Windows`: sliding windows over a table that is stored once."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker._datasets.arrays import array_type, dtype_name, raw_bytes
from stoker._datasets.keys import position, positions
from stoker._datasets.shared import Block
from stoker._datasets.tables.groups import aligned, check_time_order, group_numbers
from stoker._datasets.tables.numeric import read_table, target_columns
from stoker._util.errors import warn


class _Views(NamedTuple):
    """The arrays that look into the shared table, which each process makes for itself."""

    windows: np.ndarray  # [r] is the window that starts at row r
    rows: np.ndarray
    ends: np.ndarray  # by group: the number of windows up to its end
    shifts: np.ndarray  # by group: a window starts at row index * stride + shift


class Windows(Dataset[Any]):
    """Windows of `length` rows, one every `stride` rows, over a DataFrame, array or tensor.

    A sample is the window. With `target`, a column or a list of columns, it is
    `(window, value)`, the value lying `horizon` rows after the window's last row.
    `groups` is the column that tells series apart, or one label for each row:
    no window or target crosses from one series into another.
    """

    __module__ = "stoker"

    def __init__(
        self,
        table: Any,
        length: int,
        *,
        target: Any = None,
        horizon: int = 1,
        stride: int = 1,
        groups: Any = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._length = _at_least(1, "length", length)
        self._stride = _at_least(1, "stride", stride)
        horizon = _at_least(0, "horizon", horizon)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
        read = read_table(table, aligned(groups, table), dtype)
        values = read.values
        self._target = None if target is None else target_columns(target, read)
        self._span = self._length + (0 if target is None else horizon)

        sizes = np.array([len(values)])
        labels = read.labels
        numbers = None if labels is None else group_numbers(labels, len(values), self._span)
        check_time_order(table, numbers)
        if numbers is not None:
            sizes = np.bincount(numbers, minlength=1)
            if (numbers[1:] < numbers[:-1]).any():
                values = values[torch.from_numpy(numbers.argsort(kind="stable"))]
        counts = np.maximum((sizes - self._span) // self._stride + 1, 0)
        ends = counts.cumsum()
        shifts = sizes.cumsum() - sizes - (ends - counts) * self._stride
        self._count, self._groups = int(ends[-1]), len(ends)
        if not self._count:
            warn(
                f"Windows is empty: a sample needs {self._span} rows, "
                f"and the longest series has {sizes.max()}."
            )
        self._shape, self._dtype = tuple(values.shape), dtype_name(dtype)
        self._block = Block.of([np.array([ends, shifts], np.int64), raw_bytes(values)])
        self._views: _Views | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        index = position(index, self._count)
        windows, rows, ends, shifts = self._views or self._make_views()
        start = index * self._stride
        if self._groups > 1:
            start += int(shifts[ends.searchsorted(index, "right")])
        tensor = array_type("tensor", self._dtype).tensor
        window = tensor(windows[start].copy())
        if self._target is None:
            return window
        return window, tensor(np.array(rows[start + self._span - 1, self._target]))

    def _stoker_batch(self, keys: Any) -> Any:
        indices = positions(keys, self._count)
        if indices is None or type(self).__getitem__ is not Windows.__getitem__:
            return NotImplemented
        windows, rows, ends, shifts = self._views or self._make_views()
        starts = indices * self._stride
        if self._groups > 1:
            starts += shifts[ends.searchsorted(indices, "right")]
        tensor = array_type("tensor", self._dtype).tensor
        batch = tensor(np.ascontiguousarray(windows[starts]))
        if self._target is None:
            return batch
        return [batch, tensor(rows[starts + (self._span - 1)].take(self._target, axis=1))]

    def _make_views(self) -> _Views:
        view = self._block.view
        bounds = np.ndarray((2, self._groups), np.int64, view)
        carrier = array_type("tensor", self._dtype).carrier
        rows = np.ndarray(self._shape, carrier, view, bounds.nbytes)
        windows = np.lib.stride_tricks.as_strided(
            rows,
            (len(rows) - self._length + 1, self._length, *rows.shape[1:]),
            (rows.strides[0], *rows.strides),
        )
        self._views = _Views(windows, rows[:, None] if rows.ndim == 1 else rows, *bounds)
        return self._views

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": None}

    def __repr__(self) -> str:
        return f"<stoker.Windows: {self._count:,} of shape {(self._length, *self._shape[1:])}>"


def _at_least(least: int, name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number
