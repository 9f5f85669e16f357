"""Measures the loading of batches, in a worker or in a training process that has none."""

import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from stoker._doctor.agent import clocks, lines, places
from stoker._doctor.agent.growth import Growth
from stoker._doctor.agent.loaders import Watched
from stoker._doctor.agent.profiler import Profiler
from stoker._doctor.agent.state import FLUSH_SECONDS, Spans, State, careful
from stoker._doctor.trace import WORK_KEY, WORK_LOADER, WORK_SINCE
from stoker._probes.generators import GeneratorWatch
from stoker._probes.memory import anonymous_bytes
from stoker._probes.repeats import STREAM_DIGESTS, digest
from stoker._probes.walk import is_a

_SPLIT_EVERY = 0.03  # Splitting a batch's time takes system calls, so fast batches are sampled.
_EXACT_KEYS = 2**53


class Meter:
    """Call `begin`, `sample` before each sample, `loaded` before collating, and `end`."""

    def __init__(
        self, agent: State, roots: Mapping[str, Any], who: Mapping[str, Any], worker: int | None
    ) -> None:
        self.agent, self.roots = agent, roots
        self.lines: Counter[tuple[str, int, str, str]] = Counter()
        self.first = True
        self.streamed = 0
        self.digests: list[int | None] | None = None
        self._who = {"loader": who["loader"], "rank": who["rank"], "worker": worker}
        self._epoch_began = who.get("began")
        self._numbers = agent.board.numbers
        self._totals: Counter[str] = Counter()
        self._spans = Spans()
        self._keys: Sequence[Any] = ()
        self._loads = self._memory = 0
        self._started = self._next_split = self._next_flush = self._sent = 0.0
        self._began: clocks.Reading | None = None
        self._loaded: clocks.Reading | None = None
        self._growth = Growth(roots, worker is not None)
        self._generators = GeneratorWatch(roots) if worker is not None else None
        places.leaf_dataset(roots["dataset"])
        agent.profiler = agent.profiler or Profiler(agent, who.get("workers", 0))
        agent.flushers.append(self.flush)
        if worker is not None:
            clocks.count_files()
            if is_a(roots["dataset"], "torch.utils.data", "IterableDataset"):
                self.digests = []

    def begin_epoch(self) -> None:
        self.first, self.streamed = True, 0
        self._numbers[WORK_SINCE] = 0

    def begin(self, keys: Sequence[Any], profile: bool = True) -> None:
        self._growth.before_batch(time.monotonic(), self._loads, self._keys)
        self._keys, self._began, self._loaded = keys, None, None
        if self.first or time.monotonic() >= self._next_split:
            self._memory = anonymous_bytes() if self.agent.ticket is None else 0
            self._began = clocks.read()
        self._numbers[WORK_LOADER] = self._who["loader"]
        self._started = self._numbers[WORK_SINCE] = time.monotonic()
        profiler = self.agent.profiler
        profiler.loading[threading.get_ident()] = self, threading.get_native_id(), sys._getframe(1)
        if profile:
            profiler.start()

    def sample(self, key: Any) -> None:
        self._numbers[WORK_SINCE] = time.monotonic()
        if type(key) is int and abs(key) < _EXACT_KEYS:
            self._numbers[WORK_KEY] = key
        elif is_a(key, "numpy", "integer"):
            self._numbers[WORK_KEY] = int(key)
        else:
            self.agent.board.describe(f"sample {_text(key)}")

    def doing(self, text: str) -> None:
        self._numbers[WORK_SINCE] = time.monotonic()
        self.agent.board.describe(text)

    def saw(self, item: Any) -> None:
        """Note one of a stream's first items."""
        assert self.digests is not None
        self.digests.append(digest(item))
        if len(self.digests) == STREAM_DIGESTS:
            self.end_stream()

    def end_stream(self) -> None:
        digests, self.digests = self.digests, None
        if digests:
            self.agent.send("digests", digests=digests, epoch=self._epoch_began, **self._who)

    def loaded(self) -> None:
        if self._began:
            self._loaded = clocks.read()

    def end(self, samples: int) -> None:
        now, totals = time.monotonic(), self._totals
        self.agent.profiler.loading.pop(threading.get_ident(), None)
        self._numbers[WORK_SINCE] = 0
        self._loads += samples
        totals["samples"] += samples
        totals["seconds"] += now - self._started
        self._spans.add(self._started, now)
        if self._growth.tracer:
            self._growth.after_traced_batch()
        elif self._began and samples:
            self._split(samples)
        if self._generators and (evidence := self._generators.observe()):
            self._send_draws(evidence)
        if now > self._next_flush:
            self.flush()

    @careful
    def _split(self, samples: int) -> None:
        assert self._began
        ended = clocks.read(with_io=self._loaded is None)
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
        elif idle - helped > max(0.001, load.wall / 4):
            clocks.count_files()  # In the training process the hook slows the model too.
        if self.first:
            self._totals["firsts"] += 1
            if self._who["worker"] == 0 and self._epoch_began and self._loads == samples:
                self._totals["until_first"] += self._started - self._epoch_began
        elif self._memory:
            self._growth.grown_in_fetch += anonymous_bytes() - self._memory
            self._growth.loads_in_fetch += samples
        self._totals.update({"first_" * self.first + name: value for name, value in parts.items()})
        self.first, self._next_split = False, ended.wall + _SPLIT_EVERY

    @careful
    def _send_draws(self, evidence: Any) -> None:
        used = {one.path: lines.use(self.roots, lines.last_name([one.path])) for one in evidence}
        self.agent.send("draws", draws=evidence, places=used, epoch=self._epoch_began, **self._who)

    @careful
    def flush(self) -> None:
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        if not self._totals:
            return
        totals, self._totals = self._totals, Counter()
        seen, self.lines = self.lines, Counter()
        sending = self.agent.sending_seconds
        totals["send"], self._sent = sending - self._sent, sending
        self.agent.send(
            "fetch",
            totals=totals,
            lines=[[*line, weight] for line, weight in list(seen.items())],
            spans=self._spans.take(),
            **self._growth.report(),
            **self._who,
        )


def meter_in_trainer(agent: State, watched: Watched, roots: Mapping[str, Any]) -> Meter:
    """Return the meter of a loader with no workers, which lasts as long as the loader."""
    if watched.meter is None:
        who = {"loader": watched.number, "rank": agent.loop.rank}
        watched.meter = meter = Meter(agent, roots, who, None)
        weakref.finalize(watched.loader(), _retire, weakref.ref(meter), watched).atexit = False
    return watched.meter


def _retire(reference: "weakref.ref[Meter]", watched: Watched) -> None:
    """The doctor must not keep a dataset alive."""
    if meter := reference():
        meter.agent.flushers = [one for one in meter.agent.flushers if one != meter.flush]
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
