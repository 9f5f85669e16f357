"""Fuzzes the native core: `python fuzz_core.py LIBRARY FIRST_SEED COUNT [JPEG_FILE ...]`.

test_native_core.py runs this under the sanitizers. Each seed is printed before it is tried.
"""

import io
import math
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from png_kit import filtered_rows
from speedups_kit import any_file, damaged, side

from stoker._native import native

UNTOUCHED = 0xA5
SAMPLING_FACTORS = [across << 4 | down for across in range(1, 5) for down in range(1, 5)]
ODD_NUMBERS = [-1.0, 0.0, 1e-300, 1e9, 1e19, -1e19, 1e300, math.inf, math.nan]
seen = Counter()
given_files = []


def with_changed_header(rng, data):
    """Random damage seldom hits the few bytes that decide the decoder's geometry."""
    data = bytearray(data)
    marker = rng.choice([0xC0, 0xC0, 0xC0, 0xC4, 0xDA, 0xDB, 0xDD, 0xE0])
    start = data.find(bytes([0xFF, marker]))
    if marker == 0xC0 and rng.random() < 0.5:
        at, value = start + rng.choice([11, 11, 14, 17]), rng.choice(SAMPLING_FACTORS)
    else:
        at, value = start + rng.randrange(1, 20), rng.choice([0, 1, 2, 255, rng.randrange(256)])
    data[at : at + 1] = [value]
    return bytes(data)


def with_other_scan(rng, data):
    """Sound headers, and then codes that no encoder writes: the longest, or any at all."""
    values = rng.choice([range(255), [0xFE, 0xFD, 0x7F], [0, 0, 0, 0x55]])
    scan = bytes(rng.choices(values, k=rng.choice([0, 9, 30_000])))
    scan = scan.replace(b"\xfe", rng.choice([b"\xfe", b"\xff\0"]))
    return data[: data.find(b"\xff\xda") + rng.choice([14, 14, 200])] + scan + b"\xff\xd9"


def by_pillow(data):
    """The shape in the header, and the pixels; None for what Pillow cannot give."""
    shape = None
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        shape = image.height, image.width, len(image.getbands())
        return shape, np.asarray(image).reshape(shape)
    except Exception:
        return shape, None


def decode(data, box, channels):
    """libjpeg is not instrumented, so a frame around its target shows any stray write."""
    left, top, right, bottom = box
    width = right - max(0, left - 31)
    frame = np.full((bottom - top + 2, width + 64, channels), UNTOUCHED, np.uint8)
    target = frame[1:-1, 32:-32]
    native.core().stoker_jpeg_decode(data, len(data), left, top, right, native._view(target))
    target[:] = UNTOUCHED
    assert (frame == UNTOUCHED).all()
    return native.decode_jpeg(data, box, channels)


def fuzz_jpeg(rng):
    data = rng.choice(given_files) if given_files and rng.random() < 0.5 else any_file(rng)
    for _ in range(rng.randrange(3)):
        change = rng.choice([damaged, damaged, with_changed_header, with_other_scan])
        data = change(rng, data or b"\xff")
    if rng.random() < 0.05:
        data = data[: rng.randrange(700)]
    shape, expected = by_pillow(data)
    height, width, channels = shape or (side(rng), side(rng), 3)
    if height * width > Image.MAX_IMAGE_PIXELS or channels == 4:
        return
    is_accepted = native.inspect_jpeg(data, (width, height), channels) >= 0
    seen["accepted file" if is_accepted else "refused file"] += 1
    assert not (is_accepted and shape and expected is None), "Pillow raises for this file"
    left, right = sorted(rng.sample(range(width + 1), 2))
    top, bottom = sorted(rng.sample(range(height + 1), 2))
    pixels = decode(data, (left, top, right, bottom), channels)
    if is_accepted and shape and pixels is not None and right - left >= 16:
        assert np.array_equal(pixels[:, 2:-2], expected[top:bottom, left + 2 : right - 2])
        seen["compared decode"] += 1


def noise(rng):
    shape = side(rng), side(rng), rng.choice([1, 3])
    array = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    if rng.random() < 0.3:
        array = array // 128 * 255  # The largest sums.
    if rng.random() < 0.3:
        array = array[:: rng.choice([1, -1]), :: rng.choice([1, -1, 2])]
    return array.swapaxes(0, 1) if rng.random() < 0.1 else array


