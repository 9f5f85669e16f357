"""Learning what an actor is doing when it cannot say: it is busy, stuck or dead.

An actor keeps its status and its stack dumps in two files on its node. A second, small actor on
that node reads them. This module imports no torch, so that the monitor starts fast.
"""

import mmap
import os
import tempfile
import time

import ray

from stoker._protocol.worker_status import WorkerStatus
from stoker._system.places import remove
from stoker._system.stacks import arm_stack_dumps, request_stack

_MOST_WORDS = 1 << 14
_DUMP_SECONDS = 2.0


def _paths(name: str) -> tuple[str, str]:
    """In Ray's folder for the session, since a killed actor cannot remove its files."""
    context = ray.get_runtime_context()
    if hasattr(context, "get_temp_dir") and hasattr(context, "get_session_name"):
        folder = os.path.join(context.get_temp_dir(), context.get_session_name())
    else:
        folder = tempfile.gettempdir()
    path = os.path.join(folder, f"stoker-{name}")
    return f"{path}.board", f"{path}.stacks"


class Traces:
    """The two files in which an actor keeps its status and its stack dumps."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        status_path, stacks_path = _paths(name)
        with open(status_path, "x+b", buffering=0) as file:
            file.write(bytes(WorkerStatus.size(threads)))
            self.status = WorkerStatus(memoryview(mmap.mmap(file.fileno(), 0)))
        self._stacks = open(stacks_path, "xb", buffering=0)  # noqa: SIM115
        arm_stack_dumps(self._stacks.fileno())

    def close(self) -> None:
        arm_stack_dumps(2)
        self._stacks.close()
        remove(*_paths(self._name))


class StokerNodeMonitor:
    """An actor that watches the loading actors of its node."""

    def __init__(self) -> None:
        self._heard: dict[str, int] = {}  # How much of each file of stacks was passed on.

    def activity(self, name: str) -> list[tuple[int, int]]:
        try:
            with open(_paths(name)[0], "rb") as file:
                return WorkerStatus(memoryview(file.read())).activity()
        except OSError:
            return []

    def stack(self, name: str, pid: int) -> str:
        self._new_words(name)
        if not (os.path.exists(_paths(name)[1]) and request_stack(pid)):
            return ""
        words, deadline = "", time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = self._new_words(name)
            if words and not more:
                break
            words += more
        return words

    def post_mortem(self, name: str) -> tuple[list[tuple[int, int]], str]:
        """A dead actor's last activity and its last words."""
        testimony = self.activity(name), self._new_words(name)
        self._heard.pop(name, None)
        remove(*_paths(name))
        return testimony

    def _new_words(self, name: str) -> str:
        try:
            with open(_paths(name)[1], "rb") as file:
                file.seek(self._heard.get(name, 0))
                words = file.read()
                self._heard[name] = file.tell()
        except OSError:
            return ""
        return words[-_MOST_WORDS:].decode(errors="replace")
