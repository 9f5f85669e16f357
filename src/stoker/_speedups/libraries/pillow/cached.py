"""Pillow's pixels through the cache: those of a deferred plan, and those of its own decoders.

For the latter, Pillow loads the image as ever, with all that this does to `info` and to the file.
Only its decoder is exchanged, for one that remembers.
"""

import contextlib
import io
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile, features

from stoker._file_cache.cached_file import READING_MODULES, rereader
from stoker._file_cache.client import CacheClient
from stoker._file_cache.results import Kept
from stoker._speedups.libraries.pillow.rendering import array_of, packed_pixels
from stoker._speedups.libraries.pillow.state import is_plain
from stoker._speedups.pixels.plans import Box, Costly, Plan, Size, Stored
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath

_BUILD = Image.__version__, features.version("jpg"), features.version("libjpeg_turbo")
_DECODERS = {"JPEG": "jpeg", "PNG": "zip", "TIFF": "libtiff"}  # By format.
# Of a JPEG file that Pillow opens without a warning. EXIF and further pictures can cause one.
_PLAIN_INFO = {"dpi", "comment", "icc_profile", "adobe", "adobe_transform", "jfif"}
_PLAIN_INFO |= {"jfif_version", "jfif_unit", "jfif_density"}
_UNTOUCHED = "untouched", _BUILD
_this_thread = threading.local()


def _key_of(image: Any, decoder: str) -> Any:
    """The key of an unloaded image's pixels. The tile and the configuration show a `draft`."""
    settings = image.mode, image.size, tuple(image.tile[0]), image.decoderconfig
    return decoder, settings, ImageFile.LOAD_TRUNCATED_IMAGES, _BUILD


def plan_through_cache(
    image: Any, paths: tuple[FastPath, ...], make: Callable[[], Plan | None]
) -> Plan | None:
    """The plan that `make` gives for an unloaded image of any format, or its pixels in the cache.

    A hit does not call `make`, and only moves the file to where that left it. An image that fits
    is decoded whole, for later crops.
    """
    if (cache := scope.cache()) is None or (source := cache.source(file := image.fp)) is None:
        return make()
    is_untouched = vars(_this_thread).pop("untouched", lambda: None)() is image
    if (kept := cache.find(source, key := _key_of(image, "stoker"))) is not None:
        file.seek(*(0, io.SEEK_END) if kept.meta is None else (kept.meta,))  # Version 1 had none.
        return _CachedPixels(kept, image.size, rereader(file, source), paths)
    start = time.perf_counter()
    if (plan := make()) is None or not cache.admits(source, math.prod(plan.size) * plan.channels):
        return plan
    pixels = packed_pixels(plan)
    key, meta = (_UNTOUCHED, image.info) if is_untouched else (key, file.tell())
    cache.keep(source, key, pixels, time.perf_counter() - start, meta)
    return Stored(pixels, paths)


def untouched(image: Any) -> Any:
    """An image that was just opened, and is loaded next. Its `info` may be kept with its pixels."""
    if image.format == "JPEG" and image.info.keys() <= _PLAIN_INFO:
        _this_thread.untouched = weakref.ref(image)
    return image


def find_untouched(file: Any, paths: tuple[FastPath, ...]) -> tuple[Plan | None, dict[Any, Any]]:
    """The plan and the `info` of such an image, without opening it."""
    if (cache := scope.cache()) is None:
        return None, {}
    if (kept := cache.find(source := cache.source(file), _UNTOUCHED)) is None:
        return None, {}
    return _CachedPixels(
        kept, (kept.shape[1], kept.shape[0]), rereader(file, source), paths
    ), kept.meta


