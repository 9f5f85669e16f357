"""The native core, as functions. Pixels are numpy arrays of shape (height, width, channels)."""

import ctypes
import functools
import os
from collections.abc import Callable, Collection
from ctypes import POINTER, c_char_p, c_double, c_float, c_int, c_size_t, c_ssize_t, c_void_p
from typing import Any

import numpy as np

PATH = os.path.join(os.path.dirname(__file__), "libcore.dll" if os.name == "nt" else "libcore.so")
# Of libjpeg-turbo, in the order that core/jpeg.c expects.
_JPEG_FUNCTIONS = (
    *("std_error", "CreateDecompress", "destroy_decompress", "mem_src", "read_header"),
    *("start_decompress", "crop_scanline", "skip_scanlines", "read_scanlines"),
)
JPEG_DAMAGED, JPEG_UNUSUAL = -1, -2
MOST_SIGMA, _MOST_BLUR_REACH = 30, 32  # See core/blur.c.
_HEAD_BYTES, _read_address = object.__basicsize__, c_void_p.from_address
_VERSION_AT = _HEAD_BYTES + ctypes.sizeof(c_ssize_t)  # In a dict, after its length.
ABSENT = object()  # In the place of a value, for a key that a dict lacks.
_STRIP = 64  # See core/floats.c.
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
        ("short_outputs", c_ssize_t),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dispatch": (c_int,),
    "jpeg_bind": (c_void_p,),
    "jpeg_inspect": (c_char_p, c_size_t, c_int, c_int, c_int),
    "jpeg_decode": (c_char_p, c_size_t, c_int, c_int, c_int, POINTER(_Pixels)),
    "resize": (POINTER(_Pixels), POINTER(_Pixels), c_int, c_int, POINTER(Axis)),
    "reduce": (POINTER(_Pixels), c_void_p, c_void_p, c_int, c_int),
    "png_unfilter": (POINTER(_Pixels), POINTER(_Pixels), c_char_p),
    "normalize": (c_void_p, c_void_p, c_ssize_t, c_float, c_float),
    "convolve": (c_void_p, c_void_p, c_ssize_t, c_ssize_t, c_void_p, c_ssize_t, c_ssize_t),
    "look_up": (POINTER(_Pixels), c_void_p, c_int, c_int, c_void_p),
    "clear_if_equal": (c_void_p, ctypes.c_int64),
    "pack": (POINTER(_Pixels), c_void_p),
    "grey": (c_void_p, c_void_p, c_ssize_t),
    "blend": (c_void_p, c_void_p, c_void_p, c_ssize_t, c_float),
    "shift_hue": (c_void_p, c_void_p, c_ssize_t, c_int),
    "histogram": (POINTER(_Pixels), c_void_p),
    "blur": (POINTER(_Pixels), c_void_p, c_void_p, c_float),
    "smooth": (POINTER(_Pixels), c_void_p),
    "affine": (POINTER(_Pixels), POINTER(_Pixels), c_void_p, POINTER(c_double), c_int),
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
    probe = np.empty(1)
    return library if _address(probe) == probe.ctypes.data else None


def _address(array: np.ndarray) -> int:
    """Where an array's data lies, from numpy's C structure. `ctypes.data` is ten times slower."""
    return _read_address(id(array) + _HEAD_BYTES).value  # type: ignore[return-value]


def _view(array: np.ndarray, channels: int | None = None) -> _Pixels:
    """An array as the core takes it. If it has fewer than `channels`, its one serves for all."""
    view = _Pixels(_address(array), *array.shape, *array.strides)
    if channels is not None and view.channels != channels:
        view.channels, view.channel_step = channels, 0
    return view


def clear_if_equal(cells: memoryview, index: int, value: int) -> bool:
    """Set a 64-bit cell of shared memory to 0 if it holds `value`, as one atomic step."""
    cell = ctypes.c_int64.from_buffer(cells, 8 * index)
    return bool(core().stoker_clear_if_equal(ctypes.byref(cell), value))


