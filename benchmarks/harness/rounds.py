"""Interleaved rounds of measurements, and the tables and the JSON file of their results."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.isolation import Figures, Meter, isolated
from benchmarks.harness.machine import machine

Runs = dict[str, list[Figures]]


class Bench:
    """One run of a benchmark: its options, and the results so far."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self._results: dict[str, Runs] = {}

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--rounds", type=int, default=3, help="default: 3")
        add("--json", type=Path, metavar="FILE", help="also write every measurement here")
        cap = "for one measurement; default: %(default)s"
        add("--cap-seconds", type=float, default=120, help=cap)
        add("--cap-gb", type=float, default=8, help=cap)

    def interleave(self, contenders: Mapping[str, Callable[[], Figures]]) -> Runs:
        """Measure each contender once a round, so that a noisy minute hurts them all alike."""
        runs: Runs = {name: [] for name in contenders}
        names = list(contenders)
        for _ in range(self.options.rounds):
            for name in names:
                runs[name].append(figures := contenders[name]())
                shown = (f"{k} {_cell(v)}" for k, v in figures.items() if not isinstance(v, list))
                print(f"  {name}: {', '.join(shown)}", file=sys.stderr)
            # No contender always runs first, and one that failed is not run again.
            names = [name for name in names[1:] + names[:1] if "failed" not in runs[name][-1]]
        return runs

    def race(
        self, measures: Mapping[str, Callable[[Meter], Figures]], seconds: float | None = None
    ) -> Runs:
        """Interleave measurements, each in a fresh process under the caps."""
        caps = {"seconds": seconds or self.options.cap_seconds, "memory": self.options.cap_gb * 1e9}
        return self.interleave({n: partial(isolated, one, **caps) for n, one in measures.items()})

    def report(self, title: str, runs: Runs, columns: Mapping[str, str], against: str = "") -> None:
        """Print a table of medians, and save the runs. `columns` gives each figure its heading.

        `against` adds each row's ratio to the highest of the rows whose names start with it, in
        the first column's figure.
        """
        header = [title, *columns.values()]
        rows = [[name, *(median(own, key) for key in columns)] for name, own in runs.items()]
        if rivals := [row for row in rows if against and row[0].startswith(against) and row[1]]:
            rival, best, *_ = max(rivals, key=lambda row: row[1])
            header.append(f"against {rival}")
            rows = [[*row, ratio(row[1], best)] for row in rows]
        if any(notes := [_note(own) for own in runs.values()]):
            header.append("note")
            rows = [[*row, note] for row, note in zip(rows, notes, strict=True)]
        if not self._results:
            print(machine(), end="\n\n")
        print_table(header, rows)
        self._results[title] = runs
        if self.options.json:
            document = {"version": 2, "machine": machine(), "arguments": sys.argv[1:]}
            text = json.dumps(document | {"results": self._results}, indent=1)
            self.options.json.write_text(text + "\n")


def add_jobs(parser: argparse.ArgumentParser, jobs: Collection[str], default: Any = None) -> None:
    """Let the command take any of `jobs`, and by default all."""

    def known(job: str) -> str:
        if job not in jobs:
            raise argparse.ArgumentTypeError(f"{job!r} is not one of {', '.join(jobs)}")
        return job

    default = list(default or jobs)
    usual = f"default: {', '.join(default)}"
    parser.add_argument("jobs", nargs="*", type=known, default=default, metavar="JOB", help=usual)


def median(runs: Iterable[Figures], key: str) -> float | None:
    """The median of one figure, over the runs that have it."""
    values = [run[key] for run in runs if run.get(key) is not None]
    return statistics.median(values) if values else None


def ratio(one: float | None, other: float | None) -> float | None:
    return one / other if one and other else None


def _note(runs: list[Figures]) -> str:
    """Why a run failed, or else what the middle one remarked."""
    ordered = sorted(runs, key=lambda run: run.get("seconds", 0))
    return runs[-1].get("failed") or ordered[len(runs) // 2].get("note", "")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, with floats at three significant digits or more."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)
