"""The doctor's evidence on the memory of a process that loads samples.

The loader's own detectors find leaks and copied pages, here at lower thresholds. This module adds
what only a report needs: the rate, the user's line, and whether the growth is a cache's.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker._doctor.agent import lines
from stoker._doctor.agent.lines import StoreTracer, general, last_name
from stoker._doctor.agent.places import Place, definition
from stoker._doctor.agent.state import careful
from stoker._guards.leaks import Leak, LeakDetector
from stoker._inspect.object_pages import object_pages
from stoker._inspect.walk import ANY, Path, walk
from stoker._system.memory import PrivateGrowth
from stoker._util.sizes import MB

_THRESHOLDS: dict[str, Any] = {"least": 0, "step": 8 * MB, "spacing": 0.5, "rises": 2}
_FIRST_LOOK = 4 * MB
_NOTABLE_COPIES = 30 * MB
_MOST_POINTS = 256
_LEAST_ENTRIES = 16
_LRU_CACHE = type(functools.lru_cache(len))


class GrowthMeter:
    """A record of one process's memory against the samples that it has loaded."""

    def __init__(self, roots: Mapping[str, Any], in_worker: bool, earlier: float) -> None:
        """It looks later if other workers have watched the loader, for `earlier` seconds."""
        self._roots, self._in_worker = roots, in_worker
        first_look = _FIRST_LOOK * min(1 + earlier, 8)
        self._leaks = LeakDetector(roots, in_worker=in_worker, first_look=first_look, **_THRESHOLDS)
        self._private = PrivateGrowth(rest_ratio=100 if in_worker else np.inf)
        self._points: list[tuple[int, int, float]] = []  # Samples loaded, bytes, time.
        self._stride = 0
        self._suspect: dict[str, Any] | None = None
        self._places: dict[Path | None, Place | None] = {}
        self._lookups: dict[Path, Place | None] = {}  # Where each memo is asked.
        self._traced: Path | None = None
        self.tracer: StoreTracer | None = None
        self.grown_in_fetch = self.loads_in_fetch = 0
        nodes = walk(roots, budget=100, share=3) if in_worker else ()
        memos = [n for n in nodes if issubclass(type(n.value), dict | _LRU_CACHE)]
        self._memos = [(n, _entries(n.value)) for n in memos if ANY not in n.path][:32]

    @careful
    def before_batch(self, now: float, loads: int, keys: Sequence[Any]) -> None:
        """Note the memory while no batch is being built. `keys` are those of the batch before."""
        if not (loads and (held := self._leaks.count(keys))):
            return
        points = self._points
        if len(points) > 1 and points[-1][0] - points[-2][0] < self._stride:
            points.pop()
        points.append((loads, held, now))
        if len(points) > _MOST_POINTS:
            self._stride = 2 * loads // _MOST_POINTS
            points[1:-1] = points[2:-1:2]
        if leak := self._leaks.look(held, keys):
            self._follow(leak, (held - points[0][1]) / max(1, loads - points[0][0]))

    @careful
    def after_traced_batch(self) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer:
            self._places[self._traced] = tracer.finish(self._roots)

    def report(self, loads: int) -> dict[str, Any]:
        """The fields about memory in a meter's message."""
        memory = self._private.bytes()
        has_copied = self._private.copied >= _NOTABLE_COPIES
        copies = self._objects | {"copied": self._private.copied} if has_copied else None
        return {"memory": memory, "copies": copies, "leak": self._leak(), "memo": self._memo(loads)}

    def _follow(self, leak: Leak, rate: float) -> None:
        """Describe a leak of `rate` bytes a sample, and trace the next batch for its line."""
        path = leak.owner and leak.owner.path
        self._suspect = {"path": path, "name": None, "share": 1.0, "bound": None}
        if leak.owner and path:
            share = leak.owner.grown / max(1, leak.last.anonymous - leak.first.anonymous)
            self._suspect |= {"name": _name(path, leak), "share": 1.0 if share > 0.7 else share}
            self._suspect["bound"] = self._bound(path, leak)
        elif not (self._in_worker or self.grown_in_fetch > 0.6 * rate * self.loads_in_fetch > 0):
            self._suspect = None  # In the training process the model and the loop allocate too.
            return
        # One line serves every part of a concatenation, whichever has grown most lately.
        self._traced = path and general(path)
        if self._places.get(self._traced) is None and len(self._places) < 8:
            self.tracer = StoreTracer(self._roots, path, 0 if path else rate / 2)
            self.tracer.start()

    def _bound(self, owner: Path, leak: Leak) -> float | None:
        """Return the size at which a cache with a limit of its own will stop growing."""
        held = sum(n for path, n in leak.last.census.bytes.items() if path[: len(owner)] == owner)
        for path, value, _ in walk(self._roots, budget=1000, share=3):
            if path == owner and type(value) is collections.deque and value.maxlen:
                return held * value.maxlen / max(1, len(value))
            if path == owner and issubclass(type(value), dict | list | set):
                limit = max(lines.size_limits(self._roots, last_name(path)), default=-1)
                return held * limit / max(1, len(value)) if limit >= len(value) - 1 else None
            if (*path, ".<cache>") == owner and (info := value.cache_info()).maxsize:
                return held * info.maxsize / max(1, info.currsize)
        return None

    def _leak(self) -> dict[str, Any] | None:
        """The suspect, if it has kept pace with the samples. A cache or a warm-up falls behind."""
        if not (self._suspect and self._leaks.leak):
            return None
        (start, low, since), (end, high, until) = self._points[0], self._points[-1]
        parts, (loads, held, _) = np.array([0.5, 0.75, 0.87, 1]), np.transpose(self._points)
        at = np.interp(start + parts * (end - start), loads, held)
        pace = min((at[b] - at[a]) / (parts[b] - parts[a]) for a, b in [(0, 1), (1, 3), (2, 3)])
        if not pace > 0.3 * (high - low) > 0:
            return None
        grown = (high - low) * self._suspect["share"]
        return self._suspect | {
            "grown": grown,
            "per_sample": grown / max(1, end - start),
            "per_second": grown / (until - since),
            "place": self._places.get(self._traced),
        }

    @functools.cached_property
    def _objects(self) -> dict[str, Any]:
        """The dataset's objects, which a forked worker copies by reading them."""
        path, size = object_pages({"dataset": self._roots["dataset"]})
        return {"path": path, "objects": size, "place": lines.use(self._roots, last_name([path]))}

    def _memo(self, loads: int) -> dict[str, Any] | None:
        """A dict or an `lru_cache` of the dataset's that gains about an entry for each sample."""
        for (path, value, _), before in self._memos:
            if (gained := _entries(value) - before) >= max(_LEAST_ENTRIES, loads / 2):
                if path not in self._lookups:
                    self._lookups[path] = (
                        definition(value.__wrapped__)
                        if type(value) is _LRU_CACHE
                        else lines.lookup_in(self._roots, last_name(path))
                    )
                if place := self._lookups[path]:
                    return {"path": "".join(path), "entries": gained, "place": place}
        return None


def _entries(memo: Any) -> int:
    return memo.cache_info().currsize if type(memo) is _LRU_CACHE else dict.__len__(memo)


def _name(owner: Path, leak: Leak) -> str:
    """Name all the parts of a concatenation, if the part that grew most is not the only one."""
    wanted, earlier = general(owner), leak.first.census.bytes
    grown = {
        path[: len(wanted)]
        for path, size in leak.last.census.bytes.items()
        if size > earlier.get(path, 0) and general(path[: len(wanted)]) == wanted
    }
    return "".join(wanted if len(grown) > 1 else owner)
