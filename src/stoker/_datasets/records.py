"""`Records`: a list that workers share and cannot change."""

from __future__ import annotations

import array
import io
import pickle
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import Dataset

from stoker._datasets.keys import position
from stoker._datasets.pickling import Pickler, Unpickler
from stoker._datasets.shared import Block
from stoker._errors import StokerError

_BOUNDS = struct.Struct("=qq")
_PIECE_BYTES = 1 << 22
_FRAME_ROWS = 1 << 14


class Records(Dataset[Any], Sequence[Any]):
    """A read-only sequence, held once in memory that all workers share.

    `items` is any iterable of picklable values, or a DataFrame, whose rows become dicts.
    Each read returns a fresh object, so changing it changes nothing here.
    """

    __module__ = "stoker"

    def __init__(self, items: Iterable[Any]) -> None:
        bounds = array.array("q", [0])
        definitions: dict[Any, int] = {}
        self._block = Block.of(_pieces(_rows(items), bounds, definitions))
        self._length = len(bounds) - 1
        self._bounds_at = bounds[-1]
        self._definitions = list(definitions)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(self._length))]
        view = self._block.view
        start, stop = _BOUNDS.unpack_from(view, self._bounds_at + 8 * position(index, self._length))
        if self._definitions:
            return Unpickler(view[start:stop], self._definitions).load()
        return pickle.loads(view[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"<stoker.Records: {self._length:,} items in {len(self._block.view):,} bytes>"


def _pieces(items: Iterable[Any], bounds: Any, definitions: dict[Any, int]) -> Iterator[Any]:
    """The items' pickles a few megabytes at a time, and then `bounds`, where each one ends."""
    buffer, written = io.BytesIO(), 0
    pickler = Pickler(buffer, definitions)
    for item in items:
        try:
            pickler.dump(item)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise StokerError(f"Records cannot store item {len(bounds) - 1}: {error}") from error
        pickler.clear_memo()
        size = buffer.tell()
        bounds.append(written + size)
        if size >= _PIECE_BYTES:
            yield buffer.getbuffer()
            buffer, written = io.BytesIO(), written + size
            pickler = Pickler(buffer, definitions)
    yield buffer.getbuffer()
    yield bounds


def _rows(items: Any) -> Iterable[Any]:
    """Iterating over a table gives its columns, where people mean its rows."""
    pandas, polars, arrow = map(sys.modules.get, ("pandas", "polars", "pyarrow"))
    if pandas and isinstance(items, pandas.DataFrame):
        if not items.columns.is_unique:
            name = items.columns[items.columns.duplicated()][0]
            raise StokerError(f"Records needs distinct column names, but {name!r} is repeated")
        if items.columns.empty:
            return ({} for _ in range(len(items)))
        parts = (items.iloc[i : i + _FRAME_ROWS] for i in range(0, len(items), _FRAME_ROWS))
        return (row for part in parts for row in part.to_dict("records"))
    if polars and isinstance(items, polars.DataFrame):
        return items.iter_rows(named=True)
    if arrow and isinstance(items, arrow.Table):
        return (row for part in items.to_batches(_FRAME_ROWS) for row in part.to_pylist())
    return items
