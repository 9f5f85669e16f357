"""The native Huffman decoder reads every sound file itself, and never guesses at a damaged one."""

import io
import os
import random

import pytest
from PIL import Image
from speedups_kit import damaged, encoded, picture

from stoker._native import native

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", 700)))


def any_sequential_file(rng):
    size, mode = (rng.randint(16, 90), rng.randint(1, 70)), rng.choice(["RGB", "RGB", "L"])
    noise = Image.frombytes(mode, size, rng.randbytes(size[0] * size[1] * len(mode)))
    # Noise needs the longest codes and fills each block; a flat image has the shortest.
    image = rng.choice([noise, picture(rng, *size, mode), Image.new(mode, size, 77)])
    options = {"quality": rng.choice([1, 50, 92, 100]), "subsampling": rng.randrange(3)}
    options["restart_marker_blocks"] = rng.choice([0, 0, 1, 7])
    return encoded(image, optimize=rng.random() < 0.5, **options)


def decoded_part(rng, data, image):
    """Some rows and columns by the native core, if it can, and where they are."""
    left, top = rng.randint(0, image.width - 16), rng.randrange(image.height)
    right, bottom = rng.randint(left + 16, image.width), rng.randint(top + 1, image.height)
    pixels = native.decode_jpeg(data, (left, top, right, bottom), len(image.mode))
    return None if pixels is None else pixels[:, 2:-2], (left + 2, top, right - 2, bottom)


@pytest.fixture(autouse=True)
def _bound():
    if not native.bind_jpeg(Image.core.__file__):
        pytest.skip("this Pillow does not export libjpeg-turbo")


def test_sound_files(kernels):
    for seed in SEEDS:
        rng = random.Random(seed)
        data = any_sequential_file(rng)
        image = Image.open(io.BytesIO(data))
        pixels, box = decoded_part(rng, data, image)
        assert pixels is not None, seed
        assert pixels.tobytes() == image.crop(box).tobytes(), seed


def test_damaged_data_gives_pillows_pixels_or_none():
    outcomes = set()
    for seed in SEEDS:
        rng = random.Random(seed)
        data = any_sequential_file(rng)
        scan = data.index(b"\xff\xda") + 2
        scan += data[scan + 1]
        data = data[:scan] + damaged(rng, data[scan:])
        image = Image.open(io.BytesIO(data))
        if native.inspect_jpeg(data, image.size, len(image.mode)) >= 0:
            pixels, box = decoded_part(rng, data, image)
            outcomes.add(pixels is None)
            assert pixels is None or pixels.tobytes() == image.crop(box).tobytes(), seed
    assert outcomes == {True, False}


def test_a_file_without_tables_is_left_to_libjpegs_own():
    rng = random.Random(0)
    data = encoded(picture(rng, 60, 40))
    data = data[: data.index(b"\xff\xc4")] + data[data.index(b"\xff\xda") :]  # As in motion JPEG.
    image = Image.open(io.BytesIO(data))
    pixels, box = decoded_part(rng, data, image)
    assert pixels.tobytes() == image.crop(box).tobytes()
