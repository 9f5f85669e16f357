"""The `stoker run` command that mends a run's findings with no edit, as far as one can."""

import linecache
import math
import re
import shlex
from typing import Any

from stoker._doctor.findings.costs import Costs, worst_costs
from stoker._doctor.findings.finding import Finding
from stoker._doctor.findings.gains import CACHED, PLAIN, WORTH_A_COMMAND, expected_gains
from stoker._doctor.findings.start import could_split
from stoker._doctor.run import Run
from stoker._launch.options import number_or_text

Flags = dict[str, str]
_MOST_WORKERS = 32
_CACHE, _WORKERS = {"--cache": "auto"}, {"--workers": "auto"}
_WORTH_A_CACHE = 1.25  # Times the speed without one.
_SLOW_LOADING = (
    "slow-transform",
    "slow-storage",
    "small-files",
    "oversized-images",
    "wasted-reads",
    "lost-cache",
)
_MENDED_BY_THE_ENGINE = ("slow-transfer", "shared-bottleneck", "workers-confined")
_SENT_BY_VALUE = re.compile("lambda|local object|<locals>|__(mp_)?main__|runs the script again")


def command_for(run: Run, flags: Flags) -> str:
    words = [word for pair in flags.items() for word in pair if word]
    return shlex.join(["stoker", "run", *words, *run.target])


def prescribe(run: Run, findings: list[Finding]) -> dict[str, Any] | None:
    """Whether a command makes loading faster is left to the trials, and claimed only by them."""
    if not findings:
        return None
    everyone = filter(None, (worst_costs(run, loader) for loader in run.loaders.values()))
    costs = max(everyone, key=lambda one: one.waited, default=None)
    gains = expected_gains(run)
    caches = bool(gains and gains[CACHED] >= max(WORTH_A_COMMAND, _WORTH_A_CACHE * gains[PLAIN]))
    gain = gains[CACHED if caches else PLAIN] if gains else 0.0
    flags: Flags = {}
    groups: dict[str, list[str]] = {"helps": [], "needs_edit": [], "untried": []}
    for one in reversed(findings):  # The most costly has the last word.
        own = _flags_for(run, one, costs)
        if own and "--workers" in own and costs and costs.loader.info["keeps_workers"]:
            own = {flag: value for flag, value in own.items() if flag != "--workers"} or None
        if gains and _is_about_speed(one):
            is_timed = one.code != "slow-start" or (own == {} and _only_forks(one))
            own = (own or {}) if gain >= WORTH_A_COMMAND else None if is_timed else own
        flags |= own or {}
        is_untried = not gains and one.code in _SLOW_LOADING
        group = "helps" if own is not None else "untried" if is_untried else "needs_edit"
        groups[group] = list(dict.fromkeys([one.code, *groups[group]]))
    if gains:
        flags.pop("--cache", None)
    is_explicit = all(loader.info["is_explicit"] for loader in run.loaders.values())

    def advised(flags: Flags, gain: float) -> dict[str, Any]:
        command = command_for(run, flags) if groups["helps"] and not is_explicit else None
        shown = round(gain, 1) if gain >= WORTH_A_COMMAND else None
        return {"command": command, "flags": flags, "gain": shown}

    also = gains and caches and gains[PLAIN] >= WORTH_A_COMMAND and advised(flags, gains[PLAIN])
    return {
        **advised(flags | _CACHE if caches else flags, gain),
        "without_cache": also or None,
        **groups,
        "edit": findings[0].fix,
    }


def settings_to_try(prescription: dict[str, Any]) -> dict[str, Any]:
    """The options, by name, of those flags that are prescribed for speed."""
    flags = prescription["flags"]
    workers = {"workers": number_or_text(flags["--workers"])} if "--workers" in flags else {}
    return workers | ({"stateless": True} if "--stateless" in flags else {})


def _is_about_speed(finding: Finding) -> bool:
    others = "slow-start", "oversubscribed", *_MENDED_BY_THE_ENGINE
    return finding.code in (*_SLOW_LOADING, *others)


def _only_forks(finding: Finding) -> bool:
    """Any other start is quick under stoker only from the second epoch, which no trial reaches."""
    return bool(finding.evidence["start_method"] == "fork")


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
    cores = costs.loader.info["cores"] // len(costs.loader.ranks)
    if code == "slow-storage" or evidence.get("cause") == "slow-storage":
        return _for_storage(finding, costs) or None
    if code in _MENDED_BY_THE_ENGINE:
        return engine
    if code == "oversubscribed":
        return engine if evidence["busy_threads"] > 1.5 * evidence["busy_processes"] else _WORKERS
    computes = code in ("slow-transform", "small-files", "oversized-images")
    return _WORKERS if computes and costs.workers < cores else None


def _for_storage(finding: Finding, costs: Costs) -> Flags:
    """Return flags for slow storage: workers to overlap the waits, and a cache for files."""
    flags: Flags = {}
    waits_itself = "sleep(" in linecache.getline(finding.file or "", finding.line or 0)
    if costs.mean("files", "files_samples") >= 0.5 and not waits_itself:
        flags |= _CACHE
    speedup = costs.seconds / max(costs.seconds - costs.waited, costs.seconds / _MOST_WORKERS)
    wanted = min(_MOST_WORKERS, math.ceil(1.5 * max(1, costs.workers) * speedup))
    if completed := costs.share.loop["completed"]:  # Each worker takes whole batches.
        wanted = min(wanted, math.ceil(costs.batches / completed))
    if wanted > costs.workers and finding.evidence.get("limit") != "bandwidth":
        flags["--workers"] = str(wanted)
    return flags
