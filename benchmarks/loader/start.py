"""The wait for an epoch's first batch in DDP validation on video clips, where workers are spawned.

Two gloo ranks, started by `torch.multiprocessing.spawn`, each run four workers. The second epoch is
left after its first batch. torch's loader needs about 10 GB here.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
)
from benchmarks.loader.contenders import factory

RANKS = 2
CONTENDERS = {
    "stock": ("stock", {}),
    "stoker": ("stoker", {}),
    "stateless": ("stoker", {"stateless": True}),
}


def _validate(rank: int, store: str, name: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    kind, options = CONTENDERS[name]
    clips = workloads.build("clips")
    loader = factory(kind)(
        clips,
        batch_size=4,
        sampler=DistributedSampler(clips, shuffle=False),
        num_workers=4,
        **options,
    )
    waits = {}
    for epoch in (1, 2):
        dist.barrier()
        start = time.perf_counter()
        for _ in loader:
            waits.setdefault(f"epoch {epoch}", time.perf_counter() - start)
            if epoch == 2:
                break
    if rank == 0:
        print(json.dumps(waits))
    dist.destroy_process_group()


def _measure(name: str, meter: Meter) -> Figures:
    command = [sys.executable, "-m", __name__, name]
    return json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONWARNINGS": "ignore"})
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(cap_gb=14)


def run(bench: Bench) -> None:
    workloads.build("clips")
    runs = bench.race({name: partial(_measure, name) for name in CONTENDERS})
    bench.report("first batch, s", runs, {f"epoch {n}": f"epoch {n}" for n in (1, 2)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = str(Path(folder, "store")), sys.argv[1]
        torch.multiprocessing.spawn(_validate, arguments, nprocs=RANKS)
