"""The watched processes as the operating system shows them."""

import contextlib
import os
import re
import time
from dataclasses import dataclass, field

import psutil

from stoker._doctor import trace
from stoker._launch.process import is_alive
from stoker._system.stacks import request_stack, without_plumbing

_PROFILER = os.path.join("stoker", "_doctor", "agent", "profiler.py")
_MOST_STACK_BYTES = 1 << 17


@dataclass
class Traced:
    """A rank, or a worker of one of its loaders."""

    handle: psutil.Process
    rank: int
    parent: int | None = None
    loaders: set[int] = field(default_factory=set)
    activity: trace.Activity | None = None
    stack: str = ""
    stack_time: float = 0.0

    @property
    def pid(self) -> int:
        return self.handle.pid

    @property
    def name(self) -> str:
        role = "training process" if self.parent is None else "worker"
        return f"rank {self.rank} {role} (pid {self.pid})"

    def collect_stack(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            path = trace.stack_file(folder, self.pid)
            if os.path.getsize(path):
                with open(path, "r+", errors="replace") as file:
                    text = file.read(_MOST_STACK_BYTES)
                    file.truncate(0)
                self.stack, self.stack_time = _tidy(text), time.monotonic()

    def ask_for_stack(self) -> None:
        if self.activity and is_alive(self.handle):
            request_stack(self.pid, trace.DUMP_SIGNAL)

    def bytes_read(self) -> int:
        """Count what the main thread has read. The agent's own thread reads too."""
        try:
            with open(f"/proc/{self.pid}/task/{self.pid}/io", "rb") as file:
                return int(file.read().split()[1])
        except OSError:
            return 0


def find(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def cpu_seconds(process: psutil.Process) -> float:
    try:
        return sum(process.cpu_times()[:2])
    except psutil.Error:
        return 0.0


def parent(process: psutil.Process) -> int | None:
    try:
        return process.ppid()
    except psutil.Error:
        return None


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def crowd(processes: list[psutil.Process]) -> tuple[int, int, int]:
    """Count the threads that want a core now, their processes, and the cores those may use."""
    threads, busy, cores = 0, 0, set()
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):
            running = _running_threads(process)
            if running:
                threads, busy = threads + running, busy + 1
                cores |= set(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else set()
    return threads, busy, len(cores) or os.cpu_count() or 1


def _running_threads(process: psutil.Process) -> int:
    if not psutil.LINUX:
        return process.status() == psutil.STATUS_RUNNING if psutil.POSIX else 0
    running = 0
    for thread in os.listdir(f"/proc/{process.pid}/task"):
        with open(f"/proc/{process.pid}/task/{thread}/stat", "rb", buffering=0) as file:
            running += file.read(256).rpartition(b")")[2][1:2] == b"R"
    return running


def _tidy(dump: str) -> str:
    """Keep each thread's latest stack, main thread first, without the doctor's own frames."""
    threads = {}
    pattern = r"^(?:Current t|T)hread (\w+).*\n((?:  .*\n)+)"
    for thread, frames in re.findall(pattern, dump, re.MULTILINE):
        if _PROFILER not in frames:
            threads[thread] = without_plumbing(frames)
    return "".join(
        f"Thread {number} (most recent call first):\n{frames}"
        for number, frames in enumerate(reversed(threads.values()), 1)
    )
