"""The pixels of a PNG file that is not interlaced, decoded only as far as they are kept."""

import functools
import mmap
from typing import Any

import numpy as np
from isal import igzip_lib, isal_zlib
from xxhash import xxh3_64_intdigest

from stoker._native import native
from stoker._speedups.pixels.plans import Box, Costly, Size
from stoker._speedups.runtime.paths import FastPath

START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"  # The signature, and the head of the first chunk.
END = b"\0\0\0\0IEND\xaeB`\x82"
_MOST_FILTER = 4
_WINDOW_BYTES = 1 << 15
_LEAST_NOTED_BYTES = 1 << 18  # Below this, stopping early would save next to nothing.
# Digests of the data that has once inflated without a fault. Forked workers share the memory.
_sound = memoryview(mmap.mmap(-1, 8 << 18)).cast("Q")


def row_bytes(width: int, bits: int) -> int:
    """The length of an inflated row, with the number of its filter."""
    return 1 + (width * bits + 7) // 8


def read_chunk(file: Any, head: bytes) -> bytes | None:
    """The contents of the chunk whose first eight bytes were just read; None if it is damaged."""
    data = file.read(int.from_bytes(head[:4], "big"))
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(head[4:]))
    return data if file.read(4) == checksum.to_bytes(4, "big") else None


def read_stream(file: Any, size: Size, bits: int) -> bytes | None:
    """The joined contents of the IDAT chunks from here on, or None. It stops at the next chunk."""
    parts, room = [], 2 * size[1] * row_bytes(size[0], bits) + (1 << 16)
    while (head := file.read(8))[4:] == b"IDAT":
        room -= 1 + int.from_bytes(head[:4], "big")
        if room < 0 or (data := read_chunk(file, head)) is None:
            return None
        parts.append(data)
    file.seek(-len(head), 1)
    return b"".join(parts)


@functools.cache
def _unpacked(bits: int, scale: int) -> np.ndarray:
    """For each byte, the values of the pixels that it packs."""
    shifts = np.arange(8 - bits, -1, -bits)
    return ((np.arange(256)[:, None] >> shifts) % (1 << bits) * scale).astype(np.uint8)


class Png(Costly):
    """A zlib stream of filtered rows, with so many `bits` a pixel. Ask `is_sound` before all else.

    `order` names the bytes of a pixel that become its channels. Pixels of less than a byte are
    multiplied by `scale`.
    """

    paths: tuple[FastPath, ...] = ()

    def __init__(self, stream: bytes, size: Size, bits: int, order: bytes, scale: int = 1) -> None:
        self.stream, self.size, self.channels, self.order = stream, size, len(order), order
        self._bits, self._scale, self._step = bits, scale, row_bytes(size[0], bits)
        self._inflated = b""

    def is_sound(self) -> bool:
        """Whether it inflates to just the rows that it should. Only the first time is that slow."""
        stream, total = self.stream, self._step * self.size[1]
        # libpng holds a stream to the window that it declares, and ISA-L does not.
        window = 256 << (stream[0] >> 4) if stream else 0
        if not min(total, _WINDOW_BYTES) <= window <= _WINDOW_BYTES:
            return False
        digest = total >= _LEAST_NOTED_BYTES and xxh3_64_intdigest(stream, total << 24 ^ self._step)
        if digest and _sound[digest % len(_sound)] == digest:
            return True
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        try:
            rows = self._inflated = inflater.decompress(stream, total + 1)
        except Exception:  # The library meets the fault again, and names it.
            return False
        is_whole = len(rows) == total and inflater.eof and not inflater.unused_data
        if not is_whole or max(rows[:: self._step]) > _MOST_FILTER:
            return False
        if digest:
            _sound[digest % len(_sound)] = digest
        return True

    def compute(self, box: Box, target: np.ndarray | None = None) -> np.ndarray:
        """Pixels of whole bytes are written to any dense `target`."""
        left, top, right, bottom = box
        if len(data := self._inflated) < (needed := bottom * self._step):
            inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
            data = inflater.decompress(self.stream, needed)
        packed, depth = max(1, 8 // self._bits), max(1, self._bits // 8)
        first, stop = left // packed, -(-right // packed)
        rows = np.ndarray((bottom, stop, depth), np.uint8, data, 1, (self._step, depth, 1))
        shape = bottom - top, stop - first, len(self.order)
        pixels = np.empty(shape, np.uint8) if target is None else target
        native.unfilter_png(rows, pixels, self.order)
        if packed == 1:
            return pixels
        values = _unpacked(self._bits, self._scale).take(pixels[:, :, 0], 0)
        return values.reshape(bottom - top, -1, 1)[
            :, left - first * packed : right - first * packed
        ]
