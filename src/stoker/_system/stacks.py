"""Tools for a process that makes no progress, which tell what it waits for and where."""

import contextlib
import faulthandler
import os
import re
import signal

_FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221, "s390x": 238}
_FUTEX_WAITS = (0, 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET
_FUTEX_PRIVATE = 128
_PLUMBING = re.compile(
    r'^  File "(<frozen importlib|[^"]*[/\\](importlib|stoker[/\\]_[a-z]+)[/\\]).*(\n    .*)*\n?',
    re.M,
)
_IGNORED_BY_DEFAULT = getattr(signal, "SIGURG", 0)


def _caught_signals(pid: int | str) -> int | None:
    """A mask of the signals that a process handles, or None where the system does not tell."""
    try:
        mask = re.search(r"^SigCgt:\s*(\w+)", _read(pid, "status"), re.MULTILINE)
    except OSError:
        return None
    return mask and int(mask[1], 16)


def _read(pid: int | str, name: str) -> str:
    with open(f"/proc/{pid}/{name}", encoding="latin-1") as file:
        return file.read()


# SIGUSR1 and SIGUSR2 belong to schedulers and users. A real-time signal kills a process that is
# not armed yet, so it serves only where that can be seen: on Linux, but not on gVisor.
STACK_SIGNAL = _IGNORED_BY_DEFAULT if _caught_signals("self") is None else signal.SIGRTMAX - 5


def without_plumbing(stack: str) -> str:
    """A stack's text without the frames of stoker and importlib, unless it has no others."""
    kept = _PLUMBING.sub("", stack)
    return kept if 'File "' in kept else stack


def waits_on_own_lock(pid: int) -> bool:
    """Tell whether every thread of `pid` waits, with no timeout, for another of its threads.

    Nothing outside the process can end such a wait. False wherever the system does not tell.
    """
    try:
        switches = _context_switches(pid)
        if not all(_waits_for_ever(_read(pid, f"task/{tid}/syscall")) for tid in switches):
            return False
        # Threads that hand work to each other can each be caught waiting.
        return bool(switches) and switches == _context_switches(pid)
    except (OSError, ValueError):
        return False


def arm_stack_dumps(descriptor: int) -> None:
    """Write every thread's stack to `descriptor` on a crash, and when `request_stack` asks."""
    faulthandler.enable(descriptor, all_threads=True)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)


def request_stack(pid: int, number: int = STACK_SIGNAL) -> bool:
    """Ask a process for its stacks. False if it is gone or not yet armed, and so was not asked."""
    caught = _caught_signals(pid) or 0
    with contextlib.suppress(OSError):
        if number and (number == _IGNORED_BY_DEFAULT or caught >> (number - 1) & 1):
            os.kill(pid, number)
            return True
    return False


def _context_switches(pid: int) -> dict[str, list[str]]:
    return {
        tid: re.findall(r"ctxt_switches:\s*(\d+)", _read(pid, f"task/{tid}/status"))
        for tid in os.listdir(f"/proc/{pid}/task")
    }


def _waits_for_ever(call: str) -> bool:
    words = call.split()
    if len(words) < 5 or int(words[0]) != _FUTEX_CALLS.get(os.uname().machine):
        return False
    operation, timeout = int(words[2], 16), int(words[4], 16)
    return operation & 127 in _FUTEX_WAITS and bool(operation & _FUTEX_PRIVATE) and not timeout
