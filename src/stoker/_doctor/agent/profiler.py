"""Samples the line that each loading thread is on, and whether it runs or waits there.

Profilers that read another process's memory need ptrace, which most hosts keep for root, so this
is a thread of the process itself. It holds no lock, and so is safe at a fork.
"""

import _thread
import os
import random
import re
import sys
import time
from types import CodeType, FrameType
from typing import Any

from stoker._doctor.agent import places
from stoker._doctor.agent.clocks import read_proc, run_state
from stoker._doctor.agent.sample_steps import key_in, step_of
from stoker._doctor.agent.state import State, careful
from stoker._doctor.trace import KEY_IS_COLLATING, WORK_IS_BATCH, WORK_KEY, WORK_SINCE, StackSample

_INTERVAL = 0.04
_LONGEST_INTERVAL = 0.25
_GROWTH = 0.025  # Of the interval, with each sample.
_BRIEF_SWITCH = 0.0002
_STALL_SECONDS = 0.7
_BETWEEN_DUMPS = 5.0
_IDLE_SECONDS = 2.0
_THREAD_CPU_CLOCK = 6  # Linux makes the id of such a clock from this and the thread's id.
_FOR_A_COMMAND = re.compile(rb"pipe|do_wait|poll")
_PLUMBING = (
    "stoker._doctor",
    "stoker._engine",
    "stoker._worker",
    "stoker._backends",
    "stoker._protocol",
    "stoker._util.events",
    "stoker._util.patching",
    "torch.utils.data._utils.fetch",
    "concurrent",
)


class Profiler:
    """A sampling profiler of the threads that load."""

    def __init__(self, agent: State, workers: int, earlier: float) -> None:
        """It samples less often if other workers have done so, for `earlier` seconds."""
        self.loading: dict[int, tuple[Any, int, Any]] = {}  # By thread: meter, id, base.
        self._agent = agent
        grown = min(_LONGEST_INTERVAL, _INTERVAL + _GROWTH * earlier)
        self._interval = max(grown, _INTERVAL * workers / 4)
        self._jitter = random.Random(os.getpid())
        self._running = self._stopped = False
        self._clock = 0, 0.0, 0.0, 0.0  # The last thread seen, when, its CPU time and all threads'.
        self._switch_interval: float | None = None

    def start(self) -> None:
        if not self._running and not self._stopped:
            self._running = True
            _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._stopped = True
        self._restore_switching()

    @careful
    def _run(self) -> None:
        active = unchanged = time.monotonic()
        numbers, last = self._agent.board.numbers, None
        while not self._stopped and time.monotonic() - active < _IDLE_SECONDS:
            time.sleep(self._interval * (0.5 + self._jitter.random()))
            if not numbers[WORK_SINCE]:
                continue
            active, work = time.monotonic(), (numbers[WORK_SINCE], numbers[WORK_KEY])
            self._sample()
            if work == last and numbers[WORK_IS_BATCH]:
                self._name_sample()
                last = work = numbers[WORK_SINCE], numbers[WORK_KEY]
            if work != last:
                last, unchanged = work, active
            elif active - unchanged > _STALL_SECONDS:
                # A signal would do, but would also cut short a sleep in C code.
                unchanged = active + _BETWEEN_DUMPS
                self._agent.dump_stacks()
        self._running = False

    def _name_sample(self) -> None:
        """Read a stuck sample's key off its stack, since tiny samples are not noted one by one."""
        numbers = self._agent.board.numbers
        for thread, (meter, _, base) in list(self.loading.items()):
            for key in key_in(sys._current_frames().get(thread), base):
                numbers[WORK_IS_BATCH] = False
                meter.sample(key)

    def _sample(self) -> None:
        # This thread got the GIL when some call gave it up, and would blame that call for the
        # Python code before it. So let go, and take it back by force a random moment later.
        if len(self.loading) == 1:
            self._switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(_BRIEF_SWITCH)
            time.sleep(0.004 * self._jitter.random())
        frames = sys._current_frames()
        collating = self._agent.board.numbers[WORK_KEY] == KEY_IS_COLLATING
        seen = [
            (meter, native, _line(frames[thread], base), step_of(frames[thread], base))
            for thread, (meter, native, base) in list(self.loading.items())[-4:]
            if self._agent.board.numbers[WORK_SINCE] and thread in frames
        ]
        for thread in set(self.loading) - frames.keys():
            self.loading.pop(thread, None)
        del frames
        loading = {native for _, native, _ in list(self.loading.values())}
        for meter, native, (file, line, calls, ours), (step, pixels) in seen:
            placing = not file and ours.startswith("stoker._transport")
            phase = "collating" if collating else "placing" if placing else "loading"
            if file or not ours.startswith(("stoker._guards", "stoker._inspect", "stoker._system")):
                own, others = self._shares(native)
                state = "running" if own > 0.9 else _state(native, loading, others > 0.05)
                meter.lines[StackSample(file, line, calls, state, phase, step)] += self._interval
                if pixels:
                    meter.decoded(pixels)
        self._restore_switching()
        self._interval = min(self._interval * (1 + _GROWTH), max(self._interval, _LONGEST_INTERVAL))

    def _shares(self, thread: int) -> tuple[float, float]:
        """How much of the time since the last look this thread computed, and all the others.

        Unlike `_state`, this keeps the GIL.
        """
        if sys.platform != "linux":
            return 0.0, 0.0
        (earlier, then, cpu, total), now = self._clock, time.monotonic()
        try:
            clock = time.clock_gettime(~thread << 3 | _THREAD_CPU_CLOCK)
        except OSError:
            return 0.0, 0.0
        self._clock = thread, now, clock, time.process_time() - time.thread_time()
        own, others = clock - cpu, self._clock[3] - total - (clock - cpu)
        return (own / (now - then), others / (now - then)) if thread == earlier else (0.0, 0.0)

    def _restore_switching(self) -> None:
        usual, self._switch_interval = self._switch_interval, None
        if usual and sys.getswitchinterval() < 2 * _BRIEF_SWITCH:
            sys.setswitchinterval(usual + 1e-9)  # It is cut to whole microseconds.


