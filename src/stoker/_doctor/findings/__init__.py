"""Judges a run. Every threshold of the doctor is in this package, beside the rule that uses it."""

from stoker._doctor.findings.faults import fault_findings
from stoker._doctor.findings.finding import Finding
from stoker._doctor.findings.memory import memory_findings
from stoker._doctor.findings.speed import speed_findings
from stoker._doctor.findings.together import many_loader_findings
from stoker._doctor.findings.verdict import has_enough_evidence
from stoker._doctor.run import Run


def diagnose(run: Run) -> list[Finding]:
    """Return the findings, the most costly first."""
    found = [*fault_findings(run), *memory_findings(run)]
    many, explained = many_loader_findings(run)
    found += many
    if has_enough_evidence(run):
        found += speed_findings(run, explained)
    merged: dict[tuple[str, str | None, int | None], Finding] = {}
    # The same line can serve several loaders, as for training and validation, and is one cause.
    for finding in sorted(found, key=lambda one: -one.cost):
        merged.setdefault((finding.code, finding.file, finding.line), finding)
    return list(merged.values())
