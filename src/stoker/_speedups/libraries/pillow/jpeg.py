"""Decoding only the part of a JPEG file that is kept."""

import functools
import io
import itertools
import sys
from typing import Any

import numpy as np
from PIL import Image

from stoker._native import native
from stoker._speedups.libraries.pillow.cached import plan_through_cache
from stoker._speedups.libraries.pillow.rendering import CHANNELS, is_exact
from stoker._speedups.pixels.plans import Box, Costly, Plan, Unsupported, noise
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath

# Colour is interpolated from neighbouring columns, and by another rule in very narrow images.
_MARGIN, _LEAST_WIDTH = 2, 16
_READ_BYTES = 1 << 18
_MARKER_BYTES = 2
_MOST_READS = 256  # 64 MiB.
_REASONS = {
    native.JPEG_DAMAGED: "damaged JPEG file",
    native.JPEG_UNUSUAL: "JPEG file with an unusual coding",
}


class Jpeg(Costly):
    """The pixels of a file that Pillow has opened, and would load without an error."""

    def __init__(self, image: Any, data: bytes, paths: tuple[FastPath, ...]) -> None:
        self.channels, self.size, self.paths = CHANNELS[image.mode], image.size, (*paths, JPEG)
        self._data = data
        self.call = functools.partial(_by_pillow, type(image), vars(image).copy(), data)

    def compute(self, box: Box) -> np.ndarray:
        left, top, right, bottom = box
        start = max(0, min(left - _MARGIN, self.size[0] - _LEAST_WIDTH))
        stop = min(self.size[0], max(right + _MARGIN, start + _LEAST_WIDTH))
        pixels = native.decode_jpeg(self._data, (start, top, stop, bottom), self.channels)
        if pixels is None:
            raise Unsupported(_REASONS[native.JPEG_DAMAGED])
        return pixels[:, left - start : right - start]


def _by_pillow(kind: type, attributes: dict[str, Any], data: bytes) -> Any:
    """The file as Pillow loads it. It is not opened anew, which would repeat any warning."""
    image: Any = object.__new__(kind)
    vars(image).update(attributes, fp=io.BytesIO(data), tile=list(attributes["tile"]))
    with scope.libraries_alone(uses_cache=False):
        image.load()
    return image


def is_unloaded(image: Any) -> bool:
    plugin = sys.modules.get("PIL.JpegImagePlugin")
    return type(image) is getattr(plugin, "JpegImageFile", None) and bool(image.tile and image.fp)


def read(image: Any, paths: tuple[FastPath, ...]) -> Plan | None:
    """Do all of an unloaded image's `load` but decoding; or nothing, and leave it to Pillow."""
    if reason := _reason_to_leave(image):
        scope.decline(reason)
        return None
    if not JPEG.is_on():
        return None
    file, plan = image.fp, plan_through_cache(image, paths, lambda: _plan(image, paths))
    if plan is not None:
        image.tile, image.readonly, image.map, image.fp = [], 0, None, None
        if image._exclusive_fp:
            file.close()
    return plan


def _plan(image: Any, paths: tuple[FastPath, ...]) -> Jpeg | None:
    file = image.fp
    file.seek(0)
    blocks = iter(functools.partial(file.read, _READ_BYTES), b"")
    data = b"".join(itertools.islice(blocks, _MOST_READS))
    if (rest := native.inspect_jpeg(data, image.size, CHANNELS[image.mode])) < 0:
        scope.decline("very large JPEG file" if next(blocks, None) else _REASONS[rest])
        return None
    block, end = image.decodermaxblock, len(data) - rest  # Pillow reads whole blocks, up to there.
    if 0 < end % block <= _MARKER_BYTES:  # Only decoding tells whether it reads the last one.
        return None
    if rest > -end % block:
        file.seek(end + -end % block)
    return Jpeg(image, data, paths)


def _reason_to_leave(image: Any) -> str | None:
    if image.mode not in CHANNELS:
        return f"image of mode {image.mode}"
    if "progressive" in image.info:
        return "progressive JPEG file"
    usual_tile = ("jpeg", (0, 0, *image.size), 0, (image.mode, ""))
    if image.decoderconfig or image.tile != [usual_tile]:
        return "JPEG file after draft()"
    return None if _is_bound() else "Pillow's libjpeg-turbo cannot be reached"


@functools.cache
def _is_bound() -> bool:
    return native.bind_jpeg(Image.core.__file__)


def _self_test() -> bool:
    from PIL.JpegImagePlugin import JpegImageFile

    pixels = noise(3, 45, 70)
    for mode, subsampling in (("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2)):
        file = io.BytesIO()
        Image.fromarray(pixels).convert(mode).save(file, "JPEG", subsampling=subsampling)
        data = file.getvalue()
        image = JpegImageFile(io.BytesIO(data))
        if native.inspect_jpeg(data, image.size, CHANNELS[mode]):
            return False
        for box in ((16, 16, 48, 32), (35, 3, 70, 45)):
            Jpeg._is_reused = False
            if not is_exact(Jpeg(image, data, ()), box):
                return False
    return True


JPEG = FastPath("jpeg", "Pillow", _self_test)