def snapshot(
    items: Collection[tuple[dict[Any, Any], Any, Any]], functions: Collection[Any]
) -> Callable[[], Any]:
    """A test of whether each dict still has that value at that key, and each function its code."""
    codes = [(function, function.__code__) for function in functions]
    if (compare := _comparison()) is None:
        return lambda: (
            all(holder.get(key, ABSENT) is value for holder, key, value in items)
            and all(function.__code__ is code for function, code in codes)
        )
    readers = ctypes.pythonapi.PyDict_GetItemWithError, ctypes.pythonapi.PyFunction_GetCode
    versions = {id(holder) + _VERSION_AT for holder, _, _ in items if _has_versions()}
    cells: list[Any] = [ctypes.cast(reader, c_void_p) for reader in readers]
    cells += len(codes), len(versions), len(items)
    cells += [id(one) for pair in codes for one in pair]
    cells += [cell for address in versions for cell in (address, 0)]
    cells += [0 if one is ABSENT else id(one) for item in items for one in item]
    table = (c_void_p * len(cells))(*cells)  # The `Snapshot` of core/core.h.
    vars(table)["objects"] = items, codes  # Or another object could take the address of one.
    return functools.partial(compare, ctypes.byref(table))


@functools.cache
def _has_versions() -> bool:
    """Whether a dict has a number that each change renews, as it does before Python 3.14."""
    probe = {"key": 0}
    version = _read_address(id(probe) + _VERSION_AT)
    before, probe["key"] = version.value, 1
    return version.value != before


@functools.cache
def _comparison() -> Any:
    """The core's test of a snapshot. None without the core, which array files do not need."""
    try:
        return ctypes.PyDLL(PATH).stoker_is_unchanged
    except (OSError, AttributeError):
        return None


def bind_jpeg(extension: str) -> bool:
    """Use the libjpeg-turbo that a loaded extension module is linked with, if it can be reached."""
    module = ctypes.CDLL(extension)
    if not all(hasattr(module, f"jpeg_{name}") for name in _JPEG_FUNCTIONS):
        return False
    addresses = [ctypes.cast(module[f"jpeg_{name}"], c_void_p) for name in _JPEG_FUNCTIONS]
    return bool(core().stoker_jpeg_bind((c_void_p * len(addresses))(*addresses)) == 0)


def inspect_jpeg(data: bytes, size: tuple[int, int], channels: int) -> int:
    """JPEG_DAMAGED or JPEG_UNUSUAL; or for a file that may be decoded, the bytes after its end."""
    return int(core().stoker_jpeg_inspect(data, len(data), *size, channels))


def decode_jpeg(data: bytes, box: tuple[int, int, int, int], channels: int) -> np.ndarray | None:
    """The pixels in a box, or None if the data is corrupt. Its outer columns may be wrong."""
    left, top, right, bottom = box
    width = right - max(0, left - _WIDEST_BLOCK + 1)
    pixels = np.empty((bottom - top, width, channels), np.uint8)
    first = core().stoker_jpeg_decode(data, len(data), left, top, right, _view(pixels))
    return None if first < 0 else pixels[:, left - first : right - first]


def unfilter_png(rows: np.ndarray, target: np.ndarray, order: bytes) -> None:
    """Fill `target` from the bottom right corner of `rows`, with the bytes that `order` names.

    `rows` is a view of the inflated data, in which each row follows the number of its filter.
    """
    if core().stoker_png_unfilter(_view(rows), _view(target), order):
        raise MemoryError


def _without_gaps(source: np.ndarray) -> np.ndarray:
    channels = source.shape[2]
    has_gaps = source.strides[1] != channels or (channels > 1 and source.strides[2] != 1)
    return pack(source, channels) if has_gaps else source


