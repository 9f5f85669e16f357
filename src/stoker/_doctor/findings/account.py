"""The whole wait, added up by cause and line over all loaders."""

from dataclasses import replace

from stoker._doctor.findings.causes import steady_cause
from stoker._doctor.findings.costs import Costs, worst_costs
from stoker._doctor.findings.finding import WORTH_A_FINDING, Finding, merged
from stoker._doctor.findings.speed import avoidable_share, is_in_background, is_stepless
from stoker._doctor.findings.start import start_finding
from stoker._doctor.run import Run

_BRIEF_START = 0.25
_WEIGHT_OF_ONE_START = 0.2  # A longer run would dilute it.


def _parts(run: Run) -> list[tuple[Finding, float]]:
    """Each loader's causes, with the share of the run that a fix could be sure to win."""
    parts: list[tuple[Finding, float]] = []
    for loader in run.loaders.values():
        costs = worst_costs(run, loader)
        if costs is None or costs.share.loop["nested"] > costs.waited / 2:
            continue
        if (starting := costs.starting()) > 0:
            parts.append((start_finding(costs, starting), _start_share(costs, starting)))
        if (rest := costs.waited - starting) > 0 and costs.share.fetch["samples"]:
            cause = steady_cause(run, costs, rest)
            parts.append((cause, avoidable_share(costs, rest, cause.code)))
        if is_in_background(run, costs) or is_stepless(run, costs) or costs.stalled:
            parts = [(part, 0.0) for part, _ in parts]
    return parts


def _start_share(costs: Costs, seconds: float) -> float:
    recurs = costs.epochs > 1 and seconds / costs.epochs > _BRIEF_START
    return seconds / costs.seconds * (1 if recurs else _WEIGHT_OF_ONE_START)


def causes_of_waiting(run: Run) -> list[Finding]:
    """Every cause, however small, the largest first."""
    return merged([part for part, _ in _parts(run)])


def largest_cause(run: Run) -> list[Finding]:
    """The finding for a wait that matters as a whole, though no one loader's part of it does."""
    parts = _parts(run)
    if sum(share for _, share in parts) < WORTH_A_FINDING:
        return []
    largest = merged([part for part, _ in parts])[0]
    return [replace(largest, message=f"{largest.message} It is the largest part of the wait.")]