def _line(frame: FrameType | None, base: CodeType | None) -> tuple[str, int, str, str]:
    """Return the user's innermost line, and the library function that it called.

    Last comes the outermost module that is no plumbing, which unlike those may be stoker's.
    """
    called = outermost = ""
    while frame and frame.f_code is not base:
        code = frame.f_code
        if places.is_own(code.co_filename):
            return code.co_filename, frame.f_lineno or code.co_firstlineno, called, outermost
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_PLUMBING):
            outermost = module
            called = called if module.startswith("stoker.") else f"{module}.{code.co_name}"
        frame = frame.f_back
    return "", 0, called, outermost


def _state(thread: int, loading: set[int], is_helped: bool) -> str:
    """Return what a thread is doing. It runs if it waits for the GIL, or for busy helpers."""
    status = run_state(folder := f"self/task/{thread}")
    if status in (b"R", b""):
        return "running" if status else "unknown"
    reason = read_proc(f"{folder}/wchan")
    if b"do_select" in reason:  # Python 3.10 sleeps by selecting from no descriptors.
        descriptors = read_proc(f"{folder}/syscall").split()[1:2]
        return "sleeping" if descriptors == [b"0x0"] else "waiting"
    if b"nanosleep" in reason or b"schedule_timeout" in reason:
        return "sleeping"
    helpers: list[str] = []
    if b"futex" in reason:  # A decoder's threads, or a pool's.
        others = {*map(str, loading), str(_thread.get_native_id())}
        helpers = [f"self/task/{one}" for one in _threads_of("self") if one not in others]
        # If they too wait only for each other or for the GIL, nobody waits for storage.
        reasons = (read_proc(f"{one}/wchan") for one in helpers)
        if is_helped and all(b"futex" in one or one in (b"", b"0") for one in reasons):
            return "running"
    elif _FOR_A_COMMAND.search(reason):
        commands = read_proc(f"{folder}/children").decode().split()
        helpers = [f"{pid}/task/{one}" for pid in commands for one in _threads_of(pid)]
    # The thread itself comes last, since a helper that has just finished has woken it.
    return "running" if any(run_state(one) == b"R" for one in (*helpers, folder)) else "waiting"


def _threads_of(process: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{process}/task")
    except OSError:
        return []
