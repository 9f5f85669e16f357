"""The machine that a benchmark runs on: its cores, its memory pages and its page cache."""

from __future__ import annotations

import mmap
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch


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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def machine() -> str:
    """One line on where the figures come from."""
    return (
        f"{usable_cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}"
    )