class _CachedPixels(Costly):
    """Decoded pixels in a cache, of which only the rows that are kept are read."""

    def __init__(
        self, kept: Kept, size: Size, reread: Callable[[], bytes], paths: tuple[FastPath, ...]
    ) -> None:
        self.size, self.paths, self._pixels, self._reread = size, paths, kept, reread
        self.channels = math.prod(kept.shape) // math.prod(size)

    def compute(self, box: Box) -> np.ndarray:
        left, top, right, bottom = box
        rows = np.empty((bottom - top, self.size[0], self.channels), np.uint8)
        if not self._pixels.read_into(rows, top * self.size[0] * self.channels):
            with scope.libraries_alone(uses_cache=False):
                rows = array_of(Image.open(io.BytesIO(self._reread())))[top:bottom]
        return rows[:, left:right]


def _load_prepare(cache: CacheClient, original: Any, image: Any) -> None:
    """Note the image. `load` calls this just before it asks for a decoder."""
    original(image)
    is_single = len(image.tile) == 1 and image.tile[0][0] == _DECODERS.get(image.format)
    is_blended = image.format == "PNG" and image.is_animated
    if is_single and not is_blended and is_plain(image):
        _this_thread.loading = weakref.ref(image)


def _getdecoder(cache: CacheClient, original: Any, mode: str, name: str, *more: Any) -> Any:
    decoder = original(mode, name, *more)
    image = vars(_this_thread).pop("loading", lambda: None)()
    is_its = image is not None and image.tile and image.tile[0][0] == name
    return _CachingDecoder(cache, image, decoder) if is_its else decoder


class _CachingDecoder:
    """A decoder that gives cached pixels, or else runs Pillow's and keeps its result."""

    pulls_fd = False

    def __init__(self, cache: CacheClient, image: Any, real: Any) -> None:
        self._cache, self._image, self._real = cache, image, real
        self._key, self._is_done, self.cleanup = _key_of(image, "Pillow"), False, real.cleanup

    def setimage(self, core: Any, box: Any) -> None:
        self._real.setimage(core, box)
        is_whole = core is self._image.im and box == (0, 0, *core.size)
        self._source = self._cache.source(self._image.fp) if is_whole else None
        self._target = Image.Image()._new(core)
        self._target.palette = None  # Or `tobytes` would put it on the image's own pixels.
        kept = self._cache.find(self._source, self._key)
        if kept is not None and kept.read_into(data := np.empty(kept.shape, np.uint8)):
            self._target.frombytes(data.data)
            self._is_done = True
        self._start = time.perf_counter()

    def decode(self, data: bytes) -> tuple[int, int]:
        """The bytes consumed, which are negative at the end, and an error code."""
        if self._is_done:
            return -1, 0
        consumed, error = self._real.decode(data)
        if consumed < 0 <= error:
            seconds, target = time.perf_counter() - self._start, self._target
            if self._cache.admits(self._source, math.prod(target.size) * len(target.getbands())):
                self._cache.keep(self._source, self._key, target.tobytes(), seconds)
        return consumed, error


class _WebPDecoder:
    """The decoder of a WebP file that has one frame."""

    def __init__(self, real: Any, source: Any) -> None:
        self._real, self._source = real, source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def get_next(self) -> Any:
        if (cache := scope.cache()) is None:
            return self._real.get_next()
        kept = cache.find(self._source, key := ("WebP", _BUILD))
        if kept is not None and (data := kept.value()) is not None:
            return data, kept.meta
        start = time.perf_counter()
        if (frame := self._real.get_next()) is not None:
            cache.keep(self._source, key, frame[0], time.perf_counter() - start, frame[1])
        return frame


def _open_webp(cache: CacheClient, original: Any, data: Any) -> Any:
    decoder = original(data)
    return _WebPDecoder(decoder, cache.source(data)) if decoder.get_info()[-2] == 1 else decoder


READING_MODULES.add("PIL.TiffImagePlugin")
hooks.reader(ImageFile.ImageFile, "load_prepare", _load_prepare)
hooks.reader(Image, "_getdecoder", _getdecoder)
hooks.encoder(Image.Image, "save")
with contextlib.suppress(ImportError):  # Pillow can be built without WebP.
    from PIL import _webp

    hooks.reader(_webp, "WebPAnimDecoder", _open_webp)
