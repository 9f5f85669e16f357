"""How much `stoker doctor` slows a run: the same loops, with and without it.

The loops have no training step and start their workers anew, so the loader and the doctor's own
process compete for every core. That is the doctor's worst case. A few percent would drown in a
shared machine's noise, so the two runs take turns of a fifth of a second, each stopped meanwhile.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from functools import partial

from benchmarks.harness import (
    Bench,
    Figures,
    add_jobs,
)
from benchmarks.harness.turns import in_turns, server
from benchmarks.workloads import JOBS

CASES = [
    (loader, job, workers)
    for loader in ("stock", "stoker")
    for job, workers in (("windows", 0), ("windows", 2), ("features", 2), ("photos", 2))
]


def read(loader, batches: int, seconds: float) -> int:
    """Stop at whichever limit comes first, and return the number of batches."""
    end = time.monotonic() + seconds
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return next(n for n, _ in enumerate(epochs, 1) if n == batches or time.monotonic() > end)


def serve() -> None:
    """Run each loop that standard input asks for."""
    import torch

    import stoker

    classes = {"stock": torch.utils.data.DataLoader, "stoker": stoker.DataLoader}
    datasets = {job: JOBS[job][0]() for job in sorted({job for _, job, _ in CASES})}
    loaders = {
        (name, job, workers): classes[name](datasets[job], JOBS[job][1], True, num_workers=workers)
        for name, job, workers in CASES
    }
    for line in sys.stdin:
        case, batches, seconds = json.loads(line)
        print(read(loaders[tuple(case)], batches, seconds), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, ["windows", "features", "photos"])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each loop, roughly")


def _compare(servers: list[subprocess.Popen], case: tuple[str, str, int], count: int) -> Figures:
    (_, plain), (_, slowed) = in_turns(servers, case, count, 600)
    return {"rate": count * JOBS[case[1]][1] / plain, "slowed": slowed / plain}


def run(bench: Bench) -> None:
    for job in ("features", "photos"):
        JOBS[job][0]()  # Writes the job's files.
    with server(__file__) as alone, server("-m", "stoker", "doctor", __file__) as watched:
        both, measures = [alone, watched], {}
        in_turns(both, CASES[0], 1, 0)
        for case in [case for case in CASES if case[1] in bench.options.jobs]:
            (count, seconds), _ = in_turns(both, case, 0, 1.5)
            count = 2 * round(count / seconds * bench.options.seconds / 2 + 0.5)
            measures[", ".join(map(str, case))] = partial(_compare, both, case, count)
        runs = bench.interleave(measures)
    columns = {"rate": "samples/s", "slowed": "time with the doctor"}
    bench.report("loader, job, workers", runs, columns)


if __name__ == "__main__":
    serve()
