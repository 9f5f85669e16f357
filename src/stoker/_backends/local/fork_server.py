"""A clean process that pays for the imports once, and forks workers on request.

If an import has started an accelerator's driver, which no fork can use, it spawns them instead.
"""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import socket
import sys
import weakref
from multiprocessing.connection import wait
from typing import Any

from stoker._backends.local import process_setup, wire, worker
from stoker._backends.local.child import ChildProcess, notice, start_process
from stoker._backends.local.main_module import MainScript
from stoker._transport.channel import Channel, keep_from_children
from stoker._transport.platform import Platform, platform_named
from stoker._util.torch_private import lost_accelerator_in_fork

_running: "weakref.WeakValueDictionary[Any, ForkServer]" = weakref.WeakValueDictionary()


class ForkServer:
    """The trainer's handle on the server. Loaders share it, and it ends with the last of them."""

    @classmethod
    def shared(cls, platform: Platform, script: MainScript | None) -> "ForkServer":
        key = os.getpid(), platform.name, script
        fork_server = _running.get(key)
        if fork_server is None or not fork_server._child.is_alive():
            fork_server = _running[key] = cls(platform, script)
        return fork_server

    def __init__(self, platform: Platform, script: MainScript | None) -> None:
        self._child = ChildProcess(platform)
        self._unsent: list[socket.socket] = []
        weakref.finalize(self, self._child.close).atexit = False
        self._child.start("spawn", _serve, platform.name, script, wire.InheritedState.here())

    def fork(self, child: ChildProcess, modules: list[str]) -> None:
        """Have a worker started on the child's sockets, once `modules` are imported."""
        request = pickle.dumps((modules, wire.InheritedState.here()))
        ends = [keep_from_children(end) for end in child.hand_over_their_ends()]
        self._child.channel.post(request, [end.fileno() for end in ends])
        self._unsent += ends
        self.flush()

    def flush(self) -> None:
        """While the fork server imports, its socket may be too full for further requests."""
        if self._unsent and self._child.channel.flush():
            while self._unsent:
                self._unsent.pop().close()

    def stack(self) -> str:
        return self._child.stack()


def _serve(
    ends: worker.Sockets, platform_name: str, script: MainScript | None, start: wire.InheritedState
) -> None:
    platform = platform_named(platform_name)
    worker.settle_in(ends, platform)
    trouble = worker.try_to_import(script)
    importlib.import_module("stoker._backends.local.payload")
    channel = Channel(ends.channel)
    running: dict[int, tuple[Any, socket.socket]] = {}
    with contextlib.suppress(EOFError):
        while True:
            ready = wait([ends.channel, *running])
            for sentinel in running.keys() & ready:
                _report_exit(*running.pop(sentinel))
            for data in channel.receive() if ends.channel in ready else ():
                before, (modules, start) = start, pickle.loads(data)
                start.enter(before)
                theirs = worker.Sockets(*(socket.socket(fileno=channel.descriptor()) for _ in ends))
                _import_all(modules)
                if _fork_loses_accelerator(len(sys.modules)):
                    how: Any = "spawn", worker.run_spawned, platform_name, script, start
                else:
                    pools = process_setup.find_thread_pools()
                    how = "fork", worker.run_forked, platform, pools, None, trouble
                process = _start_worker(theirs, *how)
                running[process.sentinel] = process, keep_from_children(theirs.report)
    os._exit(0)  # The workers are the trainer's to end, not multiprocessing's.


def _import_all(modules: list[str]) -> None:
    for name in modules:
        if name not in sys.modules:
            importlib.invalidate_caches()
            with contextlib.suppress(Exception):  # The worker fails on it too, and reports it.
                importlib.import_module(name)
    process_setup.outlast_group_signals()
    gc.freeze()


def _start_worker(ends: worker.Sockets, method: str, target: Any, *arguments: Any) -> Any:
    process = start_process(method, target, ends, *arguments)
    ends.channel.close()
    ends.lifeline.close()
    with contextlib.suppress(OSError):
        ends.report.send(notice("spawned", int(method == "spawn")) + notice("pid", process.pid))
    return process


@functools.lru_cache(maxsize=1)
def _fork_loses_accelerator(modules_loaded: int) -> bool:
    """A mere `torch.cuda.is_available()` in an import does that, and only a fork can tell."""
    trial = start_process("fork", lambda: os._exit(lost_accelerator_in_fork()))
    trial.join()
    with contextlib.closing(trial):
        return trial.exitcode == 1


def _report_exit(process: Any, report: socket.socket) -> None:
    process.kill()  # It may only have closed its sentinel.
    process.join()
    with report, contextlib.suppress(OSError):
        report.send(notice("exit", process.exitcode))
    process.close()
