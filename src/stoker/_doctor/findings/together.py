"""Findings about loaders that are read side by side, and about ranks."""

import statistics

from stoker._doctor.findings.causes import steady_cause
from stoker._doctor.findings.costs import Costs
from stoker._doctor.findings.finding import (
    WORTH_A_FINDING,
    Finding,
    counted,
    duration,
    finding,
    short,
)
from stoker._doctor.run import Run
from stoker._util.sizes import format_bytes

_MANY = 4
_LEAST_ROUNDS = 2


def _groups(run: Run, counter: str) -> list[list[Costs]]:
    """List the sets of loaders that are mostly read in turn, each in the order of asking."""
    rounds = [
        (len(order), counts[counter], number, order)
        for number, rank in run.ranks.items()
        for order, counts in rank.rounds.items()
        if counts[counter] >= _LEAST_ROUNDS and all(one in run.loaders for one in order)
    ]
    groups = []
    grouped: set[int] = set()
    for _, _, rank, order in sorted(rounds, reverse=True):
        group = [Costs(run, run.loaders[one], rank) for one in order]
        count = sum(one[1] for one in rounds if one[2] == rank and set(one[3]) == set(order))
        if grouped.isdisjoint(order) and 3 * count >= min(one.batches for one in group):
            groups.append(group)
            grouped.update(order)
    return groups


def many_loader_findings(run: Run) -> tuple[list[Finding], set[int]]:
    """Return the findings, and the loaders whose waits they explain."""
    found = []
    explained: set[int] = set()
    for group in _groups(run, "together"):
        if len(group) < _MANY:
            continue
        size = sum(one.share.batch_bytes for one in group)
        workers = sum(one.workers for one in group)
        explained.update(one.loader.number for one in group)
        message = (
            f"Each step holds a batch from each of {len(group)} loaders: "
            f"{counted(sum(one.batch_size for one in group), 'sample')} and {format_bytes(size)}, "
            f"from {counted(workers, 'worker')}. Every dataset that is added makes the step larger."
        )
        fix = (
            "Use one loader, with one batch a step: over ConcatDataset(datasets), or over "
            "stoker.Mix(datasets, weights) to choose the proportions."
        )
        cost = max(WORTH_A_FINDING, sum(one.waited for one in group) / group[0].seconds)
        evidence = {"loaders": len(group), "step_bytes": size, "workers": workers}
        place = group[0].loader.info["place"]
        found.append(finding("many-loaders-per-step", place, cost, message, fix, **evidence))
    return found, explained


def shared_bottlenecks(run: Run, explained: set[int]) -> list[Finding]:
    """Find loaders that all work flat out, on something they share. Adds them to `explained`."""
    found = []
    for group in _groups(run, "rounds"):
        group = [one for one in group if one.workers and one.loader.number not in explained]
        busiest = max((one.busy_share for one in group), default=0)
        group = [one for one in group if one.busy_share >= max(0.3, busiest / 2)]
        waits = [one.waited - min(one.launching, one.setup) for one in group]
        if len(group) < 2 or sum(waits) < WORTH_A_FINDING * group[0].seconds:
            continue
        cores = group[0].loader.info["cores"]
        crowded = sum(one.workers for one in group) * len(run.ranks) > cores
        if crowded and all(one.queued > (one.load + one.collate) / 4 for one in group):
            shared = f"the same {counted(cores, 'core')}"
        elif all(one.blocked > one.compute and not one.only_sleeps for one in group):
            shared = "the same storage or lock"
        else:
            continue
        explained.update(one.loader.number for one in group)
        cause = steady_cause(run, max(group, key=lambda one: one.waited), sum(waits))
        work = [(one.load + one.collate) * one.batch_size for one in group]
        found.append(
            finding(
                "shared-bottleneck",
                group[0].loader.info["place"],
                cause.cost,
                f"{len(group)} loaders compete for {shared}. The loop waits "
                f"{' and '.join(map(duration, waits))} for them, in the order asked, though a "
                f"batch of each costs {' and '.join(map(duration, work))}: the one asked first is "
                f"charged for all, and the others catch up meanwhile. {cause.message}",
                f"Judge the sum of the waits. stoker.Zip serves them from one pool. {cause.fix}",
                share_of_run=cause.cost,
                wait_seconds=waits,
                work_seconds_per_batch=work,
                workers=[one.workers for one in group],
                cause=cause.code,
            )
        )
    return found


def straggler(run: Run, slow: Costs) -> Finding | None:
    """Find one rank whose input is slow, while the others wait for it in a collective."""
    others = [Costs(run, slow.loader, rank) for rank in slow.loader.ranks if rank != slow.rank]
    if not others:
        return None
    usual = statistics.median_low(one.waited for one in others)
    extra, this = slow.waited - usual, run.ranks[slow.rank]
    held = any(
        rank.loop["busy"] - this.loop["busy"] > extra / 2 or rank.last_alive > this.last_batch - 0.5
        for rank in (run.ranks[one.rank] for one in others)
    )
    if not held or extra < max(WORTH_A_FINDING * slow.seconds, 0.6 * usual):
        return None
    if slow.setup - min(one.setup for one in others) > extra / 2:
        return None  # Ranks that start their workers at once finish that in any order.
    cause = steady_cause(run, slow, extra)
    place = cause.file, cause.line
    return finding(
        "waiting-for-rank",
        place,
        cause.cost,
        f"Rank {slow.rank} waits {duration(slow.waited)} for its input and the others "
        f"{duration(usual)}, so they wait for it at each collective. On that rank: {cause.message}",
        f"Give every rank equally costly samples and equal storage and cores; see {short(place)} "
        f"on rank {slow.rank}. {cause.fix}",
        share_of_run=cause.cost,
        rank=slow.rank,
        wait_seconds_by_rank={str(one.rank): one.waited for one in (slow, *others)},
        cause=cause.code,
    )
