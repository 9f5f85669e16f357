"""The CPU time that a twin takes for a sample, and what such figures allow to be said."""

import statistics
import time
from typing import Any, NamedTuple

import psutil

from stoker._doctor.agent.steps import batch_length
from stoker._doctor.processes import unless_gone

_LEAST_STRETCHES = 3
_WIDEST_SPREAD = 2.5  # Between the lowest and the highest ratio that the stretches allow.
_NARROW_SPREAD = 1.5


class Stretch(NamedTuple):
    """Some reading, after the first batches. Without batching, each item counts as a sample."""

    seconds: float
    cpu_seconds: float
    samples: int


def stretches_of(loader: Any, twin: Any, seconds: float) -> list[Stretch]:
    """Read for about that long, over further epochs if need be, in up to three stretches."""
    found: list[Stretch] = []
    began = cpu = 0.0
    is_batched, samples = loader.batch_sampler is not None, 0
    while not found or sum(one.seconds for one in found) < seconds:
        count = 0
        for count, batch in enumerate(twin, 1):
            samples += batch_length(batch, loader.batch_size) if is_batched else 1
            # Workers finish their batches together, so a stretch has as many from each.
            is_whole = not count % max(1, twin.num_workers)
            if is_whole and time.perf_counter() - began > seconds / _LEAST_STRETCHES:
                ended, own = time.perf_counter(), time.process_time()
                others = childrens_cpu_seconds()
                if began:
                    found.append(Stretch(ended - began, own + others - cpu, samples))
                began, cpu, samples = time.perf_counter(), time.process_time() + others, 0
                if sum(one.seconds for one in found) >= seconds:
                    break
        if count < max(1, twin.num_workers):
            break
    return found


def childrens_cpu_seconds() -> float:
    """Of all processes below this one, living or ended."""
    process = psutil.Process()
    times = (unless_gone(one.cpu_times) or () for one in process.children(recursive=True))
    return sum(process.cpu_times()[2:4]) + sum(sum(one[:4]) for one in times)


def samples_per_second(stretches: list[Stretch]) -> float | None:
    seconds = sum(one.seconds for one in stretches)
    return sum(one.samples for one in stretches) / seconds if seconds else None


def comparison(theirs: list[Stretch], ours: list[Stretch], batch_size: int) -> str:
    """Each side's median and range, and a ratio only if every stretch bears it out."""
    sides = [sorted(1000 * one.cpu_seconds / one.samples for one in s) for s in (theirs, ours)]
    shown = [
        f"{name} {_figure(statistics.median(side))} ms ({_figure(side[0])} to {_figure(side[-1])})"
        for name, side in zip(("torch", "stoker"), sides, strict=True)
    ]
    verdict = "too noisy to compare"
    widest = max(sides[0][-1] - sides[1][0], sides[1][-1] - sides[0][0])
    if widest * batch_size < 1:  # A ratio of such times would only alarm.
        verdict = "less than 1 ms a batch apart"
    elif all(len(side) >= _LEAST_STRETCHES and side[0] > 0 for side in sides):
        # With many stretches, one stray on either side says nothing.
        first, second = (side[1:-1] if len(side) > 5 else side for side in sides)
        low, high = first[0] / second[-1], first[-1] / second[0]
        ratio = statistics.median(first) / statistics.median(second)
        if low <= 1 <= high or 0.9 < ratio < 1.1:
            verdict = "about the same" if high / low < _NARROW_SPREAD else verdict
        elif high / low < _WIDEST_SPREAD:
            verdict = f"{max(ratio, 1 / ratio):.1f}x {'less' if ratio > 1 else 'more'} with stoker"
    return f"{', '.join(shown)}: {verdict}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
