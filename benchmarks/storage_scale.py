"""Memory at full size: 440,000 packed or cached samples, and five million records (Linux)."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import workloads
from harness import MB, Figures, interleave, median, table, touch, verdict
from isolation import isolated
from torch.utils.data import DataLoader, Dataset

import stoker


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


def prepare() -> None:
    stoker.pack(FullSize(), workloads.ROOT / "full-size-pack")
    for _ in stoker.DataLoader(_open_cache(), 256, num_workers=2):
        pass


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


def full_size(rounds: int) -> list[Figures]:
    opens = {"Packed": _open_pack, "cached": _open_cache}
    runs = interleave(
        {name: partial(isolated, partial(_measure, one)) for name, one in opens.items()}, rounds
    )
    keys = ("open", "rate", "growth")
    header = ["dataset", "import, open, one read: s", "samples/s", "MB gained from 10% to 100%"]
    print(table(header, [[name, *(median(r, key) for key in keys)] for name, r in runs.items()]))
    return [
        verdict(f"{name}: {claim}", median(runs[name], key), bound, at_most=True)
        for name in runs
        for claim, key, bound in [("seconds to open", "open", 1), ("MB gained", "growth", 10)]
    ]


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


def records(rounds: int) -> list[Figures]:
    """Memory does not vary from run to run as speed does, so this takes one round."""
    figures = {}
    for name, kind in {"Records": stoker.Records, "list": list}.items():
        rows = kind({"file_name": f"pages/{n:08}.jpg", "label": n} for n in range(5_000_000))
        for method in ("fork", "spawn"):
            loader = DataLoader(Scan(rows), None, num_workers=1, multiprocessing_context=method)
            [figures[name, method]] = loader
    header = ["rows in", "start method", "worker's USS: MB", "gained by reading: MB"]
    print(table(header, [[*key, *values] for key, values in figures.items()]))
    return [
        verdict(f"Records, {method}: MB gained", figures["Records", method][1], 10, at_most=True)
        for method in ("fork", "spawn")
    ]
