"""Race `cached`, `Packed` and `Windows` against the stock loader and other stores (Linux).

Each measurement is a fresh process that runs whole epochs, start-up included, in shuffled
batches of 256, and touches every page of each batch. Figures are medians of interleaved rounds.
Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import storage_scale
import torch
import workloads
from harness import Figures, Runs, interleave, machine, median, table, touch, verdict
from isolation import isolated
from storage_peers import PEERS

import stoker

Make = Callable[[], Any]


def stock(dataset: Make, workers: int) -> Make:
    return lambda: torch.utils.data.DataLoader(dataset(), 256, shuffle=True, num_workers=workers)


def ours(dataset: Make, workers: int, threads: int = 1, **options: Any) -> Make:
    return lambda: stoker.DataLoader(
        dataset(), 256, shuffle=True, num_workers=workers, threads=threads, **options
    )


def _measure(make: Make, epochs: int, meter: Any) -> Figures:
    with tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE_DIR"]:
        loader, figures = make(), {}
        for epoch in ("first", "second")[:epochs]:
            start = time.perf_counter()
            for batch in loader:
                touch(batch)
            figures[epoch] = figures["last"] = len(loader.dataset) / (time.perf_counter() - start)
    return figures


def race(
    contenders: dict[str, tuple[Make, int]], baseline: str, rounds: int, finalists: Any = None
) -> Runs:
    """`contenders` has, by name, a function that makes a loader, and its number of epochs."""
    measures = {
        name: partial(isolated, partial(_measure, *one)) for name, one in contenders.items()
    }
    runs = interleave(measures, rounds, finalists)
    pace = best(runs, baseline)
    rows = [
        [name, median(r, "first"), median(r, "second"), ratio(median(r, "last"), pace), len(r)]
        for name, r in runs.items()
    ]
    print(table(["", "epoch 1: samples/s", "epoch 2", f"last / {baseline}", "rounds"], rows))
    return runs


def best(runs: Runs, prefix: str | tuple[str, ...], key: str = "last") -> float | None:
    rates = [median(found, key) for name, found in runs.items() if name.startswith(prefix)]
    return max(filter(None, rates), default=None)


def ratio(rate: float | None, other: float | None) -> float | None:
    return rate / other if rate and other else None


def cached(rounds: int) -> list[Figures]:
    slow = partial(workloads.build, "features-slow")
    contenders = {"stock, 32 workers": (stock(slow, 32), 1)}
    settings = {"32 workers": (32, 1), "2 workers x 32 threads": (2, 32)}
    for name, setting in settings.items():
        contenders[f"uncached, {name}"] = ours(slow, *setting), 1
        contenders[f"cached, {name}"] = ours(lambda: stoker.cached(slow()), *setting), 2
    kept = ours(lambda: stoker.cached(slow()), 32, persistent_workers=True)
    contenders["cached, 32 persistent workers"] = kept, 2
    runs = race(contenders, "stock", rounds)
    verdicts = [
        verdict("second epoch / stock", ratio(best(runs, "cached"), best(runs, "stock")), 20)
    ]
    for name in settings:
        times = ratio(best(runs, f"uncached, {name}"), best(runs, f"cached, {name}", "first"))
        verdicts.append(
            verdict(f"first epoch's time / uncached, {name}", times, 1.15, at_most=True)
        )
    return verdicts


def _pack_path() -> str:
    return str(workloads.ROOT / "features-pack")


def packed(rounds: int) -> list[Figures]:
    files, pack = partial(workloads.build, "features"), lambda: stoker.Packed(_pack_path())
    contenders = {f"stock on files, {n} workers": (stock(files, n), 1) for n in (0, 2)}
    contenders |= {name: (make, 2) for name, make in _installed_peers().items()}
    contenders |= {f"Packed, {n} workers": (ours(pack, n), 2) for n in (0, 2)}
    contenders |= {f"stock loader on Packed, {n} workers": (stock(pack, n), 2) for n in (0, 2)}

    def finalists(runs: Runs) -> list[str]:
        """Each store goes on with its better number of workers."""
        leaders = {name: best(runs, name.partition(",")[0] + ",") for name in runs}
        return [n for n in runs if "Packed" in n or median(runs[n], "last") == leaders[n]]

    runs = race(contenders, "stock on files", rounds, finalists)
    rate = best(runs, "Packed")
    return [
        verdict("Packed / stock on files", ratio(rate, best(runs, "stock on files")), 20),
        verdict("Packed / the fastest other store", ratio(rate, best(runs, tuple(PEERS))), 3),
    ]


def _installed_peers() -> dict[str, Make]:
    found = {name: peer for name, peer in PEERS.items() if importlib.util.find_spec(peer[0])}
    for module, _ in found.values():
        importlib.import_module(module)  # Once, before the forks.
    return {name: make for name, (_, make) in found.items()}


def windows(rounds: int) -> list[Figures]:
    import pandas as pd

    frames = workloads.build("windows")
    prices = pd.DataFrame(np.random.default_rng(0).random((len(frames) + 60, 9)))
    sliding = partial(stoker.Windows, prices, 60, target=0)
    assert torch.equal(sliding()[-1][0], frames[-1]["sequence"])
    contenders = {
        f"stock on DataFrames, {n} workers": (stock(lambda: frames, n), 2) for n in (0, 2)
    }
    contenders |= {f"Windows, {n} workers": (ours(sliding, n), 2) for n in (0, 2)}
    contenders["stock loader on Windows, 0 workers"] = stock(sliding, 0), 2
    runs = race(contenders, "stock on DataFrames", rounds)
    return [verdict("Windows / stock", ratio(best(runs, "Windows"), best(runs, "stock on")), 20)]


def capped(rounds: int) -> list[Figures]:
    from storage_drive import CappedFeatures

    contenders = {
        "stock, 32 workers": (stock(CappedFeatures, 32), 1),
        "cached, 2 workers x 8 threads": (ours(lambda: stoker.cached(CappedFeatures()), 2, 8), 2),
        "Packed on the drive": (ours(lambda: stoker.Packed(f"capped://{_pack_path()}"), 0), 2),
    }
    race(contenders, "stock", rounds)
    return []


def prepare(job: str) -> None:
    """Write the job's files, in another process, which takes its threads and memory along."""

    def write(meter: Any) -> Figures:
        if job == "full-size":
            storage_scale.prepare()
        elif job in ("cached", "packed", "capped"):
            stoker.pack(workloads.build("features"), _pack_path())
        if job == "packed":
            for make in _installed_peers().values():
                make()
        return {}

    if failure := isolated(write, seconds=1800).get("failed"):
        sys.exit(f"cannot prepare {job}: {failure}")


JOBS = {
    "cached": cached,
    "packed": packed,
    "windows": windows,
    "capped": capped,
    "full-size": storage_scale.full_size,
    "records": storage_scale.records,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"{', '.join(JOBS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="only write the jobs' files")
    parser.add_argument("--prepared", action="store_true", help="the files are there already")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", "This DataLoader will create|The loop spends")
    print(machine())
    verdicts = []
    for job in options.jobs or JOBS:
        if not options.prepared:
            prepare(job)
        if not options.prepare:
            print(f"\n{job}")
            verdicts += JOBS[job](options.rounds)
    return int(any(one["outcome"] == "MISSED" for one in verdicts))


if __name__ == "__main__":
    sys.exit(main())
