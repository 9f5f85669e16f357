"""`stoker doctor`: runs a command under watch, and reports on its loaders."""

import argparse
import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from stoker._cli.arguments import checked
from stoker._cli.tuning import tune
from stoker._doctor import trace
from stoker._doctor.findings.finding import counted, rounded
from stoker._doctor.findings.verdict import ENOUGH_SECONDS, has_enough_evidence
from stoker._doctor.report import Report, page, text
from stoker._doctor.run import Run
from stoker._doctor.startup import DOCTOR_VARIABLE, HOOK
from stoker._doctor.trials import ask
from stoker._doctor.watch import TICK, Watch
from stoker._launch import target
from stoker._launch.hooks import hooked_environment
from stoker._launch.process import CommandProcess, end_processes, is_alive
from stoker._util.errors import StokerError

_HUNG_STATUS = 124  # As `timeout` has it.
_LONGEST_SET_UP = 600.0  # Until the first loader starts: a model may have to be downloaded.
_TRIAL_SECONDS = 1.2
_OVERTIME = 4.0
_SECONDS_BEFORE_TUNING = 12.0
_LONGEST_FIRST_BATCH = 60.0
_IDLE_HANG = 60.0
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_seconds = checked(float, lambda seconds: 0 < seconds < math.inf, "a positive number of seconds")


def main(arguments: Sequence[str]) -> int:
    options, command = target.parse(_parser(), arguments)
    shown = ["python", *command[1:]] if command[0] == sys.executable else command
    run = Run(shlex.join(shown))
    run.target = command[1:] if command[0] == sys.executable else ["--", *command]
    if run.target and run.target[0].startswith("-") and not run.target[0].startswith(("-m", "--")):
        run.target = ["--", *shown]
    with tempfile.TemporaryDirectory(prefix="stoker-doctor-", ignore_cleanup_errors=True) as folder:
        trace.prepare(folder)
        variables = {trace.FOLDER_VARIABLE: folder, DOCTOR_VARIABLE: str(os.getpid())}
        with CommandProcess(command, hooked_environment(HOOK, variables)) as child:
            status = _supervise(child, Watch(run, folder, child.pid), options.seconds, options.tune)
            tunes = options.tune and run.loaders and run.ending != "interrupted"
            signals = len(child.signals)
            if not tunes:
                ask.time_the_advice(
                    run, folder, _TRIAL_SECONDS, lambda: len(child.signals) > signals
                )
            ask.dismiss(run)
            if not tunes:
                _write(Report(run), run, options)
                return status
    tuning = tune(command, run, (Report(run).prescription or {}).get("flags", {}))
    report = Report(run)
    report._tuning = tuning and rounded(tuning)
    _write(report, run, options)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker doctor",
        usage=f"%(prog)s [--seconds N] [--tune] [--json FILE] [--html FILE] {target.FORMS}",
        description="Run a script as it is, and say why its data loading is slow, leaks or hangs.",
    )
    add = parser.add_argument
    add("--seconds", type=_seconds, metavar="N", help="stop the script after N seconds of loading")
    add("--tune", action="store_true", help="also try settings for a minute, and name the fastest")
    add("--json", type=_output, metavar="FILE", help="write the report as JSON")
    add("--html", type=_output, metavar="FILE", help="write the report as one page, with charts")
    return parser


def _output(argument: str) -> Path:
    """Refuse now what would otherwise fail after a long run, or destroy the script."""
    path = Path(argument).absolute()
    if path.suffix in (".py", ".ipynb"):
        raise argparse.ArgumentTypeError(f"{argument} is source code: name a file for the report")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {argument}")
    return path


