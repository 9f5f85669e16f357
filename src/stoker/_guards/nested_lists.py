"""Arrays that a Hugging Face dataset stores as nested lists, which are slow to read."""

import contextlib
from typing import Any

from stoker._inspect.objects import is_a
from stoker._inspect.wrappers import step_inside

_MANY_VALUES = 4096  # In one row.
_MOST_DIMENSIONS = 5  # That the library has a type for.


def nested_lists_text(dataset: Any) -> str | None:
    """Name the first such column, and the type that it should have."""
    with contextlib.suppress(Exception):  # The library may be of any version.
        return _look(dataset)
    return None


def _look(dataset: Any) -> str | None:
    while step := step_inside(dataset):
        dataset = step[1]
    if not is_a(dataset, "datasets", "Dataset") or not dataset.data.num_rows:
        return None
    for name in dataset.format["columns"]:
        column = dataset.data.column(name)
        if "Array" in type(dataset.features[name]).__name__:
            continue
        values, depth = column.slice(0, 1).combine_chunks(), 0
        while hasattr(values.type, "value_type") and hasattr(values, "flatten"):
            values, depth = values.flatten(), depth + 1
        is_array = 2 <= depth <= _MOST_DIMENSIONS and len(values) >= _MANY_VALUES
        if is_array and isinstance(values[0].as_py(), int | float):
            return (
                f"The dataset stores the column {name!r} as nested lists, which are put together "
                f"list by list for each sample. If only the first dimension varies, store it as "
                f"datasets.Array{depth}D(shape, dtype), which the torch format reads at once: "
                f"dataset.cast_column({name!r}, ...) does that."
            )
    return None
