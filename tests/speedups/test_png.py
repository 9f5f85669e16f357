"""PNG files give Pillow's and OpenCV's own pixels, errors and warnings with the speedups."""

import io
import os
import random
import tracemalloc
import zlib
from collections import Counter

import numpy as np
import pytest
from cache_kit import Cached
from PIL import Image, ImageFile
from png_kit import any_png, chunk
from speedups_kit import any_file, damaged, encoded, outcome, picture, same_with_speedups, side
from test_pillow_chains import chain
from torchvision.datasets.folder import default_loader

from stoker._speedups.pixels import png
from stoker._speedups.runtime.scope import current

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", 500)))


@pytest.fixture(autouse=True)
def _small_files_stop_early_too(monkeypatch):
    monkeypatch.setattr(png, "_LEAST_NOTED_BYTES", 2000)


def twice(function):
    """The second reading of a file is the one that may stop early."""
    return lambda: (function(), function())


def test_chains_on_sound_files(kernels):
    seen = Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        data = any_png(rng, side(rng), side(rng))
        seen.update(same_with_speedups(twice(lambda: chain(data, seed)), seed))  # noqa: B023
    assert seen["png"] > len(SEEDS) / 2 and seen["interlaced PNG file"], seen
    assert not seen["damaged PNG file"]


def test_chains_on_damaged_files(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    seen = Counter()
    for seed in range(2 * len(SEEDS)):
        rng = random.Random(seed)
        data = any_png(rng, side(rng), side(rng), is_damaged=True)
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", seed % 5 == 0)
        seen.update(same_with_speedups(twice(lambda: chain(data, seed)), seed))  # noqa: B023
    assert seen["damaged PNG file"] > len(SEEDS), seen


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "LA", "RGB", "RGBA"])
def test_a_masks_crop_flip_and_nearest_resize_are_deferred(mode):
    values = np.asarray(picture(random.Random(0), 90, 70, "L")).astype("<u2") * 251
    wide = Image.frombytes("I;16", (90, 70), values.tobytes())
    data = encoded(wide if mode == "I;16" else picture(random.Random(0), 90, 70, mode), "PNG")
    if Image.open(io.BytesIO(data)).mode != mode:
        pytest.skip("this Pillow widens 16 bits to 32")

    def moved(seed):
        rng = random.Random(seed)
        mask = Image.open(io.BytesIO(data)).crop((5, 3, 81, 60)).transpose(seed % 7)
        return mask.resize((side(rng), side(rng)), Image.Resampling.NEAREST)

    for seed in range(20):
        assert {"png", "nearest"} <= same_with_speedups(lambda: moved(seed))  # noqa: B023


def test_a_palette_that_is_edited_later_counts():
    data = encoded(picture(random.Random(0), 30, 20).quantize(9), "PNG")

    def edited():
        image = Image.open(io.BytesIO(data)).crop((1, 1, 20, 15))
        early = image.convert("RGB")
        image.palette.palette, image.palette.dirty = bytes(range(27)), 1
        return early, image.crop((0, 0, 9, 9)).convert("RGB"), image.getpalette()

    assert "png" in same_with_speedups(edited)


def test_a_file_is_left_as_pillow_leaves_it(tmp_path):
    data = encoded(picture(random.Random(0), 30, 20), "PNG")
    (tmp_path / "a.png").write_bytes(data[:-12] + chunk(b"tEXt", b"Late\0text") + data[-12:])

    def states():
        image, again = Image.open(tmp_path / "a.png"), Image.open(other := io.BytesIO(data))
        file = image.fp
        image.load(), again.load()
        return file.closed, other.tell(), image.fp, image.tile, image.readonly, image.text, image

    assert "png" in same_with_speedups(states)


