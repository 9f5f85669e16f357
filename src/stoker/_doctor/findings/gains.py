"""What `stoker run` would gain: which trials are worth their time, and what their results mean."""

from typing import Any

from stoker._doctor.findings.costs import Costs, worst_costs
from stoker._doctor.findings.verdict import has_enough_evidence
from stoker._doctor.run import Run

WORTH_A_COMMAND = 1.35  # Trials are short, and a smaller gain could be their noise.
AS_IT_IS, PLAIN, CACHED = "as it is", "plain", "cached"
_NOTABLE_PART = 0.15  # Of the whole wait.
_MOST_COLD = 0.3


def _slow_loaders(run: Run) -> list[Costs]:
    found = [one for loader in run.loaders.values() if (one := worst_costs(run, loader))]
    found = [one for one in found if one.share.loop["nested"] <= one.waited / 2]
    waited = sum(one.waited for one in found)
    return [one for one in found if one.waited > _NOTABLE_PART * waited]


def trials_for(run: Run, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """By loader, the settings to time. There are none if a perfect loader would gain little."""
    slow = [one for one in _slow_loaders(run) if "reserve" in one.loader.notes]
    left = 1 - sum(one.waited / one.seconds for one in slow)
    if not has_enough_evidence(run) or run.stalls or left * WORTH_A_COMMAND > 1:
        return {}
    trials: dict[int, dict[str, Any]] = {}
    for one in slow:
        own = trials[one.loader.number] = {AS_IT_IS: None}
        if settings or "engine" not in one.loader.notes:
            own[PLAIN] = settings
        if not one.loader.info["has_cache"]:
            own[CACHED] = settings | {"cache": "auto"}
    return trials


def expected_gains(run: Run) -> dict[str, float] | None:
    """How many times as fast the loop would be under each trial's settings, if they were timed."""
    timed = [one for one in _slow_loaders(run) if _is_timed(one)]
    if not timed:
        return None
    left = {
        name: 1 - sum(_saved_share(run, one, name) for one in timed) for name in (PLAIN, CACHED)
    }
    return {name: 1 / max(share, 0.01) for name, share in left.items()}


def _loading_seconds(costs: Costs, wait_share: float) -> float:
    """Workers also load during the steps."""
    return costs.waited / max(wait_share, 1e-9) if costs.workers else costs.waited


def _is_timed(costs: Costs) -> bool:
    """A trial says nothing of a run that waited for files which the system now has in memory."""
    trials = costs.loader.trials
    if AS_IT_IS not in trials or len(trials) == 1:
        return False
    unexplained = 1 - trials[AS_IT_IS][0] * costs.batches / costs.waited
    return min(unexplained, costs.blocked / (costs.load or 1)) < _MOST_COLD


def _saved_share(run: Run, costs: Costs, name: str) -> float:
    computes, rank = costs.blocked < _MOST_COLD * costs.load, run.ranks[costs.rank]
    trials = {
        k: each * (share if computes else 1) for k, (each, share) in costs.loader.trials.items()
    }
    seconds = trials.get(name, trials.get(PLAIN, trials[AS_IT_IS]))
    loading = min(costs.seconds, _loading_seconds(costs, rank.loop["wait"] / costs.seconds))
    return min(costs.waited, loading * (1 - seconds / trials[AS_IT_IS])) / costs.seconds
