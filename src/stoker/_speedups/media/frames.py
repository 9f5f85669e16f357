"""Keeping a video's frames, and serving a decoder's calls from them.

A decoder reaches a frame by a seek to the key frame before it, or by carrying on from an earlier
group of pictures. In a damaged stream, or where a seek lands too late, the two ways give different
frames. So a stretch of whole groups is decoded both ways, by a spare decoder, and its frames are
kept only as far as the two agree. Where they do not, the library's decoder does all further work.
"""

import bisect
import collections
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xxhash import xxh3_128_digest

from stoker._file_cache.client import CacheClient
from stoker._file_cache.hash_table import MOST_BYTES
from stoker._file_cache.results import Kept
from stoker._speedups.media.checks import CachedPath
from stoker._speedups.media.decoders import Call, LazyDecoder

_LEAST_STRETCH = 16  # Frames. To come from the group before a shorter one would cost too much.
_SEEK_GAP = 32  # A decoder seeks to a key frame that is further ahead than this, in frames.
_RETRY_SECONDS = 60  # A stretch is left for this long to the worker that has begun it.
_MOST_SPARES = 16  # Each holds a file and memory, and a program may keep many decoders.

_with_spares: collections.deque[Any] = collections.deque()  # Weak references, the oldest first.


class NotKept(Exception):
    """The cache cannot answer a call."""


def _stretches(key_frames: Sequence[int], count: int) -> list[int]:
    """The first frame of each stretch, and `count`. A short rest joins the stretch before it."""
    bounds = list(key_frames[:1])
    for start in key_frames:
        if _LEAST_STRETCH <= start - bounds[-1] <= count - start:
            bounds.append(start)
    return [*bounds, count]


