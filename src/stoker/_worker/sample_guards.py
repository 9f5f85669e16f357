"""The guards that run where samples are loaded. Their findings go to the trainer as notes."""

import functools
from collections.abc import Callable
from typing import Any

from stoker._guards import attributes
from stoker._guards.cloned_generators import GeneratorWatch
from stoker._guards.content import hash_of
from stoker._guards.leaks import LeakWatch
from stoker._guards.repeated_items import FirstItems
from stoker._guards.repeats import STREAM_DIGESTS
from stoker._inspect.object_pages import object_pages
from stoker._inspect.objects import is_a
from stoker._inspect.walk import walk
from stoker._protocol.messages import WorkerSpec
from stoker._rng.generators import States, capture_globals
from stoker._sampling.reader import Reader
from stoker._sampling.stream_mix import StreamMix
from stoker._util.sizes import MB, format_bytes
from stoker._worker.reused_buffers import ReusedBuffers

_MIX_ITEMS_WATCHED = 2048
_NOTABLE_COPIES = 64 * MB
_COPIED = (
    "Each forked worker is copying {path}, about {size} of Python objects, just by reading it: "
    "that writes their reference counts (copy-on-write). Hold the rows in one buffer instead, such "
    "as a numpy array that is not of dtype object, an Arrow table or stoker.Records(rows)."
)
_THREADED_DRAWS = (
    "{name} draws from the global generator of {generators} while threads={threads}. The draws "
    "are still random, but threads share that generator, so a seed no longer repeats them. For "
    "repeatable runs use threads=1, or draw from a generator seeded with the sample's index."
)


class SampleGuards:
    """The guards of one worker or inline epoch, which report through `tell(topic, content)`."""

    def __init__(
        self, spec: WorkerSpec, tell: Callable[[str, Any], None], leaks: LeakWatch | None
    ) -> None:
        """With no `leaks` of the trainer's own, it runs in a worker."""
        self._spec = spec
        self.tell = tell
        self._generators = None if leaks else GeneratorWatch(spec.roots())
        self.leaks = leaks or LeakWatch(spec.roots(), in_worker=True)
        self.reuse = ReusedBuffers(spec, tell)
        self._hashes: dict[int, list[int | None]] = {}  # Of a stream's first items, by source.
        self._has_news = self._is_watching = False
        self._states: States = {}  # Of the global generators, as the stream began.
        self._outline: list[Any] | None = None
        self._state_checks = 0
        self._items = 0
        self._has_weighed_objects = False
        self._threaded_states: States | None = None
        self._threaded_checks = 16 if spec.threads > 1 and not spec.is_stream else 0

    def begin_stream(self, reader: Reader) -> Callable[[Any, int], bool] | None:
        """A function to show items and their sources to while it is true, if others read too."""
        if reader.workers == reader.world == 1:
            return None
        self._hashes, self._items = {}, 0
        self._is_watching, self._states = True, capture_globals()
        return self._see_item

    def _see_item(self, item: Any, source: int) -> bool:
        self._items += 1
        hashes = self._hashes.setdefault(source, [])
        if len(hashes) < STREAM_DIGESTS:
            number, is_whole = hash_of(item)
            hashes.append(number if is_whole else None)
            self._has_news = True
        is_mix = isinstance(self._spec.dataset, StreamMix)
        if self._items >= (_MIX_ITEMS_WATCHED if is_mix else STREAM_DIGESTS + 1):
            self._tell_items(is_final=True)
        return self._is_watching

    def end_stream(self) -> None:
        if self._is_watching:
            self._tell_items(is_final=True, has_ended=True)
        self._check_state(is_last=True)

    def _tell_items(self, is_final: bool, has_ended: bool = False) -> None:
        self._has_news, self._is_watching = False, not is_final
        hashes = {source: one[:] for source, one in self._hashes.items()}
        is_random = self._resamples or self._states != capture_globals()
        if not is_final and self._items == STREAM_DIGESTS:  # The next item shows if it ends here.
            hashes = {source: one[: STREAM_DIGESTS - 1] for source, one in hashes.items()}
        self.tell("items", FirstItems(hashes, is_final, is_random, has_ended))

    @functools.cached_property
    def _resamples(self) -> bool:
        parts = walk(self._spec.roots(), budget=400, share=3)
        return any(is_a(node.value, "webdataset", "ResampledShards") for node in parts)

    def watch_state(self) -> None:
        """Call as a persistent worker begins an epoch, to learn if reading changes its stream."""
        self._outline, self._state_checks = attributes.outline(self._spec.roots()), 2

    def _check_state(self, is_last: bool) -> None:
        """After the first batch, and at the stream's end."""
        if self._state_checks > (0 if is_last else 1):
            self._state_checks = 0 if is_last else 1
            if self._outline is None or self._outline != attributes.outline(self._spec.roots()):
                self.tell("keeps state", None)

    def before_threads(self) -> None:
        if self._threaded_checks:
            self._threaded_states = capture_globals()

    def after_threads(self) -> None:
        if self._threaded_states is not None:
            before, now, self._threaded_states = self._threaded_states, capture_globals(), None
            self._threaded_checks -= 1
            if moved := [name for name in before if before[name] != now[name]]:
                self._threaded_checks = 0
                name, threads = type(self._spec.dataset).__name__, self._spec.threads
                text = _THREADED_DRAWS.format(name=name, generators=moved[0], threads=threads)
                self.tell("threaded draws", text)

    def after_batch(self, keys: Any) -> None:
        if self._has_news:
            self._tell_items(is_final=False)
        if self._state_checks:
            self._check_state(is_last=False)
        if text := self.leaks.check(keys if type(keys) is list else ()):
            self.tell("leak", text)
        if self._generators is not None and (evidence := self._generators.observe()):
            self.tell("generators", evidence)

    def after_growth(self, keys: Any, copied_bytes: int, is_recycled: bool) -> None:
        """In a worker that has reported on its memory."""
        if is_recycled and (text := self.leaks.last_look(keys if type(keys) is list else ())):
            self.tell("leak", text)
        if copied_bytes >= _NOTABLE_COPIES and not self._has_weighed_objects:
            self._has_weighed_objects = True
            path, nbytes = object_pages({"dataset": self._spec.dataset})
            if nbytes >= _NOTABLE_COPIES:
                self.tell("copies", _COPIED.format(path=path, size=format_bytes(nbytes)))
