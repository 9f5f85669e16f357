"""A DataFrame, array or tensor as one checked tensor of numbers, with its group labels."""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._errors import StokerError, warn

_NAMES_SHOWN = 8


class Table(NamedTuple):
    values: torch.Tensor  # rows first
    names: list[Any]  # of the columns that `values` holds
    labels: Any  # one a row, or None
    width: int | None  # an array's columns, which count from the end too; None if they are named


def read_table(source: Any, groups: Any, dtype: torch.dtype) -> Table:
    frame = _frame_columns(source)
    if frame is None:
        return _read_array(source, groups, dtype)
    names, columns, labels = frame[0], frame[1], groups
    if _names_a_column(groups, names):
        at = column_at(groups, names, None, "groups")
        labels = columns.pop(at)
        del names[at]
    return Table(_from_columns(names, columns, dtype), names, labels, None)


def column_at(name: Any, names: list[Any], width: int | None, argument: str) -> int:
    wanted = name
    if width is not None and isinstance(name, int | np.integer) and name < 0:
        wanted = operator.index(name) + width
    count = names.count(wanted)
    if count != 1:
        problem = "names several columns" if count else "is not one of the columns"
        raise StokerError(f"{argument}={name!r} {problem}: {_listed(list(map(repr, names)))}")
    return names.index(wanted)


def group_numbers(labels: Any, rows: int) -> np.ndarray:
    """Each row's group, numbered by first appearance. Missing labels make one group."""
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(labels) != rows:
        raise StokerError(f"groups has {len(labels):,} labels for {rows:,} rows")
    seen: dict[Any, int] = {}
    try:
        numbers = [seen.setdefault(label, len(seen)) for label in labels]
    except TypeError:
        numbers = [seen.setdefault(_hashable(label), len(seen)) for label in labels]
    found = np.array(numbers, dtype=np.int64)
    missing = np.isin(found, [number for label, number in seen.items() if _is_missing(label)])
    if missing.any():
        first = int(missing.argmax())
        found[missing] = found[first]
        warn(
            f"Windows: groups has {missing.sum():,} missing values, the first in row {first}. "
            "Those rows form one group of their own."
        )
    return found


def _hashable(label: Any) -> Any:
    if isinstance(label, np.ndarray):
        label = label.tolist()
    if isinstance(label, list | tuple):
        return tuple(map(_hashable, label))
    if isinstance(label, dict):
        return frozenset((key, _hashable(value)) for key, value in label.items())
    return frozenset(label) if isinstance(label, set) else label


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True


def _names_a_column(groups: Any, names: list[Any]) -> bool:
    if isinstance(groups, tuple):
        return groups in names
    return groups is not None and isinstance(groups, Hashable) and np.ndim(groups) == 0  # type: ignore[arg-type]


def _frame_columns(source: Any) -> tuple[list[Any], list[Any]] | None:
    pandas, polars, arrow = map(sys.modules.get, ("pandas", "polars", "pyarrow"))
    if pandas and isinstance(source, pandas.DataFrame):
        return list(source.columns), [column for _, column in source.items()]
    if polars and isinstance(source, polars.DataFrame):
        return list(source.columns), [column.to_numpy() for column in source.get_columns()]
    if arrow and isinstance(source, arrow.Table):
        return list(source.column_names), [column.to_numpy() for column in source.columns]
    if isinstance(source, np.ndarray) and source.dtype.names:
        return list(source.dtype.names), [source[name] for name in source.dtype.names]
    return None


def _read_array(source: Any, groups: Any, dtype: torch.dtype) -> Table:
    if hasattr(source, "isna"):  # a pandas Series
        names: list[Any] = [0 if source.name is None else source.name]
        return Table(_from_columns(names, [source], dtype)[:, 0], names, groups, None)
    array = source.detach().cpu() if isinstance(source, torch.Tensor) else np.asanyarray(source)
    if array.ndim == 0:
        raise TypeError(f"Windows needs a DataFrame, array or tensor, not {type(source).__name__}")
    width = array.shape[1] if array.ndim > 1 else 1
    names, labels = list(range(width)), groups
    if _names_a_column(groups, names):
        if array.ndim != 2:
            raise StokerError("groups can name a column only in a table of two dimensions")
        labels = array[:, names.pop(column_at(groups, names, width, "groups"))]
        array = array[:, names]
    if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc" and array.ndim == 2:
        return Table(_from_columns(names, list(array.T), dtype), names, labels, width)
    numbers = array if isinstance(array, torch.Tensor) else _numbers(array)
    if numbers is None or not names:
        raise StokerError(f"Windows needs numbers, not {array.dtype} of shape {tuple(array.shape)}")
    values = _convert(numbers, dtype)
    columns = [(one if array.ndim > 1 else one[:, None]).unbind(1) for one in (numbers, values)]
    _report(list(map(_flaws, names, *columns)), dtype)
    return Table(values, names, labels, width)


