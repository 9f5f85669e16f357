"""What `stoker doctor` advises for each job, against what that command gains.

The doctor watches each job on torch's loader with 2 workers. The measured gains come from the JSON
files of `python -m benchmarks loader --only stock-2 stoker-2 cached-2 --json FILE`. Advice is right
if each command gains 1.2x, as expected within a factor of 1.5, and no gain of 2x goes unadvised.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.harness import Bench, Figures, add_jobs, touch
from benchmarks.harness.rounds import median, ratio
from benchmarks.loader.contenders import STOKER_OPTIONS

COLUMNS = {
    "expected": "stoker run: expected",
    "measured": "measured",
    "expected_cached": "with --cache: expected",
    "measured_cached": "measured",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, workloads.JOBS)
    parser.add_argument("--measured", nargs="+", type=Path, required=True, metavar="FILE")


def _prescription(job: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        doctor = [sys.executable, "-m", "stoker", "doctor", "--seconds", "5", "--json", report]
        subprocess.run([*doctor, "-m", __name__, job], check=True, stdout=subprocess.DEVNULL)
        return json.loads(report.read_text())["prescription"] or {}


def _faults(expected: float | None, measured: float | None) -> list[str]:
    if not (expected and measured):
        return []
    faults = ["gains too little"] * (measured < 1.2)
    return faults + ["expectation is off"] * (not 1 / 1.5 <= expected / measured <= 1.5)


def _row(job: str, runs: dict[str, list[Figures]]) -> Figures:
    stock, *rates = (median(runs.get(f"{k}-2", ()), "rate") for k in ("stock", "stoker", "cached"))
    plain, cached = (ratio(rate, stock) for rate in rates)
    advice = _prescription(job)
    flags, gain = advice.get("flags", {}), advice.get("gain")
    expected, with_cache = gain, None
    if "--cache" in flags:
        expected, with_cache = (advice["without_cache"] or {}).get("gain"), gain
    if job in STOKER_OPTIONS or flags.keys() - {"--cache"}:  # Those runs had other settings.
        faults = ["measured with other flags"]
    else:
        faults = _faults(expected, plain) + _faults(with_cache, cached)
        advised = max(1, *(m or 1 for e, m in ((expected, plain), (with_cache, cached)) if e), 1)
        faults += ["a gain is missed"] * (max(plain or 1, cached or 1) >= 2 * advised)
    words = ["stoker run", *(word for pair in flags.items() for word in pair if word)]
    row = dict(zip(COLUMNS, (expected, plain, with_cache, cached), strict=True))
    command = " ".join(words) if advice.get("command") else "no command"
    return row | {"note": "; ".join([command, *dict.fromkeys(faults)])}


def run(bench: Bench) -> None:
    measured: dict[str, dict[str, list[Figures]]] = {}
    for path in bench.options.measured:
        for job, runs in json.loads(path.read_text())["results"].items():
            measured.setdefault(job, {}).update(runs)
    rows = {}
    for job in bench.options.jobs:
        rows[job] = [_row(job, measured.get(job, {}))]
        print(f"  {job}: {rows[job][0]}", file=sys.stderr)
    bench.report("job", rows, COLUMNS)


def _loop(job: str) -> None:
    """The job as the loader's benchmark runs it, until the doctor ends it."""
    from torch.utils.data import DataLoader, IterableDataset

    dataset, collate_fn = workloads.build(job), workloads.COLLATE.get(job)
    shuffles = not isinstance(dataset, IterableDataset)
    size = workloads.JOBS[job][1]
    loader = DataLoader(dataset, size, shuffles, num_workers=2, collate_fn=collate_fn)
    while True:
        for batch in loader:
            touch(batch)


if __name__ == "__main__":
    _loop(sys.argv[1])
