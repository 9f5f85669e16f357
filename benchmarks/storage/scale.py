"""Memory at full size: 440,000 packed or cached samples, and five million records (Linux)."""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    MB,
    Bench,
    Figures,
    Meter,
    add_jobs,
    isolated,
    touch,
)


class FullSize(Dataset):
    """The fields and sizes of `features`, made up on the spot."""

    def __len__(self) -> int:
        return 440_000

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        audio, image = torch.full((768,), float(index)), torch.full((2048,), float(-index))
        return f"q{index}", f"Où est l'objet n° {index} ?", audio, image, index % 3000


def _open_pack() -> Any:
    return stoker.Packed(workloads.ROOT / "full-size-pack")


def _open_cache() -> Any:
    return stoker.cached(FullSize(), workloads.ROOT / "full-size-cache")


def _write_files(meter: Meter) -> Figures:
    stoker.pack(FullSize(), workloads.ROOT / "full-size-pack")
    for _ in stoker.DataLoader(_open_cache(), 256, num_workers=2):
        pass
    return {}


def _anonymous_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def _measure(open_dataset: Any, meter: Any) -> Figures:
    start = time.perf_counter()
    dataset = open_dataset()
    dataset[len(dataset) // 2]
    opened = time.perf_counter()
    loader, memory = stoker.DataLoader(dataset, 256, shuffle=True), []
    for number, batch in enumerate(loader):
        touch(batch)
        if number in (len(loader) // 10, len(loader) - 2):
            memory.append(_anonymous_bytes())
    rate = len(dataset) / (time.perf_counter() - opened)
    return {"open": opened - start, "rate": rate, "growth": (memory[1] - memory[0]) / MB}


class Scan(Dataset):
    """Reads every row, and says how much private memory the worker has, and has gained."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> tuple[float, float]:
        before = psutil.Process().memory_full_info().uss
        for index in range(len(self.rows)):
            self.rows[index]["file_name"]
        after = psutil.Process().memory_full_info().uss
        return after / MB, (after - before) / MB


def _scan(kind: Any, method: str, meter: Meter) -> Figures:
    rows = kind({"file_name": f"pages/{n:08}.jpg", "label": n} for n in range(5_000_000))
    [(uss, gained)] = DataLoader(Scan(rows), None, num_workers=1, multiprocessing_context=method)
    return {"uss": uss, "gained": gained}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, ["full-size", "records"])
    parser.set_defaults(cap_seconds=300)


def run(bench: Bench) -> None:
    if "full-size" in bench.options.jobs:
        if failure := isolated(_write_files, seconds=1800).get("failed"):
            sys.exit(f"cannot write the pack and the cache: {failure}")
        opens = {"Packed": _open_pack, "cached": _open_cache}
        runs = bench.race({name: partial(_measure, one) for name, one in opens.items()})
        columns = {"open": "import, open, one read: s", "rate": "samples/s"}
        bench.report("full-size", runs, columns | {"growth": "MB gained from 10% to 100%"})
    if "records" in bench.options.jobs:
        cases = itertools.product((stoker.Records, list), ("fork", "spawn"))
        runs = bench.race({f"{k.__name__}, {m}": partial(_scan, k, m) for k, m in cases})
        bench.report(
            "records", runs, {"uss": "worker's USS: MB", "gained": "gained by reading: MB"}
        )
