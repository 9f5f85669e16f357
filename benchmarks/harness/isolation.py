"""One measurement in a fresh process, under caps, with its peak memory (Linux).

Extra memory is the growth of the process tree's anonymous PSS plus the growth of the host's
shared memory. The latter counts memfd and /dev/shm, mapped or not, so nothing else should run.

Reading PSS walks page tables, which takes milliseconds. So it is read continuously only while
the measurement says that no clock runs. Otherwise it is read when the host's own counters, which
are free, reach a new high, and then for at most 2% of one core.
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
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

Figures = dict[str, Any]
MB = 10**6
TICK_SECONDS = 0.02
DUTY_WHILE_TIMED = 0.02


def _bytes(path: str, *names: str) -> list[int]:
    text = Path(path).read_text()
    return [1024 * int(text.split(f"\n{name}:", 1)[1].split(None, 1)[0]) for name in names]


def _host_bytes() -> int:
    return sum(_bytes("/proc/meminfo", "AnonPages", "Shmem"))


def tree_bytes() -> int:
    """Anonymous PSS of this process and its descendants, plus the host's shared memory."""
    total, root = 0, psutil.Process()
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            total += _bytes(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon")[0]
    return total + _bytes("/proc/meminfo", "Shmem")[0]


class Meter:
    """A measurement's handle on the process that watches its memory."""

    def __init__(self, watcher: Connection) -> None:
        self._watcher = watcher

    def _tell(self, message: str) -> None:
        self._watcher.send(message)
        self._watcher.recv()

    def start(self) -> None:
        """Count memory from here on."""
        gc.collect()
        self._tell("start")

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """No clock runs in this block, so memory may be read as often as possible."""
        self._tell("untimed")
        yield
        self._tell("timed")


class _Peak:
    """The most memory that the process tree has gained since this was made."""

    def __init__(self) -> None:
        self.base, self.host_base = tree_bytes(), _host_bytes()
        self.extra = self.host_extra_when_read = 0
        self.next_reading = 0.0

    def sample(self, timed: bool) -> None:
        now, host_extra = time.monotonic(), _host_bytes() - self.host_base
        is_high = host_extra > 1.03 * self.host_extra_when_read + MB
        if not timed or (is_high and now >= self.next_reading):
            cpu = time.thread_time()
            self.extra = max(self.extra, tree_bytes() - self.base)
            self.host_extra_when_read = max(self.host_extra_when_read, host_extra)
            self.next_reading = now + (time.thread_time() - cpu) / DUTY_WHILE_TIMED


def _watch(child: Connection, seconds: float, memory: float) -> Figures:
    deadline, host_base = time.monotonic() + seconds, _host_bytes()
    peak, timed = None, True
    while time.monotonic() < deadline:
        if child.poll(TICK_SECONDS):
            try:
                message = child.recv()
            except EOFError:
                return {"failed": "its process died"}
            if isinstance(message, dict):
                return message | ({"extra_mb": peak.extra / MB} if peak else {})
            if message == "start":
                peak = _Peak()
            timed = message != "untimed"
            child.send(None)
        elif peak:
            peak.sample(timed)
        if _host_bytes() - host_base > memory:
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
