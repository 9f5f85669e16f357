"""A stream of token blocks from 16 shards, under stoker, torch, torchdata and LitData.

All but LitData, which has its own format, shuffle the shards and a buffer of 1,000 blocks.
"""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import stoker
from benchmarks.harness import Bench, Figures, Meter, touch
from benchmarks.loader.contenders import factory
from benchmarks.storage.peers import made

SHARDS, BLOCKS, TOKENS = 16, 4096, 1024  # Blocks are those of one shard.
BUFFER, BATCH_SIZE, WORKERS = 1000, 32, 2


def _write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for shard in range(SHARDS):
        rng.integers(0, 50_000, BLOCKS * TOKENS, np.uint16).tofile(folder / f"{shard:02}.bin")


def _shards() -> list[Path]:
    return sorted(made("tokens", _write).glob("*.bin"))


def read(shard: Path) -> Iterator[torch.Tensor]:
    for block in np.fromfile(shard, np.uint16).reshape(-1, TOKENS):
        yield torch.from_numpy(block.astype(np.int64))


class ByHand(IterableDataset):
    """What one writes for torch's loader. It cannot resume."""

    def __init__(self, shards: list[Path]) -> None:
        self.shards = shards

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker, buffer = get_worker_info(), []
        shards = self.shards[worker.id :: worker.num_workers]
        for shard in random.sample(shards, len(shards)):
            for block in read(shard):
                buffer.append(block)
                if len(buffer) > BUFFER:
                    at = random.randrange(len(buffer))
                    buffer[at], buffer[-1] = buffer[-1], buffer[at]
                    yield buffer.pop()
        yield from buffer


def _write_litdata(folder: Path) -> None:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    writer = Cache(str(folder), chunk_size=BLOCKS * TOKENS, item_loader=TokensLoader())
    for number, shard in enumerate(_shards()):
        writer[number] = torch.from_numpy(np.fromfile(shard, np.uint16).astype(np.int64))
    writer.done()
    writer.merge()


def _loader(name: str) -> Any:
    if name == "LitData":
        import litdata

        folder = str(made("tokens-litdata", _write_litdata))
        stream = litdata.StreamingDataset(
            folder, item_loader=litdata.TokensLoader(TOKENS), shuffle=True
        )
        return litdata.StreamingDataLoader(stream, batch_size=BATCH_SIZE, num_workers=WORKERS)
    stream = stoker.Stream(_shards(), read, shuffle_buffer=BUFFER)
    return factory(name)(
        stream if name == "stoker" else ByHand(_shards()), BATCH_SIZE, num_workers=WORKERS
    )


def _measure(name: str, meter: Meter) -> Figures:
    loader, blocks = _loader(name), 0
    meter.start()
    start = time.perf_counter()
    for batch in loader:
        touch(batch)
        blocks += len(batch)
    seconds = time.perf_counter() - start
    if blocks != SHARDS * BLOCKS:
        raise RuntimeError(f"{name} gave {blocks} blocks")
    return {"rate": blocks * TOKENS / seconds / 1e6}


def run(bench: Bench) -> None:
    _shards()
    peers = [name for name in ("torchdata", "LitData") if find_spec(name.lower())]
    runs = bench.race({name: partial(_measure, name) for name in ("stoker", "stock", *peers)})
    columns = {"rate": "million tokens/s", "extra_mb": "extra MB"}
    bench.report("loader", runs, columns, against="stock")
