"""Five unchanged scripts, each before and after `stoker run`.

    python benchmarks/scripts.py [--rounds 3] [--gigabytes 12] [NAME ...]

The time is the whole command's, imports included. Memory is the peak of its process tree.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import workloads
from harness import Figures, Runs, interleave, machine, median, table
from isolation import Meter, isolated

HERE = Path(__file__).resolve().parent

# script -> its job, the seconds after which it counts as hung, and each set of flags to try
SCRIPTS: dict[str, tuple[str | None, int, list[list[str]]]] = {
    "leak": ("documents", 90, [["--memory", "1GB"]]),
    "pair": ("tensors", 90, [[]]),
    "small_files": ("features", 90, [[], ["--threads", "8"]]),
    "ddp_video": ("clips", 90, [[]]),
    "notebook_hang": (None, 20, [[]]),
}


def _command(name: str, flags: list[str] | None) -> list[str]:
    path = HERE / "scripts" / f"{name}.py"
    in_notebook = name == "notebook_hang"
    plain = [sys.executable, *(["-c", path.read_text("utf-8")] if in_notebook else [str(path)])]
    return plain if flags is None else [sys.executable, "-m", "stoker", "run", *flags, "--", *plain]


def _measure(command: list[str], meter: Meter) -> Figures:
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    meter.start()
    start = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    if done.returncode:
        return {"failed": "".join(done.stderr.strip().splitlines()[-1:])}
    return {"seconds": time.perf_counter() - start, "said": "; ".join(done.stdout.splitlines())}


def _run(label: str, command: list[str], seconds: float, memory: float) -> Figures:
    figures = isolated(partial(_measure, command), seconds=seconds, memory=memory)
    print(f"{label}: {figures}", file=sys.stderr, flush=True)
    return figures


def _finished(runs: Runs) -> list[str]:
    return [name for name, (first,) in runs.items() if "failed" not in first]


def report(name: str, rounds: int, memory: float) -> None:
    job, seconds, flag_sets = SCRIPTS[name]
    if job:
        workloads.build(job)
    commands = {"python": _command(name, None)}
    commands |= {" ".join(["stoker run", *flags]): _command(name, flags) for flags in flag_sets}
    contenders = {
        label: partial(_run, label, command, seconds, memory) for label, command in commands.items()
    }
    rows = []
    for label, runs in interleave(contenders, rounds, _finished).items():
        middle = sorted(runs, key=lambda run: run.get("seconds", 0))[len(runs) // 2]
        said = middle.get("said") or middle.get("failed")
        rows.append([label, len(runs), median(runs, "seconds"), median(runs, "extra_mb"), said])
    print(table([f"{name}.py", "runs", "seconds", "peak MB", "the median run"], rows), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Five scripts, before and after `stoker run`.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SCRIPTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=12, help="a run is stopped past this")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCRIPTS):
        parser.error(f"no such script: {min(unknown)}")
    print(machine(), end="\n\n")
    for name in options.names or SCRIPTS:
        report(name, options.rounds, options.gigabytes * 1e9)


if __name__ == "__main__":
    main()
