"""The trainer's line to one actor: its calls in order, from its start to its death."""

import itertools
import time
import uuid
from collections import deque
from typing import Any, NamedTuple

import ray
from ray import exceptions

from stoker._backends.local import wire
from stoker._backends.ray import actor_registry as crews
from stoker._backends.ray import session
from stoker._backends.ray.actor import INBOX
from stoker._backends.ray.monitor_client import MonitorClient, cause_of
from stoker._backends.ray.service import ANY_JOB
from stoker._protocol.messages import CannotStart, Died, Mode, Note, Task
from stoker._protocol.worker_status import STARTING, WHOLE_BATCH

_GROUP_SECONDS = 0.012  # Work that may share a call, whose results all come at its end.
_GROUP_BYTES = 1 << 20
_QUIET_SECONDS = 0.9  # An actor that was heard since then is not worth starting a monitor for.
_RETRY_SECONDS = 0.2
_CHECK_SECONDS = 0.5
_IMPORT_SECONDS = 30
_MOST_FAILED_STARTS = 5
_SLOWEST_START_SECONDS = 900

_sequence = itertools.count()
_Order = tuple[bytes, Task | None]  # A command as bytes, and as itself if it is a task.


class Call(NamedTuple):
    """A call of an actor that is not answered yet."""

    sequence: int
    ref: Any
    task: int  # Its first, or 0.
    urgent: bool  # Other work waits for its answer.
    asked_at: float


