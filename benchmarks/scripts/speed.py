"""Unchanged scripts, each before and after `stoker run`.

The time is the whole command's, imports included. Memory is the peak of its process tree.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
    add_jobs,
)

HERE = Path(__file__).resolve().parent

# script -> its job, the seconds after which it counts as hung, and each set of flags to try
SCRIPTS: dict[str, tuple[str | None, int, list[list[str]]]] = {
    "leak": ("documents", 90, [["--memory", "1GB"]]),
    "pair": ("tensors", 90, [[]]),
    "small_files": ("features", 90, [["--cache", "auto"]]),
    "ddp_video": ("clips", 90, [[]]),
    "notebook_hang": (None, 20, [[]]),
    "train_classifier": ("imagenet", 90, [["--seeding", "worker", "--cache", "auto"]]),
}


def _command(name: str, flags: list[str] | None) -> list[str]:
    path = HERE / f"{name}.py"
    in_notebook = name == "notebook_hang"
    plain = [sys.executable, *(["-c", path.read_text("utf-8")] if in_notebook else [str(path)])]
    return plain if flags is None else [sys.executable, "-m", "stoker", "run", *flags, "--", *plain]


def _measure(command: list[str], meter: Meter) -> Figures:
    meter.start()
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"failed": "".join(done.stderr.strip().splitlines()[-1:])}
    return {"seconds": time.perf_counter() - start, "note": "; ".join(done.stdout.splitlines())}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, SCRIPTS)
    parser.set_defaults(cap_gb=12)


def run(bench: Bench) -> None:
    for name in bench.options.jobs:
        job, seconds, flag_sets = SCRIPTS[name]
        if job:
            workloads.build(job)
        ways = {"python": None} | {" ".join(["stoker run", *flags]): flags for flags in flag_sets}
        measures = {way: partial(_measure, _command(name, flags)) for way, flags in ways.items()}
        columns = {"seconds": "seconds", "extra_mb": "peak MB"}
        bench.report(f"{name}.py", bench.race(measures, seconds), columns)
