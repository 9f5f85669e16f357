"""Serving a video decoder's frames packet by packet.

What a packet gives follows from the decoder's settings and the packets since the last seek, so
their digest is the key, whatever file they came from. A served packet is put by. If a later one
misses, the real decoder gets those first.
"""

import contextlib
import functools
import io
import math
import os
import threading
import time
import types
from typing import Any

import av
from xxhash import xxh3_128

from stoker._file_cache.client import CacheClient
from stoker._speedups.libraries.av import frames
from stoker._speedups.media.checks import CachedPath
from stoker._speedups.runtime import hooks, scope
from stoker._util.patching import wrap

_IMMUTABLE = 1 << 8  # The flag of a class that cannot be patched, as in older versions.
_SETTINGS = "name extradata codec_tag width height pix_fmt flags flags2 thread_count thread_type"
_HELD_AS = "stoker"  # In the decoder's unused options, since it takes no attribute or weak link.
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")


class PacketSeries(str):
    """What one decoder has been given. It is a string, in case those options are passed on."""

    def begin(self, cache: CacheClient, context: Any, options: Any) -> None:
        names = *_SETTINGS.split(), *frames.COLOURS, "sample_aspect_ratio"
        settings = [getattr(context, name) for name in names]
        # From this, dav1d takes the number of packets by which its frames are late.
        if not context.thread_count and context.name == "libdav1d":
            settings.append(len(os.sched_getaffinity(0)) if _HAS_AFFINITY else os.cpu_count())
        self._settings = repr([av.__version__, av.library_versions, options, settings]).encode()
        self._source, self._digest = cache.source(self._settings), xxh3_128()
        self.owner, self.is_served, self._is_checked = id(context), True, _PATH.is_due()
        self._put_by: list[tuple[Any, str]] = []
        self._shape: Any = None  # Of the first frame, which is always really decoded.
        self._depth: Any = None  # Of the decoder's reordering then. A seek does not reset it.
        self._chroma_place: str | None = None
        self._maker: frames.FrameMaker | None = None
        self._times = [-math.inf] * 2  # The latest frame's pts and dts.
        self._is_in_order = True

    def flush(self, context: Any) -> None:
        if not self._is_in_order:  # The decoder counts such frames for its later timestamps.
            self._catch_up(context)
            self.is_served = False
        self._put_by, self._times = [], [-math.inf] * 2
        if self._shape is not None:
            self._digest.reset()
        self._digest.update(b"flushed")

    def decode(self, original: Any, context: Any, packet: Any) -> Any:
        self._original = original
        for frame in (decoded := self._frames(context, packet)):
            pts, dts = frame.pts, frame.dts
            for place, (own, other) in enumerate([(pts, dts), (dts, pts)]):
                self._is_in_order &= own is None or own > self._times[place]
                if (latest := other if own is None else own) is not None:
                    self._times[place] = latest
        return decoded

    def _frames(self, context: Any, packet: Any) -> Any:
        cache, key, ours = scope.cache(), self._add(context, packet), None
        is_plain = packet is None or not (packet.is_discard or packet.is_corrupt)
        if not (self.is_served and is_plain and self._depth == _depth_of(context)):
            cache = None
        if cache is not None and (kept := cache.find(self._source, key)) is not None:
            place, descriptions = kept.meta
            if descriptions and self._maker is None:
                self._maker = frames.FrameMaker(self._shape, place, context.sample_aspect_ratio)
            ours = self._maker.from_cache(kept, descriptions) if self._maker else []
            if ours is not None and not self._is_checked:
                self._put_by.append((_copy(packet), context.skip_frame))
                return ours
        was_served, self.is_served = self.is_served, False  # For good, if the decoder raises.
        self._catch_up(context)
        began, decoded = time.perf_counter(), self._original(context, packet)
        seconds = time.perf_counter() - began
        self.is_served = was_served and all(map(self._is_like_the_first, decoded))
        if self._shape is not None:
            self._depth = _depth_of(context) if self._depth is None else self._depth
            self.is_served &= _depth_of(context) == self._depth
        if ours is not None and not (self.is_served and _are_same(ours, decoded)):
            self.is_served = False
            _PATH.switch_off()
        elif ours is None and cache is not None and self.is_served:
            self._keep(cache, key, decoded, seconds)
        return decoded

    def _add(self, context: Any, packet: Any) -> Any:
        facts: Any = None
        if packet is not None and self.is_served:
            self.is_served = not any(True for _ in packet.iter_sidedata()) and not packet.opaque
            times = packet.pts, packet.dts, packet.duration, packet.time_base
            facts = packet.size, times, packet.is_keyframe, packet.is_discard, packet.is_corrupt
            self._digest.update(packet if packet.size else b"")
        self._digest.update(repr((facts, context.skip_frame, context.flags2)).encode())
        return self._digest.digest(), self._shape, self._depth

    def _catch_up(self, context: Any) -> None:
        if self._put_by:
            skipped, held = context.skip_frame, None
            for packet, context.skip_frame in self._put_by:
                held = self._original(context, packet) or held  # As a loop holds its last frame.
            context.skip_frame, self._put_by = skipped, []

    def _is_like_the_first(self, frame: Any) -> bool:
        if self._shape is None:
            self._shape = frames.shape_of(frame)
            # Such as a rotation. That is the container's, and so not in the key.
            if any(kind.name != "SEI_UNREGISTERED" for kind in _side_data(frame)):
                return False
        return frames.is_plain(frame) and frames.shape_of(frame) == self._shape

    def _keep(self, cache: CacheClient, key: Any, decoded: list[Any], seconds: float) -> None:
        size = sum(plane.buffer_size for frame in decoded for plane in frame.planes)
        if any(map(_side_data, decoded)) or not cache.admits(self._source, size, seconds):
            return
        if decoded and self._chroma_place is None:
            with contextlib.suppress(av.FFmpegError):  # The scaler refuses some colour spaces.
                self._chroma_place = frames.chroma_place_of(decoded[0])
            self.is_served = self._chroma_place is not None
        if self.is_served:
            meta = self._chroma_place, [*map(frames.describe, decoded)]
            cache.keep(self._source, key, frames.pixels_of(decoded), seconds, meta)