def test_only_a_file_that_was_once_whole_stops_early(monkeypatch):
    data, asked, inflater = (
        encoded(picture(random.Random(7), 99, 200), "PNG"),
        [],
        png.igzip_lib.IgzipDecompressor,
    )

    def top():
        return np.asarray(Image.open(io.BytesIO(data)).crop((0, 0, 9, 10)))

    class Noting:
        def __init__(self, flag):
            self.real = inflater(flag)

        def decompress(self, stream, most):
            asked.append(most)
            return self.real.decompress(stream, most)

        def __getattr__(self, name):
            return getattr(self.real, name)

    monkeypatch.setattr(png.igzip_lib, "IgzipDecompressor", Noting)
    for _ in range(3):
        assert "png" in same_with_speedups(top)
    assert asked.count(200 * 298 + 1) == 1 and asked[-1] == 10 * 298


def test_a_file_that_inflates_beyond_its_header_takes_little_memory():
    sound, deflater = encoded(picture(random.Random(0), 300, 300), "PNG"), zlib.compressobj()
    stream = b"".join(deflater.compress(bytes(1 << 20)) for _ in range(100)) + deflater.flush()
    data = sound[:33] + chunk(b"IDAT", stream) + sound[-12:]
    outcome(lambda: Image.open(io.BytesIO(sound)).convert("RGB"), True)
    tracemalloc.start()
    try:
        assert "damaged PNG file" in same_with_speedups(lambda: Image.open(io.BytesIO(data)).copy())
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_opencv_with_any_flags(is_damaged, tmp_path, capfd):
    cv2, seen, path = pytest.importorskip("cv2"), Counter(), str(tmp_path / "a.png")
    for seed in SEEDS:
        rng = random.Random(seed)
        data = any_png(rng, rng.randint(96, 130), rng.randint(96, 110), is_damaged)
        (tmp_path / "a.png").write_bytes(data)
        flags = rng.choice([-1, -1, 0, 1, 1, 1, 2, 3, 4, 6, 17, 129, 256])

        def read():
            source = path if seed % 2 else np.frombuffer(data, np.uint8)  # noqa: B023
            image = (cv2.imread if seed % 2 else cv2.imdecode)(source, flags)  # noqa: B023
            said = [line.partition("]")[2] or line for line in capfd.readouterr().err.splitlines()]
            return image, said

        seen.update(same_with_speedups(read, seed))
    wanted = "damaged, animated or turned PNG file" if is_damaged else "png under OpenCV"
    assert seen[wanted] > len(SEEDS) / 3, seen


def test_image_folders_loader_on_tiny_files(tmp_path, monkeypatch):
    seen, path = Counter(), tmp_path / "a.png"
    for seed in SEEDS:
        rng = random.Random(seed)
        path.write_bytes(any_png(rng, rng.randint(1, 40), rng.randint(1, 40), seed % 3 == 0))
        seen.update(same_with_speedups(lambda: default_loader(str(path)), seed))
    assert seen["folder loader"] > len(SEEDS) / 20, seen
    path.write_bytes(encoded(picture(random.Random(0), 9, 9), "PNG"))
    assert "folder loader" in same_with_speedups(lambda: default_loader(str(path)))
    monkeypatch.setattr(Image, "open", lambda file, real=Image.open: real(file).rotate(90))
    assert "folder loader" not in same_with_speedups(lambda: default_loader(str(path)))


def test_chains_under_a_cache(tmp_path):
    cached = Cached()
    for seed in SEEDS[:200]:
        rng = random.Random(seed)
        data = any_png(rng, side(rng), side(rng), is_damaged=seed % 5 == 0)
        cached.assert_as_library(lambda: chain(data, seed), seed)  # noqa: B023
    assert cached.counts().pixel_hits > 80


def test_image_folders_loader_under_a_cache(tmp_path, monkeypatch):
    cached, taken = Cached(), 0
    for seed in SEEDS[:150]:
        data = any_file(rng := random.Random(seed))
        (path := tmp_path / f"{seed}.jpg").write_bytes(
            damaged(rng, data) if seed % 4 == 0 else data
        )
        cached.assert_as_library(lambda: default_loader(str(path)), seed)
        taken += (
            cached.load(
                lambda: default_loader(str(path)) and "folder loader" in current.sample.taken
            )
            if seed % 4
            else 0
        )
    assert taken > 30
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 40)
    for seed in range(1, 20):
        cached.assert_as_library(lambda: default_loader(str(tmp_path / f"{seed}.jpg")), seed)  # noqa: B023
