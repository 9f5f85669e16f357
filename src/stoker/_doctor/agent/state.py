"""What the agent knows about the process that it is in. A fork starts it afresh."""

import contextlib
import faulthandler
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stoker._doctor import trace
from stoker._util import patching

# Measuring a batch in detail takes a fraction of a millisecond. Where batches come faster than
# QUICK, that is done only now and then, and the rest are only timed.
QUICK = 0.01

_Function = TypeVar("_Function", bound=Callable[..., Any])


def detail_gap(age: float) -> float:
    """Return the time between two batches that are measured in detail. Evidence adds up."""
    return min(1.0, 0.08 + age / 20)


def flush_gap(age: float) -> float:
    """Return the time between two reports. It is short in a young process, which may soon end."""
    return min(1.0, max(0.05, min(age, 0.25), age / 10))


class _Calling(threading.local):
    """The innermost loader that this thread is inside."""

    loader: Any = None
    pinning = False


class State:
    """The agent of one process."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.calling = _Calling()
        self.ticket: dict[str, Any] | None = None  # Set in a worker: whose it is.
        self.loop: Any = None
        self.profiler: Any = None
        self.meter: Any = None  # The one that measured last.
        self.observer: Any = None
        self.in_detail: Any = None  # The loader whose wait is being taken apart.
        self.in_start: Any = None  # The loader whose epoch is starting.
        self.flushers: list[Callable[[], None]] = []
        self.forked_at = 0.0
        self.built_loader = False
        self.sending_seconds = 0.0
        self.stack_descriptor = -1
        self._board: trace.StatusPage | None = None

    @property
    def board(self) -> trace.StatusPage:
        if self._board is None:
            self._board = trace.StatusPage(self.folder)
            with contextlib.suppress(OSError):
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                self.stack_descriptor = os.open(trace.stack_file(self.folder, os.getpid()), flags)
                if trace.DUMP_SIGNAL:
                    faulthandler.register(trace.DUMP_SIGNAL, self.stack_descriptor)
        return self._board

    def add_sampler_time(self, seconds: float) -> None:
        if (watched := self.in_detail or self.in_start) is self.calling.loader:
            watched.totals["sampler" if self.in_detail else "start_sampler"] += seconds

    def send(self, kind: str, **fields: Any) -> None:
        trace.send(self.folder, kind, fields)

    def flush(self) -> None:
        for flusher in self.flushers:
            flusher()

    def dump_stacks(self) -> None:
        if self.stack_descriptor >= 0:
            faulthandler.dump_traceback(self.stack_descriptor)

    def close(self) -> None:
        if self.profiler:
            self.profiler.stop()
        if self.stack_descriptor >= 0:
            if trace.DUMP_SIGNAL:
                faulthandler.unregister(trace.DUMP_SIGNAL)
            os.close(self.stack_descriptor)
            self.stack_descriptor = -1


current: State | None = None
patches = contextlib.ExitStack()  # Closing it takes all the agent's wrappers off.


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    patching.wrap(owner, name, around, patches)


def with_agent(around: Callable[..., Any]) -> Callable[..., Any]:
    """Pass a wrapper the agent before its other arguments, or skip it if there is none."""

    def call(original: Any, /, *arguments: Any, **options: Any) -> Any:
        if current is None:
            return original(*arguments, **options)
        return around(current, original, *arguments, **options)

    return call


def careful(function: _Function) -> _Function:
    """Make a measurement's failure the doctor's problem, and not the watched program's."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            if current:
                current.send("trouble", text=f"{function.__qualname__}: {error!r}")
            return None

    return cast(_Function, guarded)


class Spans:
    """When something was busy, as [start, end, busy seconds], joined where they are close."""

    def __init__(self) -> None:
        self._spans: list[list[float]] = []

    def add(self, start: float, end: float, seconds: float | None = None) -> None:
        seconds = end - start if seconds is None else seconds
        if self._spans and end - self._spans[-1][0] < 0.01:
            self._spans[-1][1] = end
            self._spans[-1][2] += seconds
        else:
            self._spans.append([start, end, seconds])

    def take(self) -> list[list[float]]:
        spans, self._spans = self._spans, []
        return spans
