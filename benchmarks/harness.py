"""What every benchmark shares: interleaved rounds, medians, a consumer and a table.

    runs = interleave({"stock": measure_stock, "stoker": measure_stoker}, rounds=3)
    print(table(["loader", "s"], [[name, median(r, "seconds")] for name, r in runs.items()]))

A measurement is a function that returns a dict of figures. `isolation.isolated` runs one in
a fresh process.
"""

from __future__ import annotations

import mmap
import os
import platform
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

MB = 10**6
Figures = dict[str, Any]
Runs = dict[str, list[Figures]]


def interleave(
    contenders: Mapping[str, Callable[[], Figures]],
    rounds: int = 3,
    finalists: Callable[[Runs], Collection[str]] | None = None,
) -> Runs:
    """Measure each contender once a round, so that a noisy minute hurts them all alike.

    `finalists` sees the first round and names those that are worth the later ones.
    """
    runs: Runs = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        for name in names:
            runs[name].append(contenders[name]())
        if number == 0 and finalists:
            kept = finalists(runs)
            names = [name for name in names if name in kept]
        names = names[1:] + names[:1]  # No contender always runs first.
    return runs


def median(runs: Iterable[Figures], key: str) -> float | None:
    """The median of one figure, over the runs that have it."""
    values = [run[key] for run in runs if run.get(key) is not None]
    return statistics.median(values) if values else None


def touch(batch: Any) -> None:
    """Read a byte of every page of a batch, as a copy to a device would."""
    if isinstance(batch, torch.Tensor):
        if batch.nbytes <= mmap.PAGESIZE:
            batch.numpy().tobytes()
        else:
            batch.numpy().ravel("K").view(np.uint8)[:: mmap.PAGESIZE].tobytes()
    elif isinstance(batch, dict):
        for value in batch.values():
            touch(value)
    elif isinstance(batch, list | tuple):
        for value in batch:
            if not isinstance(value, str):
                touch(value)


def evict(folder: Path) -> None:
    """Drop the files under `folder` from the page cache. Needs no privilege."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table, with floats at three significant digits or more."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(cell.ljust(w) for cell, w in zip(line, widths, strict=True)) + " |"
        for line in lines
    )


def verdict(claim: str, value: float | None, bound: float, *, at_most: bool = False) -> Figures:
    """Print whether a measured ratio keeps its bound, and return the same as figures."""
    if value is None:
        outcome = "not measured"
    else:
        outcome = "met" if (value <= bound if at_most else value >= bound) else "MISSED"
    side = "at most" if at_most else "at least"
    print(f"{outcome:<13}{claim}: {_cell(value)} ({side} {bound:.3g})")
    return {"claim": claim, "value": value, "bound": bound, "outcome": outcome}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def machine() -> str:
    """One line on where the figures come from."""
    return (
        f"{usable_cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}"
    )
