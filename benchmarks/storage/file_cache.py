"""`cache=` in front of a slow drive, with room for half of the files, and on very many files."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import stoker
from benchmarks import files, workloads
from benchmarks.harness import Bench, Figures, Meter, add_jobs
from benchmarks.storage.peers import made

# An unmodified script. It prints each epoch's seconds.
SCRIPT = """
import sys, time, torch
from benchmarks.workloads import build
loader = torch.utils.data.DataLoader(build("features"), 256, shuffle=True, num_workers=8)
for _ in range(int(sys.argv[1])):
    start = time.perf_counter()
    sum(1 for _ in loader)
    print(time.perf_counter() - start)
"""
FILE_BYTES, FILES_A_FOLDER = 1000, 10_000


def _on_slow_drive(library: str, launcher: list[str], epochs: int, meter: Meter) -> Figures:
    variables = {"LD_PRELOAD": library, "SLOW_FOLDER": str(files.ROOT / "features")}
    command = [*launcher, sys.executable, "-c", SCRIPT, str(epochs)]
    seconds = subprocess.check_output(command, env=os.environ | variables).split()
    return {"first": float(seconds[0]), "last": float(seconds[-1])}


def _slow_drive(bench: Bench) -> None:
    workloads.build("features")
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/latency.so", Path(__file__).with_name("latency.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        cached = [sys.executable, "-m", "stoker", "run", "--quiet", "--cache", "auto", "--"]
        ways = {"python": ([], 1), "stoker run --cache auto": (cached, 2)}
        runs = bench.race({n: partial(_on_slow_drive, library, *way) for n, way in ways.items()})
    bench.report("slow drive", runs, {"first": "epoch 1, s", "last": "a later epoch, s"})


class SmallFiles:
    """Files of 1 kB. Those of one folder are links to one file, which the cache cannot tell."""

    def __init__(self, count: int) -> None:
        self.count = count
        folders = range(count // FILES_A_FOLDER)
        self.folders = [str(made(f"small-files-{n}", self._write)) for n in folders]

    @staticmethod
    def _write(folder: Path) -> None:
        (folder / "0").write_bytes(os.urandom(FILE_BYTES))
        for number in range(1, FILES_A_FOLDER):
            os.link(f"{folder}/0", f"{folder}/{number}")

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        folder, number = divmod(index, FILES_A_FOLDER)
        with open(f"{self.folders[folder]}/{number}", "rb") as file:
            return len(file.read())


def _two_epochs(count: int, room: int | str, meter: Meter) -> Figures:
    loader = stoker.DataLoader(SmallFiles(count), 1024, True, num_workers=2, cache=room)
    meter.start()
    figures = {}
    for epoch in ("first", "last"):
        start, hits = time.perf_counter(), loader.stats().cache.hits
        sum(1 for _ in loader)
        figures[epoch] = 1e6 * (time.perf_counter() - start) / count
    return figures | {"hits": 100 * (loader.stats().cache.hits - hits) / count}


def _many_files(bench: Bench) -> None:
    most = bench.options.files
    SmallFiles(most)
    cases = {f"{count:,} files": (count, "auto") for count in (most // 10, most)}
    cases["room for half"] = most // 10, most // 10 * FILE_BYTES // 2
    runs = bench.race({name: partial(_two_epochs, *case) for name, case in cases.items()})
    columns = {"first": "epoch 1, µs a file", "last": "epoch 2", "hits": "hits in it, %"}
    bench.report("many files", runs, columns | {"extra_mb": "extra MB"})


JOBS = {"slow-drive": _slow_drive, "many-files": _many_files}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, JOBS)
    parser.add_argument("--files", type=int, default=1_000_000, help="default: a million")


def run(bench: Bench) -> None:
    for job in bench.options.jobs:
        JOBS[job](bench)
