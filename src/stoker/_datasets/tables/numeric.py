"""A DataFrame, array or tensor as one checked tensor of numbers, with its group labels."""

import operator
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._datasets.tables.frames import as_array, as_frame, as_list
from stoker._inspect.objects import is_a
from stoker._util.errors import StokerError, warn

_NAMES_SHOWN = 8
_NO_HEADER = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # What readers of CSV call such a column.


class NumericTable(NamedTuple):
    """A table's numbers as one tensor, with its column names and group labels."""

    values: torch.Tensor  # rows first
    names: list[Any]  # of the columns that `values` holds
    labels: Any  # one a row, or None
    width: int | None  # an array's columns, which count from the end too; None if they are named


def read_table(source: Any, groups: Any, dtype: torch.dtype) -> NumericTable:
    frame = as_frame(source)
    if frame is None:
        return _read_array(as_array(source), groups, dtype)
    names, columns, labels = frame.names, frame.columns, groups
    if isinstance(groups, str) and groups in frame.saved_index:
        labels = frame.saved_index[groups]
    elif _names_a_column(groups, names):
        at = column_at(groups, names, None, "groups")
        labels = columns.pop(at)
        del names[at]
    values = _from_columns(names, list(map(as_array, columns)), dtype)
    if names and isinstance(names[0], str) and _NO_HEADER.fullmatch(names[0]):
        warn(
            f"Windows: the first column, {names[0]!r}, has no header, as when to_csv has saved "
            "the index. It reaches the model as a feature: drop it, or give it a name."
        )
    return NumericTable(values, names, labels, None)


def target_columns(target: Any, table: NumericTable) -> int | list[int]:
    """Where the column, the list of columns or the mask over them lies among `table.names`."""
    names, width = table.names, table.width
    listed = isinstance(target, list | range) or (isinstance(target, tuple) and target not in names)
    if not (listed or np.ndim(target) or is_a(target, "polars", "Series")):
        return column_at(target, names, width, "target")
    wanted = as_list(target)
    if not wanted:
        raise ValueError("target must name at least one column")
    if all(map(_is_bool, wanted)) and not any(map(_is_bool, names)):
        if len(wanted) == width and any(wanted):  # It covers the column of `groups` too.
            return [column_at(at, names, width, "target") for at in range(width) if wanted[at]]
        if len(wanted) == len(names) and any(wanted):
            return [at for at, chosen in enumerate(wanted) if chosen]
    elif all(name in names or _counts_from_the_end(name, width) for name in wanted):
        columns = [column_at(name, names, width, "target") for name in wanted]
        if len(set(columns)) == len(columns) or isinstance(wanted[0], str):  # Labels would repeat.
            return columns
    elif len(wanted) != len(table.values) or all(isinstance(name, str) for name in wanted):
        return [column_at(name, names, width, "target") for name in wanted]  # It names the fault.
    raise StokerError(
        f"target has {len(wanted):,} values that are neither distinct columns nor a mask over the "
        f"{len(names)} columns. To predict labels, add them to the table as a column and name it."
    )


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _counts_from_the_end(name: Any, width: int | None) -> bool:
    return width is not None and isinstance(name, int | np.integer) and int(name) < 0


def column_at(name: Any, names: list[Any], width: int | None, argument: str) -> int:
    wanted = name
    if width is not None and _counts_from_the_end(name, width):
        wanted = operator.index(name) + width
    count = 0 if _is_bool(name) and not any(map(_is_bool, names)) else names.count(wanted)
    if count != 1:
        problem = "names several columns" if count else "is not one of the columns"
        raise StokerError(f"{argument}={name!r} {problem}: {_listed(list(map(repr, names)))}")
    return names.index(wanted)


def _names_a_column(groups: Any, names: list[Any]) -> bool:
    if isinstance(groups, tuple):
        return groups in names
    return groups is not None and isinstance(groups, Hashable) and np.ndim(groups) == 0  # type: ignore[arg-type]


def _read_array(source: Any, groups: Any, dtype: torch.dtype) -> NumericTable:
    if hasattr(source, "isna"):  # a pandas Series
        names: list[Any] = [0 if source.name is None else source.name]
        return NumericTable(_from_columns(names, [source], dtype)[:, 0], names, groups, None)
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
        return NumericTable(_from_columns(names, list(array.T), dtype), names, labels, width)
    numbers = array if isinstance(array, torch.Tensor) else _numbers(array)
    if numbers is None or not names:
        raise StokerError(f"Windows needs numbers, not {array.dtype} of shape {tuple(array.shape)}")
    values = _convert(numbers, dtype)
    columns = [(one if array.ndim > 1 else one[:, None]).unbind(1) for one in (numbers, values)]
    _report(list(map(_flaws, names, *columns)), dtype)
    return NumericTable(values, names, labels, width)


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
        unfit = converted.isinf() & ~numbers.isinf() | _rounded(numbers, converted)
    else:
        unfit = (converted.double() != numbers.double()) & ~numbers.isnan()
    return _where(name, numbers.isnan()), _where(name, unfit)


def _rounded(numbers: torch.Tensor, converted: torch.Tensor) -> torch.Tensor:
    """Whole numbers that have changed, and fractions that moved by 1% of the column's range."""
    if converted.is_complex() or converted.dtype == numbers.dtype or not numbers.numel():
        return torch.zeros_like(numbers, dtype=torch.bool)
    if not numbers.is_floating_point():
        return converted.to(numbers.dtype) != numbers
    exact = numbers.double()
    finite = exact[exact.isfinite()]
    if not len(finite):
        return torch.zeros_like(numbers, dtype=torch.bool)
    # One missing value makes floats of a column of integers.
    whole = finite.abs().max() < 2**63 and (finite == finite.round()).all()
    span = finite.max() - finite.min()
    # Less than a millionth of a millionth is noise on a constant.
    allowed = 0 if whole else span / 100 if span > finite.abs().max() * 1e-12 else torch.inf
    return (converted.double() - exact).abs() > allowed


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
        warn(
            f"Windows: some values do not fit {dtype}: {_listed(unfit)}. "
            "Choose a wider dtype, or scale and centre them first."
        )


def _listed(texts: list[str]) -> str:
    more = len(texts) - _NAMES_SHOWN
    return ", ".join(texts[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
