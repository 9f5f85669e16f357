"""Worker processes on this machine, started by fork, from a fork server, or from scratch."""

import contextlib
import enum
import errno
import itertools
import multiprocessing
import selectors
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

from stoker._backends.local import process_setup, wire, worker
from stoker._backends.local.child import ChildProcess
from stoker._backends.local.fork_server import ForkServer
from stoker._backends.local.main_module import MainScript, importable_main
from stoker._protocol.messages import Begin, Command, Died, Reply, Task, WorkerSpec
from stoker._protocol.worker_status import WorkerStatus
from stoker._system.host import allowed_cores
from stoker._system.stacks import waits_on_own_lock
from stoker._transport.channel import OUT_OF_DESCRIPTORS
from stoker._transport.platform import Platform
from stoker._transport.segment import Segment
from stoker._transport.slots import Slot, SlotPool
from stoker._util import events
from stoker._util.errors import StokerError

_LIVENESS_SECONDS = 1.0


class StartMethod(enum.IntEnum):
    """How a worker starts, from the fastest way to the cleanest."""

    FORK = 0
    FORK_SERVER = 1
    SPAWN = 2


class PoolResources:
    """What a loader keeps between epochs so that the next one starts fast."""

    def __init__(self, platform: Platform) -> None:
        self.slots = SlotPool(platform)
        self.cleanest_needed = StartMethod.FORK
        self.fork_server: ForkServer | None = None
        self.parked: list[ChildProcess] = []

    def close(self) -> None:
        self.slots.close()
        while self.parked:
            self.parked.pop().close()
        self.fork_server = None


def start_method_for(context: Any, resources: PoolResources) -> StartMethod:
    if (
        not resources.slots.platform.can_fork
        or "fork" not in multiprocessing.get_all_start_methods()
    ):
        return StartMethod.SPAWN
    method = (context or multiprocessing).get_start_method(allow_none=True)
    method = method or multiprocessing.get_all_start_methods()[0]
    if method == "spawn" and sys.platform == "darwin":
        return StartMethod.SPAWN  # Its system libraries start threads, and may crash in any fork.
    return max(
        StartMethod.FORK if method == "fork" else StartMethod.FORK_SERVER, resources.cleanest_needed
    )


@dataclass(eq=False)
class _Process:
    """The pool's record of one worker process."""

    child: ChildProcess
    method: StartMethod
    status: WorkerStatus
    status_memory: Segment
    known_slots: set[int] = field(default_factory=set)
    new_slots: dict[int, Slot] = field(default_factory=dict)
    events: int = selectors.EVENT_READ
    lost: bool = False
    has_spoken: bool = False


