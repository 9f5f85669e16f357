"""Follows the memory of a process that loads samples: what grows, and who holds it."""

import bisect
import collections
from collections.abc import Mapping, Sequence
from typing import Any

from stoker._doctor.agent.lines import StoreTracer, general, last_name, size_limits
from stoker._doctor.agent.places import Place
from stoker._doctor.agent.state import careful
from stoker._guards.leaks import GrowthLocator, Snapshot, in_use
from stoker._inspect.footprint import Owner
from stoker._inspect.walk import Path, walk
from stoker._system.memory import anonymous_bytes
from stoker._util.sizes import MB

_TICK = 0.02
_FIRST_LOOK = 4 * MB
_MOST_POINTS = 256


class GrowthMeter:
    """A record of one process's memory against the samples that it has loaded."""

    def __init__(self, roots: Mapping[str, Any], in_worker: bool, earlier: float) -> None:
        """`earlier` is for how many seconds the loader has been watched in other workers."""
        self._roots, self._in_worker = roots, in_worker
        self._holdings = GrowthLocator(roots, in_worker)
        self._next_tick = 0.0
        self._points: list[tuple[int, int, float]] = []  # Samples loaded, bytes, time.
        self._stride = self._batches = 0
        self._next_look = _FIRST_LOOK * min(1 + earlier, 8)
        self._first: Snapshot | None = None
        self._last: Snapshot | None = None
        self._suspect: dict[str, Any] | None = None
        self._places: dict[Path | None, Place | None] = {}
        self._traced: Path | None = None
        self.tracer: StoreTracer | None = None
        self.grown_in_fetch = self.loads_in_fetch = 0

    def before_batch(self, now: float, loads: int, keys: Sequence[Any]) -> None:
        """Look while no batch is being built. `keys` are those of the batch before."""
        self._batches += 1
        if now >= self._next_tick and self._batches > 2:
            self._next_tick = now + _TICK
            self._tick(now, loads, keys)

    @careful
    def after_traced_batch(self) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer:
            self._places[self._traced] = tracer.finish(self._roots)

    @careful
    def _tick(self, now: float, loads: int, keys: Sequence[Any]) -> None:
        held, points = anonymous_bytes(), self._points
        if len(points) > 1 and points[-1][0] - points[-2][0] < self._stride:
            points.pop()
        points.append((loads, held, now))
        if len(points) > _MOST_POINTS:
            self._stride = 2 * loads // _MOST_POINTS
            points[1:-1] = points[2:-1:2]
        grown = held - points[0][1]
        if grown >= self._next_look and (self._first is None or self._is_growing()):
            self._next_look = grown + max(8 * MB, grown // 2)
            self._look(loads, keys)

    def _look(self, loads: int, keys: Sequence[Any]) -> None:
        first, last, now = self._first, self._last, self._holdings.snapshot(loads)
        self._first, self._last, self._suspect = first or now, now, None
        if first is None or last is None or loads == first.loads:
            return
        grown = now.anonymous - first.anonymous
        owner = self._holdings.owner(first, now, keys)
        recent = self._holdings.owner(last, now, keys)
        rate = grown / (loads - first.loads)
        if owner and recent and recent.grown > (now.anonymous - last.anonymous) / 8:
            share = min(1.0, owner.grown / max(1, grown))
            self._suspect = {"path": owner.path, "share": 1.0 if share > 0.7 else share}
            self._suspect |= {"bound": self._bound(owner), "name": _name(owner, first, now)}
        elif in_use(first, now) and in_use(last, now) and self._is_loading_to_blame(rate):
            self._suspect = {"path": None, "name": None, "share": 1.0, "bound": None}
        else:
            return
        # One line serves every part of a concatenation, whichever has grown most lately.
        path = self._suspect["path"]
        self._traced = path and general(path)
        if self._places.get(self._traced) is None and len(self._places) < 8:
            self.tracer = StoreTracer(self._roots, path, 0 if path else rate / 2)
            self.tracer.start()

    def _is_loading_to_blame(self, rate: float) -> bool:
        """In the training process the model and the loop allocate too."""
        return self._in_worker or self.grown_in_fetch > 0.6 * rate * self.loads_in_fetch > 0

    def _bound(self, owner: Owner) -> float | None:
        """Return the size at which a cache with a limit of its own will stop growing."""
        assert self._last
        held = sum(
            size
            for path, size in self._last.census.bytes.items()
            if path[: len(owner.path)] == owner.path
        )
        for path, value, _ in walk(self._roots, budget=1000, share=3):
            if path == owner.path and type(value) is collections.deque and value.maxlen:
                return held * value.maxlen / max(1, len(value))
            if path == owner.path and issubclass(type(value), dict | list | set):
                count = len(value)
                limits = [n for n in size_limits(self._roots, last_name(path)) if n >= count - 1]
                return held * max(limits) / max(1, count) if limits else None
            if (*path, ".<cache>") == owner.path and (info := value.cache_info()).maxsize:
                return held * info.maxsize / max(1, info.currsize)
        return None

    def _held_at(self, loads: float) -> float:
        at = max(1, min(bisect.bisect_left(self._points, (loads,)), len(self._points) - 1))
        (before, low, _), (after, high, _) = self._points[at - 1 : at + 1]
        return low + (high - low) * (loads - before) / max(1, after - before)

    def _is_growing(self) -> bool:
        """A leak keeps pace with the samples to the end. A cache or a warm-up falls behind."""
        if len(self._points) < 4:
            return False
        (start, low, _), (end, high, _) = self._points[0], self._points[-1]

        def pace(since: float, until: float) -> float:
            first, last = (self._held_at(start + part * (end - start)) for part in (since, until))
            return (last - first) / (until - since) / max(1, high - low)

        return high > low and min(pace(0.5, 0.75), pace(0.75, 1), pace(0.87, 1)) > 0.3

    def leak(self) -> dict[str, Any] | None:
        if not (self._suspect and self._is_growing()):
            return None
        (start, low, since), (end, high, until) = self._points[0], self._points[-1]
        grown = (high - low) * self._suspect["share"]
        return self._suspect | {
            "grown": grown,
            "per_sample": grown / max(1, end - start),
            "per_second": grown / (until - since),
            "place": self._places.get(self._traced),
        }


def _name(owner: Owner, before: Snapshot, after: Snapshot) -> str:
    """Name all the parts of a concatenation, if the part that grew most is not the only one."""
    wanted, earlier = general(owner.path), before.census.bytes
    grown = {
        path[: len(wanted)]
        for path, size in after.census.bytes.items()
        if size > earlier.get(path, 0) and general(path[: len(wanted)]) == wanted
    }
    return "".join(wanted if len(grown) > 1 else owner.path)