def fuzz_resize(rng):
    source, count, vertical = noise(rng), side(rng), rng.random() < 0.5
    size, resample = source.shape[not vertical], rng.randint(1, 4)
    start, end = rng.choice([(0, size), sorted(rng.uniform(0, size) for _ in range(2))])
    axis = [start, (end - start) / count, size, 0, 0, rng.choice([0, count])]
    if rng.random() < 0.3:
        field = rng.randrange(6)
        axis[field] = rng.choice(ODD_NUMBERS if field < 2 else [-9, 0, 1, 5, 1 << 40])
    results = []
    for avx2 in (False, True):
        native.core().stoker_dispatch(avx2)
        pixels = native.resize(source, count, resample, vertical, native.Axis(*axis))
        results.append(None if pixels is None else pixels.tobytes())
    assert results[0] == results[1]
    seen["refused resize" if results[0] is None else "resize"] += 1


def fuzz_look_up(rng):
    source, planar, item = noise(rng), rng.random() < 0.5, rng.choice([1, 2, 4, 8])
    channels = rng.choice([source.shape[2], 3])
    tables = np.frombuffer(rng.randbytes(channels * 256 * item), f"u{item}").reshape(channels, 256)
    expected = tables[np.arange(channels), source]
    expected = expected.transpose(2, 0, 1) if planar else expected
    target = np.empty(expected.shape, tables.dtype)
    native.look_up(source, channels, tables.ctypes.data, item, planar, target.ctypes.data)
    assert np.array_equal(target, expected)


def in_both_kernels(compute):
    results = []
    for avx2 in (False, True):
        native.core().stoker_dispatch(avx2)
        results.append(compute().tobytes())
    assert results[0] == results[1]


def fuzz_png(rng):
    width, height, depth = side(rng), side(rng), rng.choice([1, 2, 3, 4, 6, 8])
    data, step = (
        np.frombuffer(filtered_rows(rng, width, height, 8 * depth), np.uint8).copy(),
        1 + width * depth,
    )
    right, bottom = rng.randint(1, width), rng.randint(1, height)
    rows = np.ndarray((bottom, right, depth), np.uint8, data, 1, (step, depth, 1))
    order = bytes(rng.choice([range(depth), rng.choices(range(depth), k=rng.randint(1, 8))]))
    shape = rng.randint(1, bottom), rng.randint(1, right), len(order)

    def unfiltered():
        native.unfilter_png(rows, target := np.empty(shape, np.uint8), order)
        return target

    in_both_kernels(unfiltered)


def fuzz_reduce(rng):
    source, factors = noise(rng), [rng.choice([1, 2, 3, 255, side(rng)]) for _ in range(2)]
    in_both_kernels(lambda: native.reduce(source, *factors))


def fuzz_floats(rng):
    plane = noise(rng)[:20, :, 0]
    kernel = np.full([rng.randint(1, min(5, one)) for one in plane.shape], rng.random(), np.float32)
    in_both_kernels(lambda: native.convolve(plane, kernel))
    source, target = plane.astype(np.float32, "C"), np.empty(plane.shape, np.float32)
    native.normalize(source.ctypes.data, target.ctypes.data, source.size, 3, 7)
    assert np.array_equal(target, (source - 3) / 7)


def main(library, first, count, *files):
    native.PATH, Image.MAX_IMAGE_PIXELS = library, 4_000_000
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", Image.DecompressionBombWarning)
    given_files.extend(Path(file).read_bytes() for file in files)
    assert native.bind_jpeg(Image.core.__file__)
    for seed in range(int(first), int(first) + int(count)):
        print("seed", seed, flush=True)
        for fuzz in (fuzz_jpeg, fuzz_resize, fuzz_look_up, fuzz_png, fuzz_reduce, fuzz_floats):
            native.core().stoker_dispatch(seed % 2)
            fuzz(random.Random(seed))
    print(*(f"{name}: {count}" for name, count in sorted(seen.items())), sep=", ")


if __name__ == "__main__":
    main(*sys.argv[1:])
