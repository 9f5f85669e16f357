"""Charges each second that the loop waits to one cause, and reports the causes that matter."""

from collections.abc import Iterator

from stoker._doctor.findings.causes import slow_start, steady_cause
from stoker._doctor.findings.costs import Costs, worst_costs
from stoker._doctor.findings.finding import Finding
from stoker._doctor.findings.together import WORTH_A_FINDING, shared_bottlenecks, straggler
from stoker._doctor.run import Run

_BACKGROUND_WORTH = 0.9  # A thread that prefetches may wait a good deal while the loop never does.
_NOTICEABLE_START = 0.25
_NOTICEABLE_BATCH = 0.002
_HANDOVER = 0.006
_HANDOVER_WORTH = 0.3


def speed_findings(run: Run, explained: set[int]) -> Iterator[Finding]:
    sharing = set(explained)
    yield from shared_bottlenecks(run, sharing)
    for loader in run.loaders.values():
        costs = worst_costs(run, loader)
        # A loader around another one has no time of its own.
        if (
            costs
            and loader.number not in explained
            and costs.share.loop["nested"] <= costs.waited / 2
        ):
            if loader.number not in sharing:
                yield from _of_loader(run, costs)
            elif costs.launching >= WORTH_A_FINDING * costs.seconds:
                yield slow_start(costs, costs.launching)


def _of_loader(run: Run, costs: Costs) -> Iterator[Finding]:
    loop = run.ranks[costs.rank].loop
    if loop["background"] > loop["wait"] / 2 and loop["wait"] < _BACKGROUND_WORTH * costs.seconds:
        return
    worth, rest = WORTH_A_FINDING * costs.seconds, costs.waited
    lagging = straggler(run, costs)
    if lagging:
        yield lagging
        rest -= lagging.cost * costs.seconds
    # Where workers keep up once they are going, the wait for the first batch is the start's too.
    keeps_up = rest - costs.start < worth and costs.batches / costs.epochs > 2 * costs.workers > 0
    if costs.setup >= worth or (keeps_up and costs.start >= worth and not lagging):
        rest -= costs.start
        if run.has_step or costs.start / costs.epochs >= _NOTICEABLE_START:
            yield slow_start(costs, costs.start)
    else:
        rest -= costs.setup
    if rest < worth or lagging or not costs.share.fetch["samples"]:
        return
    # A loop that does nothing else waits all the time, however fast the loader is.
    stepless = not run.has_step or loop["busy"] < 0.15 * costs.seconds
    if stepless and not costs.workers and rest / costs.batches < _NOTICEABLE_BATCH:
        return
    cause = steady_cause(run, costs, rest)
    # Any worker's batch takes a moment to hand over, and that is no fault until it adds up.
    handover = cause.code == "slow-transfer" and rest / costs.batches < _HANDOVER
    if not (handover and cause.cost < _HANDOVER_WORTH):
        yield cause
