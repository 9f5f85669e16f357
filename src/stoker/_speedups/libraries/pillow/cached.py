"""Pillow's own decoding of JPEG and PNG files, through the cache.

Pillow loads the image as ever, with all that this does to `info` and to the file. Only its decoder
is exchanged, for one that remembers.
"""

from typing import Any

from PIL import Image, ImageFile, features

from stoker._file_cache.client import CacheClient
from stoker._speedups.libraries.pillow.state import is_plain
from stoker._speedups.runtime import hooks

_NAME = "stoker"
_BUILD = Image.__version__, features.version("jpg"), features.version("libjpeg_turbo")


def key_of(cache: CacheClient, image: Any, decoder: str) -> bytes | None:
    """The key of an unloaded image's pixels. The tile and the configuration show a `draft`."""
    settings = image.mode, image.size, tuple(image.tile[0]), image.decoderconfig
    return cache.pixel_key(image.fp, (decoder, settings, ImageFile.LOAD_TRUNCATED_IMAGES, _BUILD))


def _load_prepare(cache: CacheClient, original: Any, image: Any) -> None:
    """Exchange the tile's decoder. `load` calls this just before it looks at the tiles."""
    original(image)
    if image.format not in ("JPEG", "PNG") or not is_plain(image):
        return
    if len(image.tile) != 1 or getattr(image, "is_animated", False):
        return
    name, box, offset, _ = tile = image.tile[0]
    is_whole = name in ("jpeg", "zip") and box == (0, 0, *image.size)
    if is_whole and (key := key_of(cache, image, "Pillow")) is not None:
        fields = _NAME, box, offset, (_CachingDecoder(cache, key, image),)
        image.tile = [tile._make(fields) if hasattr(tile, "_make") else fields]


class _CachingDecoder:
    """A decoder that gives cached pixels, or else runs Pillow's and keeps its result."""

    pulls_fd = False

    def __init__(self, cache: CacheClient, key: bytes, image: Any) -> None:
        self._cache, self._key, self._image, self._tiles = cache, key, image, image.tile
        self._real: Any = None

    def setimage(self, core: Any, box: Any) -> None:
        image = self._image
        image.tile = self._tiles  # As an error would leave them.
        self._target = Image.Image()._new(core)
        self._target.palette = None  # Or `tobytes` would put it on the image's own pixels.
        if (found := self._cache.pixels(self._key)) is not None:
            self._target.frombytes(found[0])
        else:
            name, _, _, arguments = image.tile[0]
            self._real = Image._getdecoder(image.mode, name, arguments, image.decoderconfig)
            self._real.setimage(core, box)

    def decode(self, data: bytes) -> tuple[int, int]:
        """The bytes consumed, which are negative at the end, and an error code."""
        if self._real is None:
            return -1, 0
        consumed, error = self._real.decode(data)
        if consumed < 0 <= error:
            width, height = self._target.size
            if self._cache.admits_pixels(width * height * len(self._target.getbands())):
                self._cache.keep_pixels(self._key, self._target.tobytes())
        return consumed, error

    def cleanup(self) -> None:
        if self._real is not None:
            self._real.cleanup()


Image.register_decoder(_NAME, lambda mode, decoder, *configuration: decoder)  # type: ignore[arg-type]
hooks.reader(ImageFile.ImageFile, "load_prepare", _load_prepare)
