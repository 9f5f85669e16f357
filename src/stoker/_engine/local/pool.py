"""Worker processes on this machine, started by fork, from a template, or from scratch."""

import contextlib
import enum
import errno
import multiprocessing
import selectors
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

from stoker._engine import events
from stoker._engine.board import Board
from stoker._engine.local import hygiene, wire, worker
from stoker._engine.local.child import Child, ProcessHandle
from stoker._engine.local.main_module import MainScript, importable_main
from stoker._engine.local.template import Template
from stoker._engine.messages import Begin, Command, Died, Job, Reply, Task
from stoker._engine.pool import UnsendableKeys
from stoker._errors import StokerError
from stoker._probes.affinity import allowed_cores
from stoker._probes.stacks import waits_on_own_lock
from stoker._transport.channel import OUT_OF_DESCRIPTORS
from stoker._transport.platform import Platform
from stoker._transport.segment import Segment
from stoker._transport.slots import Slot, SlotPool

_LIVENESS_SECONDS = 1.0


class Way(enum.IntEnum):
    """How a worker starts, from the fastest way to the cleanest."""

    FORK = 0
    TEMPLATE = 1
    SPAWN = 2


class Warmth:
    """What a loader keeps between epochs so that the next one starts fast."""

    def __init__(self, platform: Platform) -> None:
        self.slots = SlotPool(platform)
        self.cleanest_needed = Way.FORK
        self.template: Template | None = None
        self.parked: list[Child] = []

    def close(self) -> None:
        self.slots.close()
        while self.parked:
            self.parked.pop().close()
        self.template = None


def way_for(context: Any, warmth: Warmth) -> Way:
    if not warmth.slots.platform.can_fork or "fork" not in multiprocessing.get_all_start_methods():
        return Way.SPAWN
    method = (context or multiprocessing).get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    if method == "spawn" and sys.platform == "darwin":
        return Way.SPAWN  # Its system libraries start threads, and may crash in any fork.
    return max(Way.FORK if method == "fork" else Way.TEMPLATE, warmth.cleanest_needed)


@dataclass(eq=False)
class _Process:
    child: Child
    way: Way
    board: Board
    board_memory: Segment
    known_slots: set[int] = field(default_factory=set)
    new_slots: dict[int, Slot] = field(default_factory=dict)
    events: int = selectors.EVENT_READ
    lost: bool = False
    has_spoken: bool = False


