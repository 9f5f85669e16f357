"""Images through the cache are what their libraries give, also from damaged files."""

import io
import random
import sys

import numpy as np
import pytest
import torch
from cache_kit import Cached
from PIL import Image
from speedups_kit import any_file, damaged, encoded, picture, side

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no cache on Windows")


def webp_or_tiff(rng):
    size = side(rng), side(rng)
    is_webp = rng.random() < 0.4
    mode = rng.choice(["RGB", "RGBA"] if is_webp else ["RGB", "RGBA", "L", "P", "1", "F", "I;16"])
    image, second = (
        picture(rng, *size, "L" if mode == "I;16" else mode).convert(mode) for _ in "ab"
    )
    options = {"save_all": True, "append_images": [second]} if rng.random() < 0.3 else {}
    if is_webp:
        return encoded(image, "WEBP", lossless=rng.random() < 0.5, **options)
    compression = rng.choice(["tiff_lzw", "tiff_adobe_deflate", "packbits", None])
    turn = {274: rng.randint(1, 8)}
    return encoded(image, "TIFF", compression=compression, tiffinfo=turn, **options)


@pytest.mark.parametrize("speedups", [False, True])
def test_pillow(tmp_path, speedups):
    cache = Cached(speedups=speedups)
    for seed in range(60):
        rng = random.Random(seed)
        data = rng.choice([any_file, webp_or_tiff, webp_or_tiff])(rng)
        is_damaged = seed % 6 == 0 and data[:2] not in (b"II", b"MM")  # libtiff leaves old memory.
        (path := tmp_path / str(seed)).write_bytes(
            data := damaged(rng, data) if is_damaged else data
        )
        cache.begin_epoch()

        def frames(path=path, data=data, seed=seed):
            with Image.open(io.BytesIO(data) if seed % 3 == 1 else path) as image:
                numbers = [*range(getattr(image, "n_frames", 1)), 0]
                return [(image.seek(n), image.copy(), image.info.copy()) for n in numbers]

        cache.assert_as_library(frames, seed)
        cache.assert_as_library(frames, seed)
    assert cache.counts().pixel_hits > 60


def test_torchvision(tmp_path):
    library = pytest.importorskip("torchvision.io")
    cache = Cached()
    for seed in range(30):
        rng = random.Random(seed)
        data = any_file(rng)[: 50 if seed % 7 == 0 else None]  # Other damage can crash torchvision.
        (path := tmp_path / str(seed)).write_bytes(data)
        cache.begin_epoch()
        mode, turns = library.ImageReadMode(rng.choice([0, 1, 3])), rng.random() < 0.5
        by_name = library.decode_png if data[1:4] == b"PNG" else library.decode_jpeg

        def decode(path=str(path), mode=mode, turns=turns, by_name=by_name):
            image = library.read_image(path, mode, apply_exif_orientation=turns)
            result = image.clone(), image.stride(), by_name(library.read_file(path), mode)
            image.zero_()
            return result

        cache.assert_as_library(decode, seed)
        cache.assert_as_library(decode, seed)
    cache.assert_as_library(lambda: library.read_image(str(tmp_path / "missing")))
    cache.assert_as_library(lambda: library.decode_image(torch.zeros(0, dtype=torch.uint8)))
    assert cache.counts().pixel_hits > 60


def test_opencv(tmp_path):
    cv2, cache = pytest.importorskip("cv2"), Cached()
    for seed in range(20):
        rng = random.Random(seed)
        data = damaged(rng, any_file(rng)) if seed % 5 == 0 else any_file(rng)
        (path := tmp_path / str(seed)).write_bytes(data)
        cache.begin_epoch()

        def decode(path=str(path), flags=seed % 3 - 1):
            return cv2.imread(path, flags), cv2.imdecode(np.fromfile(path, np.uint8), flags)

        cache.assert_as_library(decode, seed)
    assert cache.counts().pixel_hits > 15
