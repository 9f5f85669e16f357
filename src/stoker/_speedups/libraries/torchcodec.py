"""torchcodec's video and audio decoders through the cache.

Their Python code all runs. It holds the native decoder as a tensor, which it passes to torch
operators. It gets a stand-in for that tensor, to which torch hands each of those calls.
"""

import functools
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchcodec
from torchcodec import _core as core

from stoker._file_cache.client import CacheClient
from stoker._file_cache.results import Kept
from stoker._speedups.media import files, sounds
from stoker._speedups.media.checks import CachedPath, are_all_same
from stoker._speedups.media.decoders import Call
from stoker._speedups.media.frames import LazyVideo, NotKept
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.watches import Calls, CodeWatch
from stoker._util.patching import copy_of

_FACTS = {"get_container_json_metadata", "get_stream_json_metadata", "_get_key_frame_indices"}
_MOST_SOUND_CALLS = 4  # On one decoder. A result is kept for the whole series that led to it.


def _floats(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


class TorchcodecDecoder(LazyVideo):
    """The stand-in for the tensor, for video and for sound."""

    path = CachedPath("cached torchcodec", "torchcodec")
    are_same = staticmethod(are_all_same)  # type: ignore[assignment]
    _options: Any = None  # Of the stream that has been added.
    _sound_calls: tuple[Any, ...] = ()

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named, name = dict(named or {}), op.__name__.partition(".")[0]
        self, *rest = arguments or (named.pop("decoder"),)

        def call(decoder: Any) -> Any:
            return op(decoder, *rest, **named)

        if name in _FACTS:
            return self.fact((name, rest, named), call)
        if name in ("add_video_stream", "add_audio_stream"):
            self._options = named
            # A random crop is drawn anew for each decoder, so its frames would never be used.
            steps = [step.strip() for step in named.get("transform_specs", "").split(";")]
            is_plain = not any(isinstance(value, torch.Tensor) for value in named.values())
            if not is_plain or named.get("device", "cpu") not in ("cpu", None):
                self.is_served = False
            self.is_served &= not any(step.startswith("crop") for step in steps)
            return self.set_up((name, named), call)
        serve = getattr(self, f"_{name}", None) if name.startswith("get_frame") else None
        if serve is None or self._options is None or self.cache() is None:
            self._sound_calls = (None,) * _MOST_SOUND_CALLS
            return self.run(call)
        return serve(call, *rest, **named)

    def __reduce__(self) -> Any:
        return self.real().__reduce_ex__(2)

    @functools.cached_property
    def _stream(self) -> Any:
        decoder: Any = self
        return core.get_container_metadata(decoder).streams[self._options["stream_index"]]

    def survey(self) -> tuple[list[int], int, int, Any]:
        decoder = exact = self.spare()
        if self.is_approximate:  # Only a scan of the file finds the key frames.
            exact = _CREATE(source=files.again(self.file, self.source), seek_mode="exact")
            core.ops.add_video_stream(exact, stream_index=self._options["stream_index"])
        frame = core.get_frame_at_index(decoder, frame_index=0)[0]
        batch = core.get_frames_in_range(decoder, start=0, stop=1)[0]
        # A single frame's rows may be padded. In a batch, they are not.
        layouts = frame.dtype, tuple(frame.shape), frame.stride(), batch.stride()[1:]
        keys = core._get_key_frame_indices(exact).tolist()
        return keys, self._stream.num_frames, frame.nbytes, layouts

    def decode(self, decoder: Any, index: int) -> tuple[Any, Any]:
        batch, start, duration = core.get_frames_in_range(decoder, start=index, stop=index + 1)
        if self.is_approximate:  # At a varying rate, its indices are not those of the key frames.
            place = (start.item() - self._stream.begin_stream_seconds) * self._rate()
            if not abs(place - index) < 0.25:
                raise NotKept
        elif not core._test_frame_pts_equality(
            decoder, frame_index=index, pts_seconds_to_test=start.item()
        ):  # The library finds a time by its packets' times, and `_index_at` by the frames'.
            raise NotKept
        if self._options.get("dimension_order") != "NHWC":
            batch = batch.permute(0, 2, 3, 1)
        return batch.view(-1).numpy(), (start.item(), duration.item())

    def _rate(self) -> float:
        stream = self._stream
        return float(stream.average_fps_from_header if self.is_approximate else stream.average_fps)

    def _batch(self, frames: dict[int, Kept], indices: Any) -> Any:
        dtype, shape, _, strides = frames[indices[0]].meta[1]
        size = math.prod(shape)
        data = torch.empty(len(indices) * size, dtype=dtype, device="cpu")
        rows = data.numpy().reshape(len(indices), size)
        if not all(frames[index].read_into(row) for index, row in zip(indices, rows, strict=True)):
            raise NotKept
        starts, durations = zip(*(frames[index].meta[0] for index in indices), strict=True)
        data = data.as_strided((len(indices), *shape), (size, *strides))
        return data, _floats(starts), _floats(durations)

    def _single(self, frames: dict[int, Kept]) -> Any:
        [(index, kept)] = frames.items()
        data, (dtype, shape, strides, dense) = self._batch(frames, [index])[0][0], kept.meta[1]
        if strides != dense:
            data = torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(data)
        return data, *map(_floats, kept.meta[0])

    def _serve_batch(self, call: Call, locate: Any) -> Any:
        """`locate` gives the indices as they were asked for. They are decoded in sorted order."""
        asked: list[int] = []

        def decoded(cache: CacheClient) -> list[int]:
            asked.extend(locate(cache))
            return self._checked(sorted(asked))

        def assemble(frames: dict[int, Kept]) -> Any:
            return self._batch(frames, self._checked(asked))

        return self.serve(call, decoded, assemble)

    def _checked(self, indices: Any) -> list[int]:
        count = self._stream.num_frames
        if not all(-count <= index < count for index in indices):
            raise NotKept
        return [index % count for index in indices]

    def _index_at(self, cache: CacheClient, seconds: float) -> int:
        """The frame that is shown at a time, as the library finds it."""
        stream = self._stream
        if not stream.begin_stream_seconds <= seconds < stream.end_stream_seconds:
            raise NotKept
        index = math.floor((seconds - stream.begin_stream_seconds) * self._rate())
        if not self.is_approximate:
            index = min(index, stream.num_frames - 1)
            while index and self._start(cache, index) > seconds:
                index -= 1
            while index + 1 < stream.num_frames and self._start(cache, index + 1) <= seconds:
                index += 1
        return index

    def _start(self, cache: CacheClient, index: int) -> float:
        return float(self.frame(cache, index).meta[0][0])

    def _get_frame_at_index(self, call: Call, frame_index: Any) -> Any:
        if not isinstance(frame_index, int | np.integer):
            return self.run(call)
        return self.serve(call, lambda _: self._checked([int(frame_index)]), self._single)

    def _get_frames_at_indices(self, call: Call, frame_indices: Any) -> Any:
        if not _is_vector(frame_indices, torch.int64):
            return self.run(call)
        return self._serve_batch(call, lambda _: frame_indices.tolist())

    def _get_frames_in_range(self, call: Call, start: Any, stop: Any, step: Any = None) -> Any:
        step = 1 if step is None else step
        is_plain = {type(start), type(stop), type(step)} == {int} and start >= 0 and step > 0
        if not is_plain or stop > self._stream.num_frames:
            return self.run(call)
        return self._serve_batch(call, lambda _: range(start, stop, step))

    def _get_frames_by_pts(self, call: Call, timestamps: Any) -> Any:
        if not _is_vector(timestamps, torch.float64):
            return self.run(call)
        times = timestamps.tolist()
        return self._serve_batch(call, lambda cache: [self._index_at(cache, t) for t in times])

    def _get_frames_by_pts_in_range(
        self, call: Call, start_seconds: Any, stop_seconds: Any, fps: Any = None
    ) -> Any:
        if fps is not None or not _are_numbers(start_seconds, stop_seconds):
            return self.run(call)

        def locate(cache: CacheClient) -> range:
            stream = self._stream
            if not start_seconds < stop_seconds <= stream.end_stream_seconds:
                raise NotKept
            first = self._index_at(cache, start_seconds)
            if self.is_approximate:
                rest = stop_seconds - stream.begin_stream_seconds
                return range(first, math.ceil(rest * self._rate()))
            return range(first, self._index_at(cache, math.nextafter(stop_seconds, -math.inf)) + 1)

        return self._serve_batch(call, locate)

    def _get_frames_by_pts_in_range_audio(
        self, call: Call, start_seconds: Any, stop_seconds: Any
    ) -> Any:
        is_plain = _are_numbers(start_seconds, 0 if stop_seconds is None else stop_seconds)
        self._sound_calls += ((start_seconds, stop_seconds) if is_plain else None,)
        series, cache = self._sound_calls[-_MOST_SOUND_CALLS - 1 :], self.cache()
        self._sound_calls = series
        if None in series or len(series) > _MOST_SOUND_CALLS or not (cache and self.path.is_on()):
            return self.run(call)
        key = self.key, len(series), sounds.slot(start_seconds, stop_seconds)
        kept = cache.find(self.source, key)
        samples = kept.value() if kept is not None and kept.meta[0] == series else None
        if kept is not None and samples is not None and not self.path.is_due():
            self.skipped.append(call)
            return samples, _floats(kept.meta[1])
        began, result = time.perf_counter(), self.run(call)
        if samples is not None and not are_all_same([samples], result[:1]):
            self.path.switch_off()
        if not sounds.is_kept_above():
            meta = series, result[1].item()
            cache.keep(self.source, key, result[0], time.perf_counter() - began, meta)
        return result


def _is_vector(value: Any, dtype: torch.dtype) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and value.dtype is dtype and value.ndim == 1


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def _create_decoder(cache: CacheClient, original: Any, source: Any, seek_mode: Any) -> Any:
    def create(file: Any) -> Any:
        return original(source=file, seek_mode=seek_mode)

    is_known = isinstance(source, str | bytes | torch.Tensor | Path) or hasattr(source, "read")
    version = files.source_of(cache, source) if is_known else None
    is_moved = version is not None and hasattr(source, "read") and source.tell()
    if version is None or is_moved or seek_mode not in ("exact", "approximate"):
        return create(source)
    if not WATCH.holds():
        return create(source)
    ending = os.path.splitext(source)[1] if files.is_path(source) else None
    decoder = TorchcodecDecoder(source, version, (VERSIONS, seek_mode, ending), create)
    decoder.is_approximate = seek_mode == "approximate"
    return decoder.start(cache)


_HAS_FFMPEG = getattr(core, "ffmpeg_major_version", 0) is not None  # Images need none.
_LIBAVCODEC = core.get_ffmpeg_library_versions()["libavcodec"] if _HAS_FFMPEG else None
VERSIONS = "torchcodec", torchcodec.__version__, _LIBAVCODEC
# The function has moved between versions.
_HOME = sys.modules.get(
    "torchcodec._core._decoder_utils", sys.modules["torchcodec.decoders._decoder_utils"]
)
_CREATE = copy_of(_HOME.create_decoder)
WATCH = CodeWatch(Calls((_HOME.create_decoder,), inside=()))
hooks.code_reader(_HOME, "create_decoder", _create_decoder)