class LocalPool:
    def __init__(self, jobs: Sequence[Job], size: int, context: Any, warmth: Warmth) -> None:
        self.size = size
        self.slots: SlotPool | None = warmth.slots
        self._jobs = jobs
        self._warmth = warmth
        self._platform = warmth.slots.platform
        self._way = way_for(context, warmth)
        self._template: Template | None = None
        self._script: MainScript | None = None
        self._payloads: list[Any] = []
        self._selector = selectors.DefaultSelector()
        self._processes: dict[int, _Process] = {}
        self._unflushed: set[_Process] = set()
        self._withdrawals = warmth.slots.withdrawals
        self._next_liveness_check = time.monotonic() + _LIVENESS_SECONDS
        self._platform.prepare()

    def _process(self, number: int) -> _Process:
        """Started on first use, so that one worker sets itself up while the next is forked."""
        if number not in self._processes:
            try:
                self._start(number)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise StokerError(OUT_OF_DESCRIPTORS) from error
                raise
        return self._processes[number]

    def _start(self, number: int) -> None:
        way, platform = self._way, self._platform
        if way is not Way.FORK and not self._payloads:
            self._script = importable_main()
        if way is Way.TEMPLATE:
            # First, so that it imports while the dataset is pickled.
            self._template = self._warmth.template = Template.shared(platform, self._script)
        child = None if way is Way.FORK else self._take_parked()
        fresh, child = child is None, child or Child(platform)
        try:
            if way is Way.FORK:
                pools = hygiene.find_thread_pools()
                child.start("fork", worker.run_forked, platform, pools, self._jobs)
            elif way is Way.SPAWN and fresh:
                here = wire.Surroundings.here()
                child.start("spawn", worker.run_spawned, platform.name, self._script, here)
            payload = None if way is Way.FORK else self._payload(child)
            if way is Way.TEMPLATE and fresh and self._template and payload:
                self._template.fork(child, payload.modules)
            size = Board.size(max(job.threads for job in self._jobs))
            memory = platform.create(size)
        except BaseException:
            child.close()
            raise
        process = self._processes[number] = _Process(child, way, Board(memory.view[:size]), memory)
        self._selector.register(child.channel.socket, process.events, number)
        # A crashing worker's stack dump must not block on a full socket.
        self._selector.register(child.ours.report, selectors.EVENT_READ, child)
        handle, descriptors = memory.share()
        surroundings = None if way is Way.FORK else wire.Surroundings.here()
        manifest, cores = payload and payload.manifest, allowed_cores()
        install = wire.Install(handle, size, manifest, surroundings, cores)
        descriptors += payload.descriptors if payload else []
        child.channel.post(wire.encode(install), descriptors)

    def _take_parked(self) -> Child | None:
        while self._warmth.parked:
            child = self._warmth.parked.pop()
            if not child.has_exited():
                return child
            child.close()
        return None

    def _payload(self, child: Child) -> Any:
        from stoker._engine.local.payload import NeedsTarget, Payload

        if self._payloads and self._payloads[0].serves_all:
            return self._payloads[0]
        started = time.perf_counter()
        try:
            payload = Payload(self._jobs, self._platform, self._script)
        except NeedsTarget:
            payload = Payload(self._jobs, self._platform, self._script, child.process._popen)
        self._payloads.append(payload)
        names, seconds = [job.name for job in self._jobs], time.perf_counter() - started
        events.emit("jobs_pickled", names=names, seconds=seconds, nbytes=payload.nbytes)
        return payload

    def send(self, process: int, command: Command, slot: Slot | None = None) -> None:
        target = self._process(process)
        slot_id = slot.id if slot else 0
        if isinstance(command, Begin) or (
            isinstance(command, Task) and not _is_plain(command.keys)
        ):
            try:
                data = wire.encode_with_user_objects(command, slot_id, target.way is Way.FORK)
            except Exception as error:
                raise UnsendableKeys(error) from error
        else:
            data = wire.encode(command, slot_id)
        if slot is not None and slot_id not in target.known_slots:
            target.known_slots.add(slot_id)
            handle, descriptors = slot.segment.share()
            target.child.channel.post(wire.encode(wire.Attach(slot_id, handle)), descriptors)
        target.child.channel.post(data)
        self._unflushed.add(target)

    def flush(self) -> None:
        slots = self._warmth.slots
        if slots.withdrawals != self._withdrawals:
            self._withdrawals = slots.withdrawals
            for process in self._processes.values():
                if gone := process.known_slots.difference(slots.shared.copy()):
                    process.known_slots -= gone
                    process.child.channel.post(wire.encode(wire.Forget(list(gone))))
                    self._unflushed.add(process)
        if self._template is not None:
            self._template.flush()
        while self._unflushed:
            process = self._unflushed.pop()
            if process.lost:
                continue
            channel = process.child.channel
            wanted = selectors.EVENT_READ | (0 if channel.flush() else selectors.EVENT_WRITE)
            if wanted != process.events:
                process.events = wanted
                number = self._selector.get_key(channel.socket).data
                self._selector.modify(channel.socket, wanted, number)

    def wait(self, timeout: float) -> None:
        self._selector.select(timeout)

    def poll(self) -> list[tuple[int, Reply, Slot | None]]:
        replies: list[tuple[int, Reply, Slot | None]] = []
        for key, mask in self._selector.select(0):
            if isinstance(key.data, Child):
                if not key.data.read_report():
                    self._stop_listening(key.fileobj)
                continue
            if mask & selectors.EVENT_WRITE:
                self._unflushed.add(self._processes[key.data])
            if mask & selectors.EVENT_READ:
                self._receive(key.data, replies)
        if not replies and time.monotonic() > self._next_liveness_check:
            # A process that the worker started may hold its socket open.
            self._next_liveness_check = time.monotonic() + _LIVENESS_SECONDS
            for number, process in self._processes.items():
                if not process.lost and process.child.has_exited():
                    self._receive(number, replies)
                    if not replies:
                        replies.append((number, self._bury(process), None))
        return replies

    def _receive(self, number: int, replies: list[tuple[int, Reply, Slot | None]]) -> None:
        process = self._processes[number]
        channel = process.child.channel
        try:
            messages = channel.receive()
        except EOFError:
            replies.append((number, self._bury(process), None))
            return
        process.has_spoken = True
        for data in messages:
            reply, slot_id = wire.decode(data)
            if isinstance(reply, wire.Attach):
                segment = self._platform.attach(reply.handle, channel.descriptor, private=False)
                process.new_slots[reply.slot] = self._warmth.slots.adopt(reply.slot, segment)
                process.known_slots.add(reply.slot)
            else:
                replies.append((number, reply, process.new_slots.pop(slot_id) if slot_id else None))

    def _bury(self, process: _Process) -> Died:
        process.child.wait(time.monotonic() + 1)  # It closes its socket before it has a status.
        how = self._end(process)
        return Died(how, process.board.activity(), process.child.last_words())

    def _end(self, process: _Process) -> str:
        how = process.child.end()
        if not process.lost:
            process.lost = True
            self._stop_listening(process.child.channel.socket)
            self._stop_listening(process.child.ours.report)
            self._discard_unread(process)
            process.child.close()
            process.board_memory.unshare()
        return how

    def _stop_listening(self, end: Any) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(end)

    def _discard_unread(self, process: _Process) -> None:
        """Slots that the worker made for results that nobody will read."""
        channel = process.child.channel
        with contextlib.suppress(EOFError, OSError, StokerError):
            while wait([channel.socket], 0):
                for data in channel.receive():
                    if isinstance(reply := wire.decode(data)[0], wire.Attach):
                        self._platform.attach(reply.handle, channel.descriptor, False).unshare()
        while process.new_slots:
            process.new_slots.popitem()[1].release()

    def restart(self, process: int) -> None:
        self._end(self._processes.pop(process))

    def activity(self, process: int) -> list[tuple[int, int]]:
        return self._processes[process].board.activity()

    def stack(self, process: int) -> str:
        child = self._processes[process].child
        if child.pid() is None and self._template is not None:
            return self._template.stack()
        return child.stack()

    def handles(self) -> list[ProcessHandle]:
        return [ProcessHandle(self._processes[number].child) for number in sorted(self._processes)]

    def label(self, process: int) -> str:
        pid = self._processes[process].child.pid()
        return "still starting" if pid is None else f"pid {pid}"

    def is_stuck_from_fork(self, process: int) -> bool:
        suspect = self._processes[process].child
        pid = suspect.pid()
        return pid is not None and not suspect.is_spawned() and waits_on_own_lock(pid)

    def avoid_forking(self, process: int) -> str | None:
        if self._processes[process].way < self._way:
            return None
        self._way = self._warmth.cleanest_needed = Way(self._way + 1)
        if self._way is Way.TEMPLATE:
            return "without forking the training process, from a clean template process"
        return "without forking at all, each in a new interpreter"

    def close(self, grace: float, reusable: bool) -> None:
        ending = []
        for process in self._processes.values():
            if reusable and not process.lost and self._park(process):
                continue
            process.board.stop()
            process.child.hang_up()
            ending.append(process)
        deadline = time.monotonic() + grace
        try:
            for process in ending:
                # Reading frees a worker that is blocked on a full socket.
                while not process.lost and process.child.pid() and time.monotonic() < deadline:
                    self._discard_unread(process)
                    if process.child.wait(min(deadline, time.monotonic() + 0.05)):
                        break
        finally:
            for process in ending:
                self._end(process)
            self._processes.clear()
            self._selector.close()
            while self._payloads:
                self._payloads.pop().close()
            self._template = None

    def _park(self, process: _Process) -> bool:
        """A worker that could not be forked is itself kept for its imports."""
        if self._warmth.slots.closed or not process.has_spoken:
            return False
        if process.child.pid() is None or not process.child.is_spawned():
            return False
        process.child.channel.post(wire.encode(wire.Park()))
        if not process.child.channel.flush():
            return False
        process.board_memory.unshare()
        self._warmth.parked.append(process.child)
        return True


def _is_plain(keys: Any) -> bool:
    return (
        keys is None or type(keys) is int or (type(keys) is list and set(map(type, keys)) <= {int})
    )
