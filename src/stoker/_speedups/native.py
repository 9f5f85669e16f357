"""The native core, as functions on numpy arrays of shape (height, width, channels)."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_ssize_t, c_void_p
from typing import Any

import numpy as np

PATH = os.path.join(os.path.dirname(__file__), "libcore.dll" if os.name == "nt" else "libcore.so")
# Of libjpeg-turbo, in the order that core/jpeg.c expects.
_JPEG_FUNCTIONS = (
    *("std_error", "CreateDecompress", "destroy_decompress", "mem_src", "read_header"),
    *("start_decompress", "crop_scanline", "skip_scanlines", "read_scanlines"),
)
JPEG_DAMAGED, JPEG_UNUSUAL = -1, -2
_WIDEST_BLOCK = 32  # Pixels, of the blocks in which JPEG data is stored.


class _Pixels(ctypes.Structure):
    """An image's memory, as the native core takes it; see core/core.h."""

    _fields_ = (
        ("data", c_void_p),
        *((name, c_ssize_t) for name in ("height", "width", "channels")),
        *((name, c_ssize_t) for name in ("row_step", "pixel_step", "channel_step")),
    )


class Axis(ctypes.Structure):
    """One pass of a resize; see core/core.h."""

    _fields_ = (
        *((name, c_double) for name in ("origin", "scale")),
        *((name, c_ssize_t) for name in ("input_size", "input_first", "output_first")),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dispatch": (c_int,),
    "jpeg_bind": (c_void_p,),
    "jpeg_inspect": (c_char_p, c_size_t, c_int, c_int, c_int),
    "jpeg_decode": (c_char_p, c_size_t, c_int, c_int, c_int, POINTER(_Pixels)),
    "resize": (POINTER(_Pixels), POINTER(_Pixels), c_int, c_int, POINTER(Axis)),
    "look_up": (POINTER(_Pixels), c_void_p, c_int, c_int, c_void_p),
}


@functools.cache
def core() -> Any:
    """The library, or None if it was not built for this machine."""
    try:
        library = ctypes.CDLL(PATH)
        for name, arguments in _SIGNATURES.items():
            getattr(library, f"stoker_{name}").argtypes = arguments
    except (OSError, AttributeError):
        return None
    library.stoker_dispatch(True)
    return library


def _view(array: np.ndarray) -> _Pixels:
    return _Pixels(array.ctypes.data, *array.shape, *array.strides)


def bind_jpeg(extension: str) -> bool:
    """Use the libjpeg-turbo that a loaded extension module is linked with, if it can be reached."""
    module = ctypes.CDLL(extension)
    if not all(hasattr(module, f"jpeg_{name}") for name in _JPEG_FUNCTIONS):
        return False
    addresses = [ctypes.cast(module[f"jpeg_{name}"], c_void_p) for name in _JPEG_FUNCTIONS]
    return bool(core().stoker_jpeg_bind((c_void_p * len(addresses))(*addresses)) == 0)


def inspect_jpeg(data: bytes, size: tuple[int, int], channels: int) -> int:
    """0 for a file that `decode_jpeg` may be given; else JPEG_DAMAGED or JPEG_UNUSUAL."""
    return int(core().stoker_jpeg_inspect(data, len(data), *size, channels))


def decode_jpeg(data: bytes, box: tuple[int, int, int, int], channels: int) -> np.ndarray | None:
    """The pixels in a box, or None if the data is corrupt. Its outer columns may be wrong."""
    left, top, right, bottom = box
    width = right - max(0, left - _WIDEST_BLOCK + 1)
    pixels = np.empty((bottom - top, width, channels), np.uint8)
    first = core().stoker_jpeg_decode(data, len(data), left, top, right, _view(pixels))
    return None if first < 0 else pixels[:, left - first : right - first]


def resize(
    source: np.ndarray, count: int, resample: int, vertical: bool, axis: Axis
) -> np.ndarray | None:
    """`count` rows or columns of a resize along one axis, or None if it cannot be done."""
    height, width, channels = source.shape
    if source.strides[1] != channels or (channels > 1 and source.strides[2] != 1):
        source = pack(source, channels)
    shape = (count, width, channels) if vertical else (height, count, channels)
    target = np.empty(shape, np.uint8)
    failed = core().stoker_resize(_view(source), _view(target), resample, vertical, axis)
    return None if failed else target


def look_up(
    source: np.ndarray, channels: int, tables: int, item_size: int, planar: bool, target: int
) -> None:
    """Fill the dense block at `target` from the tables at `tables`. One channel serves for all."""
    view = _view(source)
    if view.channels != channels:
        view.channels, view.channel_step = channels, 0
    core().stoker_look_up(view, tables, item_size, planar, target)


_IDENTITY = np.tile(np.arange(256, dtype=np.uint8), 3)


def pack(source: np.ndarray, channels: int) -> np.ndarray:
    """The same pixels in C order. numpy is slow at that unless it can copy whole rows."""
    if source.shape[2] == source.strides[1] == channels:
        return np.ascontiguousarray(source)
    target = np.empty((*source.shape[:2], channels), np.uint8)
    look_up(source, channels, _IDENTITY.ctypes.data, 1, False, target.ctypes.data)
    return target
