"""The grouping of a table's rows into series, and a check of their time order."""

import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from stoker._datasets.tables.frames import as_array, as_frame, as_list
from stoker._inspect.objects import is_a
from stoker._util.errors import StokerError, warn
from stoker._util.plain_values import hashable

_ISO_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d")


def aligned(labels: Any, table: Any) -> Any:
    """Labels from pandas are matched with a table from pandas by their index, as in `groupby`."""
    both = all(is_a(one, "pandas", "Series", "DataFrame") for one in (labels, table))
    if not both or labels.index.equals(table.index):
        return labels
    alike = labels.index.nlevels == table.index.nlevels
    found = table.index.isin(labels.index) if alike else np.zeros(1, bool)
    if not found.any():  # The indices have nothing to do with each other.
        return labels
    if not (found.all() and labels.index.is_unique):
        problem = "repeats some values" if found.all() else "lacks some of the table's rows"
        raise StokerError(
            f"groups has another index than the table, and it {problem}. Pass a column's name, "
            "or groups.to_numpy() to match them by position."
        )
    return labels.loc[table.index]


def group_numbers(labels: Any, rows: int, span: int) -> np.ndarray:
    """Each row's group, numbered by first appearance. Missing labels make one group.

    `span` is the number of rows that a sample takes.
    """
    exact_bits = 24 if "float32" in str(getattr(labels, "dtype", "")).lower() else 53
    labels = as_list(labels)
    if len(labels) != rows:
        raise StokerError(f"groups has {len(labels):,} labels for {rows:,} rows")
    seen: dict[Any, int] = {}
    try:
        numbers = [seen.setdefault(label, len(seen)) for label in labels]
    except TypeError:
        numbers = [seen.setdefault(hashable(label), len(seen)) for label in labels]
    found = np.array(numbers, dtype=np.int64)
    missing = np.isin(found, [number for label, number in seen.items() if _is_missing(label)])
    if missing.any():
        first = int(missing.argmax())
        found[missing] = found[first]
        warn(
            f"Windows: groups has {missing.sum():,} missing values, the first in row {first}. "
            "Those rows form one group of their own."
        )
    if large := [one for one in seen if type(one) is float and 2**exact_bits <= abs(one) < np.inf]:
        warn(
            f"Windows: groups holds floats such as {large[0]:.0f}, too large to tell neighbouring "
            "ids apart, so series may have merged. Read that column as integers or as text."
        )
    _check_spelling(list(seen), np.bincount(found, minlength=len(seen)).tolist(), span)
    return found


def _check_spelling(labels: list[Any], sizes: list[int], span: int) -> None:
    """Raise if a group gives no window, and its label looks like a slip for another's."""
    if not any(0 < size < span for size in sizes):
        return
    first: dict[Any, int] = {}
    for number, label in enumerate(labels):
        twin = first.setdefault(_loosely(label), number)
        short, other = sorted((number, twin), key=sizes.__getitem__)
        if twin != number and 0 < sizes[short] < span:
            raise StokerError(
                f"the group labels {labels[short]!r} and {labels[other]!r} differ only in spaces "
                f"or letter case, and the first has {sizes[short]} of the {span} rows that a "
                "sample needs. Spell them alike if they are one series, or else number the groups."
            )


def _loosely(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_loosely, label))
    if isinstance(label, bytes):
        return b"".join(label.lower().split())
    return "".join(label.casefold().split()) if isinstance(label, str) else label


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True


def check_time_order(table: Any, numbers: np.ndarray | None) -> None:
    """Warn if the table's index holds times, and they go back within a series."""
    levels: Iterable[Any] = ()
    if is_a(table, "pandas", "Series", "DataFrame"):
        levels = map(table.index.get_level_values, range(table.index.nlevels))
    elif (frame := as_frame(table)) is not None:
        levels = map(as_array, frame.saved_index.values())
    times = next((one for one in map(_as_times, levels) if one is not None), None)
    if times is None:
        return
    rows = np.arange(len(times)) if numbers is None else numbers.argsort(kind="stable")
    back = times[rows[1:]] < times[rows[:-1]]
    if numbers is not None:
        back &= numbers[rows[1:]] == numbers[rows[:-1]]
    if back.any():
        warn(
            f"Windows: the table's index goes back in time in {back.sum():,} of {len(rows):,} "
            f"rows, first in row {rows[1:][back].min()}, so windows and targets run backwards "
            "there. Call sort_index() first, and pass groups= if it holds several series."
        )


def _as_times(level: Any) -> np.ndarray | None:
    """An array that sorts as these times do, or None if they are no times."""
    if is_a(level, "pandas", "PeriodIndex"):
        level = level.to_timestamp()
    if level.dtype.kind in "mM":
        return np.asarray(level.tz_convert(None) if getattr(level, "tz", None) else level)
    if level.dtype.kind != "O":
        return None
    values = np.asarray(level, object)
    if all(type(value) is datetime.date for value in values):
        return values
    is_text = all(isinstance(value, str) and _ISO_DATE.match(value) for value in values)
    # Only the day: the hour may lack its zero, or carry an offset that changes.
    return values.astype("U10") if is_text else None
