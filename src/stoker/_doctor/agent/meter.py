"""Measures the loading of batches, in a worker or in a training process that has none."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import monotonic
from types import CodeType
from typing import Any

from stoker._doctor.agent import clocks, lines, places
from stoker._doctor.agent.growth import GrowthMeter
from stoker._doctor.agent.loaders import WatchedLoader
from stoker._doctor.agent.profiler import Profiler
from stoker._doctor.agent.sample_steps import READING
from stoker._doctor.agent.state import QUICK, Spans, State, careful, detail_gap, flush_gap
from stoker._doctor.trace import (
    KEY_IS_COLLATING,
    WORK_IS_BATCH,
    WORK_KEY,
    WORK_SINCE,
    StackSample,
    Tally,
)
from stoker._guards.cloned_generators import GeneratorWatch
from stoker._guards.repeats import STREAM_DIGESTS, digest
from stoker._inspect.objects import is_a
from stoker._system.memory import anonymous_bytes

_EXACT = 2**53  # A board holds numbers as floats.
_WATCHED_BATCHES = 10
_TINY = 0.0002


class Meter:
    """The measurements of one loader in one process.

    For each batch, call `begin`, `sample` before each sample, `loaded` before collating, and `end`.
    """

    def __init__(
        self, agent: State, roots: Mapping[str, Any], who: Mapping[str, Any], worker: int | None
    ) -> None:
        self.agent, self.roots = agent, roots
        self.lines: Counter[StackSample] = Counter()
        self.first = True
        self.streamed = 0
        self.threaded = False  # Whether other threads do the loading.
        self.batch_size = 1
        self.has_tiny_samples = False  # Then noting each would slow the loading.
        self.is_stream = is_a(roots["dataset"], "torch.utils.data", "IterableDataset")
        self.digests: list[int | None] | None = None
        self._who = {"loader": who["loader"], "rank": who["rank"], "worker": worker}
        self._epoch_began = who.get("began")
        self._numbers = agent.board.numbers
        self._totals = Tally()
        self._spans = Spans()
        self._keys: Sequence[Any] = ()
        self._loads = self._memory = 0
        self._begun = self._quick_samples = 0
        self._quick_until = self._quick_seconds = self._quick_end = 0.0
        self._period = self._ended = 0.0
        self._created = monotonic()
        # Where workers of earlier epochs have gathered evidence, this one looks less often.
        self._earlier = who.get("waited", 0.0)
        self._started = self._next_split = self._next_flush = self._sent = 0.0
        self._began: clocks.ClockReading | None = None
        self._loaded: clocks.ClockReading | None = None
        self._growth = GrowthMeter(roots, worker is not None, self._earlier)
        self._generators: GeneratorWatch | None = None
        self._seeds_globals = who.get("seeds_globals", False)
        places.leaf_dataset(roots["dataset"])
        agent.profiler = agent.profiler or Profiler(agent, who.get("workers", 0), self._earlier)
        agent.flushers.append(self.flush)
        if worker == 0:  # Counting slows a process, and one worker speaks for all.
            clocks.count_files()
        if worker is not None and self.is_stream:
            self.digests = []

    def begin_epoch(self) -> None:
        """Begin a pass. Call it after `worker_init_fn`, which may replace a generator."""
        if self._who["worker"] is not None and self._generators is None:
            self._generators = careful(GeneratorWatch)(self.roots, self._seeds_globals)
        self.first, self.streamed, self._quick_until = True, 0, 0.0
        self._numbers[WORK_SINCE] = 0

    def begin_quickly(self) -> bool:
        """If batches are fast and one was just measured, only time this one, and say so."""
        now = monotonic()
        if now < self._quick_until and self.agent.meter is self:
            self._numbers[WORK_SINCE] = self._started = now
            return True
        return False

    def end_quickly(self, samples: int) -> None:
        self._numbers[WORK_SINCE] = 0
        self._quick_end = now = monotonic()
        self._quick_seconds += now - self._started
        self._quick_samples += samples

    def begin(self, keys: Sequence[Any], base: CodeType, profile: bool = True) -> None:
        """Begin a batch that is measured in detail. Its loading runs beneath the code `base`."""
        now = monotonic()
        self._settle()
        self._period, self._begun = now - self._started, self._begun + 1
        self._growth.before_batch(now, self._loads, self._keys)
        self._keys, self._began, self._loaded = keys, None, None
        if self.first or now >= self._next_split:
            self._memory = anonymous_bytes() if self.agent.ticket is None else 0
            self._began = clocks.read(self._io_of())
        self.agent.meter = self
        self._numbers[WORK_IS_BATCH] = False
        self._started = self._numbers[WORK_SINCE] = monotonic()
        if not self.threaded:
            self.watch_this_thread(base)
        if profile:
            self.agent.profiler.start()

    def watch_this_thread(self, base: CodeType | None) -> None:
        self.agent.profiler.loading[threading.get_ident()] = self, threading.get_native_id(), base

    def sample(self, key: Any) -> None:
        if (type(key) is int or is_a(key, "numpy", "integer")) and -_EXACT < key < _EXACT:
            self._numbers[WORK_KEY] = key
        else:
            self.agent.board.describe(f"sample{'s' * (type(key) is list)} {_text(key)}")

    def tracking(self, keys: Iterable[Any]) -> Iterator[Any]:
        numbers = self._numbers
        for key in keys:
            if type(key) is int and key < _EXACT:
                numbers[WORK_KEY] = key
            else:
                self.sample(key)
            yield key
        numbers[WORK_KEY] = KEY_IS_COLLATING

    def whole_batch(self, keys: Any, listed: bool) -> None:
        """Name a batch whose samples are not told apart."""
        self._numbers[WORK_IS_BATCH] = listed
        self.sample(self.streamed if self.is_stream else keys[0] if listed and keys else keys)
        self.streamed += len(keys) if listed and keys else self.batch_size

    def saw(self, item: Any) -> None:
        """Note an item of a stream."""
        self.streamed += 1
        if self.digests is not None:
            self.digests.append(digest(item))
            if len(self.digests) == STREAM_DIGESTS:
                self.end_stream()

    def end_stream(self) -> None:
        digests, self.digests = self.digests, None
        if digests:
            self.agent.send("digests", digests=digests, epoch=self._epoch_began, **self._who)

    def decoded(self, pixels: int) -> None:
        self._totals.add({"decoded_pixels": pixels, "decodings_seen": 1})

    def loaded(self) -> None:
        self._numbers[WORK_KEY] = KEY_IS_COLLATING
        if self._began:
            self._loaded = clocks.read(self._io_of())

    def end(self, samples: int) -> None:
        self._numbers[WORK_SINCE] = 0
        self._ended = now = monotonic()
        self._count(self._started, now, now - self._started, samples)
        self.has_tiny_samples = now - self._started < _TINY * samples and not self.threaded
        if self._growth.tracer:
            self._growth.after_traced_batch()
        elif self._began and samples:
            self._split(samples)
        self._began = None
        if self._generators and (evidence := self._generators.observe()):
            self._send_draws(evidence)
        watching = self._begun < _WATCHED_BATCHES or self.digests is not None
        if self._period < QUICK and not watching:
            self._quick_until = now + detail_gap(self._age(now))
        if now > self._next_flush:
            self.flush()

    def retire(self) -> None:
        """Have the agent forget this meter, which would keep its dataset alive."""
        agent = self.agent
        agent.flushers = [one for one in agent.flushers if one != self.flush]
        agent.meter = None
        for thread, (meter, _, _) in list(agent.profiler.loading.items()):
            if meter is self:
                agent.profiler.loading.pop(thread, None)

    def _age(self, now: float) -> float:
        return now - self._created + self._earlier

    def _io_of(self) -> str:
        return "self" if self.threaded else "thread-self"

    def _count(self, start: float, end: float, seconds: float, samples: int) -> None:
        self._loads += samples
        self._totals["samples"] += samples
        self._totals["seconds"] += seconds
        self._spans.add(start, end, seconds)

    def _settle(self) -> None:
        if self._quick_samples:
            self._count(self._ended, self._quick_end, self._quick_seconds, self._quick_samples)
            self._quick_seconds, self._quick_samples, self._ended = 0.0, 0, self._quick_end

    @careful
    def _split(self, samples: int) -> None:
        assert self._began
        ended = clocks.read(None if self._loaded else self._io_of())
        load = (self._loaded or ended).since(self._began)
        collate = ended.since(self._loaded or ended)
        idle = max(0.0, load.wall - load.cpu - load.queued)
        helped = min(idle, max(0.0, load.helpers))
        parts = {
            "split_samples": samples,
            "split_seconds": load.wall + collate.wall,
            "compute": load.cpu,
            "helped": helped,
            "blocked": idle - helped,
            "queued": load.queued + collate.queued,
            "collate": max(collate.cpu, collate.wall - collate.queued - max(0.0, collate.helpers)),
            "read_bytes": load.read_bytes,
            "disk_bytes": load.disk_bytes,
        }
        if self._began.files >= 0:
            parts |= {"files": load.files, "files_samples": samples}
        elif self._who["worker"] is None and (
            idle - helped > max(0.001, load.wall / 4)
            or any(seen.step == READING for seen in list(self.lines))
        ):
            clocks.count_files()  # In the training process the hook slows the model too.
        if self.first:
            self._totals["firsts"] += 1
            if self._who["worker"] == 0 and self._epoch_began and self._loads == samples:
                self._totals["until_first"] += self._started - self._epoch_began
        elif self._memory:
            self._growth.grown_in_fetch += anonymous_bytes() - self._memory
            self._growth.loads_in_fetch += samples
        self._totals.add({"first_" * self.first + name: value for name, value in parts.items()})
        gap = 0 if self.first else detail_gap(self._age(ended.wall))
        self.first, self._next_split = False, ended.wall + gap

    @careful
    def _send_draws(self, evidence: Any) -> None:
        used = {one.path: lines.use(self.roots, lines.last_name([one.path])) for one in evidence}
        self.agent.send("draws", draws=evidence, places=used, epoch=self._epoch_began, **self._who)

    @careful
    def flush(self) -> None:
        now = monotonic()
        self._next_flush = now + flush_gap(now - self._created)
        self._settle()
        if not self._totals:
            return
        totals, self._totals = self._totals, Tally()
        seen, self.lines = self.lines, Counter()
        sending = self.agent.sending_seconds
        totals["send"], self._sent = sending - self._sent, sending
        self.agent.send(
            "fetch",
            totals=totals,
            lines=[[*line, weight] for line, weight in list(seen.items())],
            spans=self._spans.take(),
            loads=self._loads,
            cores=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [],
            **self._growth.report(self._loads),
            **self._who,
        )


def meter_in_trainer(agent: State, watched: WatchedLoader, roots: Mapping[str, Any]) -> Meter:
    """Return the meter of a loader with no workers, which lasts as long as the loader."""
    if watched.meter is None:
        who = {"loader": watched.number, "rank": agent.loop.rank}
        watched.meter = meter = Meter(agent, roots, who, None)
        weakref.finalize(watched.loader(), _retire, weakref.ref(meter), watched).atexit = False
    return watched.meter


def _retire(reference: "weakref.ref[Meter]", watched: WatchedLoader) -> None:
    if meter := reference():
        meter.retire()
        if watched.meter is meter:
            watched.meter = None


def _text(key: Any, depth: int = 0) -> str:
    """Write a key without running the user's `__repr__`."""
    if type(key) in (str, bytes):
        return repr(key[:120])
    if type(key) in (list, tuple) and depth < 2:
        return (
            f"[{', '.join(_text(part, depth + 1) for part in key[:8])}{', ...' * (len(key) > 8)}]"
        )
    plain = type(key) in (int, float) or type(key).__module__.startswith(("numpy", "pathlib"))
    return str(key)[:40] if plain else f"<{type(key).__name__}>"
