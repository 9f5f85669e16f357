"""`Records`: a list that workers share and cannot change."""

import array
import io
import os
import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from stoker._datasets.keys import position
from stoker._datasets.pickling import ValuePickler, ValueUnpickler
from stoker._datasets.shared import Block
from stoker._datasets.tables.frames import index_names
from stoker._inspect.objects import is_a
from stoker._util.errors import StokerError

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
            return ValueUnpickler(view[start:stop], self._definitions).load()
        return pickle.loads(view[start:stop])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"<stoker.Records: {self._length:,} items in {len(self._block.view):,} bytes>"


def _pieces(items: Iterable[Any], bounds: Any, definitions: dict[Any, int]) -> Iterator[Any]:
    """The items' pickles a few megabytes at a time, and then `bounds`, where each one ends."""
    buffer, written = io.BytesIO(), 0
    pickler = ValuePickler(buffer, definitions)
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
            pickler = ValuePickler(buffer, definitions)
    yield buffer.getbuffer()
    yield bounds


def _rows(items: Any) -> Iterable[Any]:
    """Iterating over a table gives its columns, where people mean its rows."""
    if isinstance(items, str | bytes | os.PathLike):
        raise StokerError(
            f"Records takes the items themselves, not a path or text such as {items!r:.60}: "
            "read the file first"
        )
    if isinstance(items, Mapping):
        raise StokerError(
            f"Records would keep only the keys of this {type(items).__name__}. Pass its .values() "
            "or .items(), or, if it holds columns, a DataFrame of it."
        )
    if is_a(items, "polars", "LazyFrame"):
        raise StokerError("Records needs the rows of a LazyFrame: call collect() first")
    if is_a(items, "pandas", "DataFrame"):
        if not items.columns.is_unique:
            raise _repeated(items.columns[items.columns.duplicated()][0])
        if items.columns.empty:
            return ({} for _ in range(len(items)))
        parts = (items.iloc[i : i + _FRAME_ROWS] for i in range(0, len(items), _FRAME_ROWS))
        return (row for part in parts for row in part.to_dict("records"))
    if is_a(items, "polars", "DataFrame"):
        return items.drop(index_names(items)).iter_rows(named=True)
    if is_a(items, "pyarrow", "Table", "RecordBatch", "RecordBatchReader"):
        names, index = items.schema.names, index_names(items)
        if len(set(names)) < len(names):
            raise _repeated(max(names, key=names.count))
        kept = [name for name in names if name not in index]
        batches = items if is_a(items, "pyarrow", "RecordBatchReader") else [items]
        return (row for batch in batches for row in _arrow_rows(batch.select(kept)))
    return _arrow_rows(items) if is_a(items, "pyarrow", "Array", "ChunkedArray") else items


def _arrow_rows(table: Any) -> Iterator[Any]:
    for start in range(0, len(table), _FRAME_ROWS):
        yield from table.slice(start, _FRAME_ROWS).to_pylist()


def _repeated(name: Any) -> StokerError:
    return StokerError(f"Records needs distinct column names, but {name!r} is repeated")