def _from_columns(names: list[Any], columns: list[Any], dtype: torch.dtype) -> torch.Tensor:
    if not columns:
        raise StokerError("Windows needs a table with at least one column of numbers")
    values = torch.empty(len(columns[0]), len(columns), dtype=dtype, device="cpu")
    flaws, refused = [], []
    for at, (name, column) in enumerate(zip(names, columns, strict=True)):
        numbers = _numbers(column) if column.ndim == 1 else None
        if numbers is None:
            refused.append(f"{name!r} ({column.dtype})")
        else:
            values[:, at] = converted = _convert(numbers, dtype)
            flaws.append(_flaws(name, numbers, converted))
    if refused:
        raise StokerError(
            f"Windows needs numeric columns, and these are not: {_listed(refused)}. "
            "Drop or encode them, or pass the one that separates series as groups=."
        )
    _report(flaws, dtype)
    return values


def _numbers(column: Any) -> torch.Tensor | None:
    """A tensor with NaN for what is missing, or None if these are not numbers."""
    if column.dtype.kind not in "biufc":
        if not isinstance(column.dtype, np.dtype) or column.dtype.kind != "O":
            return None
        # A column of Python numbers, as a transpose or a mixed array leaves it.
        cells = np.asarray(column).ravel().tolist()
        kinds = (int, float, np.integer, np.floating, np.bool_)
        if not all(isinstance(cell, kinds) or cell is None for cell in cells):
            return None
        whole = all(isinstance(cell, int) and abs(cell) < 2**63 for cell in cells)
        column = np.array(cells, np.int64 if whole else np.float64).reshape(column.shape)
    elif not isinstance(column.dtype, np.dtype):  # pandas' nullable types
        gaps = column.isna().any()
        column = column.to_numpy(np.float64, na_value=np.nan) if gaps else np.asarray(column.array)
        return _numbers(column)
    elif np.ma.is_masked(column):
        column = column.astype(np.float64).filled(np.nan)
    array = np.asarray(column)
    native = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C", "W"]))


def _convert(numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if numbers.is_complex() and not dtype.is_complex:
        raise StokerError(f"Windows cannot hold complex numbers as {dtype}")
    return numbers.to(dtype)


def _flaws(name: Any, numbers: torch.Tensor, converted: torch.Tensor) -> tuple[str, str]:
    """What is missing in a column, and what did not fit the dtype."""
    if converted.is_floating_point() or converted.is_complex():
        unfit = converted.isinf() & ~numbers.isinf()
    else:
        unfit = (converted.double() != numbers.double()) & ~numbers.isnan()
    return _where(name, numbers.isnan()), _where(name, unfit)


def _where(name: Any, marked: torch.Tensor) -> str:
    if not marked.any():
        return ""
    return f"{int(marked.sum()):,} in column {name!r} (first in row {int(marked.nonzero()[0, 0])})"


def _report(flaws: list[tuple[str, str]], dtype: torch.dtype) -> None:
    missing, unfit = ([text for text in texts if text] for texts in zip(*flaws, strict=True))
    if missing and not (dtype.is_floating_point or dtype.is_complex):
        raise StokerError(f"Windows cannot hold missing values as {dtype}: {_listed(missing)}")
    if missing:
        warn(
            f"Windows: the table has missing values, which reach the model as NaN: "
            f"{_listed(missing)}. Fill or drop them first."
        )
    if unfit:
        warn(f"Windows: some values do not fit {dtype}: {_listed(unfit)}. Choose another dtype.")


def _listed(texts: list[str]) -> str:
    more = len(texts) - _NAMES_SHOWN
    return ", ".join(texts[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
