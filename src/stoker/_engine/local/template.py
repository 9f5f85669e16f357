"""A clean process that pays for the imports once, and forks workers on request.

If an import has started an accelerator's driver, which no fork can use, it spawns them instead.
"""

import contextlib
import functools
import gc
import importlib
import os
import socket
import sys
import weakref
from multiprocessing.connection import wait
from typing import Any, ClassVar, NamedTuple

from stoker._engine.local import hygiene, wire, worker
from stoker._engine.local.child import Child, notice, start_process
from stoker._engine.local.main_module import MainScript
from stoker._torch_private import lost_accelerator_in_fork
from stoker._transport.channel import Channel, keep_from_children
from stoker._transport.platform import Platform, platform_named


class _Request(NamedTuple):
    """Comes with the descriptors of the new worker's three sockets."""

    modules: list[str]
    surroundings: wire.Surroundings


class Template:
    """Shared by the loaders of a process, and ended when the last of them lets go."""

    _running: ClassVar["weakref.WeakValueDictionary[Any, Template]"] = weakref.WeakValueDictionary()

    @classmethod
    def shared(cls, platform: Platform, script: MainScript | None) -> "Template":
        key = os.getpid(), platform.name, script
        template = cls._running.get(key)
        if template is None or template._child.has_exited():
            template = cls._running[key] = cls(platform, script)
        return template

    def __init__(self, platform: Platform, script: MainScript | None) -> None:
        self._child = Child(platform)
        self._unsent: list[socket.socket] = []
        weakref.finalize(self, self._child.close).atexit = False
        self._child.start("spawn", _serve, platform.name, script, wire.Surroundings.here())

    def fork(self, child: Child, modules: list[str]) -> None:
        request = wire.encode(_Request(modules, wire.Surroundings.here()))
        ends = [keep_from_children(end) for end in child.hand_over_their_ends()]
        self._child.channel.post(request, [end.fileno() for end in ends])
        self._unsent += ends
        self.flush()

    def flush(self) -> None:
        """While the template imports, its socket may be too full for further requests."""
        if self._unsent and self._child.channel.flush():
            while self._unsent:
                self._unsent.pop().close()

    def stack(self) -> str:
        return self._child.stack()


def _serve(
    ends: worker.Ends, platform_name: str, script: MainScript | None, start: wire.Surroundings
) -> None:
    platform = platform_named(platform_name)
    worker.settle_in(ends, platform)
    trouble = worker.try_to_import(script)
    importlib.import_module("stoker._engine.local.payload")
    channel = Channel(ends.channel)
    running: dict[int, tuple[Any, socket.socket]] = {}
    with contextlib.suppress(EOFError):
        while True:
            ready = wait([ends.channel, *running])
            for sentinel in running.keys() & ready:
                _report_exit(*running.pop(sentinel))
            for data in channel.receive() if ends.channel in ready else ():
                request, _ = wire.decode(data)
                request.surroundings.enter(start)
                start = request.surroundings
                theirs = worker.Ends(*(socket.socket(fileno=channel.descriptor()) for _ in ends))
                _import_all(request.modules)
                process = _start_worker(theirs, platform, script, start, trouble)
                running[process.sentinel] = process, keep_from_children(theirs.report)
    os._exit(0)  # The workers are the trainer's to end, not multiprocessing's.


def _import_all(modules: list[str]) -> None:
    for name in modules:
        if name not in sys.modules:
            importlib.invalidate_caches()
            with contextlib.suppress(Exception):  # The worker fails on it too, and reports it.
                importlib.import_module(name)
    hygiene.outlast_group_signals()
    gc.freeze()


def _start_worker(
    ends: worker.Ends,
    platform: Platform,
    script: MainScript | None,
    start: wire.Surroundings,
    trouble: str | None,
) -> Any:
    if _fork_loses_accelerator(len(sys.modules)):
        process = start_process("spawn", worker.run_spawned, ends, platform.name, script, start)
        news = notice("spawned", 1)
    else:
        pools = hygiene.find_thread_pools()
        process = start_process("fork", worker.run_forked, ends, platform, pools, None, trouble)
        news = b""
    ends.channel.close()
    ends.lifeline.close()
    with contextlib.suppress(OSError):
        ends.report.send(news + notice("pid", process.pid))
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