def reduce(source: np.ndarray, across: int, down: int) -> np.ndarray:
    """The mean of each block of so many pixels."""
    height, width, channels = (source := _without_gaps(source)).shape
    target = np.empty((-(-height // down), -(-width // across), channels), np.uint8)
    sums = np.empty(width * channels, np.uint32)
    core().stoker_reduce(_view(source), _address(target), _address(sums), across, down)
    return target


def convolve(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """The weighted sums of a plane, wherever all of a dense float32 kernel lies within it."""
    height, width = (one - other + 1 for one, other in zip(plane.shape, kernel.shape, strict=True))
    target = np.empty((height, width + -width % _STRIP), np.float32)
    source = np.zeros((plane.shape[0], plane.shape[1] + -width % _STRIP), np.float32)
    source[:, : plane.shape[1]] = plane
    addresses = _address(source), _address(target)
    core().stoker_convolve(*addresses, *target.shape, _address(kernel), *kernel.shape)
    return target[:, :width]


def normalize(source: int, target: int, count: int, mean: float, deviation: float) -> None:
    """Write `(value - mean) / deviation` for so many float32 values, from address to address."""
    core().stoker_normalize(source, target, count, mean, deviation)


def resize(
    source: np.ndarray, count: int, resample: int, vertical: bool, axis: Axis
) -> np.ndarray | None:
    """`count` rows or columns of a resize along one axis, or None if it cannot be done."""
    height, width, channels = (source := _without_gaps(source)).shape
    shape = (count, width, channels) if vertical else (height, count, channels)
    target = np.empty(shape, np.uint8)
    failed = core().stoker_resize(_view(source), _view(target), resample, vertical, axis)
    return None if failed else target


def look_up(
    source: np.ndarray, channels: int, tables: int, item_size: int, planar: bool, target: int
) -> None:
    """Fill the dense block at `target` from the tables at `tables`. One channel serves for all."""
    core().stoker_look_up(_view(source, channels), tables, item_size, planar, target)


def pack(source: np.ndarray, channels: int) -> np.ndarray:
    """The same pixels in C order. numpy is slow at that unless it can copy whole rows."""
    if source.shape[2] == source.strides[1] == channels:
        return np.ascontiguousarray(source)
    target = np.empty((*source.shape[:2], channels), np.uint8)
    core().stoker_pack(_view(source, channels), _address(target))
    return target


# The functions below take pixels in C order, and return new ones.


def grey(rgb: np.ndarray) -> np.ndarray:
    target = np.empty((*rgb.shape[:2], 1), np.uint8)
    core().stoker_grey(_address(rgb), _address(target), target.size)
    return target


def blend(first: np.ndarray, second: np.ndarray, alpha: float) -> np.ndarray:
    target = np.empty(first.shape, np.uint8)
    addresses = _address(first), _address(second), _address(target)
    core().stoker_blend(*addresses, target.size, alpha)
    return target


def shift_hue(rgb: np.ndarray, shift: int) -> np.ndarray:
    target = np.empty(rgb.shape, np.uint8)
    core().stoker_shift_hue(_address(rgb), _address(target), target.size // 3, shift)
    return target


def replace_values(source: np.ndarray, tables: bytes) -> np.ndarray:
    """Each value's entry among its channel's 256 bytes of `tables`. One channel serves for all."""
    target = np.empty((*source.shape[:2], len(tables) // 256), np.uint8)
    core().stoker_look_up(_view(source, target.shape[2]), tables, 1, False, _address(target))
    return target


def histogram(source: np.ndarray) -> list[int]:
    counts = np.zeros(256 * source.shape[2], np.int64)
    core().stoker_histogram(_view(source), _address(counts))
    return counts.tolist()  # type: ignore[no-any-return]


def blur(source: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur, with a `sigma` above 0 and at most MOST_SIGMA."""
    target = np.empty(source.shape, np.uint8)
    spare = np.empty(source.size + 3 * 2 * _MOST_BLUR_REACH, np.uint8)
    core().stoker_blur(_view(source), _address(target), _address(spare), sigma)
    return target


def smooth(source: np.ndarray) -> np.ndarray:
    target = source.copy()
    core().stoker_smooth(_view(source), _address(target))
    return target


def affine(
    source: np.ndarray,
    size: tuple[int, int],
    matrix: tuple[float, ...],
    resample: int,
    fill: tuple[int, ...],
) -> np.ndarray:
    height, width, channels = source.shape
    target = np.empty((size[1], size[0], channels), np.uint8)
    target[0] = fill
    target[1:] = target[0]  # numpy copies rows much faster than it repeats a pixel.
    spare = np.empty((height + 4, width + 4, 4), np.float32)
    views = _view(source), _view(target)
    core().stoker_affine(*views, _address(spare), (c_double * 6)(*matrix), resample)
    return target
