"""The report as one page that needs no script, font or other file."""

import html
import json
import textwrap
from importlib import resources
from typing import Any

from stoker._doctor.findings.finding import counted, duration
from stoker._doctor.report import charts
from stoker._doctor.report.source import lines_around, location, plain
from stoker._doctor.report.text import loader_line
from stoker._doctor.run import Run

_LOADERS_SHOWN = 6
_LONGEST_COMMAND = 200


def document(report: dict[str, Any], run: Run) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>stoker doctor: {_command(run)}</title>"
        "<style>body { margin: 0; } "
        "@media (prefers-color-scheme: dark) { body { background: #14181f; } }</style>"
        f"</head><body>{fragment(report, run)}</body></html>\n"
    )


def fragment(report: dict[str, Any], run: Run) -> str:
    verdict, share = report["verdict"], report["verdict"]["wait_share"]
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    amount = f"{duration(verdict['seconds'])} of loading, {counted(verdict['batches'], 'batch')}"
    parts = [
        f"<small>stoker doctor · <code>{_command(run)}</code> · {amount}</small>",
        f"<h1>{_text(verdict['text'])}</h1>",
    ]
    if share is not None:
        waiting, working = f"waiting for data {share:.0%}", f"training step {1 - share:.0%}"
        parts.append(_bar({"wait": (share, waiting), "step": (1 - share, working)}))
    parts += [f"<p>{_text(note)}</p>" for note in verdict["notes"]]
    if report["findings"] or verdict["enough_evidence"]:
        parts += [
            "<h2>Findings</h2>",
            *(list(map(_finding, report["findings"])) or ["<p>None.</p>"]),
        ]
    if activity := charts.activity(run):
        names = {"wait": "loop waits", "step": "loop works", "work": "worker loads", "idle": "idle"}
        parts += ["<h2>Timeline</h2>", _legend(names), activity]
    if memory := charts.memory(run):
        names = {"step": "training process", "work": "each worker's private growth"}
        parts += ["<h2>Memory</h2>", _legend(names), memory]
    numbered = sorted(enumerate(report["loaders"], 1), key=lambda pair: -pair[1]["wait_seconds"])
    if shown := [_loader(*pair) for pair in numbered[:_LOADERS_SHOWN] if pair[1]["samples"]]:
        parts += ["<h2>Where a sample's time goes</h2>", *shown]
    # The last two classes keep a notebook from reading dollar signs as mathematics.
    classes = "stoker-doctor tex2jax_ignore mathjax_ignore"
    return f'<style>{style}</style>\n<div class="{classes}">\n' + "\n".join(parts) + "\n</div>"


def _text(value: object) -> str:
    return html.escape(plain(str(value)))


def _command(run: Run) -> str:
    return _text(run.command[:_LONGEST_COMMAND] + "..." * (len(run.command) > _LONGEST_COMMAND))


def _legend(names: dict[str, str]) -> str:
    keys = "".join(f'<span><i class="{kind}"></i>{name}</span>' for kind, name in names.items())
    return f'<div class="legend">{keys}</div>'


def _bar(parts: dict[str, tuple[float, str]]) -> str:
    total = sum(size for size, _ in parts.values()) or 1
    parts = {kind: part for kind, part in parts.items() if part[0] >= total / 200}
    cells = "".join(
        f'<i class="{kind}" style="flex: {100 * size / total:.1f}" title="{name}"></i>'
        for kind, (size, name) in parts.items()
    )
    return f'<div class="bar">{cells}</div>' + _legend(
        {kind: name for kind, (_, name) in parts.items()}
    )


def _source(file: str | None, line: int | None) -> str:
    lines = lines_around(file, line, context=2)
    texts = textwrap.dedent("\n".join(text for _, text in lines)).split("\n")
    rows = []
    for (number, _), text in zip(lines, texts, strict=False):
        row = f"{number:>4}  {_text(text)}"
        rows.append(f"<mark>{row}</mark>" if number == line else row)
    return "<pre>{}</pre>".format("\n".join(rows)) if rows else ""


def _finding(finding: dict[str, Any]) -> str:
    evidence = dict(finding["evidence"])
    share, stacks = evidence.get("share_of_run"), evidence.pop("stacks", {})
    evidence.pop("lines", None)  # They are shown with the loader.
    cost = f'<small class="cost">{share:.0%} of the run</small>' if share else ""
    rows = "".join(
        f"<tr><td>{name.replace('_', ' ')}</td>"
        f"<td>{_text(value if isinstance(value, str) else json.dumps(value))}</td></tr>"
        for name, value in evidence.items()
    )
    dumps = "".join(
        f"<details{' open' * (not at)}><summary>Stack of {_text(name)}</summary>"
        f"<pre>{_text(stack)}</pre></details>"
        for at, (name, stack) in enumerate(stacks.items())
    )
    return (
        f"<article><h3><b>{finding['code']}</b>"
        f"<small>{_text(location(finding['file'], finding['line']))}</small>{cost}</h3>"
        f"<p>{_text(finding['message'])}</p>{_source(finding['file'], finding['line'])}"
        f"<p><b>Fix.</b> {_text(finding['fix'])}</p>{dumps}"
        f"<details><summary>Evidence</summary><table>{rows}</table></details></article>"
    )


def _loader(number: int, loader: dict[str, Any]) -> str:
    times = {
        kind: (ms, f"{kind.replace('_', ' ')} {duration(ms / 1000)}")
        for kind, ms in loader["ms_per_sample"].items()
    }
    rows = []
    for one in loader["lines"]:
        source = "".join(text.strip() for _, text in lines_around(one["file"], one["line"]))
        where = location(one["file"], one["line"]) if one["file"] else "in libraries"
        rows.append(
            f"<tr><td>{one['share']:.0%}</td><td>{_text(where)}</td>"
            f"<td><code>{_text(source or one['calls'])}</code></td></tr>"
        )
    title = f"<p><b>L{number}</b> {_text(loader_line(loader))}</p>"
    return f"{title}{_bar(times)}<table>{''.join(rows)}</table>"
