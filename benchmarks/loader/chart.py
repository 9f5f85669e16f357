"""The results of `loader --json` as an SVG bar chart, on standard output."""

from __future__ import annotations

import argparse
import json
import sys
from html import escape
from pathlib import Path

from benchmarks.harness import Bench, Runs, median

JOBS = ["imagenet", "tensor-transforms", "processor", "segmentation", "super-resolution"]
JOBS += ["cifar-png", "actions", "speech", "scans", "simulations"]
# kind of contender -> its label and colour
BARS = {
    "stoker": ("stoker", "#d9480f"),
    "stock": ("torch", "#495057"),
    "torchdata": ("torchdata", "#868e96"),
    "spdl": ("SPDL", "#868e96"),
    "simd": ("Pillow-SIMD", "#adb5bd"),
    "dali": ("DALI", "#adb5bd"),
    "opencv": ("OpenCV", "#adb5bd"),
    "opencvpng": ("OpenCV", "#adb5bd"),
    "pyspng": ("pyspng", "#adb5bd"),
}
TOP, LEFT, WIDTH, BAR, GAP = 52, 200, 380, 15, 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--jobs", nargs="+", default=JOBS, help=f"default: {', '.join(JOBS)}")


def _rates(runs: Runs) -> dict[str, float]:
    """Each kind of contender, at its best number of workers."""
    best: dict[str, float] = {}
    for name, figures in runs.items():
        kind = name.split("-")[0]
        best[kind] = max(best.get(kind, 0), median(figures, "rate") or 0)
    return {kind: best[kind] for kind in BARS if best.get(kind)}


def run(bench: Bench) -> None:
    results: dict[str, Runs] = {}
    for path in bench.options.results:
        results |= json.loads(path.read_text())["results"]
    shapes, y = [], TOP
    for job in bench.options.jobs:
        rates = _rates(results.get(job, {}))
        if "stock" not in rates:
            sys.exit(f"the results have no run of stock on {job}; --jobs chooses the jobs")
        shapes.append(f'<text x="10" y="{y + 11}" font-weight="bold">{escape(job)}</text>')
        for kind, rate in rates.items():
            (name, colour), width = BARS[kind], round(WIDTH * rate / max(rates.values()))
            label = f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
            label += f" ({rate / rates['stock']:.1f}x)" if kind != "stock" else ""
            shapes += [
                f'<text x="{LEFT - 6}" y="{y + 11}" text-anchor="end">{name}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR - 2}" fill="{colour}"/>',
                f'<text x="{LEFT + width + 4}" y="{y + 11}">{label}</text>',
            ]
            y += BAR
        y += GAP
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="690" height="{y}"',
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>',
        '<text x="10" y="18">Samples a second, each job on its own scale.',
        "Each loader has the best of its runs.</text>",
        '<text x="10" y="35" fill="#495057">DALI, OpenCV and pyspng need a rewritten dataset.',
        "They and Pillow-SIMD may give other pixels.</text>",
        *shapes,
        "</svg>",
        sep="\n",
    )
