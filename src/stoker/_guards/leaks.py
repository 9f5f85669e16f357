"""Guards against memory that keeps growing: on the dataset, in native code, or in the loop."""

import operator
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stoker._inspect.footprint import Footprint, Owner, payload, user_globals
from stoker._inspect.objects import attributes, is_a, package_of
from stoker._inspect.walk import walk
from stoker._inspect.wrappers import step_inside
from stoker._system.memory import anonymous_bytes, footprint, free_heap_bytes
from stoker._util.sizes import MB, format_bytes

LEAK_BYTES = 200 * MB
_STILL_GROWING = 36 * MB
_BULK = (("torch", "Tensor"), ("numpy", "ndarray"), ("PIL.Image", "Image"))


class Snapshot(NamedTuple):
    """The memory that the process and the dataset hold at one moment."""

    anonymous: int
    free_heap: int
    census: Footprint
    loads: int


class Leak(NamedTuple):
    """Growth that has gone on over several looks."""

    grown: int  # The whole process's, since its memory was lowest.
    owner: Owner | None  # None if no Python object holds it.
    first: Snapshot
    last: Snapshot


class LeakDetector:
    """Follows a process's memory from batch to batch, and finds the path that holds its growth.

    Between batches it only reads a counter. The dataset is first walked when memory has begun
    to grow, so a healthy job never pays for that.
    """

    _TICK = 0.01
    _WARM_UP_BATCHES = 2

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        in_worker: bool,
        first_look: float,
        least: int = LEAK_BYTES,
        step: int = _STILL_GROWING,
        spacing: float = 1 / 8,
        rises: int = 6,
    ) -> None:
        """The thresholds say at how many bytes of growth it looks into the dataset.

        It looks at `first_look`, and again at `least` if memory has risen `rises` times. Each later
        look needs a `step` more, or that `spacing` of the growth, and may find a leak.
        """
        self.leak: Leak | None = None  # As of the last look.
        self._roots, self._in_worker = dict(roots), in_worker
        self._next_look, self._least, self._step, self._spacing = first_look, least, step, spacing
        self._rises_due = rises
        self._batches = self._loads = self._peak = self._baseline = 0
        self._next_tick, self._last_rise = 0.0, time.monotonic()
        self._first: Snapshot | None = None
        self._last: Snapshot | None = None

    def count(self, keys: Sequence[Any]) -> int:
        """Call between batches. Return the memory that is held if it was read now, or else 0."""
        self._batches += 1
        self._loads += len(keys)
        now = time.monotonic()
        if now < self._next_tick or self._batches < self._WARM_UP_BATCHES:
            return 0
        # Longer while memory has been level for a time.
        self._next_tick = now + self._TICK * (4 if now > self._last_rise + 0.2 else 1)
        if held := anonymous_bytes():
            self._baseline = min(held, self._baseline or held)
            if held - self._baseline > self._peak + MB // 4:
                self._peak, self._last_rise = held - self._baseline, now
                self._rises_due -= 1
        return held

    def look(self, held: int, keys: Sequence[Any]) -> Leak | None:
        """Look, if that is due. The batch's `keys` help to find growth among millions of rows."""
        grown = held - self._baseline
        # A few large steps are a table loaded late or a larger batch, and no trend.
        if grown < self._next_look or (self._first and self._rises_due > 0):
            return None
        first, last, now = self._first, self._last, self._snapshot()
        self._next_look = max(self._least, grown + max(self._step, grown * self._spacing))
        self._first, self.leak = first or now, None
        if first or not self._least:
            self._last, self._rises_due = now, 2
        if first is None or last is None:
            return None
        owner = self._owner(first, now, keys)
        recent = owner and self._owner(last, now, keys)
        if recent and recent.grown >= self._step / 4:
            self.leak = Leak(grown, owner, first, now)
        elif not (owner and self._in_worker) and _in_use(first, now) and _in_use(last, now):
            self.leak = Leak(grown, None, first, now)
        return self.leak

    def _snapshot(self) -> Snapshot:
        anonymous, free = anonymous_bytes(), free_heap_bytes()
        # In a worker all code serves the dataset, so any global may be its doing.
        census = Footprint(self._roots, others=user_globals() if self._in_worker else {})
        return Snapshot(anonymous, free, census, self._loads)

    def _owner(self, before: Snapshot, after: Snapshot, keys: Sequence[Any]) -> Owner | None:
        """Return the path that holds a good part of the growth, if there is one."""
        enough = (after.anonymous - before.anonymous) / 4
        owner = after.census.growth_since(before.census)
        if owner.grown < enough and (rows := _row_keys(self._roots.get("dataset"), keys)):
            loaded = Footprint(self._roots, keys=rows)
            in_rows = loaded.loaded_rows(after.census, after.loads - before.loads)
            owner = max(owner, in_rows, key=lambda one: one.grown)
        return owner if owner.grown >= enough or not self._in_worker else None


