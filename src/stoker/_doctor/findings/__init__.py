"""Judges a run. Every threshold of the doctor is in this package, beside the rule that uses it."""

from stoker._doctor.findings.account import causes_of_waiting, largest_cause
from stoker._doctor.findings.faults import fault_findings
from stoker._doctor.findings.finding import Finding, merged
from stoker._doctor.findings.memory import memory_findings
from stoker._doctor.findings.ranks import rank_findings
from stoker._doctor.findings.speed import speed_findings
from stoker._doctor.findings.together import many_loader_findings
from stoker._doctor.findings.verdict import has_enough_evidence
from stoker._doctor.findings.waste import waste_findings
from stoker._doctor.run import Run


def diagnose(run: Run) -> list[Finding]:
    """Return the findings, the most costly first."""
    found = [*fault_findings(run), *rank_findings(run)]
    slow, explained = many_loader_findings(run)
    if has_enough_evidence(run):
        slow += speed_findings(run, explained)
        causes = {(one.code, one.file, one.line): one for one in causes_of_waiting(run)}
        slow = merged(slow) or largest_cause(run)
        # Loaders whose own part was too small to report still count towards their line.
        slow = [
            max(one, causes.get((one.code, one.file, one.line), one), key=_cost) for one in slow
        ]
        slow += waste_findings(run) if slow else ()
    lost = {one.evidence["path"] for one in slow if one.code == "lost-cache"}
    memory = [one for one in memory_findings(run) if not _is_small_part_of(lost, one, run)]
    return merged([*found, *memory, *slow])


def _cost(finding: Finding) -> float:
    return finding.cost


def _is_small_part_of(caches: set[str], leak: Finding, run: Run) -> bool:
    """A cache that is emptied each epoch, long before memory runs out, is no leak as well."""
    is_cache = leak.code == "kept-objects" and leak.evidence["path"] in caches
    return is_cache and leak.evidence["grown_bytes"] < run.memory_limit / 16
