"""The page's charts, as inline SVG."""

import itertools
import math
from collections.abc import Iterator
from html import escape

from stoker._doctor.findings.finding import duration
from stoker._doctor.run import Run
from stoker._doctor.timeline import Lane, LaneKey
from stoker._util.sizes import format_bytes

_WIDTH, _LEFT, _RIGHT, _AXIS = 960, 132, 16, 22
_PLOT = _WIDTH - _LEFT - _RIGHT
_SHADES = 6


def _lanes(run: Run) -> list[tuple[str, LaneKey, Lane]]:
    order = {number: at for at, number in enumerate(run.loaders, 1)}
    named = []
    for key, lane in run.timeline.lanes.items():
        rank, loader, worker = key
        name = "training loop" if loader is None else f"worker {worker}"
        if loader is not None and len(order) > 1:
            name = f"L{order[loader]} {name}"
        if len(run.ranks) > 1:
            name = f"rank {rank} {name.removeprefix('training ')}"
        named.append(((rank, order.get(loader or -1, 0), worker or 0), name, key, lane))
    return [row[1:] for row in sorted(named, key=lambda row: row[0]) if row[3].last]


def _span(run: Run) -> float:
    return max(run.timeline.width, *(lane.last for lane in run.timeline.lanes.values()))


def _ticks(top: float, count: int) -> list[float]:
    unit = 10 ** math.floor(math.log10(top / count))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= top / count)
    return [step * at for at in range(int(top / step) + 1)]


def _svg(label: str, height: float, span: float, parts: list[str]) -> str:
    size, unit = (3600, "h") if span > 14400 else (60, "min") if span > 240 else (1, "s")
    axis = "".join(
        f'<line class="grid" x1="{x:.1f}" x2="{x:.1f}" y1="0" y2="{height + 4}"/>'
        f'<text x="{x:.1f}" y="{height + 17}" text-anchor="middle">{tick:g} {unit}</text>'
        for tick in _ticks(span / size, 10)
        for x in [_LEFT + _PLOT * tick * size / span]
    )
    box = f"0 0 {_WIDTH} {height + _AXIS}"
    return f'<svg role="img" aria-label="{label}" viewBox="{box}">{axis}{"".join(parts)}</svg>'


def _runs(lane: Lane, width: float) -> Iterator[tuple[float, float, int]]:
    """Join neighbouring bins of one shade."""
    at = 0
    for shade, bins in itertools.groupby(
        min(_SHADES, round(_SHADES * one / width)) for one in lane.busy
    ):
        start, at = at, at + len(list(bins))
        if shade:
            yield start * width, min(at * width, lane.last), shade


def activity(run: Run) -> str:
    lanes = _lanes(run)
    if not lanes:
        return ""
    span, parts, y = _span(run), [], 0
    scale, compact = _PLOT / span, len(lanes) > 16
    for at, (name, (_, loader, _), lane) in enumerate(lanes):
        height = 22 if loader is None else 5 if compact else 14
        back, front = ("step", "wait") if loader is None else ("idle", "work")
        cells = [(lane.first, lane.last, _SHADES, back)]
        cells += [(*cell, front) for cell in _runs(lane, run.timeline.width)]
        parts.append(f"<g><title>{name}: {front}ing for {duration(sum(lane.busy))}</title>")
        parts += [
            f'<rect class="{kind}" x="{_LEFT + start * scale:.1f}" y="{y}" height="{height}" '
            f'width="{max(0, end - start) * scale:.1f}" opacity="{shade / _SHADES:.2f}"/>'
            for start, end, shade, kind in cells
        ]
        if height > 5 or at % 3 == 2:
            parts.append(
                f'<text x="{_LEFT - 8}" y="{y + height / 2 + 4}" text-anchor="end">{name}</text>'
            )
        parts.append("</g>")
        y += height + (1 if height == 5 else 4)
    return _svg("Timeline of steps and workers", y, span, parts)


def memory(run: Run) -> str:
    lanes = _lanes(run)
    top = 1.08 * max((one or 0 for _, _, lane in lanes for one in lane.memory), default=0)
    if not top:
        return ""
    span, height, parts = _span(run), 140, []
    for tick in _ticks(top, 5):
        y = height * (1 - tick / top)
        parts.append(
            f'<line class="grid" x1="{_LEFT}" x2="{_LEFT + _PLOT}" y1="{y:.1f}" y2="{y:.1f}"/>'
            f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{format_bytes(tick)}</text>'
        )
    for name, (_, loader, _), lane in lanes:
        points = " ".join(
            f"{_LEFT + _PLOT * min(1, (at + 0.5) * run.timeline.width / span):.1f},"
            f"{height * (1 - size / top):.1f}"
            for at, size in enumerate(lane.memory)
            if size is not None
        )
        peak = format_bytes(max(size or 0 for size in lane.memory))
        parts.append(
            f'<polyline class="{"step" if loader is None else "work"}" points="{points}">'
            f"<title>{escape(name)}: at most {peak}</title></polyline>"
        )
    return _svg("Memory of each process over time", height, span, parts)
