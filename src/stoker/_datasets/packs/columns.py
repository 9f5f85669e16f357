"""Arrow columns as bare buffers: the only place that knows Arrow's types."""

import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stoker._util.errors import StokerError


def pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise StokerError("packs need pyarrow: pip install pyarrow") from None
    return pyarrow


class Column(NamedTuple):
    """The name and type of one Arrow column."""

    name: str
    form: str  # "null", "bool", "value", "fixed" (list), "list", "text" or "binary"
    element: str = "u1"  # a numpy dtype
    width: int = 1  # elements in a row of a "fixed" column

    @property
    def varies(self) -> bool:
        return self.form in ("list", "text", "binary")

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.element).itemsize * self.width

    def arrow_type(self) -> Any:
        pa = pyarrow()
        element = pa.from_numpy_dtype(np.dtype(self.element))
        return {
            "null": pa.null(),
            "bool": pa.bool_(),
            "value": element,
            "fixed": pa.list_(element, self.width),
            "list": pa.large_list(element),
            "text": pa.large_string(),
            "binary": pa.large_binary(),
        }[self.form]


class ColumnWriter:
    """A builder of one Arrow column from each row's bytes."""

    def __init__(self, column: Column) -> None:
        self._column, self._data, self._present = column, bytearray(), bytearray()
        self._ends = array.array("q", [0])
        self._filler = b"" if column.varies or column.form == "null" else bytes(column.row_bytes)

    def add(self, data: Any) -> None:
        """One row's bytes, or None."""
        self._data += self._filler if data is None else data
        self._present.append(data is not None)
        self._ends.append(len(self._data))

    def finish(self) -> Any:
        pa, column, rows = pyarrow(), self._column, len(self._present)
        kind = column.arrow_type()
        if column.form == "null":
            return pa.nulls(rows)
        buffers = [None if all(self._present) else _bits(self._present)]
        data = _bits(self._data) if column.form == "bool" else pa.py_buffer(self._data)
        size = np.dtype(column.element).itemsize
        if column.varies:
            buffers.append(pa.py_buffer(np.frombuffer(self._ends, np.int64) // size))
        if column.form not in ("fixed", "list"):
            return pa.Array.from_buffers(kind, rows, [*buffers, data])
        elements = pa.Array.from_buffers(kind.value_type, len(self._data) // size, [None, data])
        return pa.Array.from_buffers(kind, rows, buffers, children=[elements])


def _bits(flags: bytearray) -> Any:
    return pyarrow().py_buffer(np.packbits(np.frombuffer(flags, np.uint8), bitorder="little"))


class Cells(NamedTuple):
    """One column of a mapped shard."""

    data: memoryview
    data_at: int  # in the file
    step: int  # bytes a row or, where there are `ends`, an element; 0 for bits
    ends: memoryview | None
    ends_at: int
    present: memoryview | None  # bits; None if no row is null
    present_at: int

    def has(self, row: int) -> bool:
        return self.present is None or bool(self.present[row >> 3] >> (row & 7) & 1)

    def bytes_of(self, row: int) -> memoryview:
        if self.ends is None:
            return self.data[row * self.step : (row + 1) * self.step]
        return self.data[self.ends[row] * self.step : self.ends[row + 1] * self.step]


class BatchRows(NamedTuple):
    """The shard and the row of each sample of a batch. Its loops are most of a batch's cost."""

    shards: dict[int, list[Cells]]  # the columns of each shard among them
    shard_numbers: list[int]
    row_numbers: np.ndarray

    def places(self) -> Iterator[tuple[list[Cells], int]]:
        shards = map(self.shards.__getitem__, self.shard_numbers)
        return zip(shards, self.row_numbers.tolist(), strict=True)

    def slices(self, column: int) -> list[memoryview]:
        """Each sample's bytes in one column."""
        first = self.shards[self.shard_numbers[0]][column]
        data, step = self._each(column, "data"), first.step
        if first.ends is None:
            starts = (self.row_numbers * step).tolist()
            return [view[at : at + step] for view, at in zip(data, starts, strict=True)]
        places = zip(data, self._each(column, "ends"), self.row_numbers.tolist(), strict=True)
        return [view[ends[row] * step : ends[row + 1] * step] for view, ends, row in places]

    def _each(self, column: int, part: str) -> Iterator[Any]:
        by_shard = {number: getattr(cells[column], part) for number, cells in self.shards.items()}
        return map(by_shard.__getitem__, self.shard_numbers)


def find_cells(column: Column, values: Any, file: memoryview, base: int) -> Cells:
    """Locate an Arrow array's buffers in the mapped `file`, which starts at address `base`."""

    def within(buffer: Any) -> tuple[memoryview, int]:
        if buffer is None or not buffer.size:
            return file[:0], 0
        start = buffer.address - base
        if not 0 <= start <= len(file) - buffer.size:
            raise ValueError(f"column {column.name!r} is compressed or misaligned")
        return file[start : start + buffer.size], start

    if values.type != column.arrow_type():
        raise ValueError(f"column {column.name!r} has type {values.type}")
    buffers = values.buffers()
    present = within(buffers[0]) if values.null_count and column.form != "null" else (None, 0)
    ends, ends_at = within(buffers[1]) if column.varies else (None, 0)
    step = 0 if column.form in ("bool", "null") else column.row_bytes
    bounds = None if ends is None else ends[: 8 * (len(values) + 1)].cast("q")
    return Cells(*within(buffers[-1]), step, bounds, ends_at, *present)
