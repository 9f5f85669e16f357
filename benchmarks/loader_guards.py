"""What the guards cost: the loader with them, against the loader with them taken out."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from typing import Any

import workloads
from harness import Figures, interleave, machine, median, table, verdict
from isolation import Meter, isolated
from loader_contenders import Setup, measure_loader

from stoker._engine.vitals import VitalsWatch
from stoker._engine.watch import SampleWatch
from stoker._probes.leaks import KeptBatches

HOOKS = [
    (SampleWatch, "first_sample"),
    (SampleWatch, "after_batch"),
    (VitalsWatch, "after_task"),
    (KeptBatches, "add"),
]


def _nothing(*arguments: Any) -> None:
    return None


def _measure(job: str, guarded: bool, meter: Meter) -> Figures:
    for owner, name in () if guarded else HOOKS:
        setattr(owner, name, _nothing)
    return measure_loader("stoker-2", Setup(job), meter)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["features", "text"], metavar="JOB")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    options = parser.parse_args()
    rows = []
    for job in options.jobs:
        workloads.build(job)
        contenders = {
            str(on): partial(isolated, partial(_measure, job, on)) for on in (True, False)
        }
        runs = interleave(contenders, options.rounds)
        rows.append([job, median(runs["True"], "rate"), median(runs["False"], "rate")])
    print(machine(), table(["samples/s", "with guards", "without"], rows), sep="\n\n", end="\n\n")
    outcomes = [verdict(f"{job}: with / without", on / off, 0.98) for job, on, off in rows]
    return int(any(one["outcome"] != "met" for one in outcomes))


if __name__ == "__main__":
    sys.exit(main())