def _supervise(child: CommandProcess, watch: Watch, limit: float | None, tunes: bool) -> int:
    """Follow the command to its end, leave none of its loaders' processes, return its status."""
    seconds = limit or (_SECONDS_BEFORE_TUNING if tunes else None)
    run, launched, stop = watch.run, time.monotonic(), None
    while stop is None and child.wait(TICK) is None:
        watch.tick()
        interrupts = sum(number in _INTERRUPTS for number in child.signals)
        if interrupts > 1 or (interrupts and watch.is_stuck):
            stop = "interrupted"
        elif watch.cannot_start or (watch.is_hung and seconds is None):
            stop = "hung"
        elif seconds is None and run.loaders and watch.idle_seconds > _IDLE_HANG:
            stop = None if sys.stdin and sys.stdin.isatty() else "hung"  # Or it waits for a key.
        elif seconds and _is_time_up(watch, launched, seconds, limit is None):
            stop = "hung" if watch.is_stuck else "time"
        _progress(run)
    watch.conclude()
    ours = [one.handle for one in watch.traced.values()]
    if stop:
        child.stop([*ours, *watch.tree])
    else:
        end_processes([*ours, *watch.helpers])
        # multiprocessing's helpers leave by themselves. Anything else the script meant to leave.
        deadline = time.monotonic() + 1
        while any(map(is_alive, watch.tree)) and time.monotonic() < deadline:
            time.sleep(0.02)
    _progress(None)
    interrupt = next((number for number in child.signals if number in _INTERRUPTS), 0)
    run.status = None if stop else child.status
    run.ending = stop or ("interrupted" if interrupt else "failed" if run.status else "finished")
    stopped = {"time": 0, "hung": _HUNG_STATUS, "interrupted": 128 + interrupt}
    return stopped[stop] if stop else child.status


def _is_time_up(watch: Watch, launched: float, seconds: float, is_flexible: bool) -> bool:
    """A limit that the user did not set gives way to a slow start."""
    run, now = watch.run, time.monotonic()
    if not run.loaders:
        may_load = run.runs_python or not watch.idle_seconds
        return now - launched > seconds + _LONGEST_SET_UP * may_load
    over = now - run.timeline.origin - seconds
    if is_flexible and not run.batches and not watch.is_stuck:
        return over >= _LONGEST_FIRST_BATCH
    # A little longer settles whether a wait is a stall, and lets the last step's figures arrive.
    short = seconds >= ENOUGH_SECONDS and not has_enough_evidence(run) and not watch.is_stuck
    return over >= (_OVERTIME if watch.is_undecided or short else 0)


def _terminal_width() -> int:
    """A terminal that was never given a size has 0 columns, which Python 3.10 passes on."""
    return (shutil.get_terminal_size().columns or 80) - 1


def _progress(run: Run | None) -> None:
    """On a terminal, show a line below the cursor, which stays where the script left it."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return
    line = "stoker doctor: waiting for a loader" if run else ""
    if run and run.loaders:
        seconds = sum(rank.seconds for rank in run.ranks.values())
        waited = sum(rank.loop["wait"] for rank in run.ranks.values())
        line = (
            f"stoker doctor: {time.monotonic() - run.timeline.origin:.0f} s, "
            f"{counted(run.batches, 'batch')}, "
            f"{waited / (seconds or 1):.0%} waiting. Ctrl-C reports."
        )
    width = _terminal_width()
    # At the right edge, where the script's next line seldom reaches.
    sys.stderr.write(f"\x1bD\x1b[2K\x1b7\r\x1b[2m{line[:width]:>{width}}\x1b[0m\x1b8\x1bM")
    sys.stderr.flush()


def _write(report: Report, run: Run, options: argparse.Namespace) -> None:
    content, failure = report._as_json(), None
    outputs = [
        (options.json, lambda: json.dumps(content, indent=2) + "\n"),
        (options.html, lambda: page.render(content, run, whole_document=True)),
    ]
    for path, render in outputs:
        try:
            if path:
                path.write_text(render(), encoding="utf-8")
        except OSError as error:
            failure = StokerError(f"cannot write {path}: {error.strerror}")
    terminal = sys.stdout.isatty()
    width = min(110, _terminal_width()) if terminal else 100
    screen = text.render(content, max(40, width), terminal and not os.environ.get("NO_COLOR"))
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(OSError):  # A pipe or a terminal that has been closed.
        print(f"\n{screen}".encode(encoding, "replace").decode(encoding), flush=True)
    if failure:
        raise failure
