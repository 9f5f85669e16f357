"""num_workers="auto" against fixed counts, on jobs so light that the count is in doubt.

It learns from two epochs, and its third is timed. A tenth would drown in a shared machine's noise,
so the contenders' epochs take turns of a fifth of a second.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
import time
from typing import Any

from benchmarks import workloads
from benchmarks.harness import Bench, Runs, add_jobs, touch
from benchmarks.harness.turns import in_turns, server
from benchmarks.loader.contenders import factory

CONTENDERS = "stoker-auto", "stoker-0", "stoker-2", "stock-0"


def _epoch(loader: Any, step_seconds: float) -> None:
    for batch in loader:
        touch(batch)
        if step_seconds:
            time.sleep(step_seconds)


def serve(name: str) -> None:
    kind, workers = name.split("-")
    build = functools.lru_cache(maxsize=1)(workloads.build)
    for line in sys.stdin:
        job, step_seconds, is_timed = json.loads(line)
        if not is_timed:
            options = {"num_workers": workers if workers == "auto" else int(workers)}
            options["collate_fn"] = workloads.COLLATE.get(job)
            loader = factory(kind)(build(job), workloads.JOBS[job][1], True, **options)
        for _ in range(1 if is_timed else 2 * (workers == "auto")):
            _epoch(loader, step_seconds)
        print(len(loader.dataset), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, workloads.JOBS, ["windows", "text", "detection"])
    text = "slept after each batch, as for a GPU's step; default: 0 0.001"
    parser.add_argument("--steps", nargs="+", type=float, default=[0, 0.001], help=text)


def run(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(server("-m", __name__, name)) for name in CONTENDERS]
        for job in bench.options.jobs:
            for step in bench.options.steps:
                runs: Runs = {name: [] for name in CONTENDERS}
                for _ in range(bench.options.rounds):
                    for one in servers:  # Alone, since a stop would mislead "auto".
                        in_turns([one], job, step, False)
                    timed = in_turns(servers, job, step, True)
                    for name, (samples, seconds) in zip(CONTENDERS, timed, strict=True):
                        runs[name].append({"rate": samples / seconds})
                bench.report(f"{job}, step of {step} s", runs, {"rate": "samples/s"}, "sto")


if __name__ == "__main__":
    serve(sys.argv[1])
