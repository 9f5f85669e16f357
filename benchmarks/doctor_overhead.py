"""How much `stoker doctor` slows a run: the same loops, with and without it, in turn.

The loops have no training step and start their workers anew, so the loader and the doctor's own
process compete for every core. That is the doctor's worst case.
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from harness import interleave, machine, median, table, verdict
from workloads import JOBS

CASES = [
    (loader, job, workers)
    for loader in ("stock", "stoker")
    for job, workers in (("windows", 0), ("windows", 2), ("features", 2), ("photos", 2))
]


def samples_per_second(loader, seconds: float) -> float:
    start, batches = time.perf_counter(), 0
    while True:
        for _ in loader:
            batches += 1
            elapsed = time.perf_counter() - start
            if elapsed > seconds and batches % max(1, loader.num_workers) == 0:
                return batches * loader.batch_size / elapsed


def serve() -> None:
    """Run each loop that standard input asks for."""
    import torch

    import stoker

    classes = {"stock": torch.utils.data.DataLoader, "stoker": stoker.DataLoader}
    datasets = {job: JOBS[job][0]() for job in {job for _, job, _ in CASES}}
    loaders = {
        (name, job, workers): classes[name](datasets[job], JOBS[job][1], True, num_workers=workers)
        for name, job, workers in CASES
    }
    for line in sys.stdin:
        *case, seconds = json.loads(line)
        print(samples_per_second(loaders[tuple(case)], seconds), flush=True)


@contextlib.contextmanager
def server(*prefix: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, *prefix, __file__, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGCONT)
            process.communicate()


def measure(process: subprocess.Popen, case: tuple, seconds: float) -> dict[str, float]:
    """Between its turns a contender is stopped, so that the doctor costs the other nothing."""
    os.killpg(process.pid, signal.SIGCONT)
    print(json.dumps([*case, seconds]), file=process.stdin, flush=True)
    speed = float(process.stdout.readline())
    os.killpg(process.pid, signal.SIGSTOP)
    return {"speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each loop")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    for job in ("features", "photos"):
        JOBS[job][0]()  # Writes the job's files.
    rows = []
    with server() as alone, server("-m", "stoker", "doctor") as watched:
        for case in CASES:
            contenders = {}
            for name, process in (("alone", alone), ("watched", watched)):
                measure(process, case, 0.0)
                contenders[name] = functools.partial(measure, process, case, options.seconds)
            runs = interleave(contenders, options.rounds)
            pairs = zip(runs["alone"], runs["watched"], strict=True)
            ratios = [one["speed"] / other["speed"] for one, other in pairs]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append([*case, median(runs["alone"], "speed"), statistics.median(ratios), spread])
    print(machine())
    print(table(["loader", "job", "workers", "samples/s", "time with the doctor", "range"], rows))
    verdict("time with the doctor, worst loop", max(row[4] for row in rows), 1.05, at_most=True)


if __name__ == "__main__":
    main()
