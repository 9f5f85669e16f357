"""The watched processes as the operating system shows them."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from stoker._doctor import trace
from stoker._doctor.agent import state
from stoker._doctor.agent.clocks import read_proc, run_state
from stoker._launch.process import is_alive
from stoker._system.stacks import request_stack, without_plumbing

_PROFILER = os.path.join("stoker", "_doctor", "agent", "profiler.py")
_MOST_STACK_BYTES = 1 << 17


@dataclass
class Traced:
    """A watched process: a rank, or a worker of one of its loaders."""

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
        # A signal's handler reads other threads' frames without the GIL, and so may crash.
        if self.pid == os.getpid() and state.current:
            state.current.dump_stacks()
        elif self.activity and is_alive(self.handle):
            request_stack(self.pid, trace.DUMP_SIGNAL)

    def bytes_read(self) -> int:
        """Count what the main thread has read. The agent's own thread reads too."""
        words = read_proc(f"{self.pid}/task/{self.pid}/io").split()
        return int(words[1]) if words else 0


def unless_gone(question: Callable[..., Any], *arguments: Any) -> Any:
    """Return psutil's answer, or None if the process has ended or may not be looked at."""
    with contextlib.suppress(psutil.Error):
        return question(*arguments)


def cpu_seconds(process: psutil.Process) -> float:
    return sum((unless_gone(process.cpu_times) or ())[:2])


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
    threads = f"{process.pid}/task"
    return sum(run_state(f"{threads}/{one}") == b"R" for one in os.listdir(f"/proc/{threads}"))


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
