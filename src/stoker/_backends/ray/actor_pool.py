"""The engine's `Pool` on Ray actors."""

import pickle
import sys
import time
from collections.abc import Sequence

import numpy as np
import ray

from stoker._backends.pool import Pool
from stoker._backends.ray import actor_registry as crews
from stoker._backends.ray import environment, paths, session
from stoker._backends.ray.actor_connection import ActorConnection, Call
from stoker._backends.ray.payload import ClusterPayload
from stoker._backends.ray.service import ANY_JOB
from stoker._protocol.messages import (
    Allowance,
    Begin,
    CannotStart,
    Command,
    Died,
    Done,
    Note,
    Reply,
    Retiring,
    Vitals,
    WorkerSpec,
)
from stoker._transport.platform import current_platform
from stoker._transport.segment import copy_bytes
from stoker._transport.slots import Slot, SlotPool
from stoker._util import events

Replies = list[tuple[int, Reply, Slot | None]]


class ActorResources:
    """What a loader keeps between epochs: memory for batches, and a claim on idle actors."""

    def __init__(self) -> None:
        self.slots = SlotPool(current_platform())
        self.registry: crews.ActorRegistry | None = None

    def close(self) -> None:
        self.slots.close()
        if self.registry is not None:
            self.registry.leave(id(self))


class ActorPool(Pool):
    """The pool whose workers are Ray actors."""

    slots: SlotPool | None = None

    def __init__(self, specs: Sequence[WorkerSpec], size: int, resources: ActorResources) -> None:
        self.size = size
        self._landing = resources.slots
        self._patience = crews.patience()
        started = time.perf_counter()
        payload = ClusterPayload(specs)
        for observer in events.observers:
            observer.on_dataset_pickled(time.perf_counter() - started, payload.nbytes)
        self._payload: ClusterPayload | None = payload
        threads = max(1 if spec.is_stream else spec.threads for spec in specs)
        install = threads, pickle.dumps(environment.here(payload.reads_s3)), payload.ref
        self._node = ray.get_runtime_context().get_node_id()
        self._registry = resources.registry = crews.current()
        actors = self._registry.hire(id(resources), size, threaded=threads > 1)
        self._remotes = [ActorConnection(self._registry, actor, install) for actor in actors]
        self._unflushed: set[int] = set()
        self._silenced: set[int] = set()  # Dead or retiring, and not yet restarted.
        self._spec = 0  # One whose dispatcher is open, to take the pool's own warnings.
        self._budgeted = False

    def send(self, process: int, command: Command, slot: Slot | None = None) -> None:
        remote = self._remotes[process]
        if isinstance(command, Begin):
            self._spec = command.spec
            if command.round and self._payload and (refresh := self._payload.refresh()):
                remote.send(refresh)
        self._budgeted |= isinstance(command, Allowance)
        remote.send(command)
        self._unflushed.add(process)

    def flush(self) -> None:
        if self._unflushed and self._registry.is_connected():
            while self._unflushed:
                self._remotes[self._unflushed.pop()].flush()

    def wait(self, timeout: float) -> None:
        remotes = [r for process, r in enumerate(self._remotes) if process not in self._silenced]
        refs = [remote.calls[0].ref for remote in remotes if remote.calls]
        refs += [remote.inquest for remote in remotes if remote.inquest is not None]
        if refs and self._registry.is_connected():
            session.wait(refs, max(timeout, 0))
        else:
            time.sleep(max(timeout, 0))

    def poll(self) -> Replies:
        if not self._registry.is_connected():
            return [(0, CannotStart("Ray was shut down while the loader was using it."), None)]
        remotes = [(p, r) for p, r in enumerate(self._remotes) if p not in self._silenced]
        refs = [call.ref for _, remote in remotes for call in remote.calls]
        refs += [remote.inquest for _, remote in remotes if remote.inquest is not None]
        # Asking also has Ray start to fetch each finished batch to this node.
        ready = set(session.wait(refs, 0, len(refs))) if refs else set()
        replies: Replies = []
        due = [(call, p) for p, remote in remotes for call in remote.calls if call.ref in ready]
        landed = False
        for call, process in sorted(due):
            calls = self._remotes[process].calls
            # The other large batches wait in the object store, rather than in memory of ours too.
            if calls and calls[0] is call and (call.urgent or not landed):
                landed |= self._receive(process, call, replies)
        for process, remote in remotes:
            if news := remote.attend(ready, self._patience):
                self._pass_on(process, news, None, replies)
        if landed:
            self._landing.trim(0, keep_count=len(refs) + 2)
        return replies

    def _receive(self, process: int, call: Call, replies: Replies) -> bool:
        """True if a large batch came."""
        remote = self._remotes[process]
        answer = None if process in self._silenced else remote.take()
        if isinstance(answer, CannotStart):
            self._pass_on(process, answer, None, replies)
        elif answer is not None:
            assert remote.monitor_client is not None
            identity, (pickled, batches) = remote.monitor_client.identity, answer
            for (reply, missing), batch in zip(pickle.loads(pickled), batches, strict=True):
                if isinstance(reply, Done):
                    remote.task_seconds = max(reply.seconds, 0.7 * remote.task_seconds, 1e-6)
                    remote.task_bytes = reply.nbytes
                    reply = paths.judge(reply, missing, call.asked_at, identity.place())
                    batch = None if reply.serialized is None else batch
                elif isinstance(reply, Vitals) and not self._budgeted:
                    # An "auto" budget is a share of this host's memory.
                    reply = reply if identity.node == self._node else reply._replace(growth=0)
                self._pass_on(process, reply, None if batch is None else self._land(batch), replies)
            return any(batch is not None for batch in batches)
        return False

    def _pass_on(self, process: int, reply: Reply, slot: Slot | None, replies: Replies) -> None:
        if isinstance(reply, Died | Retiring | CannotStart):
            self._silenced.add(process)
        elif isinstance(reply, Note) and reply.spec == ANY_JOB:
            reply = reply._replace(spec=self._spec)
        replies.append((process, reply, slot))

    def _land(self, batch: np.ndarray) -> Slot:
        """The store's memory is read-only and scarce, so the loop gets a copy in a reused slot."""
        slot = self._landing.take(batch.nbytes)
        if slot is None:
            slot = self._landing.grow(batch.nbytes, sys.maxsize)
            slot.segment.unshare()
        slot.segment.warm(0, batch.nbytes)
        copy_bytes(slot.segment.address, batch.ctypes.data, batch.nbytes)
        return slot

    def restart(self, process: int) -> None:
        self._remotes[process] = self._remotes[process].successor()
        self._silenced.discard(process)

    def activity(self, process: int) -> list[tuple[int, int]]:
        return self._remotes[process].activity() if self._registry.is_connected() else []

    def stack(self, process: int) -> str:
        client = self._remotes[process].monitor_client
        return client.stack() if client is not None and self._registry.is_connected() else ""

    def label(self, process: int) -> str:
        monitor_client = self._remotes[process].monitor_client
        if monitor_client is None:
            return "not yet started by Ray"
        return f"pid {monitor_client.identity.pid} on Ray {monitor_client.identity.place()}"

    def close(self, grace: float, reusable: bool) -> None:
        remotes, self._remotes, self._payload = self._remotes, [], None
        self._unflushed.clear()
        self._landing.trim(0, keep_count=2 if reusable else 0)
        if self._registry.is_connected():
            self._registry.give_back({one.actor: one.time_to_finish(grace) for one in remotes})
