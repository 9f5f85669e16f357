"""This process's actors. They outlive epochs, and its loaders pass them to each other."""

import itertools
import math
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stoker._backends.ray import session
from stoker._backends.ray.actor import INBOX, StokerWorker
from stoker._backends.ray.node_monitor import StokerNodeMonitor
from stoker._util.errors import StokerError

WAIT_VARIABLE = "STOKER_RAY_WAIT_SECONDS"
_WAIT_SECONDS = 20
_SETTLING_SECONDS = 120  # For an idle actor, which may yet be importing torch.
_INSTALL_SECONDS = 600  # Ray's own limit for building a runtime environment.


def patience() -> float:
    """Seconds that an actor may wait for a CPU."""
    if text := os.environ.get(WAIT_VARIABLE):
        try:
            if not math.isnan(seconds := float(text)):
                return seconds
        except ValueError:
            pass
        raise StokerError(f"{WAIT_VARIABLE} is {text!r}, which is not a number")
    slow = {"pip", "uv", "conda", "image_uri"} & ray.get_runtime_context().runtime_env.keys()
    return _INSTALL_SECONDS if slow else _WAIT_SECONDS


def total_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def free_cpus() -> int:
    return int(ray.available_resources().get("CPU", 0))


def is_alive(node: str) -> bool:
    return any(one["NodeID"] == node and one["Alive"] for one in ray.nodes())


@dataclass(eq=False)
class Actor:
    """The trainer's record of one actor."""

    threaded: bool  # It takes commands during a batch, and so does not load in its main thread.
    reserves: bool  # It holds a CPU. If not, it shares another actor's.
    may_share: bool  # Its loader can do without that CPU.
    had_room: bool  # A CPU was free for it, so it is more likely starting than waiting.
    handle: Any = None
    node: str | None = None  # Where it last answered from.
    busy: bool = True
    calls: int = 0
    release: Any = None  # While it is idle: its last call, which drops its dataset.
    release_due: float = 0.0
    was_loading: bool = False  # That call came in the middle of a batch, which may never end.

    def is_fit(self) -> bool:
        left = self.release_due - time.monotonic()
        if self.release is None or (left > 0 and not self.was_loading):
            return True
        return bool(session.wait([self.release], max(left, 0)))


