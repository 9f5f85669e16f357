"""What `stoker-2` has to reach on each job, as ratios to other contenders of the same run."""

from __future__ import annotations

from typing import NamedTuple

from harness import Figures, Runs, median, verdict

OURS = "stoker-2"
TENFOLD = "stoker-2 x10"
PLAIN = "plain-2"  # stoker with `speedups=False`.
STOCKS = ("stock-2", "stock-4")
REWRITTEN = ("dali-2", "ffcv-2", "opencv-2")  # They need another dataset, and give other pixels.
BEST_STOCK = "the best of stock"
FASTEST = "the fastest peer"
FIGURES = {
    "rate": "samples/s",
    "first_batch_1": "time to the first batch of epoch 1",
    "first_batch_2": "time to the first batch of epoch 2",
    "extra_mb": "extra memory",
}


class Target(NamedTuple):
    figure: str
    rival: str
    ratio: float
    contender: str = OURS


def _first_batch(ratio: float) -> list[Target]:
    return [Target(f"first_batch_{epoch}", "stock-2", ratio) for epoch in (1, 2)]


def _large_batches(ratio: float) -> list[Target]:
    return [Target("rate", BEST_STOCK, ratio), Target("extra_mb", "stock-2", 1)]


def _images(ratio: float) -> list[Target]:
    return [*_large_batches(ratio), *(Target("rate", rival, 1) for rival in REWRITTEN)]


TARGETS = {
    "imagenet": [*_images(2), Target("rate", BEST_STOCK, 1, PLAIN)],
    "imagenet-val": _images(2.2),
    "cifar": [Target("rate", BEST_STOCK, 1.8)],
    "tensors": [*_large_batches(3), *_first_batch(1 / 3)],
    "clips": [*_large_batches(1.5), *_first_batch(0.6)],
    "photos": _large_batches(1.6),
    "features": [Target("rate", BEST_STOCK, 3)],
    "windows": [Target("rate", FASTEST, 1), Target("rate", "stock-2", 5)],
    "features-slow": [Target("rate", "stock-32", 1.3), Target("extra_mb", "stock-32", 0.25)],
    "text": [Target("rate", "stock-2", 2)],
    "detection": [Target("rate", "stock-2", 3)],
}


def is_peer(name: str) -> bool:
    """Whether it is another loader of the same dataset."""
    return name not in ("limit", *REWRITTEN) and not name.startswith(("stoker", "plain"))


def peers_by_rate(runs: Runs) -> list[tuple[float, str]]:
    rates = ((median(figures, "rate"), name) for name, figures in runs.items() if is_peer(name))
    return sorted(((rate, name) for rate, name in rates if rate), reverse=True)


def _ratio(runs: Runs, name: str, rival: str, figure: str) -> float | None:
    ours, theirs = (median(runs.get(one, []), figure) for one in (name, rival))
    return ours / theirs if ours is not None and theirs else None


def judge(job: str, runs: Runs) -> list[Figures]:
    """Print each target of `job` as met or missed."""
    verdicts, peers = [], peers_by_rate(runs)
    leaders = {
        FASTEST: [name for _, name in peers],
        BEST_STOCK: [name for _, name in peers if name in STOCKS],
    }
    for figure, label, bound, contender in TARGETS.get(job, []):
        rival = next(iter(leaders.get(label, [])), label)
        label += f" ({rival})" if rival != label else ""
        value = _ratio(runs, contender, rival, figure)
        claim = f"{job}: {FIGURES[figure]} of {contender} against {label}"
        verdicts.append(verdict(claim, value, bound, at_most=figure != "rate"))
    for name in runs:
        twin = name.replace("stoker", "stock")
        if twin != name and twin in runs:
            claim = f"{job}: samples/s of {name} against {twin}"
            verdicts.append(verdict(claim, _ratio(runs, name, twin, "rate"), 1))
    if TENFOLD in runs:
        # A quarter is the spread between equal runs.
        for figure, label, bound in (("seconds", "time", 12.5), ("extra_mb", "memory", 1.25)):
            claim = f"{job}: {label} at ten times the samples"
            value = _ratio(runs, TENFOLD, OURS, figure)
            verdicts.append(verdict(claim, value, bound, at_most=True))
    return verdicts