class LazyVideo(LazyDecoder):
    """A stand-in for a video decoder. A library's subclass says how to decode a frame."""

    path: CachedPath
    is_approximate = False  # Whether it seeks to a frame's time, and not to its key frame's.
    _stretch_bytes = 1  # Of the latest in this process, to tell whether a new file is worth a look.
    _table: Any = None
    _spare: Any = None
    _has_filled = False
    _position: int | None = -1  # The frame that the library's decoder would have given last.
    _real_position: int | None = -1

    def survey(self) -> tuple[list[int], int, int, Any]:
        """The key frames, the number of frames, the bytes of one, and a label for them all."""
        raise NotImplementedError

    def spare(self) -> Any:
        """A decoder for filling the cache. If it is approximate, it must be new."""
        if self.is_approximate:
            return self.open_another()
        if (spare := self._spare) is None:  # Kept, because opening it scans the whole file.
            spare = self._spare = self.open_another()
            _with_spares.append(weakref.ref(self))
            if len(_with_spares) > _MOST_SPARES and (oldest := _with_spares.popleft()()):
                oldest._spare = None
        return spare

    def decode(self, decoder: Any, index: int) -> tuple[Any, Any]:
        """A frame as a contiguous array, and its label."""
        raise NotImplementedError

    def are_same(self, ours: Any, theirs: Any) -> bool:
        raise NotImplementedError

    def frame(self, cache: CacheClient, index: int) -> Kept:
        """A kept frame, whose `meta` has its own label and that of all frames."""
        if (kept := cache.find(self.source, (self.key, index))) is None:
            self._fill(cache, index)
            if (kept := cache.find(self.source, (self.key, index))) is None:
                raise NotKept
        return kept

    def serve(self, call: Call, locate: Callable[[CacheClient], Any], assemble: Any) -> Any:
        """The result of a call that decodes the frames that `locate` gives, in that order.

        `assemble` makes it of a dictionary of those frames by index. Both may raise `NotKept`.
        """
        indices: list[int] = []
        ours, self._has_filled = None, False
        if (cache := self.cache()) is not None and self.path.is_on():
            try:
                if indices := locate(cache):
                    ours = assemble({index: self.frame(cache, index) for index in indices})
            except NotKept:
                pass
        if ours is not None and not (self._has_filled or self.path.is_due()):
            this = weakref.proxy(self)  # A cycle would keep its file open after its last use.
            self.skip(call, lambda real: this.decode(real, indices[-1]), indices[-1])
            return ours
        if indices and all(
            self._seeks(at, indices[0]) for at in (self._position, self._real_position)
        ):
            self.skipped = []
        theirs = self.run(call)
        self._position = self._real_position = indices[-1] if indices else None
        if ours is not None and not self.are_same(ours, theirs):
            self.path.switch_off()
        return theirs

    def skip(self, call: Call, shortcut: Call, position: int) -> None:
        """Note a call that the real decoder does not get, and a short way to where it leads."""
        self.calls.append(call)
        self.skipped, self._position = [shortcut], position

    def run(self, call: Call) -> Any:
        self._position = self._real_position = None
        return super().run(call)

    def _seeks(self, position: int | None, index: int) -> bool:
        """Whether a decoder surely seeks for a frame, so that it is no matter where it was."""
        if position is None or self._table is None:
            return False
        keys = self._table[0]
        group = bisect.bisect(keys, index) - 1
        return index < position or (group >= 0 and keys[group] - position > _SEEK_GAP)

    def _load_table(self, cache: CacheClient) -> None:
        if (kept := cache.find(self.source, (self.key, "table"))) is not None:
            self._table = kept.meta
        elif cache.admits(self.source, LazyVideo._stretch_bytes):
            began = time.perf_counter()
            try:
                keys, count, frame_bytes, label = self.survey()
            except Exception:  # The program's own call gets the error, if it is affected.
                keys, count, frame_bytes, label = [], 0, 0, None
            keys = [index for index in keys if index < count]
            self._table = keys, _stretches(keys, count), frame_bytes, label
            seconds = time.perf_counter() - began
            cache.keep(self.source, (self.key, "table"), b"", seconds, self._table)

    def _fill(self, cache: CacheClient, index: int) -> None:
        """Keep the stretch that a frame is in, if there is room for it."""
        if self._table is None:
            self._load_table(cache)
        if self._table is None or not self._table[1][0] <= index < self._table[1][-1]:
            return
        _, bounds, frame_bytes, _ = self._table
        start, stop = bounds[(place := bisect.bisect(bounds, index)) - 1], bounds[place]
        size = LazyVideo._stretch_bytes = min((stop - start) * frame_bytes, MOST_BYTES)
        unsound = self.key, start, "unsound"
        begun = self.key, start, int(time.time() // _RETRY_SECONDS)
        if cache.find(self.source, unsound) is None:
            if not cache.admits(self.source, size) or cache.find(self.source, begun) is not None:
                return
            cache.keep(self.source, begun, b"", 1e-3)
            self._has_filled, began = True, time.perf_counter()
            if self._keep_stretch(cache, start, stop):
                return
            cache.keep(self.source, unsound, b"", time.perf_counter() - began)
        self.start_over()
        raise NotKept

    def _by_seeks(self, start: int, stop: int) -> Iterator[int]:
        """A stretch's frames in an order that needs a seek for each group."""
        keys = self._table[0]
        starts = keys[bisect.bisect_left(keys, start) : bisect.bisect_left(keys, stop)]
        if not self.is_approximate:
            yield starts[-1]  # The spare may stand right before it, and would then not seek.
        for first, end in reversed([*itertools.pairwise([*starts, stop])]):
            # If the seeks to a group's last and first frames land well, so do those between.
            yield from (
                (end - 1, *range(first, end - 1)) if self.is_approximate else range(first, end)
            )

    def _keep_stretch(self, cache: CacheClient, start: int, stop: int) -> bool:
        """Whether all of its frames are the same both ways."""
        seen: dict[int, Any] = {}

        def decode(index: int) -> tuple[Any, Any]:
            pixels, label = self.decode(decoder, index)
            digest = xxh3_128_digest(pixels), label
            if seen.setdefault(index, digest) != digest:
                raise NotKept
            return pixels, (label, self._table[3])

        try:
            decoder, began = self.spare(), time.perf_counter()
            for index in self._by_seeks(start, stop):
                decode(index)
            seconds = (time.perf_counter() - began) / (stop - start)
            if start:
                decode(start - 1)
            for index in range(start, stop):
                pixels, meta = decode(index)
                cache.keep(self.source, (self.key, index), pixels, seconds, meta)
        except Exception:
            return False
        return True
