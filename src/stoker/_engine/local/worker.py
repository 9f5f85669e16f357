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

from stoker._engine.board import STARTING, Board, Stopped
from stoker._engine.local import hygiene, wire
from stoker._engine.local.main_module import MainScript, import_main
from stoker._engine.messages import CannotStart, Done, Job, Reply
from stoker._engine.runner import Runner
from stoker._probes.handles import reopen_read_files
from stoker._transport.channel import Channel, keep_from_children
from stoker._transport.platform import Platform, platform_named
from stoker._transport.segment import Segment
from stoker._transport.slots import new_slot_id, slot_capacity


class Ends(NamedTuple):
    """One side of the three sockets between the trainer and a child."""

    channel: socket.socket
    lifeline: socket.socket
    report: socket.socket


def settle_in(ends: Ends, platform: Platform) -> None:
    for end in ends:
        keep_from_children(end)
    ends.channel.setblocking(True)
    ends.report.setblocking(True)
    platform.tie_to_parent(ends.lifeline, ends.report)
    hygiene.outlast_group_signals()


def try_to_import(script: MainScript | None) -> str | None:
    """Import the trainer's script, and say what went wrong if anything did."""
    try:
        if script is not None:
            import_main(script)
    except BaseException:
        return f"Importing the script failed in a new process:\n{traceback.format_exc()}"
    finally:
        hygiene.outlast_group_signals()  # The script may have set handlers of its own.
    return None


def run_forked(
    ends: Ends,
    platform: Platform,
    thread_pools: list[Any],
    jobs: Sequence[Job] | None,
    trouble: str | None = None,
) -> None:
    gc.freeze()  # The collector would copy the parent's pages, and run its finalizers.
    settle_in(ends, platform)
    hygiene.drop_inherited_free_heap()
    reopen_read_files({str(job.name): job.dataset for job in jobs or ()})
    _Worker(ends.channel, platform).serve(jobs, thread_pools, trouble, None)


def run_spawned(
    ends: Ends, platform_name: str, script: MainScript | None, start: wire.Surroundings
) -> None:
    platform = platform_named(platform_name)
    settle_in(ends, platform)
    trouble = try_to_import(script)
    _Worker(ends.channel, platform).serve(None, None, trouble, start)


class _Worker:
    """The `Link` of a runner whose trainer is on this machine."""

    def __init__(self, end: socket.socket, platform: Platform) -> None:
        self._channel = Channel(end)
        self._platform = platform
        self._inbox: deque[bytes] = deque()
        self._slots: dict[int, Segment] = {}
        self._made: dict[Segment, int] = {}
        self._runner: Runner | None = None
        self._parked = False

    def serve(
        self,
        jobs: Sequence[Job] | None,
        thread_pools: list[Any] | None,
        trouble: str | None,
        surroundings: wire.Surroundings | None,
    ) -> None:
        hygiene.keep_heap_warm()
        with contextlib.suppress(EOFError, Stopped):
            while True:
                install, _ = wire.decode(self._next_message())
                if surroundings is not None:
                    install.surroundings.enter(surroundings)
                    surroundings = install.surroundings
                trouble = trouble or self._serve_epoch(install, jobs, thread_pools)
                if trouble:
                    self.send(CannotStart(trouble))
                    return
                gc.collect()
                torch.cuda.empty_cache()  # The trainer may need what this epoch held.

    def _serve_epoch(
        self, install: wire.Install, jobs: Sequence[Job] | None, thread_pools: list[Any] | None
    ) -> str | None:
        segment = self._platform.attach(install.board, self._channel.descriptor, private=False)
        segment.detach()
        board = Board(segment.view[: install.board_size])
        board.enter(0, STARTING)
        if jobs is None:
            from stoker._engine.local import payload

            try:
                jobs = payload.load(install.manifest, self._platform, self._channel.descriptor)
            except Exception:
                return f"The dataset could not be unpickled there:\n{traceback.format_exc()}"
        hygiene.use_one_core(hygiene.find_thread_pools() if thread_pools is None else thread_pools)
        hygiene.restore_cores(install.cores)
        board.leave()
        runner = self._runner = Runner(jobs, board, self)
        self._parked = False
        try:
            while not self._parked:
                if runner.has_work():
                    runner.step()
                else:
                    self._obey(self._next_message())
                    self._obey_inbox()
        finally:
            runner.close()
            self._runner = None
            self._forget(list(self._slots))
            self._drop_unsent()
        return None

    def _next_message(self) -> bytes:
        while not self._inbox:
            self._inbox += self._channel.receive()
        return self._inbox.popleft()

    def _obey_inbox(self) -> None:
        while self._inbox and not self._parked:
            self._obey(self._inbox.popleft())

    def _obey(self, data: bytes) -> None:
        assert self._runner is not None
        command, slot = wire.decode(data)
        if isinstance(command, wire.Attach):
            segment = self._platform.attach(command.handle, self._channel.descriptor, private=False)
            segment.settle()
            self._slots[command.slot] = segment
        elif isinstance(command, wire.Forget):
            self._forget(command.slots)
        elif isinstance(command, wire.Park):
            self._parked = True
        else:
            self._runner.accept(command, self._slots[slot] if slot else None)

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
