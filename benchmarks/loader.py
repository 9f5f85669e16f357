"""Race stoker's DataLoader against its peers, and print each target as met or missed (Linux).

Every measurement is a fresh process that runs two epochs and touches every page of each batch.
Samples/s covers the whole second epoch with its start-up. Figures are medians of interleaved
rounds. Every contender's first epoch ends after ten seconds at most. To save time, a peer that no
target names is cut short, and not run again, once it is clearly not the fastest. `--full` takes
neither short cut. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import loader_many_workers
import loader_trainer_cpu
import workloads
from harness import Figures, Runs, interleave, machine, median, table
from isolation import isolated
from loader_contenders import KINDS, Setup, factory, measure_limit, measure_loader
from loader_targets import (
    BEST_STOCK,
    OURS,
    PLAIN,
    REWRITTEN,
    STOCKS,
    TARGETS,
    TENFOLD,
    is_peer,
    judge,
    peers_by_rate,
)

# Stock with the same arguments comes first: it sets the pace at which slow peers are cut.
CONTENDERS = ["stock-2", OURS, "stock-0", "stock-4", "torchdata-2", "spdl-2", "limit"]
CONTENDERS_BY_JOB = {
    "imagenet": [*CONTENDERS, PLAIN, *REWRITTEN],
    "imagenet-val": [*CONTENDERS, *REWRITTEN],
    "features-slow": ["stock-32", OURS, "stock-2"],
    "windows": ["stock-0", "stoker-0", "stock-2", OURS, *CONTENDERS[3:]],
    # No target of these needs the fastest peer.
    "documents": CONTENDERS[:2],
    "detection-jpeg": CONTENDERS[:2],
    "uneven": [*CONTENDERS[:2], "spdl-2", "limit"],
}
FAR_BEHIND = 1.25
STUDIES = {"trainer-cpu": loader_trainer_cpu.report, "many-workers": loader_many_workers.report}


class Race:
    """All rounds of one job."""

    def __init__(self, job: str, options: argparse.Namespace) -> None:
        self.setup = Setup(job, split=options.split, cold=options.cold)
        self.options = options
        usual = CONTENDERS_BY_JOB.get(job, CONTENDERS)
        if options.full:
            usual = list(dict.fromkeys(usual + CONTENDERS))
        self.names = [name for name in options.only or usual if _is_installed(name)]
        if options.ten_times:
            self.names = [OURS, TENFOLD]
        self.needed = {target.rival for target in TARGETS.get(job, [])}
        if BEST_STOCK in self.needed:
            self.needed |= set(STOCKS)
        self.needed |= {name for name in self.names if not is_peer(name)} - {"limit"}
        if job != "features-slow":  # Three minutes an epoch with one reader.
            self.needed |= {name.replace("stoker", "stock") for name in self.needed}
        if options.full or options.only:
            self.needed |= set(self.names)
        self.fastest_peer_seconds = math.inf

    def measure(self, name: str) -> Figures:
        setup = replace(
            self.setup,
            times=10 if name == TENFOLD else 1,
            whole_first_epoch=self.options.full,
            cut_seconds=math.inf if name in self.needed else FAR_BEHIND * self.fastest_peer_seconds,
        )
        task = partial(measure_loader, name.split()[0], setup)
        figures = isolated(
            partial(measure_limit, setup) if name == "limit" else task,
            seconds=self.options.cap_seconds * setup.times,
            memory=self.options.cap_gb * 1e9,
        )
        if is_peer(name) and figures.get("cut") is False:
            self.fastest_peer_seconds = min(self.fastest_peer_seconds, figures["seconds"])
        outcome = figures.get("failed") or f"{figures['rate']:,.1f} samples/s"
        print(f"  {self.setup.job}, {name}: {outcome}", file=sys.stderr)
        return figures

    def finalists(self, runs: Runs) -> set[str]:
        peers = peers_by_rate(runs)
        close = {name for rate, name in peers if rate * FAR_BEHIND >= peers[0][0]}
        return self.needed | close

    def report(self) -> Figures:
        workloads.build(self.setup.job)  # Writes the files, if they are missing.
        contenders = {name: partial(self.measure, name) for name in self.names}
        runs = interleave(contenders, self.options.rounds, self.finalists)
        header = [self.setup.job, "samples/s", "first batch 1, s", "first batch 2, s"]
        header += ["extra MB", "rounds", "note"]
        print(table(header, [_row(name, figures) for name, figures in runs.items()]), end="\n\n")
        verdicts = [] if self.options.cold else judge(self.setup.job, runs)
        return {"runs": runs, "targets": verdicts}


def _row(name: str, runs: list[Figures]) -> list[object]:
    keys = ("rate", "first_batch_1", "first_batch_2", "extra_mb")
    notes = {run["failed"] for run in runs if "failed" in run}
    notes |= {"part of an epoch" for run in runs if run.get("cut")}
    return [name, *(median(runs, key) for key in keys), len(runs), "; ".join(sorted(notes))]


def _is_installed(name: str) -> bool:
    """Import a contender here, once, instead of in every measurement."""
    try:
        return name == "limit" or bool(factory(name.split("-")[0]))
    except ImportError as error:
        print(f"left out {name}: {error}", file=sys.stderr)
        return False


def _contender(name: str) -> str:
    if not re.fullmatch(rf"limit|({'|'.join(KINDS)})-\d+", name):
        raise argparse.ArgumentTypeError(f"use limit or KIND-WORKERS, of {', '.join(KINDS)}")
    return name


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help=f"default: all of {', '.join(workloads.JOBS)}")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--only", nargs="+", type=_contender, metavar="CONTENDER", help="such as stock-4, limit")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--full", action="store_true", help="every peer, every round, two whole epochs")
    add("--split", action="store_true", help="load 90%% of each job through random_split")
    add("--cold", action="store_true", help="start the second epoch from a cold page cache")
    add("--ten-times", action="store_true", help="race stoker against itself on 10x the samples")
    study = partial(add, action="append_const", dest="studies")
    study("--trainer-cpu", const="trainer-cpu", help="instead of jobs: CPU time a batch")
    study("--many-workers", const="many-workers", help="instead of jobs: how busy 4-32 workers are")
    add("--cap-seconds", type=float, default=90, help="for one measurement; default: 90")
    add("--cap-gb", type=float, default=8, help="for one measurement; default: 8")
    options = parser.parse_args()
    if unknown := [job for job in options.jobs if job not in workloads.JOBS]:
        parser.error(f"no job is called {unknown[0]!r}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def main() -> int:
    options = _parse()
    print(machine(), end="\n\n")
    results: dict[str, Figures] = {}
    for job in options.studies or options.jobs or workloads.JOBS:
        if job in STUDIES:
            results[job] = STUDIES[job](options.rounds)
        else:
            results[job] = Race(job, options).report()
        print(flush=True)
        if options.json:
            document = {"version": 1, "machine": machine(), "arguments": sys.argv[1:]}
            options.json.write_text(json.dumps(document | {"jobs": results}, indent=1) + "\n")
    outcomes = [target["outcome"] for result in results.values() for target in result["targets"]]
    print(f"{outcomes.count('met')} of {len(outcomes)} targets met")
    return int("MISSED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
