"""Forks of this process, in which a loader can be read without changing the original."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import stat
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

CAN_FORK = sys.platform == "linux"


def start(function: Callable[[], Any], kept: int = -1) -> int:
    """Call `function` in a fork that leads a process group, and return its id.

    Of this process's pipes and sockets, the fork has only the descriptor `kept`.
    """
    draws = random.getstate()  # A fork would seed it anew.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # That there are other threads.
        if pid := os.fork():
            return pid
    try:
        gc.freeze()  # The finalizers of the original's garbage must not run twice.
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {kept}:
            with contextlib.suppress(OSError):
                _let_go(descriptor)
        torch.set_num_threads(1)  # OpenMP's threads are gone.
        random.setstate(draws)
        function()
    finally:
        os._exit(0)


def _let_go(descriptor: int) -> None:
    """Share no offset, lock or connection with the original, and write to none of its logs."""
    import fcntl

    mode, access = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if descriptor <= 2 or (stat.S_ISREG(mode) and access & os.O_WRONLY):
        other = os.open(os.devnull, os.O_RDWR)
    elif stat.S_ISREG(mode):
        other = os.open(f"/proc/self/fd/{descriptor}", access & (os.O_RDWR | os.O_APPEND))
        os.lseek(other, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    elif stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
        other = os.open(os.devnull, os.O_PATH)  # Any use of it raises.
    else:
        return
    os.dup2(other, descriptor, inheritable=descriptor <= 2)
    os.close(other)


def result_of(function: Callable[[], Any], patience: float) -> Any:
    """What `function` returns in a fork. It is None if that raises, dies or takes too long."""
    inbox, outbox = multiprocessing.Pipe(duplex=False)
    with inbox:
        with outbox:
            pid = start(lambda: outbox.send(function()), outbox.fileno())
        try:
            return inbox.recv() if inbox.poll(patience) else None
        except EOFError:
            return None
        finally:
            os.kill(pid, signal.SIGKILL)  # It may not have its group yet.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
