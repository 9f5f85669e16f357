"""The trainer's grip on one process that it started, directly or through the fork server."""

import contextlib
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker, util
from multiprocessing.connection import wait
from typing import Any

from stoker._backends.local.process_setup import group_signals_held
from stoker._backends.local.worker import Sockets
from stoker._transport.channel import Channel, keep_from_children
from stoker._transport.platform import Platform
from stoker._util.patching import attribute_set, items_set

# What the fork server writes to a report socket for a process that it started.
_NOTICE = re.compile(rb"\0(pid|exit|spawned) (-?\d+)\n")

# A stack is printed innermost first, and below the worker's loop it tells the user nothing.
_OWN_FRAMES = re.compile(
    r'^  File "[^"]*stoker[/\\]_worker[/\\](logical_worker|worker_loop)\.py.*(\n  .*)*', re.M
)


def notice(kind: str, number: int) -> bytes:
    return f"\0{kind} {number}\n".encode()


class ChildProcess:
    """A process, and this side of its sockets.

    It also serves as the `multiprocessing.Process` that code written for torch's iterator expects.
    """

    def __init__(self, platform: Platform) -> None:
        pairs = [socket.socketpair() for _ in Sockets._fields]
        self.ours = Sockets(*(keep_from_children(ours) for ours, _ in pairs))
        self._theirs = [theirs for _, theirs in pairs]
        for ours, theirs in pairs:  # Whatever `socket.setdefaulttimeout` says.
            ours.setblocking(False)
            theirs.setblocking(True)
        self.channel = Channel(self.ours.channel)
        self.process: Any = None
        self._platform = platform
        self._numbers: dict[bytes, int] = {}  # By the kinds of `_NOTICE`.
        self._said = b""
        self._owner = os.getpid()
        # multiprocessing would end it with SIGTERM and wait, but it outlasts SIGTERM. This also
        # holds the object, so that no collector closes a socket early.
        self._at_exit = util.Finalize(None, self.close, exitpriority=10)

    def start(self, method: str, target: Callable[..., None], *arguments: Any) -> None:
        """Run `target(ends, *arguments)` in a direct child, by "fork" or "spawn"."""
        self._numbers[b"spawned"] = method == "spawn"
        ends = Sockets(*self.hand_over_their_ends())
        with ends.channel, ends.lifeline, ends.report:
            self.process = start_process(method, target, ends, *arguments)

    def hand_over_their_ends(self) -> list[socket.socket]:
        ends, self._theirs = self._theirs, []
        return ends

    def read_report(self, timeout: float = 0) -> bool:
        """Whether there may be more to come."""
        try:
            if timeout > 0:
                wait([self.ours.report], timeout)
            data = self.ours.report.recv(1 << 16)
        except BlockingIOError:
            return True
        except (OSError, ValueError):
            return False
        self._numbers.update((kind, int(number)) for kind, number in _NOTICE.findall(data))
        self._said = (self._said + _NOTICE.sub(b"", data))[-(1 << 16) :]
        return bool(data)

    def known_pid(self) -> int | None:
        """None until the fork server has told it."""
        if self.process is not None:
            return int(self.process.pid)
        self.read_report()
        return self._numbers.get(b"pid")

    @property
    def pid(self) -> int | None:
        deadline = time.monotonic() + 60
        while self.known_pid() is None and self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.known_pid()

    def is_spawned(self) -> bool:
        """Whether it is known to be a new interpreter."""
        return self.known_pid() is not None and bool(self._numbers.get(b"spawned"))

    def is_alive(self) -> bool:
        if self.process is not None:
            return self.process.exitcode is None
        return self.read_report() and b"exit" not in self._numbers

    @property
    def exitcode(self) -> int | None:
        if self.is_alive():
            return None
        return self._numbers.get(b"exit") if self.process is None else self.process.exitcode

    def last_words(self) -> str:
        self.read_report()
        said, self._said = self._said, b""
        text = said.decode(errors="replace").partition("\nExtension modules:")[0]
        return _OWN_FRAMES.sub("", text).strip()

    def stack(self) -> str:
        if (pid := self.known_pid()) is None:
            return ""
        self.last_words()
        with contextlib.suppress(OSError):
            self._platform.ask_for_stack(pid, self.ours.lifeline)
        patience = 2.0
        while wait([self.ours.report], patience) and self.read_report():
            patience = 0.1
        return self.last_words()

    def hang_up(self) -> None:
        """Let the process finish by itself."""
        with contextlib.suppress(OSError):
            self.ours.channel.shutdown(socket.SHUT_WR)

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the process to exit, and say whether it has."""
        deadline = time.monotonic() + (1e6 if timeout is None else timeout)
        while self.is_alive():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if self.process is not None:
                self.process.join(min(left, 0.05))
            else:
                self.read_report(left)
        return True

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
        elif self.is_alive() and (pid := self.pid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    terminate = kill

    def end(self) -> str:
        """Kill the process if it still runs, and say how it ended."""
        if self._owner != os.getpid() or self.ours.lifeline.fileno() < 0:
            return "was ended"
        with contextlib.suppress(OSError):
            self.ours.lifeline.shutdown(socket.SHUT_RDWR)
        self.ours.lifeline.close()
        exited = False
        if (pid := self.known_pid()) is not None:
            self.kill()
            exited = self.join(5)  # A process that is stuck in the kernel cannot be waited for.
        code = self.exitcode
        if self.process is not None:
            self._numbers.update({b"pid": pid or 0, b"exit": code or 0})
            process, self.process = self.process, None
            if exited:
                process.close()
        self.read_report()
        for end in self.hand_over_their_ends():
            end.close()
        if code is not None and code < 0:
            return f"(pid {pid}) is killed by signal: {signal.strsignal(-code)}"
        return f"(pid {pid}) exited unexpectedly" + (f" with exit code {code}" if code else "")

    def close(self) -> None:
        self.end()
        self.channel.close()
        self.ours.report.close()
        self._at_exit.cancel()


_starting = threading.RLock()  # A start changes the process's settings for a moment.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_starting._at_fork_reinit)  # type: ignore[attr-defined]


def start_process(method: str, target: Callable[..., None], *arguments: Any) -> Any:
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=target, args=arguments, daemon=True)
    if method != "fork" and os.name == "posix":
        resource_tracker.ensure_running()  # Starting it would unblock the signals.
    # A daemon may have no children, since they would be orphaned; these die with their parent.
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    # Without these names multiprocessing does not run the script again. stoker decides that.
    script = vars(sys.modules["__main__"])
    hidden = {
        name: None for name in ("__spec__", "__file__") if method != "fork" and name in script
    }
    with (
        _starting,
        items_set(config, {"daemon": False}),
        items_set(script, hidden),
        group_signals_held(),
        _interruptions_kept(),
    ):
        process.start()
    return process


@contextlib.contextmanager
def _interruptions_kept() -> Iterator[None]:
    """Python drops what is raised in a fork's callbacks, also by the handler of a signal.

    Holding the signals does not prevent that, since any other thread may receive them.
    """
    dropped: list[BaseException] = []
    usual, starter = sys.unraisablehook, (os.getpid(), threading.get_ident())

    def keep(unraisable: Any) -> None:
        ending = isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit)
        if ending and starter == (os.getpid(), threading.get_ident()):
            dropped.append(unraisable.exc_value)
        else:
            usual(unraisable)

    with attribute_set(sys, "unraisablehook", keep):
        yield
    if dropped:
        raise dropped[0]
