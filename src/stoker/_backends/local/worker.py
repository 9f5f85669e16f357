"""A local worker process, from its first instruction to its last."""

import contextlib
import gc
import socket
import traceback
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

from stoker._backends.local import process_setup, wire
from stoker._backends.local.main_module import MainScript, import_main
from stoker._inspect.handles import reopen_read_files
from stoker._protocol.messages import CannotStart, Done, Reply, WorkerSpec
from stoker._protocol.worker_status import STARTING, Stopped, WorkerStatus
from stoker._transport.channel import Channel, keep_from_children
from stoker._transport.platform import Platform, platform_named
from stoker._transport.segment import Segment
from stoker._transport.slots import new_slot_id, slot_capacity
from stoker._worker.worker_loop import WorkerLoop


class Sockets(NamedTuple):
    """One side of the three sockets between the trainer and a child."""

    channel: socket.socket
    lifeline: socket.socket
    report: socket.socket


def settle_in(ends: Sockets, platform: Platform) -> None:
    for end in ends:
        keep_from_children(end)
    ends.channel.setblocking(True)
    ends.report.setblocking(True)
    platform.tie_to_parent(ends.lifeline, ends.report)
    process_setup.outlast_group_signals()


def try_to_import(script: MainScript | None) -> str | None:
    """Import the trainer's script, and say what went wrong if anything did."""
    try:
        if script is not None:
            import_main(script)
    except BaseException:
        return f"Importing the script failed in a new process:\n{traceback.format_exc()}"
    finally:
        process_setup.outlast_group_signals()  # The script may have set handlers of its own.
    return None


def run_forked(
    ends: Sockets,
    platform: Platform,
    thread_pools: list[Any],
    specs: Sequence[WorkerSpec] | None,
    trouble: str | None = None,
) -> None:
    gc.freeze()  # The collector would copy the parent's pages, and run its finalizers.
    settle_in(ends, platform)
    process_setup.drop_inherited_free_heap()
    reopen_read_files({str(spec.name): spec.dataset for spec in specs or ()})
    _Worker(ends.channel, platform, specs, thread_pools).serve(trouble, None)


def run_spawned(
    ends: Sockets, platform_name: str, script: MainScript | None, start: wire.InheritedState
) -> None:
    platform = platform_named(platform_name)
    settle_in(ends, platform)
    _Worker(ends.channel, platform, None, None).serve(try_to_import(script), start)


class _Worker:
    """The `Connection` of a worker loop whose trainer is on this machine."""

    def __init__(self, end: socket.socket, platform: Platform, specs: Any, pools: Any) -> None:
        """The jobs and the thread pools are those from before a fork, or None."""
        self._channel = Channel(end)
        self._platform, self._specs, self._thread_pools = platform, specs, pools
        self._inbox: deque[bytes] = deque()
        self._slots: dict[int, Segment] = {}
        self._made: dict[Segment, int] = {}
        self._worker_loop: WorkerLoop | None = None
        self._parked = False

    def serve(self, trouble: str | None, surroundings: wire.InheritedState | None) -> None:
        process_setup.keep_heap_warm()
        process_setup.refuse_breakpoints()
        with contextlib.suppress(EOFError, Stopped):
            while True:
                self._await_message()
                install, _ = wire.decode(self._inbox.popleft())
                if surroundings is not None:
                    install.surroundings.enter(surroundings)
                    surroundings = install.surroundings
                trouble = trouble or self._serve_epoch(install)
                if trouble:
                    self.send(CannotStart(trouble))
                    return
                gc.collect()
                torch.cuda.empty_cache()  # The trainer may need what this epoch held.

    def _serve_epoch(self, install: wire.Install) -> str | None:
        segment = self._platform.attach(install.status, self._channel.descriptor, private=False)
        segment.detach()
        status = WorkerStatus(segment.view[: install.status_size])
        status.enter(0, STARTING)
        if (specs := self._specs) is None:
            from stoker._backends.local import payload

            try:
                specs = payload.load(install.manifest, self._platform, self._channel.descriptor)
            except Exception:
                return f"The dataset could not be unpickled there:\n{traceback.format_exc()}"
        process_setup.use_one_core(self._thread_pools)
        process_setup.restore_cores(install.cores)
        status.leave()
        worker_loop = self._worker_loop = WorkerLoop(specs, status, self)
        self._parked = False
        try:
            while not self._parked:
                if worker_loop.has_work():
                    worker_loop.step()
                else:
                    self._await_message()
                    self._obey_inbox()
        finally:
            worker_loop.close()
            self._worker_loop = None
            self._forget(list(self._slots))
            self._drop_unsent()
        return None

    def _await_message(self) -> None:
        while not self._inbox:
            self._inbox += self._channel.receive()

    def _obey_inbox(self) -> None:
        assert self._worker_loop is not None
        while self._inbox and not self._parked:
            command, slot = wire.decode(self._inbox.popleft())
            if isinstance(command, wire.Attach):
                segment = self._platform.attach(command.handle, self._channel.descriptor, False)
                segment.settle()
                self._slots[command.slot] = segment
            elif isinstance(command, wire.Forget):
                self._forget(command.slots)
            elif isinstance(command, wire.Park):
                self._parked = True
            else:
                self._worker_loop.accept(command, self._slots[slot] if slot else None)

    def _forget(self, slots: list[int]) -> None:
        for slot in slots:
            if (segment := self._slots.pop(slot, None)) is not None:
                segment.detach()

    def poll(self) -> None:
        if wait([self._channel.socket], 0):
            try:
                self._inbox += self._channel.receive()
            except EOFError:
                raise Stopped from None
            self._obey_inbox()

    def allocate(self, nbytes: int) -> Segment:
        segment = self._platform.create(slot_capacity(nbytes))
        self._made[segment] = new_slot_id()
        return segment

    def send(self, reply: Reply, memory: Segment | None = None) -> None:
        slot = 0
        if memory is not None and memory in self._made:
            slot = self._made.pop(memory)
            self._slots[slot] = memory
            handle, descriptors = memory.share()
            self._channel.post(wire.encode(wire.Attach(slot, handle)), descriptors)
        self._channel.post(wire.encode(reply, slot))
        self._channel.flush()
        if slot and memory is not None:
            memory.settle()
        if self._made and isinstance(reply, Done):
            self._drop_unsent()

    def _drop_unsent(self) -> None:
        """Memory made for a batch that failed, was stopped, or outgrew it again."""
        while self._made:
            self._made.popitem()[0].unshare()
