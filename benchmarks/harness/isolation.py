"""One measurement in a fresh process, under caps, with its peak memory (Linux).

Extra memory is the growth of the host's anonymous and shared memory, so nothing else should run.
The kernel keeps those counts at no cost, so they can be read often enough to catch a brief peak.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

Figures = dict[str, Any]
MB = 10**6
TICK_SECONDS = 0.01


def host_bytes() -> int:
    """The anonymous memory of all processes, plus memfd and /dev/shm, mapped or not."""
    text = Path("/proc/meminfo").read_text()
    counts = (text.split(f"\n{name}:", 1)[1].split(None, 1)[0] for name in ("AnonPages", "Shmem"))
    return 1024 * sum(map(int, counts))


class Meter:
    """A measurement's handle on the process that watches its memory."""

    def __init__(self, watcher: Connection) -> None:
        self._watcher = watcher

    def start(self) -> None:
        """Count memory from here on."""
        gc.collect()
        self._watcher.send("start")
        self._watcher.recv()


def _watch(child: Connection, seconds: float, memory: float) -> Figures:
    deadline, before = time.monotonic() + seconds, host_bytes()
    base, peak = None, 0
    while time.monotonic() < deadline:
        if child.poll(TICK_SECONDS):
            try:
                message = child.recv()
            except EOFError:
                return {"failed": "its process died"}
            if isinstance(message, dict):
                return message | ({"extra_mb": (peak - base) / MB} if base else {})
            base = peak = host_bytes()
            child.send(None)
        peak = max(peak, host_bytes())
        if peak - before > memory:
            return {"failed": f"stopped at {memory / 1e9:.3g} GB"}
    return {"failed": f"stopped at {seconds:.0f} s"}


def _run(measure: Callable[[Meter], Figures], watcher: Connection) -> None:
    os.setpgid(0, 0)
    try:
        figures = measure(Meter(watcher))
    except Exception as error:
        traceback.print_exc()
        figures = {"failed": type(error).__name__}
    watcher.send(figures)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _end_group(leader: int) -> None:
    family = [psutil.Process(leader), *psutil.Process(leader).children(recursive=True)]
    # SIGTERM first: multiprocessing's tracker outlives it and removes named segments.
    for number, patience in ((signal.SIGTERM, 0.5), (signal.SIGKILL, 10)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, number)
        deadline = time.monotonic() + patience
        while any(map(_is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.01)


def isolated(
    measure: Callable[[Meter], Figures], *, seconds: float = 120, memory: float = 8e9
) -> Figures:
    """Run `measure` in a forked child, which saves importing torch again.

    Adds "extra_mb" if it started its meter. Past a cap, the only figure is "failed".
    """
    sys.stdout.flush()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_run, args=(measure, theirs))
    child.start()
    theirs.close()
    try:
        return _watch(ours, seconds, memory)
    finally:
        assert child.pid is not None
        _end_group(child.pid)
        child.join()
        ours.close()
