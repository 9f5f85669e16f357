"""Draw the results of `loader.py --json` as an SVG: `loader_chart.py RESULTS... > chart.svg`."""

from __future__ import annotations

import json
import statistics
import sys
from html import escape
from pathlib import Path

from loader_targets import is_peer

LEFT, WIDTH, ROW, BAR = 110, 470, 46, 12
COLOURS = {"stoker": "#d9480f", "the fastest peer": "#495057", "torch, 2 workers": "#adb5bd"}


def _rates(runs: dict[str, list[dict[str, float]]]) -> dict[str, float]:
    rates = {
        name: statistics.median(measured)
        for name, figures in runs.items()
        if (measured := [one["rate"] for one in figures if "rate" in one])
    }
    peers = [rate for name, rate in rates.items() if is_peer(name)]
    return dict(zip(COLOURS, (rates["stoker-2"], max(peers), rates["stock-2"]), strict=True))


def main(paths: list[str]) -> None:
    jobs = {}
    for path in paths:
        jobs |= json.loads(Path(path).read_text())["jobs"]
    height = 64 + ROW * len(jobs)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{height}"', end=" ")
    print('font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>')
    print('<text x="10" y="18">Samples a second with 2 workers. Each job has its own scale.</text>')
    for number, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 140 * number
        print(f'<rect x="{x}" y="30" width="10" height="10" fill="{colour}"/>')
        print(f'<text x="{x + 14}" y="39">{name}</text>')
    for row, (job, result) in enumerate(jobs.items()):
        rates, top = _rates(result["runs"]), 56 + ROW * row
        print(f'<text x="10" y="{top + 22}">{escape(job)}</text>')
        for number, (name, rate) in enumerate(rates.items()):
            y, width = top + BAR * number, round(WIDTH * rate / max(rates.values()))
            label = f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
            print(f'<rect x="{LEFT}" y="{y}" width="{width}" height="11" fill="{COLOURS[name]}"/>')
            print(f'<text x="{LEFT + width + 4}" y="{y + 10}" font-size="11">{label}</text>')
    print("</svg>")


if __name__ == "__main__":
    main(sys.argv[1:])
