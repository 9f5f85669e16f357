"""stoker's DataLoader against its peers, on unmodified datasets.

Every measurement is a fresh process that runs two epochs and touches every page of each batch.
Samples/s covers the whole second epoch with its start-up. A contender is KIND-WORKERS, or `limit`,
which is bare `dataset[i]` on every core. `plain` is stoker with speedups=False, `cached` has
cache="auto", `stateless` has stateless=True, and `auto-0` has num_workers="auto".
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import Bench, Figures, add_jobs
from benchmarks.loader.contenders import (
    KINDS,
    REWRITTEN,
    STOKERS,
    Setup,
    factory,
    measure_limit,
    measure_loader,
)

USUAL = ["stoker-2", "stock-0", "stock-2", "stock-4", "torchdata-2", "spdl-2", "limit"]
USUAL += [f"{kind}-2" for kind in REWRITTEN]
ON_IMAGES = [*USUAL, "plain-2", "simd-2"]
CONTENDERS = {
    "imagenet": ON_IMAGES,
    "imagenet-val": ON_IMAGES,
    "features-slow": ["stoker-2", "stock-32"],
    "windows": ["stoker-0", *USUAL],
    "webdataset": ["stoker-2", "stock-2", "stock-4", "torchdata-2"],
    "documents": ["stoker-2", "stock-2"],
}
COLUMNS = {
    "rate": "samples/s",
    "first_rate": "in epoch 1",
    "first_batch_1": "first batch 1, s",
    "first_batch_2": "first batch 2, s",
    "extra_mb": "extra MB",
}


def _contender(name: str) -> str:
    if not re.fullmatch(rf"limit|({'|'.join(KINDS)})-\d+", name):
        raise argparse.ArgumentTypeError(f"use limit or KIND-WORKERS, of {', '.join(KINDS)}")
    return name


def _source(folder: str) -> Path:
    if not Path(folder, "stoker", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{folder} holds no stoker package")
    return Path(folder).resolve()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_jobs(parser, workloads.JOBS)
    add = parser.add_argument
    add("--only", nargs="+", type=_contender, metavar="CONTENDER", help="such as stock-4, limit")
    add(
        "--baseline",
        type=_source,
        metavar="SRC",
        help="race another checkout's src as baseline-2; run `python hatch_build.py` there first",
    )
    seconds = partial(add, type=float, metavar="SECONDS")
    seconds("--first-epoch", default=10, help="end it here; default: 10")
    seconds("--second-epoch", default=60, help="end it here, and rate what came; default: 60")
    seconds("--step", default=0, help="sleep this long after each batch, as for a GPU's step")
    add("--split", action="store_true", help="load 90%% of each job through random_split")
    add("--cold", action="store_true", help="start the second epoch from a cold page cache")
    add("--times", type=int, default=1, help="visit each sample this often in an epoch")


def _can_run(name: str, job: str) -> bool:
    """Import a peer here, once, instead of in every measurement."""
    kind = name.split("-")[0]
    if kind in REWRITTEN and job not in REWRITTEN[kind]:
        return False
    if job == "webdataset" and kind in ("limit", "spdl"):  # They need an index.
        return False
    try:
        return kind in ("limit", *STOKERS) or bool(factory(kind))
    except ImportError as error:
        print(f"left out {name}: {error}", file=sys.stderr)
        return False


def _measurer(name: str) -> Callable[..., Figures]:
    if name == "limit":
        return measure_limit
    return partial(factory("simd") if name.startswith("simd") else measure_loader, name)


def run(bench: Bench) -> None:
    options = bench.options
    if not options.baseline and any(name.startswith("baseline") for name in options.only or ()):
        sys.exit("a baseline contender needs --baseline SRC")
    for job in options.jobs:
        workloads.build(job)  # Writes the files, if they are missing.
        names = [name for name in options.only or CONTENDERS.get(job, USUAL) if _can_run(name, job)]
        if options.baseline and not any(name.startswith("baseline") for name in names):
            names.append("baseline-2")
        setup = Setup(
            job,
            options.split,
            options.cold,
            options.times,
            options.first_epoch,
            options.second_epoch,
            options.baseline,
            options.step,
        )
        measures = {name: partial(_measurer(name), setup) for name in names}
        bench.report(job, bench.race(measures), COLUMNS, against="stock")
