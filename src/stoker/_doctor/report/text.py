"""The report for a terminal: one screen."""

import textwrap
from typing import Any

from stoker._doctor.findings.finding import WORTH_A_FINDING, counted, duration
from stoker._doctor.report.advice import advice, paths_line, wait_line
from stoker._doctor.report.source import lines_around, location, plain

_IN_FULL = 3
_LOADERS_LISTED = 3
_FRAMES_LISTED = 4


def render(report: dict[str, Any], width: int = 100, colour: bool = False) -> str:
    def styled(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if colour else text

    def wrapped(text: str, indent: str = "") -> str:
        return textwrap.fill(
            plain(text),
            width,
            initial_indent=indent,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )

    verdict, findings, loaders = report["verdict"], report["findings"], report["loaders"]
    rows = [styled(wrapped(f"stoker doctor: {verdict['text']}"), "1")]
    rows += map(wrapped, verdict["notes"])
    for sentence, command in (lines := advice(report)):
        rows += [""] * (lines[0][0] == sentence) + [wrapped(sentence)]
        rows += [styled(plain(f"    {command}"), "1;32")] if command else []
    rows += [""] * bool(lines)
    slowest = sorted(loaders, key=lambda one: -one["wait_seconds"])[:_LOADERS_LISTED]
    rows += [styled(wrapped(loader_line(one), "  "), "2") for one in slowest]
    if len(loaders) > len(slowest):
        rows.append(styled(f"  and {counted(len(loaders) - len(slowest), 'more loader')}", "2"))
    if findings and slowest and slowest[0]["steps"] and verdict["causes"]:
        steps = [f"{one['name']} {one['share']:.0%}" for one in slowest[0]["steps"][:6]]
        sample = f"A sample's time: {', '.join(steps)}. {paths_line(slowest[0])}"
        rows.append(styled(wrapped(sample, "  "), "2"))
    for number, one in enumerate(findings, 1):
        share = one["evidence"].get("share_of_run")
        cost = f"  {share:.0%} of the run" if share else ""
        title = (
            f"{number}. {styled(one['code'], '1;31')}  {location(one['file'], one['line'])}{cost}"
        )
        rows += ["", title] if number <= _IN_FULL + 1 else [title]
        if number <= _IN_FULL:
            source = lines_around(one["file"], one["line"])
            rows += [styled(f"   > {text.strip()}"[:width], "36") for _, text in source]
        rows.append(wrapped(one["message"], "   "))
        for name, stack in list(one["evidence"].get("stacks", {}).items())[:1]:
            frames = stack.splitlines()[1 : _FRAMES_LISTED + 1]
            rows += [styled(plain(f"   {row}"), "2") for row in (f"{name}:", *frames)]
            rows.append(styled("   (--json and --html have every stack)", "2"))
        rows.append(wrapped(f"Fix: {one['fix'] if number > 1 else 'see above.'}", "   "))
    if not findings and verdict["enough_evidence"]:
        is_notable = (verdict["wait_share"] or 0) >= WORTH_A_FINDING and verdict["causes"]
        rows += ["", wrapped(wait_line(verdict)) if is_notable else "No findings."]
    return "\n".join(rows)


def loader_line(loader: dict[str, Any]) -> str:
    ranks = f" on each of {loader['ranks']} ranks" if loader["ranks"] > 1 else ""
    return (
        f"{location(loader['file'], loader['line'])}  {loader['dataset']}, "
        f"{counted(loader['workers'], 'worker')}{ranks}: {counted(loader['batches'], 'batch')}, "
        f"waited {duration(loader['wait_seconds'])}"
    )
