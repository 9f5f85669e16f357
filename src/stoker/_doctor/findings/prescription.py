"""The `stoker run` command that mends a run's findings with no edit, as far as one can."""

import linecache
import math
import re
import shlex
from typing import Any

from stoker._doctor.agent.sample_steps import DECODING, READING
from stoker._doctor.findings.costs import Costs, worst_costs
from stoker._doctor.findings.finding import Finding
from stoker._doctor.findings.start import could_split
from stoker._doctor.run import Run

Flags = dict[str, str]
_MOST_WORKERS = 32
_CACHE, _WORKERS = {"--cache": "auto"}, {"--workers": "auto"}
_MENDED_BY_THE_ENGINE = ("slow-transfer", "shared-bottleneck", "workers-confined")
_SENT_BY_VALUE = re.compile("lambda|local object|<locals>|__(mp_)?main__|runs the script again")


def command_for(run: Run, flags: Flags) -> str:
    words = [word for pair in flags.items() for word in pair if word]
    return shlex.join(["stoker", "run", *words, *run.target])


def prescribe(run: Run, findings: list[Finding]) -> dict[str, Any] | None:
    if not findings:
        return None
    everyone = filter(None, (worst_costs(run, loader) for loader in run.loaders.values()))
    costs = max(everyone, key=lambda one: one.waited, default=None)
    flags: Flags = {}
    mended: list[str] = []
    left: list[str] = []
    for one in reversed(findings):  # The most costly has the last word.
        own = _flags_for(run, one, costs)
        if own and "--workers" in own and costs and costs.loader.info["keeps_workers"]:
            own = {flag: value for flag, value in own.items() if flag != "--workers"} or None
        flags |= own or {}
        (left if own is None else mended).insert(0, one.code)
    loaders = run.loaders.values()
    is_explicit = all(loader.info["is_explicit"] for loader in loaders)
    return {
        "command": command_for(run, flags) if mended and not is_explicit else None,
        "flags": flags,
        "helps": list(dict.fromkeys(mended)),
        "needs_edit": list(dict.fromkeys(left)),
        "edit": findings[0].fix,
    }


def _flags_for(run: Run, finding: Finding, costs: Costs | None) -> Flags | None:
    """Return the flags that help: none if stoker's engine is enough, None if only an edit is."""
    code, evidence = finding.code, finding.evidence
    on_torch = any("engine" not in loader.notes for loader in run.loaders.values())
    engine: Flags | None = {} if on_torch else None
    if code in ("kept-objects", "native-leak") and "workers" in evidence:
        budget = {"--memory": "2GB" if run.memory_limit > 8e9 else "500MB"}
        return budget if evidence["workers"] else budget | _WORKERS
    if code == "unequal-batches":
        return {"--even-ranks": "stop"}
    if code == "cannot-reach-worker":
        return engine if _SENT_BY_VALUE.search(evidence["error"]) else {"--workers": "0"}
    if code in ("repeated-randomness", "repeated-samples"):
        return engine if evidence.get("repairable") else None
    if code == "slow-start" and evidence["largest"] == "first_batch":
        return {"--stateless": ""} if costs and could_split(costs) else None
    if code == "slow-start":
        is_users = evidence["largest"] == "sampler" and costs and costs.loader.info["sampler_place"]
        return None if is_users else engine
    if costs is None or "sampler_ms_per_sample" in evidence:
        return None
    steps, cores = costs.steps(), costs.loader.info["cores"] // len(costs.loader.ranks)
    from_files = steps.get(DECODING, 0) + steps.get(READING, 0) > 0.2
    more_workers = _WORKERS if costs.workers < cores else {}
    if code == "slow-storage" or evidence.get("cause") == "slow-storage":
        return _for_storage(finding, costs) or None
    if code in _MENDED_BY_THE_ENGINE:
        return engine
    if code == "oversubscribed":
        return engine if evidence["busy_threads"] > 1.5 * evidence["busy_processes"] else _WORKERS
    if code in ("slow-transform", "small-files", "oversized-images"):
        return (_CACHE if from_files else {}) | more_workers or None
    return _CACHE if code == "lost-cache" and from_files else None


def _for_storage(finding: Finding, costs: Costs) -> Flags:
    """Return flags for slow storage: workers to overlap the waits, and a cache for files."""
    flags: Flags = {}
    waits_itself = "sleep(" in linecache.getline(finding.file or "", finding.line or 0)
    if costs.mean("files", "files_samples") >= 0.5 and not waits_itself:
        flags |= _CACHE
    speedup = costs.seconds / max(costs.seconds - costs.waited, costs.seconds / _MOST_WORKERS)
    wanted = min(_MOST_WORKERS, math.ceil(1.5 * max(1, costs.workers) * speedup))
    if wanted > costs.workers and finding.evidence.get("limit") != "bandwidth":
        flags["--workers"] = str(wanted)
    return flags