class ActorRegistry:
    """The actors of this process, which its loaders take and give back."""

    def __init__(self) -> None:
        self.session = session.current()
        self.last_arrival = 0.0
        self._actors: list[Actor] = []
        self._wanted: dict[int, int] = {}  # By loader: its number of workers.
        self._monitors: dict[str, Any] = {}
        self._turns = itertools.count()
        self._lock = threading.RLock()
        # A call is never retried by Ray: only the engine knows what a new process must be told.
        options: dict[str, Any] = {"max_restarts": -1, "max_task_retries": 0}
        options["enable_task_events"] = False  # Else each batch is reported to the head node.
        with_inbox: dict[str, Any] = {**options, "concurrency_groups": {INBOX: 1}}
        self._classes = {
            False: ray.remote(**options)(StokerWorker),
            True: ray.remote(**with_inbox)(StokerWorker),
        }
        self._monitor_class: Any = ray.remote(num_cpus=0)(StokerNodeMonitor)

    def is_connected(self) -> bool:
        return session.current() == self.session

    def hire(self, loader: int, size: int, threaded: bool) -> list[Actor]:
        """Idle actors first. New ones take free CPUs, or share those that this process holds."""
        with self._lock:
            idle = [actor for actor in self._actors if not actor.busy]
            idle.sort(key=lambda actor: (not actor.reserves, actor.threaded != threaded))
            taken, free = idle[:size], 0
            if len(taken) < size:
                _refuse_if_too_small(size)
            if len(taken) < size or not all(actor.reserves for actor in taken):
                starting = sum(a.reserves and a.node is None for a in self._actors)
                free = min(free_cpus() - starting, total_cpus() - self.reserved())
            self._wanted[loader] = size
            for actor in taken:
                actor.busy = True
            try:
                self._make_up(taken, size, free, threaded)
            except BaseException:
                for actor in taken:
                    actor.busy = False
                raise
            return taken

    def _make_up(self, taken: list[Actor], size: int, free: int, threaded: bool) -> None:
        for actor in taken:
            upgrades = not actor.reserves and free > 0
            if upgrades or actor.threaded != threaded or not actor.is_fit():
                free -= upgrades
                actor.reserves |= upgrades
                actor.threaded = threaded
                self.respawn(actor)
            actor.release = None
        while len(taken) < size:
            needed = self.reserved() < size
            actor = Actor(threaded, needed or free > 0, may_share=not needed, had_room=free > 0)
            free -= actor.reserves
            self.respawn(actor)
            self._actors.append(actor)
            taken.append(actor)

    def reserved(self) -> int:
        return sum(actor.reserves for actor in self._actors)

    def respawn(self, actor: Actor) -> None:
        """A new process, also for an actor that has none yet."""
        if actor.handle is not None:
            ray.kill(actor.handle)
        # Naming a strategy also keeps it out of the placement group of a Ray Train worker.
        strategy: Any = "SPREAD"
        hosts = [a.node for a in self._actors if a is not actor and a.reserves and a.node]
        if hosts and not actor.reserves:
            host = hosts[next(self._turns) % len(hosts)]
            strategy = NodeAffinitySchedulingStrategy(host, soft=True)
        actor.release = None
        actor.handle = (
            self._classes[actor.threaded]
            .options(num_cpus=int(actor.reserves), scheduling_strategy=strategy)
            .remote()
        )

    def arrived(self, actor: Actor, node: str) -> None:
        actor.node, actor.may_share, actor.had_room = node, True, True
        self.last_arrival = time.monotonic()

    def give_back(self, actors: dict[Actor, float | None]) -> None:
        """An actor that is still loading gets replaced if it takes longer than its seconds."""
        with self._lock:
            for actor, seconds in actors.items():
                if actor.node is None and not (actor.may_share or actor.had_room):
                    self._dismiss(actor)  # It would go on asking the cluster for a CPU.
                    continue
                actor.release = actor.handle.release.remote()
                actor.was_loading = seconds is not None
                actor.release_due = time.monotonic() + (seconds or _SETTLING_SECONDS)
                actor.busy = False
            self._trim()

    def leave(self, loader: int) -> None:
        if self.is_connected():
            with self._lock:
                self._wanted.pop(loader, None)
                self._trim()

    def _trim(self) -> None:
        """Keep as many actors as the open loaders may ask for."""
        sizes = list(self._wanted.values())
        for actor in sorted(self._actors, key=lambda actor: (actor.reserves, actor.calls)):
            spare = not actor.reserves or self.reserved() > max(sizes, default=0)
            if spare and not actor.busy and len(self._actors) > sum(sizes):
                self._dismiss(actor)
        if not self._actors:
            for node in list(self._monitors):
                self.drop_monitor(node)

    def _dismiss(self, actor: Actor) -> None:
        if actor in self._actors:
            self._actors.remove(actor)
            ray.kill(actor.handle)

    def has_monitor(self, node: str) -> bool:
        return node in self._monitors

    def monitor(self, node: str) -> Any:
        """Started on first need, which a healthy loader with quick batches never has."""
        with self._lock:
            if node not in self._monitors:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                self._monitors[node] = self._monitor_class.options(
                    scheduling_strategy=there
                ).remote()
            return self._monitors[node]

    def drop_monitor(self, node: str) -> None:
        if (monitor := self._monitors.pop(node, None)) is not None:
            ray.kill(monitor)


def _refuse_if_too_small(size: int) -> None:
    if os.environ.get(WAIT_VARIABLE) or size <= (total := total_cpus()):
        return
    if session.was_started_here():
        fix = (
            "No cluster was running, so Ray was started on this machine alone. Lower "
            "num_workers, or first connect to a cluster with ray.init(address=...)."
        )
    else:
        fix = (
            f"Lower num_workers, or add nodes. If the cluster grows on demand, set {WAIT_VARIABLE} "
            "to the time that this may take."
        )
    raise StokerError(
        f"The Ray cluster is too small: num_workers={size} needs {size} CPUs, and it has "
        f"{total}. {fix}"
    )


_registry: ActorRegistry | None = None
_forming = threading.Lock()


def current() -> ActorRegistry:
    global _registry
    with _forming:
        if _registry is None or not _registry.is_connected():
            _registry = ActorRegistry()
        return _registry
