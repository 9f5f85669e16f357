"""Large PNG files under OpenCV's `imread` and `imdecode`.

OpenCV first decodes a probe: the same file with a few known pixels in the place of its own. That
shows what the flags and the other chunks do to a pixel, and libpng gives its usual warnings.
"""

import contextlib
import io
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import cv2
import numpy as np

from stoker._native import native
from stoker._speedups.libraries.opencv.arguments import array_flags, path_flags
from stoker._speedups.pixels.plans import noise
from stoker._speedups.pixels.png import END, START, Png, read_chunk, read_stream
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._util.patching import unwrapped

_HEADER = struct.Struct(">IIBB3s")  # Width, height, depth, colour type, and the methods.
_PALETTE = 3
# For each colour type, its channels and its depths.
_TYPES = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    _PALETTE: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
_IN_COLOUR = 1 | 4 | 256  # Of the flags. Without any of them, OpenCV computes a grey.
_OTHER_FLAGS = ~(_IN_COLOUR | 2 | 128)
_LEAST_PIXELS, _MOST_SIDE = 96 * 96, 1 << 15
_LIMITS = [f"OPENCV_IO_MAX_IMAGE_{name}" for name in ("WIDTH", "HEIGHT", "PIXELS")]
_MOST_OTHER_BYTES = 1 << 20
# Older versions refuse a `Path`.
_PATHS = str | PurePath if tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 10) else str
_DECODE = unwrapped(cv2.imdecode)

PNG = FastPath("png under OpenCV", "OpenCV")  # Each file's probe tests it.


def _leave(reason: str) -> Any:
    scope.decline(reason)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))


def _other_chunks(file: Any, last: bytes) -> list[tuple[bytes, bytes]] | None:
    """The chunks ahead of the first of the kind `last`, where the file is left."""
    chunks, room = [], _MOST_OTHER_BYTES
    while (head := file.read(8))[4:] != last:
        room -= 12 + int.from_bytes(head[:4], "big")
        if len(head) < 8 or room < 0 or (data := read_chunk(file, head)) is None:
            return None
        # These turn the picture, or add others to it.
        if head[4:] in (b"IDAT", b"acTL", b"fcTL", b"fdAT") or b"exif" in (head + data).lower():
            return None
        chunks.append((head[4:], data))
    file.seek(-len(head), io.SEEK_CUR)
    return chunks


def _decode(file: Any, flags: int) -> np.ndarray | None:
    """The picture in a file, or None if it is left to OpenCV."""
    start = file.read(len(START) + _HEADER.size)
    if not start.startswith(START) or len(start) < len(START) + _HEADER.size:
        return None
    width, height, depth, kind, methods = _HEADER.unpack_from(start, len(START))
    channels, depths = _TYPES.get(kind, (0, ()))
    if width * height < _LEAST_PIXELS or max(width, height) > _MOST_SIDE or depth not in depths:
        return None
    if any(methods):
        return _leave("interlaced PNG file")
    bits, is_plain = channels * depth, flags == -1 or not flags & _OTHER_FLAGS
    if not (is_plain and (channels < 3 or flags & _IN_COLOUR)):
        return _leave("PNG file that OpenCV shrinks or makes grey")
    if native.core() is None or not os.environ.keys().isdisjoint(_LIMITS) or not PNG.is_on():
        return None
    file.seek(8)
    before = _other_chunks(file, b"IDAT") or []
    stream = before and read_stream(file, (width, height), bits)
    after = _other_chunks(file, b"IEND") if stream else None
    png = Png(stream or b"", (width, height), bits, b"\0")
    if after is None or file.read(12) != END or not png.is_sound():
        return _leave("damaged, animated or turned PNG file")

    def probe(rows: np.ndarray, count: int) -> Any:
        """What OpenCV makes of other rows, of so many pixels."""
        header = b"IHDR", _HEADER.pack(count, len(rows), depth, kind, methods)
        pixels = b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows), 0)
        chunks = header, *before[1:], pixels, *after, (b"IEND", b"")
        data = START[:8] + b"".join(_chunk(*chunk) for chunk in chunks)
        return _DECODE(np.frombuffer(data, np.uint8), flags)

    others = dict(before)
    if bits <= 8:
        count = len(others.get(b"PLTE", b"")) // 3 if kind == _PALETTE else 256
        return _by_table(png, bits, min(count, 1 << bits), probe)
    return None if b"tRNS" in others else _by_order(png, bits // 8, probe)


def _by_table(png: Png, bits: int, count: int, probe: Callable[..., Any]) -> np.ndarray | None:
    """For pixels that have so few values that the probe can hold each one."""
    values = png.compute((0, 0, *png.size))
    if count < 1 << bits and values.max() >= count:
        return None
    ramp = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1)[:, 8 - bits :]
    found = probe(np.packbits(ramp.reshape(1, -1), axis=1), count)
    if found is None or found.shape[:2] != (1, count) or found.dtype != np.uint8:
        return None
    tables = np.zeros((found.size // count, 256), np.uint8)
    tables[:, :count] = found.reshape(count, -1).T
    result = np.empty((*png.size[::-1], *found.shape[2:]), np.uint8)
    native.look_up(values, len(tables), tables.ctypes.data, 1, False, result.ctypes.data)
    return result


def _by_order(png: Png, pixel_bytes: int, probe: Callable[..., Any]) -> np.ndarray | None:
    """For larger pixels, if each byte of the result is one of theirs."""
    given = noise(pixel_bytes, 2, 16)
    if (found := probe(given, 16)) is None or found.shape[:2] != (2, 16):
        return None
    made = found.reshape(32, -1).view(np.uint8)
    matches = (made[:, :, None] == given.reshape(32, 1, -1)).all(0)
    if not matches.any(1).all():
        return None
    png.order = bytes(matches.argmax(1).tolist())
    result = np.empty((*png.size[::-1], *found.shape[2:]), found.dtype)
    png.compute((0, 0, *png.size), result.reshape(*png.size[::-1], -1).view(np.uint8))
    return result


def _serve(
    flags_of: Callable[..., int | None], open_source: Callable[[Any], Any]
) -> Callable[..., Any]:
    """The hook on a function whose first argument `open_source` makes a file of, or None."""

    def hook(original: Any, /, *arguments: Any, **options: Any) -> Any:
        image, flags = None, flags_of(arguments, options)
        if flags is not None and (file := open_source(arguments[0])) is not None:
            with file, contextlib.suppress(OSError):
                image = _decode(file, flags)
        if image is None:
            return original(*arguments, **options)
        return PNG.checked(image, lambda: original(*arguments, **options))

    return hook


def _open_path(path: Any) -> Any:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(path, _PATHS) and os.path.isfile(path):
            return io.BufferedReader(io.FileIO(path))
    return None


def _open_array(data: Any) -> Any:
    return io.BytesIO(data.data) if data[:4].tobytes() == START[:4] else None


hooks.hook_by_name(cv2, "imread", _serve(path_flags, _open_path))
hooks.hook_by_name(cv2, "imdecode", _serve(array_flags, _open_array))
