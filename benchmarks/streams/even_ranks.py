"""What `even_ranks` adds to a step of 10 ms, on two gloo ranks that read a stream."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import stoker
from benchmarks.harness import Bench, Figures, Meter

STEPS, BATCH_SIZE, STEP_SECONDS = 300, 8, 0.01


def read(shard: int) -> Iterator[torch.Tensor]:
    return (torch.full((64,), shard * 1e6 + row) for row in range(STEPS * BATCH_SIZE))


def _rank(rank: int, folder: Path, even_ranks: str | None) -> None:
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    stream = stoker.Stream(range(2), read)
    ends = []
    for _ in stoker.DataLoader(stream, BATCH_SIZE, num_workers=1, even_ranks=even_ranks):
        time.sleep(STEP_SECONDS)
        dist.all_reduce(torch.ones(1))
        ends.append(time.perf_counter())
    (folder / str(rank)).write_text(str((ends[-1] - ends[0]) / (len(ends) - 1)))
    dist.barrier()


def _measure(even_ranks: str | None, meter: Meter) -> Figures:
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.start_processes(
            _rank, (Path(name), even_ranks), 2, start_method="fork"
        )
        return {"ms": 1000 * float(Path(name, "0").read_text())}


def run(bench: Bench) -> None:
    runs = bench.race({str(mode): partial(_measure, mode) for mode in (None, "stop", "repeat")})
    bench.report("even_ranks", runs, {"ms": "ms a step"}, against="None")
