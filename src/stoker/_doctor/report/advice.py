"""The sentences on what to run and on fast paths, which the text and the page share."""

from typing import Any

from stoker._doctor.findings.start import IF_STATELESS
from stoker._doctor.report.source import location

_ARGUMENTS = {"--workers": "num_workers"}
_CLEAR_GAIN = 1.2


def advice(report: dict[str, Any]) -> list[tuple[str, str | None]]:
    """Sentences, each with the command that it leads to."""
    prescription, tuning = report["prescription"] or {}, report["tuning"]
    helps, left = (", ".join(prescription.get(name, ())) for name in ("helps", "needs_edit"))
    lines: list[tuple[str, str | None]] = []
    if tuning:
        own = tuning["own_samples_per_second"]
        against = f"the script's own {own:,.0f}" if own else "no batch from the script as it is"
        rate = f"{tuning['samples_per_second']:,.0f} samples/s"
        rate += " from the second epoch" * ("--cache" in tuning["flags"])
        is_gain = tuning["flags"] or tuning["samples_per_second"] > _CLEAR_GAIN * own
        lead = "With no edit, this" if is_gain else "No setting was clearly faster. The best"
        lines.append((f"{lead} measured {rate}, against {against}:", tuning["command"]))
        if threads := tuning["with_threads"]:
            rate = f"{threads['samples_per_second']:,.0f} samples/s"
            lines.append((f"Only if the dataset is thread-safe, {rate}:", threads["command"]))
    elif prescription.get("command") or prescription.get("flags"):
        lines.append(_advised(prescription, helps))
        if (other := prescription["without_cache"]) and other["command"]:
            lines.append((f"Without the cache, {other['gain']}x:", other["command"]))
    if not tuning and (untried := ", ".join(prescription.get("untried", ()))):
        lines.append((f"stoker doctor --tune measures whether a flag helps with {untried}.", None))
    if not tuning and "--stateless" in prescription.get("flags", ()):
        lines.append((f"Call the dataset stateless only if {IF_STATELESS}.", None))
    if left:
        lines.append((f"Only an edit can fix {left}.", None))
    if prescription:
        lead = "An edit that helps too" if helps and not left else "The edit"
        lines.append((f"{lead}: {prescription['edit']}", None))
    return lines


def _advised(prescription: dict[str, Any], helps: str) -> tuple[str, str | None]:
    command, flags, gain = (prescription[name] for name in ("command", "flags", "gain"))
    how = "With no edit, this helps" if command else f"Passing {_arguments(flags)} helps"
    later = " from the second epoch" * ("--cache" in flags)
    expected = f". By a short trial, the loop would be {gain}x as fast{later}" if gain else ""
    return f"{how} with {helps}{expected}{':' if command else '.'}", command


def _arguments(flags: dict[str, str]) -> str:
    return ", ".join(
        f"{_ARGUMENTS.get(flag, flag[2:].replace('-', '_'))}="
        f"{v if v.isdigit() else repr(v or True)}"
        for flag, v in flags.items()
    )


def wait_line(verdict: dict[str, Any]) -> str:
    causes = [
        f"{one['code']} at {location(one['file'], one['line'])} ({one['share_of_run']:.0%})"
        for one in verdict["causes"][:3]
    ]
    return f"The wait, as shares of the run: {', '.join(causes)}." if causes else ""


def paths_line(loader: dict[str, Any]) -> str:
    """Which steps took a fast path, and why the others did not."""
    if loader["engine"] == "stock" and not loader["speedups"]:
        return "No step takes a fast path on torch's engine."
    if not (loader["speedups"] or loader["slow_paths"]):
        return "No step takes a fast path."
    parts = [f"Fast paths: {', '.join(loader['speedups']) or 'none'}."]
    if loader["slow_paths"]:
        parts.append(f"Left to the libraries: {', '.join(loader['slow_paths'])}.")
    return " ".join([*parts, "There is none for the other steps."])
