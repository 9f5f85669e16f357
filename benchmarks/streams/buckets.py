"""One epoch of `Buckets` over ten million log-normal lengths: its time, memory and padding."""

from __future__ import annotations

import time

import numpy as np

import stoker
from benchmarks.harness import Bench, Figures, Meter

COUNT, MAX_TOKENS = 10_000_000, 16_384


def _measure(meter: Meter) -> Figures:
    lengths = np.random.default_rng(0).lognormal(5, 0.8, COUNT).clip(1, 4096).astype(np.int32)
    meter.start()
    start = time.perf_counter()
    buckets = stoker.Buckets(lengths, MAX_TOKENS)
    if sum(map(len, buckets)) != COUNT:
        raise RuntimeError("samples were lost")
    seconds = time.perf_counter() - start
    padded = sum(len(batch) * int(lengths[batch].max()) for batch in buckets)
    return {"seconds": seconds, "padding": 100 * (1 - int(lengths.sum(dtype=np.int64)) / padded)}


def run(bench: Bench) -> None:
    columns = {"seconds": "seconds", "extra_mb": "extra MB", "padding": "padding, %"}
    bench.report("sampler", bench.race({"Buckets": _measure}), columns)