def _depth_of(context: Any) -> Any:
    return getattr(context, "reorder_depth", context.has_b_frames)


def _side_data(frame: Any) -> list[Any]:
    return list(frame.side_data.keys())


def _copy(packet: Any) -> Any:
    """A packet that stays as it is, whatever the program does with its own."""
    if packet is None:
        return None
    if (copy := av.Packet(packet.size)).size:
        copy.update(packet)
    copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
    copy.is_keyframe = packet.is_keyframe
    return copy


def _are_same(ours: list[Any], theirs: list[Any]) -> bool:
    facts = [
        ([*map(frames.describe, each)], frames.pixels_of(each).tobytes()) for each in (ours, theirs)
    ]
    return facts[0] == facts[1]


def _series_of(context: Any) -> PacketSeries | None:
    series = context.options.get(_HELD_AS) if context.options else None
    return series if type(series) is PacketSeries and series.owner == id(context) else None


def _decode(original: Any, context: Any, packet: Any = None) -> Any:
    _reached.decode = True
    if type(context) is not av.VideoCodecContext or not isinstance(packet, av.Packet | None):
        return original(context, packet)
    if not context.is_open and (cache := scope.cache()) is not None:
        is_own = type(original) is not types.FunctionType and not context.is_hwaccel
        if is_own and context.is_decoder and av.logging.get_level() is None and _PATH.is_on():
            options = dict(context.options or {})
            context.open()
            (fresh := PacketSeries()).begin(cache, context, options)
            context.options[_HELD_AS] = fresh
    if (series := _series_of(context)) is None:
        return original(context, packet)
    return series.decode(original, context, packet)


def _flush(original: Any, context: Any) -> None:
    _reached.flush = True
    if (series := _series_of(context)) is not None:
        series.flush(context)
    original(context)


def _self_test() -> bool:
    """Whether a container's native code calls the wrappers, and a frame can be made again."""
    video = b"YUV4MPEG2 W2 H2 F1:1 Ip C420mpeg2\nFRAME\n012345"
    _reached.decode = _reached.flush = False
    with scope.libraries_alone(False), av.open(io.BytesIO(video), "r") as container:
        frame = next(container.decode(video=0))
        container.seek(0)
    is_reached = _reached.decode and _reached.flush
    return is_reached and frames.is_plain(frame) and bool(frames.chroma_place_of(frame))


@functools.cache
def _wrap_decoders() -> None:
    """For good, since a decoder may outlive its sample."""
    wrap(av.CodecContext, "decode", _decode)
    wrap(av.CodecContext, "flush_buffers", _flush)


def _demux(cache: CacheClient, original: Any, /, *arguments: Any, **options: Any) -> Any:
    _wrap_decoders()
    return original(*arguments, **options)


_reached = threading.local()  # Several threads may run the self-test at once.
_PATH = CachedPath("cached PyAV", "PyAV", _self_test)
if not av.CodecContext.__flags__ & _IMMUTABLE:
    hooks.reader(av.container.InputContainer, "demux", _demux, wraps_any=True)
