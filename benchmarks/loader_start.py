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
from typing import Any

import torch
import torch.distributed as dist
import workloads
from harness import Figures, interleave, machine, median, table, verdict
from isolation import Meter, isolated
from loader_contenders import factory
from torch.utils.data import DistributedSampler

RANKS = 2
# torch's loader does the same work with either collate, so it is measured once.
CONTENDERS = {"stock": ("stock", False), "stoker": ("stoker", False), "custom": ("stoker", True)}


def stack_clips(samples: list[dict[str, Any]]) -> dict[str, Any]:
    frames = torch.stack([sample["frames"] for sample in samples])
    return {"frames": frames, "index": [sample["index"] for sample in samples]}


def _validate(rank: int, store: str, name: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    kind, custom = CONTENDERS[name]
    clips = workloads.build("clips")
    loader = factory(kind)(
        clips,
        batch_size=4,
        sampler=DistributedSampler(clips, shuffle=False),
        num_workers=4,
        collate_fn=stack_clips if custom else None,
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
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, __file__, "--one", name]
    return json.loads(subprocess.check_output(command, env=settings))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--one", choices=CONTENDERS, help="run only this one, once, uncapped")
    options = parser.parse_args()
    workloads.build("clips")
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            arguments = str(Path(folder, "store")), options.one
            torch.multiprocessing.spawn(_validate, arguments, nprocs=RANKS)
        return 0
    contenders = {n: partial(isolated, partial(_measure, n), memory=14e9) for n in CONTENDERS}
    runs = interleave(contenders, options.rounds)
    waits = {name: [median(runs[name], f"epoch {n}") for n in (1, 2)] for name in runs}
    rows = [[name, *seconds] for name, seconds in waits.items()]
    print(machine(), table(["first batch, s", "epoch 1", "epoch 2"], rows), sep="\n\n", end="\n\n")
    outcomes = []
    for name, epoch, bound in (("stoker", 1, 2), ("stoker", 2, 8), ("custom", 2, 4)):
        theirs, ours = waits["stock"][epoch - 1], waits[name][epoch - 1]
        ratio = theirs / ours if theirs and ours else None
        outcomes.append(verdict(f"{name}, epoch {epoch}: times sooner", ratio, bound)["outcome"])
    return int("MISSED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
