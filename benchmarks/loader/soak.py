"""Kill a worker every second for 200 epochs, and check that nothing shows it (Linux).

Passes if every batch equals that of an undisturbed run, random draws included, and if memory,
descriptors, threads and processes stay flat. A second process does the killing, at moments that
the loader cannot foresee. It kills only workers that have reported their id to it.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset

import stoker
from benchmarks import files, recipes, workloads
from benchmarks.harness import (
    MB,
    Bench,
    print_table,
)

BATCH_SIZE = 8
# How far a figure may rise from the second quarter of the run to the last.
ALLOWANCE = {"memory, MB": 16, "descriptors": 2, "threads": 0, "processes": 0}


class Noisy(Dataset):
    """Samples that draw from all three global generators."""

    def __init__(self, length: int, width: int) -> None:
        self.length, self.width = length, width

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int, float, float]:
        time.sleep(0.002)
        image = torch.rand(256).repeat(self.width // 256)
        return image, index, np.random.random(), random.random()


def _pictures() -> Dataset:
    """Random crops and colours, so that the speedups and the cache are at work."""
    workloads.build("imagenet")
    return recipes.image_folder(files.ROOT / "imagenet", recipes.timm_transform(size=64), 96)


def _record_process(folder: Path, _worker: int) -> None:
    process = psutil.Process()
    (folder / f"{process.pid} {process.create_time()}").touch()


def _kill_workers(folder: Path, interval: float, kills: Any) -> None:
    trainer = os.getppid()
    while os.getppid() == trainer:
        time.sleep(interval)
        records = list(folder.iterdir())
        random.shuffle(records)
        for record in records:
            record.unlink()
            pid, created = record.name.split()
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                # The id of a worker that has ended may belong to another process by now.
                if process.create_time() == float(created) and process.status() != "zombie":
                    process.kill()
                    kills.value += 1
                    break


def _usage() -> dict[str, float]:
    """What the process tree holds between two epochs."""
    root, memory, descriptors, processes = psutil.Process(), 0, 0, 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            memory += sum(int(text.split(f)[1].split()[0]) for f in ("Pss_Anon:", "Pss_Shmem:"))
            descriptors += process.num_fds()
            processes += 1
    figures = (1024 * memory / MB, descriptors, root.num_threads(), processes)
    return dict(zip(ALLOWANCE, figures, strict=True))


def _loader(options: argparse.Namespace, folder: Path, is_plain: bool = False) -> Any:
    noisy = Noisy(96, 640 * 1024) if options.big else Noisy(256, 32 * 1024)
    return stoker.DataLoader(
        _pictures() if options.pictures else noisy,
        BATCH_SIZE,
        shuffle=True,
        num_workers=options.workers,
        persistent_workers=options.persistent,
        multiprocessing_context=options.context,
        worker_init_fn=partial(_record_process, folder),
        generator=torch.Generator().manual_seed(0),
        cache="auto" if options.pictures and not is_plain else None,
    )


def _checksums(loader: Any, epochs: int) -> Iterator[list[list[int]]]:
    for _ in range(epochs):
        yield [[zlib.crc32(field.numpy()) for field in batch] for batch in loader]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--epochs", type=int, default=200, help="default: 200")
    add("--interval", type=float, default=1.0, help="seconds between kills; default: 1")
    add("--workers", type=int, default=2, help="default: 2")
    add("--context", choices=multiprocessing.get_all_start_methods(), default="fork")
    add("--persistent", action="store_true", help="use persistent workers")
    add("--pictures", action="store_true", help="load JPEG files, with the speedups and a cache")
    add("--big", action="store_true", help="use batches that are split across workers")


def run(bench: Bench) -> int:
    options = bench.options
    if options.epochs < 8 or options.workers < 1 or options.interval <= 0:
        sys.exit("needs 8 epochs or more, a worker, and an interval above zero")
    warnings.simplefilter("ignore", stoker.StokerWarning)
    logging.getLogger("stoker").setLevel(logging.ERROR)
    fork = multiprocessing.get_context("fork")
    kills, usage, wrong = fork.RawValue("i", 0), [], 0
    with (
        tempfile.TemporaryDirectory() as calm,
        _loader(options, Path(calm), is_plain=True) as loader,
    ):
        expected = list(_checksums(loader, options.epochs))
    with tempfile.TemporaryDirectory() as name, _loader(options, Path(name)) as loader:
        killer = fork.Process(target=_kill_workers, args=(Path(name), options.interval, kills))
        killer.start()
        try:
            for ours, theirs in zip(_checksums(loader, options.epochs), expected, strict=True):
                wrong += ours != theirs
                usage.append(_usage())
        finally:
            killer.kill()
            killer.join()
        restarts = loader.stats().restarts

    quarter = options.epochs // 4
    rows = []
    for figure, allowance in ALLOWANCE.items():
        early, late = (
            statistics.median_low(epoch[figure] for epoch in part)
            for part in (usage[quarter : 2 * quarter], usage[-quarter:])
        )
        rows.append([figure, early, late, "flat" if late <= early + allowance else "GROWS"])
    print_table(["", "second quarter", "last quarter", ""], rows)
    print(f"{kills.value} workers killed, {restarts} replaced")
    print(f"{options.epochs - wrong} of {options.epochs} epochs equal the undisturbed run's")
    passed = restarts > 0 and not wrong and all(row[-1] == "flat" for row in rows)
    print("passed" if passed else "FAILED")
    return int(not passed)
