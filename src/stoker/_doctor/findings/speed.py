"""Charges each second that the loop waits to one cause, and reports the causes that matter."""

from collections.abc import Iterator

from stoker._doctor.findings.causes import steady_cause
from stoker._doctor.findings.costs import Costs, worst_costs
from stoker._doctor.findings.finding import WORTH_A_FINDING, Finding
from stoker._doctor.findings.start import slow_start
from stoker._doctor.findings.together import shared_bottlenecks, straggler
from stoker._doctor.findings.verdict import ENOUGH_SECONDS
from stoker._doctor.run import Run

_BACKGROUND_WORTH = 0.9  # A thread that prefetches may wait a good deal while the loop never does.
_NOTICEABLE_BATCH = 0.002
_HANDOVER = 0.006
_IN_PROCESS = 0.001
_HANDOVER_WORTH = 0.3
_WAKE_UPS = 2  # Processes that hand a batch over take turns, which takes longer than their work.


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
            elif start := slow_start(run, costs, min(costs.launching, costs.setup)):
                yield start


def is_in_background(run: Run, costs: Costs) -> bool:
    loop = run.ranks[costs.rank].loop
    return (
        loop["background"] > loop["wait"] / 2 and loop["wait"] < _BACKGROUND_WORTH * costs.seconds
    )


def is_stepless(run: Run, costs: Costs) -> bool:
    """A loop that does nothing else waits all the time, however fast the loader is."""
    return not run.has_step or run.ranks[costs.rank].loop["busy"] < 0.15 * costs.seconds


def _of_loader(run: Run, costs: Costs) -> Iterator[Finding]:
    if is_in_background(run, costs):
        return
    if costs.stalled and costs.seconds - costs.stalled < ENOUGH_SECONDS:
        return  # A stall is no evidence about speed.
    worth, rest = WORTH_A_FINDING * costs.seconds, costs.waited
    lagging = straggler(run, costs)
    if lagging:
        yield lagging
        rest -= lagging.cost * costs.seconds
    starting = costs.setup if lagging else costs.starting()
    if start := slow_start(run, costs, starting):
        yield start
    rest -= starting
    if lagging or rest < worth or not costs.share.fetch["samples"]:
        return
    if is_stepless(run, costs) and not costs.workers and rest / costs.batches < _NOTICEABLE_BATCH:
        return
    cause = steady_cause(run, costs, rest)
    if avoidable_share(costs, rest, cause.code) >= WORTH_A_FINDING:
        yield cause


def avoidable_share(costs: Costs, waited: float, code: str) -> float:
    """Return the share of the run that counts against a cause of `waited` seconds."""
    own = _own_part(costs, waited, code)
    # Any batch takes a moment to hand over, and that is no fault until it adds up.
    fixed_cost = _HANDOVER if code == "slow-transfer" else _IN_PROCESS * (not costs.workers)
    weight = WORTH_A_FINDING / _HANDOVER_WORTH if own / costs.batches < fixed_cost else 1
    return weight * own / max(costs.seconds - waited + own, 1e-9)


def _own_part(costs: Costs, waited: float, code: str) -> float:
    """Return how much of a wait would be left if no other job kept the cores busy."""
    if code == "slow-transfer":
        return min(waited, _WAKE_UPS * costs.transfer * costs.batch_size * costs.batches)
    if costs.workers_idle:
        waited -= costs.unpickling  # These batches were ready when the loop asked.
    return waited * costs.own_doing()
