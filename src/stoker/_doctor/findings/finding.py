"""One thing that is wrong, and the words that findings share."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stoker._doctor.agent.places import is_own
from stoker._doctor.run import Loader

WORTH_A_FINDING = 0.1  # The share of the run that a finding about speed must cost.
# A speed finding costs its share of the run. These rank the others around those.
ENDS_THE_RUN = 10.0
WILL_END_THE_RUN = 2.0
COSTS_NO_TIME = 0.05

Place = Sequence[Any]

_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")  # As faulthandler writes.


@dataclass(frozen=True)
class Finding:
    """A measured fault, the line that causes it, and what to do about it."""

    code: str
    message: str
    file: str | None
    line: int | None
    evidence: dict[str, Any]
    fix: str
    cost: float = field(default=0.0, repr=False)


def finding(
    code: str, place: Place, cost: float, message: str, fix: str, **evidence: Any
) -> Finding:
    return Finding(code, message, place[0], place[1], rounded(evidence), fix, cost)


def merged(findings: list[Finding]) -> list[Finding]:
    """One finding for each cause and line, the most costly first.

    A line can serve several loaders, as for training and validation. Their shares add up.
    """
    by_cause: dict[tuple[Any, ...], Finding] = {}
    for one in sorted(findings, key=lambda one: -one.cost):
        first = by_cause.setdefault(key := (one.code, one.file, one.line), one)
        if first is not one and "share_of_run" in one.evidence:
            share = min(1.0, first.cost + one.cost)
            evidence = first.evidence | {"share_of_run": rounded(share)}
            by_cause[key] = replace(first, cost=share, evidence=evidence)
    return sorted(by_cause.values(), key=lambda one: -one.cost)


def rounded(value: Any) -> Any:
    if isinstance(value, float):
        return round(value) if abs(value) >= 1000 else float(f"{value:.3g}")
    if isinstance(value, dict):
        return {key: rounded(part) for key, part in value.items()}
    return [rounded(part) for part in value] if isinstance(value, list | tuple) else value


def load_place(loader: Loader) -> Place:
    return loader.info["load_place"] or loader.info["place"]


def offer(loader: Loader, ability: str) -> str:
    """Mention stoker's loader, but only to those who are not using it."""
    return "" if "engine" in loader.notes else f" stoker.DataLoader {ability}."


def own_line(stack: str) -> tuple[Place, str] | None:
    """Return the user's innermost line in a dump of stacks, and its function."""
    for file, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', stack):
        if function == "_worker_loop":  # Beyond it lie the frames that a fork inherited.
            return None
        file = _ESCAPE.sub(lambda code: chr(int(code[1][1:], 16)), file)
        if is_own(file):
            return (file, int(line)), function
    return None


def short(place: Place) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    unit, number = ("s", seconds) if seconds >= 0.1 else ("ms", seconds * 1000)
    return f"{number:.{0 if number >= 10 else 1 if number >= 0.1 else 2}f} {unit}"


def counted(count: float, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else plural}"