class ActorConnection:
    """The calls to one actor. `install` holds what sets it up: threads, setting, payload."""

    def __init__(
        self, registry: crews.ActorRegistry, actor: crews.Actor, install: tuple[Any, ...]
    ) -> None:
        self.actor = actor
        self.calls: deque[Call] = deque()
        self.monitor_client: MonitorClient | None = None  # Once the actor has answered.
        self.inquest: Any = None
        self.task_seconds = _GROUP_SECONDS
        self.task_bytes = 0
        self._registry = registry
        self._install = install
        self._queued: list[_Order] = []
        self._unconfirmed: list[_Order] = []  # Sent before the actor was known to be there.
        self._retry_at: float | None = 0.0
        self._failed_starts = 0
        self._ray_restarts_it = False
        self._began = self._heard = self._checked = time.monotonic()

    def send(self, command: Any) -> None:
        data = wire.encode_with_user_objects(command, 0, main_is_shared=False)
        self._queued.append((data, command if isinstance(command, Task) else None))

    def flush(self) -> None:
        if self._retry_at is not None and self._retry_at <= time.monotonic():
            self._start()
        if self._retry_at is not None or self.inquest is not None:
            return
        orders, self._queued = self._queued, []
        if self.monitor_client is None:
            self._unconfirmed += orders
        room = min(_GROUP_SECONDS / self.task_seconds, _GROUP_BYTES / max(self.task_bytes, 1))
        group: list[_Order] = []
        tasks = 0
        for data, task in orders:
            group.append((data, task))
            tasks += task is not None
            if tasks and tasks + 1 > room:
                self._work(group)
                group, tasks = [], 0
        if group:
            self._work(group)

    def _start(self) -> None:
        actor = self.actor
        self._retry_at, self._name = None, uuid.uuid4().hex
        actor.calls += 1
        self._expect(hello := actor.handle.hello.remote())
        # While Ray restarts an actor, one call may fail and the next succeed. The epoch depends on
        # the answer, so that no sample is loaded by a process whose death would go uncounted.
        arguments = hello, actor.calls, self._name, *self._install
        self._installed = actor.handle.install.remote(*arguments)
        self._expect(self._installed)

    def _work(self, orders: list[_Order]) -> None:
        actor, commands = self.actor, [data for data, _ in orders]
        actor.calls += 1
        if actor.threaded and self.calls:
            actor.handle.announce.options(concurrency_group=INBOX).remote(actor.calls, commands)
        task = next((task for _, task in orders if task is not None), None)
        self._expect(actor.handle.work.remote(actor.calls, commands), task)

    def _expect(self, ref: Any, task: Task | None = None) -> None:
        if not self.calls:
            self._heard = time.monotonic()
        urgent = task is None or task.mode == Mode.PROBE
        self.calls.append(Call(next(_sequence), ref, task.id if task else 0, urgent, time.time()))

    def take(self) -> Any:
        """The oldest call's answer, which is ready; None if that leaves nothing to pass on."""
        try:
            answer = ray.get(self.calls[0].ref, timeout=1)
        except exceptions.GetTimeoutError:
            return None  # The local copy was evicted, and is fetched again.
        except exceptions.RayError as error:
            return self._fail(error)
        self.calls.popleft()
        self._heard = time.monotonic()
        if self.monitor_client is None:
            self.monitor_client = MonitorClient(self._registry, answer, self._name)
            self._registry.arrived(self.actor, answer.node)
            self._unconfirmed.clear()
            return None
        if answer is None:
            self._lose("is killed, or has ended, between batches", ray_restarts_it=True)
        return answer

    def _fail(self, error: Exception) -> CannotStart | None:
        if self.monitor_client is not None:
            self._lose(cause_of(error), isinstance(error, exceptions.RayActorError))
            return None
        if isinstance(error, exceptions.ActorUnavailableError):  # Ray is restarting it.
            self._start_over()
            return None
        self._failed_starts += 1
        if getattr(error, "actor_init_failed", False):
            return self._give_up(f"Ray cannot load it. Is stoker installed on every node?\n{error}")
        hopeless = isinstance(error, exceptions.RuntimeEnvSetupError)
        if hopeless or self._failed_starts >= _MOST_FAILED_STARTS:
            return self._give_up(f"Ray cannot run it.\n{error}")
        self._registry.respawn(self.actor)
        self._start_over()
        return None

    def _start_over(self) -> None:
        self.calls.clear()
        self._queued[:0], self._unconfirmed = self._unconfirmed, []
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _give_up(self, reason: str) -> CannotStart:
        self.calls.clear()
        self._retry_at = self._checked = float("inf")
        return CannotStart(reason)

    def _lose(self, cause: str, ray_restarts_it: bool) -> None:
        assert self.monitor_client is not None
        self.calls.clear()
        self._ray_restarts_it = ray_restarts_it
        self.inquest = self.monitor_client.open_inquest(cause)

    def attend(self, ready: set[Any], patience: float) -> Died | CannotStart | Note | None:
        """Move an actor on that is starting or lost."""
        if self.monitor_client is not None:
            is_lost = self.inquest is not None
            return self.monitor_client.verdict(self.inquest in ready) if is_lost else None
        now = time.monotonic()
        self.flush()
        if now - self._checked < _CHECK_SECONDS:
            return None
        self._checked = now
        return self._check_start(now - max(self._began, self._registry.last_arrival), patience)

    def _check_start(self, waited: float, patience: float) -> CannotStart | Note | None:
        actor = self.actor
        if not actor.reserves or crews.free_cpus():
            if waited < max(patience, _SLOWEST_START_SECONDS):
                return None
            return self._give_up(f"Ray has not started it in {waited:.0f} s; see `ray status`.")
        total, held = crews.total_cpus(), self._registry.reserved()
        if actor.node is not None and not crews.is_alive(actor.node):
            patience /= 2
        elif actor.had_room:
            patience *= 3  # Ray does not tell an actor that waits from one that starts slowly.
        if actor.may_share and (held > total or waited > patience):
            actor.reserves = False
            self._registry.respawn(actor)
            self._start_over()
            text = (
                "The Ray cluster has no CPU left for a DataLoader worker, which now shares one. "
                "No sample is lost, but loading is slower until an epoch starts with a free CPU."
            )
            return Note(ANY_JOB, 0, "shared CPU", text)
        if waited < patience:
            return None
        return self._give_up(
            f"The Ray cluster is too small or too busy: all of its {total} CPUs are taken, and "
            f"none came free in {waited:.0f} s. Each worker needs one, and this process asks for "
            f"{held}; other ranks and Ray Train's workers take their own. Lower num_workers, or "
            f"add nodes. To wait longer, set {crews.WAIT_VARIABLE}."
        )

    def time_to_finish(self, grace: float) -> float | None:
        """The seconds that its unwanted batches may take, or None if it has none.

        They are left to run: `ray.cancel` on a call that has just been made can block the next.
        """
        if not any(call.task for call in self.calls):
            return None
        return grace if session.wait([self._installed], 0) else _IMPORT_SECONDS

    def successor(self) -> "ActorConnection":
        if not self._ray_restarts_it:
            self._registry.respawn(self.actor)
        return ActorConnection(self._registry, self.actor, self._install)

    def activity(self) -> list[tuple[int, int]]:
        if self.monitor_client is None or (self.calls and not self.calls[0].task):
            return [(0, STARTING)]
        if not self.calls:
            return []
        call, seen = self.calls[0], None
        quiet = time.monotonic() - self._heard > _QUIET_SECONDS
        if quiet or self._registry.has_monitor(self.monitor_client.identity.node):
            seen = self.monitor_client.activity(unless=call.ref)
        return [(call.task, WHOLE_BATCH)] if seen is None else seen