class LeakWatch(LeakDetector):
    """A guard that warns once, when memory has grown by 200 MB and goes on growing."""

    def __init__(self, roots: Mapping[str, Any], *, in_worker: bool) -> None:
        super().__init__(roots, in_worker=in_worker, first_look=(64 if in_worker else 32) * MB)

    def check(self, keys: Sequence[Any] = ()) -> str | None:
        """Call after every batch, with its keys. Returns the warning, if it is due."""
        if not ((held := self.count(keys)) and (leak := self.look(held, keys))):
            return None
        if not (self._in_worker or (leak.owner and leak.owner.grown >= LEAK_BYTES - 32 * MB)):
            return None  # The rest is the model's or the loop's.
        self._next_tick = float("inf")
        return self._text(leak.grown, leak.owner) if leak.owner else _native_text(leak.grown)

    def look_before(self, allowance: int) -> None:
        """Bring the first look forward, in a worker that is recycled at `allowance` of growth."""
        if self._first is None:
            self._next_look = min(self._next_look, max(8 * MB, allowance // 4))

    def last_look(self, keys: Sequence[Any]) -> str | None:
        """Name what has grown, in a worker that is about to be recycled for it."""
        if self._first is None or self._next_tick == float("inf"):
            return None
        owner = self._owner(self._first, now := self._snapshot(), keys)
        grown = now.anonymous - self._baseline
        return self._text(grown, owner) if owner and owner.grown > 8 * MB else None

    def _text(self, grown: int, owner: Owner) -> str:
        where = "A worker's" if self._in_worker else "The training process's"
        return (
            f"{where} memory has grown by {format_bytes(grown)} and is still growing: this looks "
            f"like a leak. The objects pile up in {owner.name}. Keep what a sample needs in local "
            "variables (copy a row before adding to it), or bound the cache; stoker.cached keeps "
            "decoded samples once for all workers."
        )


def _in_use(before: Snapshot, after: Snapshot) -> bool:
    """Tell growth that is allocated from a heap that merely keeps freed memory for reuse."""
    return after.free_heap - before.free_heap < (after.anonymous - before.anonymous) / 2


def _native_text(grown: int) -> str:
    return (
        f"A worker's memory has grown by {format_bytes(grown)} and is still growing, and no Python "
        "object of the dataset holds it: this looks like a leak in native code, such as a decoder "
        'that is never closed. Close what each sample opens, or set memory="2GB" or the like so '
        "that workers are recycled in time."
    )


def _row_keys(dataset: Any, keys: Sequence[Any]) -> list[Any]:
    """Translate a batch's keys to those that the datasets inside torch's wrappers saw."""
    rows = []
    for key in keys[:16] if type(keys) in (list, tuple) else ():
        inner = dataset
        try:
            while _has_plain_indices(inner) and (step := step_inside(inner, key)):
                _, inner, key = step
            rows.append(key if type(key) is str else operator.index(key))
        except (TypeError, LookupError, AttributeError):
            continue
    return rows


def _has_plain_indices(dataset: Any) -> bool:
    """Whether a Subset's indices, if it is one, can be read without running the user's code."""
    return package_of(type(attributes(dataset).get("indices"))) in ("builtins", "numpy", "torch")


class _Sampled(NamedTuple):
    """A batch that is watched through weak references, on behalf of `stands_for` batches."""

    stands_for: int
    size: int
    footprint: tuple[int, int, int]
    parts: list[tuple["weakref.ref[Any]", int]]

    def is_kept(self) -> bool:
        return 2 * sum(size for part, size in self.parts if part() is not None) > self.size


class KeptBatches:
    """A guard that warns once, when the loop has let go of no batch for more than 200 MB."""

    _LEAST_BATCHES = 33  # Up to here it may be a window for gradient accumulation.
    _MOST_SAMPLED = 512

    def __init__(self, least_bytes: int = LEAK_BYTES + _STILL_GROWING) -> None:
        self.bytes = 0  # Held by the latest batches that are all still alive.
        self._least_bytes = least_bytes
        self._sampled: list[_Sampled] = []
        self._skip = 0.0
        self._window = 0

    def add(self, batch: Any, count: int = 1) -> str | None:
        """Call with every batch, or with the last of `count`. Returns the warning, if it is due."""
        self._skip -= count
        if self._skip > 0:
            return None
        sampled = self._sampled
        if sampled and self._skip < 0:
            sampled[-1] = sampled[-1]._replace(stands_for=sampled[-1].stands_for - int(self._skip))
        # The loop's own variable may still hold the newest.
        dropped = [at for at, one in enumerate(sampled[:-1]) if not one.is_kept()]
        if dropped:
            self._window = max(self._window, sum(one.stands_for for one in sampled[1:-1]))
            del sampled[: dropped[-1] + 1]
        batches = sum(one.stands_for for one in sampled)
        self.bytes = kept = sum(one.stands_for * one.size for one in sampled)
        parts = _large_parts(batch)
        size = sum(size for _, size in parts)
        self._skip = stride = max(1, min(8 * MB // (size + 1), 512))
        sampled.append(_Sampled(stride, size, footprint(), parts))
        del sampled[: -self._MOST_SAMPLED]
        many = batches >= max(
            self._LEAST_BATCHES // (1 if kept < 4000 * MB else 2), 2 * self._window
        )
        # Samples that the dataset itself holds stay alive too, but take no new memory.
        mapped, _, anonymous = map(operator.sub, sampled[-1].footprint, sampled[0].footprint)
        new = max(mapped, anonymous) > kept / 4  # Holes in the heap fill with no new mapping.
        if not (many and new and kept > self._least_bytes):
            return None
        self._skip, self._sampled = float("inf"), []
        return (
            f"The loop keeps every batch: the last {batches:,} are all still alive, and hold "
            f"{format_bytes(kept)} of memory that is still growing. itertools.cycle(loader) does "
            "this: use `while True: yield from loader` instead. If you collect batches, keep only "
            "the fields that you need."
        )


def _large_parts(batch: Any) -> list[tuple["weakref.ref[Any]", int]]:
    parts, counted = [], set()
    for _, value, weight in walk({"batch": batch}, budget=96, share=8):
        if any(is_a(value, *kind) for kind in _BULK):
            identity, size = payload(value)
            if identity not in counted:
                counted.add(identity)
                parts.append((weakref.ref(value), int(size * weight)))
    return parts
