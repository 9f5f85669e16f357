"""The folder through which watched processes report to the doctor.

Each message is a small file, which the doctor deletes as it reads it, so the folder stays small.
Each process also keeps a board: a mapped page that says what it is doing right now, and that can
be read while the process is stuck.
"""

import contextlib
import json
import mmap
import os
import platform
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker._system.stacks import STACK_SIGNAL

FOLDER_VARIABLE = "STOKER_DOCTOR_TRACE"
DUMP_SIGNAL = STACK_SIGNAL - 1 if STACK_SIGNAL > 32 else STACK_SIGNAL

# A board's numbers. Times are `time.monotonic()`, which all processes share; 0 means "not now".
WAIT_SINCE, WAIT_LOADER, WAIT_IS_START, WORK_SINCE, WORK_KEY, WORK_IS_BATCH = range(6)
UNSENT_BATCHES = 6  # Those that the loop has got since its last message.
KEY_IS_TEXT, KEY_IS_COLLATING = float("inf"), float("-inf")
_NUMBERS, _BOARD_BYTES = 56, 256
_VERSION = 1


class Tally(dict[str, float]):
    """Sums by name, which are 0 until something is added."""

    def __missing__(self, name: str) -> float:
        return 0.0

    def add(self, amounts: dict[str, float]) -> None:
        for name, amount in amounts.items():
            self[name] += amount


class StackSample(NamedTuple):
    """Where a loading thread was seen."""

    file: str  # The user's innermost, or "".
    line: int
    calls: str
    state: str  # "running", "waiting", "sleeping" or "unknown".
    phase: str  # "loading", "collating", or "placing" a sample in its batch between two loads.
    step: str = ""  # Such as "decoding", or a transform's name.


def _stamp() -> str:
    """Name this host and its namespace of process ids, outside which an id means nothing."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{_VERSION} {platform.node()} {namespace}"


def prepare(folder: str) -> None:
    with open(os.path.join(folder, "stamp"), "w", encoding="utf-8") as file:
        file.write(_stamp())


def is_ours(folder: str) -> bool:
    try:
        with open(os.path.join(folder, "stamp"), encoding="utf-8") as file:
            return file.read() == _stamp()
    except OSError:
        return False


def send(folder: str, kind: str, fields: dict[str, Any]) -> None:
    now, pid = time.monotonic_ns(), os.getpid()
    text = json.dumps({"kind": kind, "pid": pid, "time": now / 1e9, **fields}, default=str)
    name = os.path.join(folder, f"{now:020}-{pid}")
    with contextlib.suppress(OSError):  # A full disk, or a doctor that has gone, is not the job's.
        with open(name, "wb", buffering=0) as file:
            file.write(text.encode())
        os.rename(name, name + ".json")


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def receive(folder: str) -> Iterator[dict[str, Any]]:
    for name in sorted(os.listdir(folder)):
        if name.endswith(".json"):
            path = os.path.join(folder, name)
            with open(path, "rb") as file:
                text = file.read()
            os.unlink(path)
            with contextlib.suppress(ValueError):  # Cut short by a full disk.
                yield json.loads(text)


def stack_file(folder: str, pid: int) -> str:
    return os.path.join(folder, f"{pid}.stack")


def question_file(folder: str, loader: int) -> str:
    """Where the doctor tells a loader's copy which settings to time."""
    return os.path.join(folder, f"{loader}.question")


def forget(folder: str, pid: int) -> None:
    for suffix in ("board", "stack"):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, f"{pid}.{suffix}"))


class StatusPage:
    """The writing side of this process's board."""

    def __init__(self, folder: str) -> None:
        try:
            with open(os.path.join(folder, f"{os.getpid()}.board"), "w+b", buffering=0) as file:
                file.write(bytes(_BOARD_BYTES))
                self._page = mmap.mmap(file.fileno(), _BOARD_BYTES)
        except (OSError, ValueError):
            self._page = mmap.mmap(-1, _BOARD_BYTES)
        self.numbers = memoryview(self._page)[:_NUMBERS].cast("d")

    def describe(self, text: str) -> None:
        room = _BOARD_BYTES - _NUMBERS
        self._page[_NUMBERS:] = text.encode(errors="replace")[:room].ljust(room, b"\0")
        self.numbers[WORK_KEY] = KEY_IS_TEXT


class Activity(NamedTuple):
    """What a process is doing, as read from its board."""

    wait_since: float
    wait_loader: int
    wait_is_start: bool
    work_since: float
    unsent_batches: int
    sample: int | None
    work: str


def read_board(folder: str, pid: int) -> Activity | None:
    try:
        with open(os.path.join(folder, f"{pid}.board"), "rb", buffering=0) as file:
            page = file.read(_BOARD_BYTES)
    except OSError:
        return None
    if len(page) < _BOARD_BYTES:
        return None
    numbers = memoryview(page)[:_NUMBERS].cast("d")
    waited, loader, start, worked, key, whole, unsent = numbers
    sample = None if abs(key) == KEY_IS_TEXT else int(key)
    text = page[_NUMBERS:].rstrip(b"\0").decode(errors="replace")
    text = "collate_fn" if key == KEY_IS_COLLATING else text
    work = (
        text if sample is None else f"{'the batch that begins with ' * bool(whole)}sample {sample}"
    )
    return Activity(waited, int(loader), bool(start), worked, int(unsent), sample, work)
