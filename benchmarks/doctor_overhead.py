"""How much `stoker doctor` slows a run: the same loops, with and without it, in turn.

The loops have no training step, so the loader and the doctor's own process compete for every
core. That is the doctor's worst case.
"""

import argparse
import json
import subprocess
import sys
import time

from harness import interleave, machine, median, table, verdict
from workloads import JOBS

# job, workers
CASES = [("windows", 0), ("windows", 2), ("features", 2), ("photos", 2)]


def samples_per_second(job: str, workers: int, seconds: float) -> float:
    from torch.utils.data import DataLoader

    factory, batch_size = JOBS[job]
    loader = DataLoader(factory(), batch_size, shuffle=True, num_workers=workers)
    start, batches = time.perf_counter(), 0
    while True:
        for _ in loader:
            batches += 1
            elapsed = time.perf_counter() - start
            if elapsed > seconds and batches % max(1, workers) == 0:
                return batches * batch_size / elapsed


def measure(prefix: list[str], seconds: float) -> dict[str, float]:
    command = [sys.executable, *prefix, __file__, "--loops", "--seconds", str(seconds)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.5, help="for each loop")
    parser.add_argument("--loops", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.loops:
        speeds = {
            f"{job}, {n} workers": samples_per_second(job, n, options.seconds) for job, n in CASES
        }
        print(json.dumps(speeds))
        return
    for job, _ in CASES:
        JOBS[job][0]()  # Writes the job's files.
    contenders = {
        "alone": lambda: measure([], options.seconds),
        "doctor": lambda: measure(["-m", "stoker", "doctor"], options.seconds),
    }
    runs = interleave(contenders, options.rounds)
    rows = []
    for case in runs["alone"][0]:
        alone, watched = (median(runs[name], case) or 0.0 for name in contenders)
        speeds = [run[case] for run in runs["alone"]]
        rows.append(
            [case, alone, watched, alone / watched, f"{(max(speeds) - min(speeds)) / alone:.0%}"]
        )
    print(machine())
    print(table(["loop", "samples/s alone", "with the doctor", "time ratio", "spread alone"], rows))
    verdict("time with the doctor, worst loop", max(row[3] for row in rows), 1.05, at_most=True)


if __name__ == "__main__":
    main()
