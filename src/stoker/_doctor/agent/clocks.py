"""Splits a thread's time into computing, waiting for a core, and waiting for something else."""

import os
import sys
import time
from io import FileIO
from types import SimpleNamespace
from typing import NamedTuple


class ClockReading(NamedTuple):
    """A thread's clocks and counters at one moment."""

    wall: float
    cpu: float
    queued: float  # Ready to run, with no core free.
    helpers: float  # The CPU time of other threads, and of commands that have finished.
    read_bytes: int
    disk_bytes: int
    files: int

    def since(self, earlier: "ClockReading") -> "ClockReading":
        return ClockReading(*(now - then for now, then in zip(self, earlier, strict=True)))  # type: ignore[arg-type]


# The files opened, or -1 until they are counted, and the bytes that the agent itself has read.
_counts = SimpleNamespace(files=-1, own_bytes=0)


def count_files() -> None:
    """Count the files that Python opens, from now on. An audit hook cannot be removed again."""
    if _counts.files < 0:
        _counts.files = 0
        sys.addaudithook(_on_audit)


def _on_audit(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open" and type(path := arguments[0]) is not int:
        _counts.files += not (type(path) is str and path.startswith("/proc/"))


def read_proc(name: str) -> bytes:
    """Return the beginning of a file in /proc, or nothing if it cannot be read."""
    try:
        with FileIO(f"/proc/{name}") as file:
            return file.read(512)
    except OSError:
        return b""


def run_state(thread: str) -> bytes:
    """Return the letter, such as R, for the state of the thread with this folder in /proc."""
    return read_proc(f"{thread}/stat").rpartition(b")")[2][1:2]


def _proc(name: str) -> list[bytes]:
    text = read_proc(name)
    _counts.own_bytes += len(text)
    return text.split()


def read(io_of: str | None) -> ClockReading:
    """Read this thread's clocks. `io_of` is the folder in /proc whose reads count."""
    own = _counts.own_bytes
    io = _proc(f"{io_of}/io") if io_of else []
    schedule, times = _proc("thread-self/schedstat"), os.times()
    cpu = time.thread_time()
    return ClockReading(
        time.monotonic(),
        cpu,
        int(schedule[1]) / 1e9 if schedule else 0.0,
        time.process_time() - cpu + times.children_user + times.children_system,
        int(io[1]) - own if io else 0,
        int(io[9]) if io else 0,
        _counts.files,
    )
