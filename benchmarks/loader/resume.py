"""From `load_state_dict` to the first batch, at sample 10 million of 12, with 2 workers.

The states are made once, by reading that far, and kept beside the jobs' files.
"""

from __future__ import annotations

import importlib.util
import io
import itertools
import re
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler

import stoker
from benchmarks import workloads
from benchmarks.harness import (
    Bench,
    Figures,
    Meter,
    isolated,
)
from stoker import DataLoader, Mix

LENGTH, DONE, BATCH_SIZE = 12_000_000, 10_000_000, 250
PEER = "torchdata, shuffled"


def _mix(**options: Any) -> Mix:
    sources = [range(LENGTH // 10), range(LENGTH * 3), range(LENGTH // 2)]
    return Mix(sources, [1, 2, 1], length=LENGTH, **options)


def _sharded(make: Any, world: int) -> Any:
    return make(range(LENGTH), sampler=DistributedSampler(range(LENGTH), world, 0))


def _peer(make: Any) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(LENGTH), shuffle=True, **make.keywords)


# How to make the loader that resumes, and the one that saved if that is another.
CASES: dict[str, tuple[Any, ...]] = {
    "in order": (lambda make: make(range(LENGTH)),),
    "shuffled": (lambda make: make(range(LENGTH), shuffle=True),),
    PEER: (_peer,),
    "with replacement": (
        lambda make: make(range(LENGTH), sampler=RandomSampler(range(LENGTH), True)),
    ),
    "2 ranks": (partial(_sharded, world=2),),
    "2 ranks, then 3": (partial(_sharded, world=3), partial(_sharded, world=2)),
    "weighted Mix": (lambda make: make(_mix(), shuffle=True),),
    "Mix with batch_sizes": (lambda make: make(_mix(batch_sizes=[BATCH_SIZE] * 3), shuffle=True),),
}


def _maker(workers: int) -> Any:
    return partial(DataLoader, batch_size=BATCH_SIZE, num_workers=workers, collate_fn=list)


def _path(name: str) -> Path:
    return workloads.ROOT / f"states-{stoker.__version__}" / re.sub(r"\W+", "-", name)


def prepare(name: str, meter: Meter) -> Figures:
    loader = CASES[name][-1](_maker(0))
    batches = DONE // BATCH_SIZE // getattr(loader.sampler, "num_replicas", 1)
    iterator = iter(loader)
    next(itertools.islice(iterator, batches, batches), None)
    _path(name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(loader.state_dict(), _path(name))
    return {}


def measure(name: str, meter: Meter) -> Figures:
    # The peer's state is tied to its number of workers.
    loader, state = CASES[name][0](_maker(0 if name == PEER else 2)), torch.load(_path(name))
    start = time.perf_counter()
    loader.load_state_dict(state)
    iterator = iter(loader)
    next(iterator)
    seconds = time.perf_counter() - start
    torch.save(loader.state_dict(), file := io.BytesIO())
    cost = timeit.timeit(loader.state_dict, number=200) / 200
    return {"seconds": seconds, "state_kb": file.tell() / 1e3, "state_us": cost * 1e6}


def run(bench: Bench) -> None:
    names = [name for name in CASES if name != PEER or importlib.util.find_spec("torchdata")]
    for name in names:
        if not _path(name).exists():
            isolated(partial(prepare, name), seconds=600)
    columns = {"seconds": "resume, s", "state_kb": "state, kB", "state_us": "state_dict(), us"}
    bench.report("order", bench.race({name: partial(measure, name) for name in names}), columns)