class LocalPool:
    """The pool whose workers are processes on this machine."""

    def __init__(
        self, specs: Sequence[WorkerSpec], size: int, context: Any, resources: PoolResources
    ) -> None:
        self.size = size
        self.slots: SlotPool | None = resources.slots
        self._specs = specs
        self._resources = resources
        self._platform = resources.slots.platform
        self._method = start_method_for(context, resources)
        self._script: MainScript | None = None
        self._payloads: list[Any] = []
        self._selector = selectors.DefaultSelector()
        self._processes: dict[int, _Process] = {}
        self._unflushed: set[_Process] = set()
        self._withdrawals = resources.slots.withdrawals
        self._next_liveness_check = time.monotonic() + _LIVENESS_SECONDS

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
        method, platform, resources = self._method, self._platform, self._resources
        if method is not StartMethod.FORK and not self._payloads:
            self._script = importable_main()
        if method is StartMethod.FORK_SERVER:
            # First, so that it imports while the dataset is pickled.
            resources.fork_server = ForkServer.shared(platform, self._script)
        child = None if method is StartMethod.FORK else self._take_parked()
        fresh, child = child is None, child or ChildProcess(platform)
        surroundings = None if method is StartMethod.FORK else wire.InheritedState.here()
        try:
            if method is StartMethod.FORK:
                pools = process_setup.find_thread_pools()
                child.start("fork", worker.run_forked, platform, pools, self._specs)
            elif method is StartMethod.SPAWN and fresh:
                child.start("spawn", worker.run_spawned, platform.name, self._script, surroundings)
            payload = None if method is StartMethod.FORK else self._payload(child)
            if method is StartMethod.FORK_SERVER and fresh and resources.fork_server and payload:
                resources.fork_server.fork(child, payload.modules)
            size = WorkerStatus.size(max(spec.threads for spec in self._specs))
            memory = platform.create(size)
        except BaseException:
            child.close()
            raise
        process = self._processes[number] = _Process(
            child, method, WorkerStatus(memory.view[:size]), memory
        )
        self._selector.register(child.channel.socket, process.events, number)
        # A crashing worker's stack dump must not block on a full socket.
        self._selector.register(child.ours.report, selectors.EVENT_READ, child)
        handle, descriptors = memory.share()
        manifest, cores = payload and payload.manifest, allowed_cores()
        install = wire.Install(handle, size, manifest, surroundings, cores)
        descriptors += payload.descriptors if payload else []
        child.channel.post(wire.encode(install), descriptors)

    def _take_parked(self) -> ChildProcess | None:
        while self._resources.parked:
            child = self._resources.parked.pop()
            if child.is_alive():
                return child
            child.close()
        return None

    def _payload(self, child: ChildProcess) -> Any:
        from stoker._backends.local.payload import NeedsTarget, Payload

        if self._payloads and self._payloads[0].serves_all:
            return self._payloads[0]
        started = time.perf_counter()
        try:
            payload = Payload(self._specs, self._platform, self._script)
        except NeedsTarget:
            payload = Payload(self._specs, self._platform, self._script, child.process._popen)
        self._payloads.append(payload)
        for observer in events.observers:
            observer.on_dataset_pickled(time.perf_counter() - started, payload.nbytes)
        return payload

    def send(self, process: int, command: Command, slot: Slot | None = None) -> None:
        target = self._process(process)
        slot_id = slot.id if slot else 0
        has_odd_keys = isinstance(command, Task) and not _is_plain(command.keys)
        if has_odd_keys or isinstance(command, Begin):
            is_forked = target.method is StartMethod.FORK
            data = wire.encode_with_user_objects(command, slot_id, is_forked)
        else:
            data = wire.encode(command, slot_id)
        if slot is not None and slot_id not in target.known_slots:
            target.known_slots.add(slot_id)
            handle, descriptors = slot.segment.share()
            target.child.channel.post(wire.encode(wire.Attach(slot_id, handle)), descriptors)
        target.child.channel.post(data)
        self._unflushed.add(target)

    def offer(self, process: int, task: int) -> bool:
        return self._process(process).status.offer(task)

    def withdraw(self, process: int, task: int, after_row: int | None = None) -> bool:
        status = self._processes[process].status
        return status.take(task) if after_row is None else status.take_rest(task, after_row)

    def flush(self) -> None:
        slots = self._resources.slots
        if slots.withdrawals != self._withdrawals:
            self._withdrawals = slots.withdrawals
            for process in self._processes.values():
                if gone := process.known_slots.difference(slots.shared.copy()):
                    process.known_slots -= gone
                    process.child.channel.post(wire.encode(wire.Forget(list(gone))))
                    self._unflushed.add(process)
        if self._resources.fork_server is not None:
            self._resources.fork_server.flush()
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
            if isinstance(key.data, ChildProcess):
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
                if not process.lost and not process.child.is_alive():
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
                process.new_slots[reply.slot] = self._resources.slots.adopt(reply.slot, segment)
                process.known_slots.add(reply.slot)
            else:
                replies.append((number, reply, process.new_slots.pop(slot_id) if slot_id else None))

    def _bury(self, process: _Process) -> Died:
        process.child.join(1)  # It closes its socket before it has a status.
        how = self._end(process)
        return Died(how, process.status.activity(), process.child.last_words())

    def _end(self, process: _Process) -> str:
        how = process.child.end()
        if not process.lost:
            process.lost = True
            self._stop_listening(process.child.channel.socket)
            self._stop_listening(process.child.ours.report)
            self._discard_unread(process)
            process.child.close()
            process.status_memory.unshare()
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
        return self._processes[process].status.activity()

    def stack(self, process: int) -> str:
        child = self._processes[process].child
        if child.known_pid() is None and self._resources.fork_server is not None:
            return self._resources.fork_server.stack()
        return child.stack()

    def handles(self) -> list[ChildProcess]:
        return [self._processes[number].child for number in sorted(self._processes)]

    def label(self, process: int) -> str:
        pid = self._processes[process].child.known_pid()
        return "still starting" if pid is None else f"pid {pid}"

    def is_stuck_from_fork(self, process: int) -> bool:
        suspect = self._processes[process].child
        pid = suspect.known_pid()
        return pid is not None and not suspect.is_spawned() and waits_on_own_lock(pid)

    def avoid_forking(self, process: int) -> str | None:
        if self._processes[process].method < self._method:
            return None
        self._method = self._resources.cleanest_needed = StartMethod(self._method + 1)
        if self._method is StartMethod.FORK_SERVER:
            return "without forking the training process, from a clean template process"
        return "without forking at all, each in a new interpreter"

    def close(self, grace: float, reusable: bool) -> None:
        ending = []
        for process in self._processes.values():
            if reusable and not process.lost and self._park(process):
                continue
            process.status.stop()
            process.child.hang_up()
            ending.append(process)
        deadline = time.monotonic() + grace
        try:
            for process in ending:
                # Reading frees a worker that is blocked on a full socket.
                child = process.child
                while not process.lost and child.known_pid() and time.monotonic() < deadline:
                    self._discard_unread(process)
                    if child.join(min(deadline - time.monotonic(), 0.05)):
                        break
        finally:
            for process in ending:
                self._end(process)
            self._processes.clear()
            self._selector.close()
            while self._payloads:
                self._payloads.pop().close()

    def _park(self, process: _Process) -> bool:
        """A worker that could not be forked is itself kept for its imports."""
        if self._resources.slots.closed or not (process.has_spoken and process.child.is_spawned()):
            return False
        process.child.channel.post(wire.encode(wire.Park()))
        if not process.child.channel.flush():
            return False
        process.status_memory.unshare()
        self._resources.parked.append(process.child)
        return True


def _is_plain(keys: Any) -> bool:
    """Whether they are whole numbers, or the tuples of those that a Mix has."""
    if type(keys) is not list:
        return keys is None or type(keys) is int
    kinds = set(map(type, keys))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(keys)))
    return kinds <= {int}
