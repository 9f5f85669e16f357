"""Taking PyAV's frames apart for the cache, and making them again."""

import re
from typing import Any

import av
import numpy as np

from stoker._file_cache.results import Kept

_PLANAR = re.compile(r"yuvj?4(20|22|44)p(1[02]le)?")
COLOURS = "colorspace", "color_range", "color_trc", "color_primaries"
_SETTABLE = "pts", "dts", "duration", "time_base", "key_frame", "pict_type", *COLOURS
_CHROMA_PLACES = "unspecified", "left", "center", "topleft"


def shape_of(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def is_plain(frame: Any) -> bool:
    """Whether `describe` and `pixels_of` have all of a frame but its side data."""
    is_even = not (frame.width % 2 or frame.height % 2)
    has_more = frame.interlaced_frame or frame.metadata or frame.is_corrupt
    return is_even and not has_more and _PLANAR.fullmatch(frame.format.name) is not None


def describe(frame: Any) -> tuple[Any, ...]:
    values = [getattr(frame, name) for name in _SETTABLE]
    return frame.best_effort_timestamp, *values


def pixels_of(frames: list[Any]) -> np.ndarray:
    """The planes of frames one after the other, without the padding of their rows."""
    parts = [np.empty(0, np.uint8)]
    for frame in frames:
        for plane in frame.planes:
            rows = np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
            parts.append(rows[:, : plane.width * (1 + frame.format.name.endswith("le"))])
    return np.concatenate(parts, axis=None)


class FrameMaker:
    """A decoder of raw video. Only a decoder can give a frame all of its properties."""

    def __init__(self, shape: tuple[int, int, str], chroma_place: str, aspect: Any = None) -> None:
        self._context: Any = av.CodecContext.create("rawvideo", "r")
        self._context.width, self._context.height, self._context.pix_fmt = shape
        self._context.options = {"chroma_sample_location": chroma_place}
        if aspect:
            self._context.sample_aspect_ratio = aspect
        self._context.open()  # A decoder that is open already is not served by the cache.

    def make(self, packet: Any, description: tuple[Any, ...]) -> Any:
        packet.pts = description[0]
        [frame] = self._context.decode(packet)
        for name, value in zip(_SETTABLE, description[1:], strict=True):
            if value is not None or name != "time_base":
                setattr(frame, name, value)
        return frame

    def from_cache(self, kept: Kept, descriptions: list[Any]) -> list[Any] | None:
        frames, size = [], kept.shape[0] // max(len(descriptions), 1)
        for number, description in enumerate(descriptions):
            if not kept.read_into(packet := av.Packet(size), number * size):
                return None
            frames.append(self.make(packet, description))
        return frames


def chroma_place_of(frame: Any) -> str | None:
    """Where a frame's colour samples lie. PyAV does not tell, but its scaler shows it."""
    scale = av.video.reformatter.VideoReformatter().reformat
    noise = scale(frame, 32 + 32 * (frame.width == 32), 32, threads=1)  # It has the properties.
    for plane in noise.planes:
        values = np.random.default_rng(0).integers(0, 256, plane.buffer_size, np.uint8)
        values[1::2] &= 3 if frame.format.name.endswith("le") else 255
        plane.update(values.tobytes())
    pixels = pixels_of([noise]).tobytes()
    expected = scale(noise, 48, 48, "rgb24", threads=1).to_ndarray()
    for place in _CHROMA_PLACES:
        (packet := av.Packet(len(pixels))).update(pixels)
        made = FrameMaker(shape_of(noise), place).make(packet, describe(noise))
        if np.array_equal(scale(made, 48, 48, "rgb24", threads=1).to_ndarray(), expected):
            return place
    return None
