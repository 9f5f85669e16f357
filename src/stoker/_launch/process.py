"""Runs a command so that its streams, signals and exit status are the launcher's."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psutil

from stoker._util.errors import StokerError

_POSIX = os.name == "posix"
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FORWARDED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_LISTENER = os.path.join(os.path.dirname(__file__), "signal_listener.py")


def become(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Replace this process by the command. Windows cannot, and returns its status instead."""
    if not _POSIX:
        with CommandProcess(command, environment) as child:
            while child.wait(0.2) is None:
                pass
        return child.status
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise StokerError(f"cannot run {command[0]}: {error.strerror}") from None


class CommandProcess:
    """A command that runs beside the launcher, in its process group and on its streams.

    A signal for the launcher is noted in `signals`, and `wait` passes it on unless the whole
    group got it, so that the command sees each signal once.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.signals: list[int] = []
        self._forwarded = 0
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in _FORWARDED:
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    self._handlers[number] = signal.signal(number, self._note)
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self._restore_handlers()
            raise StokerError(f"cannot run {command[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        self._listener = _start_listener(self.pid) if _POSIX else None

    def __enter__(self) -> "CommandProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._listener:
            self._listener.communicate(b"\0")
        self._restore_handlers()

    @property
    def status(self) -> int:
        """The exit status as a shell reports it: 128 plus the number of a fatal signal."""
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def wait(self, seconds: float) -> int | None:
        """Wait at most `seconds`. Returns the exit code, negative for a signal, or None."""
        end = time.monotonic() + seconds
        while True:
            arrived = len(self.signals)
            if self._process.poll() is not None or time.monotonic() >= end:
                return self._process.returncode
            time.sleep(min(0.05, seconds))  # Also lets a group's signal reach the listener.
            for number in self.signals[self._forwarded : arrived]:
                if _POSIX and not self._reached_group(number):
                    self._process.send_signal(number)
            self._forwarded = arrived

    def stop(self, others: Iterable[psutil.Process] = ()) -> None:
        """End the command, its descendants, and `others` that it has orphaned."""
        tree = []
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = psutil.Process(self.pid).children(recursive=True)
            self._process.terminate()
        end_processes([*tree, *others])
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _note(self, number: int, frame: object) -> None:
        self.signals.append(number)

    def _reached_group(self, number: int) -> bool:
        assert self._listener and self._listener.stdin and self._listener.stdout
        try:
            self._listener.stdin.write(bytes([number]))
            return self._listener.stdout.read(1) == b"\1" and os.getpgid(self.pid) == os.getpgrp()
        except OSError:
            return False

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end_processes(processes: Sequence[psutil.Process], grace: float = 3.0) -> None:
    """Ask processes to end, in order, and kill those that do not."""
    for action in ("terminate", "kill"):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                getattr(process, action)()
        end = time.monotonic() + grace
        while (processes := list(filter(is_alive, processes))) and time.monotonic() < end:
            time.sleep(0.02)


def _start_listener(command: int) -> "subprocess.Popen[bytes]":
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    try:
        arguments = [sys.executable, "-I", "-S", _LISTENER, str(command)]
        return subprocess.Popen(arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
