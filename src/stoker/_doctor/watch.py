"""Reads the trace while a run goes on, and looks at its processes from outside."""

import os
import time

import psutil

from stoker._doctor import processes, trace
from stoker._doctor.processes import Traced, unless_gone
from stoker._doctor.run import Message, Run
from stoker._doctor.stalls import StallWatch
from stoker._launch.process import is_alive
from stoker._system.host import available_memory, memory_limit

TICK = 0.25

_SURVEY_SECONDS = 2.0
_COST_RATIO = 200  # Looking at every thread may take this small a part of one core.
_AFTER_FAILED_START = 3.0
_IDLE_SHARE = 0.03  # Of one core: what heartbeats and monitors take in a job that does nothing.
_AWAY = 3.0


class Watch:
    """The doctor's view of a run that is under way."""

    def __init__(self, run: Run, folder: str, root: int) -> None:
        self.run, self._folder = run, folder
        self.traced: dict[int, Traced] = {}
        self.tree: list[psutil.Process] = []
        self.helpers: list[psutil.Process] = []  # What workers have started.
        self._cpu, self._surveyed, self._computed = 0.0, 0.0, time.monotonic()
        self._root = unless_gone(psutil.Process, root)
        self._stalls: dict[int, StallWatch] = {}
        self._next_survey = self._next_count = 0.0
        self._failed_start: float | None = None
        self._starting = -1
        run.memory_limit, run.available_memory = memory_limit(), available_memory()

    @property
    def is_stuck(self) -> bool:
        return any(watch.is_stuck for watch in self._stalls.values())

    @property
    def is_undecided(self) -> bool:
        """Whether a wait has begun that may yet turn out to be a stall."""
        return any(watch.is_undecided for watch in self._stalls.values())

    @property
    def idle_seconds(self) -> float:
        """For how long no process has computed, and no loop has had a batch or waited for one."""
        return max(0.0, min(self._surveyed - self._computed, self._away_seconds()))

    def _away_seconds(self) -> float:
        if any(one.activity and one.activity.wait_since for one in self.traced.values()):
            return 0.0
        latest = max((rank.last_batch for rank in self.run.ranks.values()), default=0.0)
        return time.monotonic() - latest

    @property
    def is_hung(self) -> bool:
        return any(watch.is_hung for watch in self._stalls.values())

    @property
    def cannot_start(self) -> bool:
        """Whether a loop still waits for a worker that died before it ran."""
        failed = self._failed_start
        return any(
            failed and 0 < one.activity.wait_since < failed < time.monotonic() - _AFTER_FAILED_START
            for one in self.traced.values()
            if one.activity
        )

    def tick(self) -> None:
        # Boards first: a wait that they show as over has sent its message by now.
        alive = {pid for pid, one in self.traced.items() if is_alive(one.handle)}
        dead = self.traced.keys() - alive
        for pid, one in self.traced.items():
            one.activity = trace.read_board(self._folder, pid)
        messages = list(trace.receive(self._folder))
        for one in self.traced.values():
            one.collect_stack(self._folder)
        for message in messages:
            self.run.fold(message)
            self._follow(message)
        for pid in dead:
            self._retire(pid)
        now = time.monotonic()
        if now >= self._next_survey:
            self._survey(now)
        unborn = [one for one in self.tree if one.pid not in self.traced]
        for pid, watch in self._stalls.items():
            self.run.ranks[self.traced[pid].rank].last_alive = now
            watch.look(now, [one for one in self.traced.values() if one.parent == pid], unborn)
        if now >= self._next_count:
            self._count_crowd(now, unborn)

    def conclude(self) -> None:
        """Take a last look, before any process is ended. A stall gets every process's stack."""
        self.tick()
        everyone = list(self.traced.values())
        away = bool(self._stalls) and self._away_seconds() > _AWAY
        if self.is_stuck or away:
            for one in everyone:
                one.ask_for_stack()
            time.sleep(0.3)
            for one in everyone:
                one.collect_stack(self._folder)
        for pid in list(self._stalls):
            if away:
                self.run.ranks[self.traced[pid].rank].stack_outside = self.traced[pid].stack
            if self.is_stuck or away:
                self._add_unsent_batches(self.traced[pid])
        for pid in list(self._stalls):
            self._stalls[pid].end(everyone)
            self._add_open_wait(self.traced[pid])

    def _follow(self, message: Message) -> None:
        kind, pid = message["kind"], message["pid"]
        if kind in ("loader", "worker") and pid not in self.traced:
            handle = unless_gone(psutil.Process, pid)
            if handle is None:
                trace.forget(self._folder, pid)
            elif kind == "worker":
                self.traced[pid] = Traced(handle, message["rank"], message["parent"])
            else:
                self.traced[pid] = Traced(handle, message["rank"])
                self._stalls[pid] = StallWatch(self.run, self.traced[pid])
        if kind == "worker" and pid in self.traced:
            self.traced[pid].loaders.add(message["loader"])
        elif kind == "loader" and message["workers"] and message["start_method"] != "fork":
            self._starting = message["loader"]
        elif kind == "raised" and pid in self._stalls:
            self._stalls[pid].raised(message)
        elif kind == "crash" and message["starting"] and self._is_starting():
            self._failed_start = message["time"]
            self.run.loaders[self._starting].notes.setdefault("died_starting", message)

    def _is_starting(self) -> bool:
        """A process that dies in its start-up at any other time is none of a loader's."""
        loader = self.run.loaders.get(self._starting)
        return bool(loader and not any(share.loop["batches"] for share in loader.ranks.values()))

    def _retire(self, pid: int) -> None:
        gone = self.traced.pop(pid)
        if watch := self._stalls.pop(pid, None):
            watch.end([])
            self._add_unsent_batches(gone)
            self._add_open_wait(gone)
        trace.forget(self._folder, pid)

    def _add_unsent_batches(self, one: Traced) -> None:
        """Count those that a process which is stuck or dead has not reported."""
        if one.activity and (loader := self.run.loaders.get(one.activity.wait_loader)):
            loader.ranks[one.rank].loop["batches"] += one.activity.unsent_batches

    def _add_open_wait(self, one: Traced) -> None:
        """Count a wait that the process did not live to report."""
        now, activity, rank = time.monotonic(), one.activity, self.run.ranks[one.rank]
        if activity and activity.wait_since and activity.wait_loader in self.run.loaders:
            if activity.wait_since < rank.last_batch or one.pid == os.getpid():
                return
            seconds, share = now - activity.wait_since, self.run.loaders[activity.wait_loader]
            share.ranks[one.rank].loop["start" if activity.wait_is_start else "wait"] += seconds
            rank.loop["wait"] += seconds
            span = [activity.wait_since, now, seconds]
            self.run.timeline.add((one.rank, None, None), [span], now, None)

    def _survey(self, now: float) -> None:
        started = time.thread_time()
        found = (self._root and unless_gone(self._root.children, True)) or []
        orphans = [one for one in self.tree if one not in found and is_alive(one)]
        self.tree = found + orphans
        workers = [one.pid for one in self.traced.values() if one.parent]
        parents = {*workers, *(one.pid for one in self.helpers)}
        self.helpers = [
            one for one in self.tree if one in self.helpers or unless_gone(one.ppid) in parents
        ]
        cpu = sum(map(processes.cpu_seconds, [self._root, *self.tree] if self._root else []))
        if abs(cpu - self._cpu) > _IDLE_SHARE * (now - self._surveyed) or not self._surveyed:
            self._computed = now
        self._cpu, self._surveyed = cpu, now
        if self.traced:
            self.run.available_memory = available_memory()
        self._next_survey = now + max(_SURVEY_SECONDS, _COST_RATIO * (time.thread_time() - started))

    def _count_crowd(self, now: float, others: list[psutil.Process]) -> None:
        boards = [one.activity for one in self.traced.values() if one.activity]
        waited_for = {one.wait_loader for one in boards if one.wait_since} & self.run.loaders.keys()
        if not waited_for:
            return
        started = time.thread_time()
        everyone = [*(one.handle for one in self.traced.values()), *others]
        threads, busy, allowed = processes.crowd(everyone)
        for number in waited_for:
            loader = self.run.loaders[number]
            # Ranks that are bound to cores of their own each report only those.
            cores = loader.info["cores"]
            cores = allowed if allowed == cores * len(self._stalls) else min(cores, allowed)
            loader.crowding.add({"looks": 1, "threads": threads, "processes": busy, "cores": cores})
        self._next_count = now + _COST_RATIO * (time.thread_time() - started)
