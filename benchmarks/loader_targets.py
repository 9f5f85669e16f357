"""What `stoker-2` has to reach on each job, as ratios to other contenders of the same run."""

from __future__ import annotations

from typing import NamedTuple

from harness import Figures, Runs, median, verdict

OURS = "stoker-2"
TENFOLD = "stoker-2 x10"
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


def _first_batch(ratio: float) -> list[Target]:
    return [Target(f"first_batch_{epoch}", "stock-2", ratio) for epoch in (1, 2)]


TARGETS = {
    "tensors": [
        Target("rate", FASTEST, 3),
        Target("rate", "limit", 0.8),
        *_first_batch(1 / 3),
        Target("extra_mb", "stock-2", 0.5),
    ],
    "clips": [Target("rate", FASTEST, 1.4), Target("rate", "limit", 0.9), *_first_batch(0.6)],
    "photos": [
        Target("rate", FASTEST, 1.15),
        Target("rate", "limit", 0.9),
        Target("extra_mb", "stock-2", 0.5),
    ],
    "features": [Target("rate", FASTEST, 1.05), Target("rate", "limit", 0.95)],
    "windows": [Target("rate", FASTEST, 1), Target("rate", "stock-2", 5)],
    "features-slow": [Target("rate", "stock-32", 1.3), Target("extra_mb", "stock-32", 0.25)],
    "text": [Target("rate", "stock-2", 2)],
    "detection": [Target("rate", "stock-2", 3)],
}


def is_peer(name: str) -> bool:
    return name != "limit" and not name.startswith("stoker")


def peers_by_rate(runs: Runs) -> list[tuple[float, str]]:
    rates = ((median(figures, "rate"), name) for name, figures in runs.items() if is_peer(name))
    return sorted(((rate, name) for rate, name in rates if rate), reverse=True)


def _ratio(runs: Runs, name: str, rival: str, figure: str) -> float | None:
    ours, theirs = (median(runs.get(one, []), figure) for one in (name, rival))
    return ours / theirs if ours is not None and theirs else None


def judge(job: str, runs: Runs) -> list[Figures]:
    """Print each target of `job` as met or missed."""
    verdicts, peers = [], peers_by_rate(runs)
    for figure, rival, bound in TARGETS.get(job, []):
        label = rival
        if rival == FASTEST and peers:
            rival = peers[0][1]
            label = f"{FASTEST} ({rival})"
        value = _ratio(runs, OURS, rival, figure)
        claim = f"{job}: {FIGURES[figure]} against {label}"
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
