"""One interface to the tables of pandas, Polars and Arrow."""

import re
import sys
from typing import Any, NamedTuple

import numpy as np

from stoker._inspect.objects import is_a

_INDEX_NAME = re.compile(r"__index_level_\d+__")


class Frame(NamedTuple):
    """A table's columns, apart from those that only store a pandas index."""

    names: list[Any]
    columns: list[Any]  # of the library's own types
    saved_index: dict[Any, Any]  # the columns in which Parquet or Feather keeps pandas' index


def index_names(table: Any) -> list[str]:
    """The columns of an Arrow or Polars table that were a pandas index."""
    if is_a(table, "polars", "DataFrame"):
        return list(filter(_INDEX_NAME.fullmatch, table.columns))
    stored = (table.schema.pandas_metadata or {}).get("index_columns", ())
    return [name for name in table.schema.names if name in stored or _INDEX_NAME.fullmatch(name)]


def as_frame(source: Any) -> Frame | None:
    if is_a(source, "pandas", "DataFrame"):
        return Frame(list(source.columns), [column for _, column in source.items()], {})
    if isinstance(source, np.ndarray) and source.dtype.names:
        return Frame(list(source.dtype.names), [source[name] for name in source.dtype.names], {})
    if is_a(source, "polars", "DataFrame"):
        pairs = list(zip(source.columns, source.get_columns(), strict=True))
    elif is_a(source, "pyarrow", "Table", "RecordBatch"):
        pairs = list(zip(source.schema.names, source.columns, strict=True))
    else:
        return None
    index = index_names(source)
    kept = [pair for pair in pairs if pair[0] not in index]
    stored = {name: column for name, column in pairs if name in index}
    return Frame([name for name, _ in kept], [column for _, column in kept], stored)


def as_array(column: Any) -> Any:
    """A column of Arrow or Polars as an array, with NaN or None for each null."""
    if is_a(column, "pyarrow", "Array", "ChunkedArray"):
        if sys.modules["pyarrow"].types.is_dictionary(column.type):  # Its nulls would get a value.
            column = column.cast(column.type.value_type)
        return column.to_numpy(zero_copy_only=False)
    return column.to_numpy() if is_a(column, "polars", "Series") else column


def as_list(column: Any) -> list[Any]:
    """Each value exactly. In an array, one null would turn 64-bit integers into floats."""
    if is_a(column, "pandas", "DataFrame"):
        return list(column.itertuples(index=False, name=None))
    if is_a(column, "polars", "DataFrame"):
        return column.rows()
    if is_a(column, "pyarrow", "Array", "ChunkedArray"):
        return column.to_pylist() if column.null_count else as_array(column).tolist()
    if is_a(column, "polars", "Series"):
        return column.to_list() if column.null_count() else as_array(column).tolist()
    return column.tolist() if hasattr(column, "tolist") else list(column)
