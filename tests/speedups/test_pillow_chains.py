"""Seeded chains of Pillow calls give the same results, errors and warnings with the speedups."""

import copy
import gc
import io
import os
import pickle
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps
from speedups_kit import any_file, damaged, encoded, outcome, picture, same_with_speedups, side

from stoker._native import native

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", 700)))


def crop(rng, image):
    slack = rng.choice([0, 0, 0, 9])
    left, right = sorted(rng.randint(-slack, image.width + slack) for _ in range(2))
    top, bottom = sorted(rng.randint(-slack, image.height + slack) for _ in range(2))
    kind = rng.choice([int, int, np.int64, lambda edge: edge + rng.choice([0.5, -0.3])])
    grown = rng.random() < 0.9
    right, bottom = right + (grown and left == right), bottom + (grown and top == bottom)
    return image.crop(tuple(map(kind, (left, top, right, bottom))))


def resize(rng, image):
    size = [rng.choice([side(rng), side(rng), old]) for old in image.size]
    box = None
    if rng.random() < 0.25:
        edge = rng.choice([rng.uniform, rng.randint])
        left, right = sorted(edge(0, image.width) for _ in range(2))
        top, bottom = sorted(edge(0, image.height) for _ in range(2))
        box = left, top, right, bottom
    resample = rng.choice([None, 0, 0, 0, 0, 5, 9, *[1, 2, 3, 4] * 5])
    return image.resize(tuple(size), resample, box, rng.choice([None] * 9 + [2.0, 1, 1.5, 0.5]))


def expand(rng, image):
    border = rng.choice([3, (1, 4), (0, 2, 5, 1), -1, (1, 2, 3)])
    return ImageOps.expand(image, border, rng.choice([0, 7, (1, 2, 3), (9,), "red"]))


def load(rng, image):
    image.load()
    return image


def paint(rng, image):
    """The copy must not see what is done to the original afterwards."""
    before = image.copy()
    if rng.random() < 0.5:
        ImageDraw.Draw(image).point((0, 0), 1)
    else:
        image.load()[0, 0] = 1
    return rng.choice([before, image])


def shrink(rng, image):
    image.thumbnail((side(rng), side(rng)), *rng.choice([(), (), (1,), (0,), (2, None), (3, 1.0)]))
    return image


def reduce(rng, image):
    factor = rng.choice(
        [2, 2, 3, 4, 5, 1, 0, (1, 2), (3, 1), (rng.randint(1, 9), rng.randint(1, 300))]
    )
    left, right = sorted(rng.randint(0, image.width) for _ in range(2))
    return image.reduce(factor, rng.choice([None, None, (left, 1, right, image.height)]))


STEPS = [
    *[crop, resize] * 5,
    *(expand, load, paint, shrink, shrink, reduce, reduce),
    *[lambda rng, image: image.transpose(rng.randrange(7))] * 3,
    *[lambda rng, image: image.convert(rng.choice(["RGB", "RGB", "RGB", "L", "RGBA"]))] * 3,
    lambda rng, image: ImageOps.exif_transpose(image),
    lambda rng, image: ImageOps.fit(image, (side(rng), side(rng))),
    lambda rng, image: image.filter(ImageFilter.BLUR),
    lambda rng, image: Image.fromarray(np.asarray(image)[:: rng.choice([1, -1])]),
    lambda rng, image: copy.copy(image),
]
ENDS = [np.asarray, np.array, lambda image: image, lambda image: pickle.dumps(image.copy())]


def chain(data, seed):
    """Each stage's number is part of the result, so an error must come at the same call."""
    rng, stage = random.Random(seed), 0
    try:
        with io.BytesIO(data) as file:
            images = [Image.open(file)]
            stage = 1
            images.append(
                rng.choice([load, crop, resize, lambda _, x: x.convert("RGB")])(rng, images[0])
            )
        for stage in range(2, 2 + rng.randrange(6)):  # noqa: B007
            images.append(rng.choice(STEPS)(rng, rng.choice([images[-1]] * 4 + images)))
    except Exception as error:
        return stage, type(error), str(error).partition(" at 0x")[0]
    return [
        rng.choice(ENDS)(image) for image in (images[-1], *rng.sample(images, rng.randrange(2)))
    ]


def test_chains_on_sound_files(kernels):
    seen = Counter()
    for seed in SEEDS:
        data = any_file(random.Random(seed))
        seen.update(same_with_speedups(lambda: chain(data, seed), seed))  # noqa: B023
    assert min(seen["jpeg"], 2 * seen["resize"]) > len(SEEDS) / 2, seen
    assert seen["progressive JPEG file"] and seen["image of mode CMYK"]


def test_chains_on_damaged_files(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    seen = Counter()
    for seed in range(3 * len(SEEDS)):
        rng = random.Random(seed)
        data = damaged(rng, any_file(rng))
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", seed % 5 == 0)
        seen.update(same_with_speedups(lambda: chain(data, seed), seed))  # noqa: B023
    assert min(seen["jpeg"], seen["damaged JPEG file"]) > len(SEEDS) / 4, seen


def test_damage_in_files_that_pillow_reads_in_several_blocks():
    sound = encoded(picture(random.Random(0), 400, 300), quality=98, subsampling=0)
    assert len(sound) > 2 * ImageFile.MAXBLOCK
    for seed in range(len(SEEDS) // 10):
        data = damaged(random.Random(seed), sound)
        same_with_speedups(lambda: chain(data, seed), seed)  # noqa: B023


@pytest.mark.parametrize("factors", ["411", "420", "422", "440", "444"])
@pytest.mark.parametrize("restarts", [0, 3])
@pytest.mark.many_cases
def test_any_box_of_any_subsampling(factors, restarts):
    cv2 = pytest.importorskip("cv2")
    sampling = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{factors}")
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling, cv2.IMWRITE_JPEG_RST_INTERVAL, restarts]
    for seed in range(len(SEEDS) // 7):
        rng = random.Random(seed)
        data = cv2.imencode(".jpg", np.asarray(picture(rng, side(rng), side(rng))), options)[1]
        left, top = rng.random(), rng.random()

        def part():
            image = Image.open(io.BytesIO(data))  # noqa: B023
            x, y = int(left * image.width), int(top * image.height)  # noqa: B023
            return np.asarray(image.crop((x, y, x + 1 + seed % 40, y + 1 + seed % 37)))  # noqa: B023

        assert "jpeg" in same_with_speedups(part, seed)


@pytest.mark.parametrize("resample", [1, 2, 3, 4])
@pytest.mark.parametrize("sizes", [((1500, 1100), (64, 48)), ((31, 2900), (700, 9))])
def test_steep_resizes(kernels, resample, sizes):
    image = picture(random.Random(0), *sizes[0])
    assert "resize" in same_with_speedups(lambda: image.resize(sizes[1], resample))


@pytest.fixture
def photo(tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(encoded(picture(random.Random(0), 120, 90), dpi=(72, 72)))
    return path


def test_a_file_is_closed_when_pillow_would_close_it(photo):
    def states():
        image = Image.open(photo)
        file = image.fp
        before = file.closed
        image.load()
        return before, file.closed, image.fp, image.tile, image.filename, image.readonly, image

    assert "jpeg" in same_with_speedups(states)


def test_a_closed_image_stays_closed_and_its_crop_lives_on(photo):
    def use(closed):
        image = Image.open(photo)
        part = image.crop((1, 2, 30, 40))
        image.close()
        return np.asarray(image.copy() if closed else part)

    assert "jpeg" in same_with_speedups(lambda: use(False))
    same_with_speedups(lambda: use(True))


def test_draft_is_left_to_pillow(photo):
    def small():
        image = Image.open(photo)
        image.draft("RGB", (30, 20))
        return image.convert("RGB")

    assert same_with_speedups(small) == {"JPEG file after draft()"}


def test_an_array_may_change_after_fromarray():
    def changed(shape):
        array = np.zeros(shape, np.uint8)
        image = Image.fromarray(array)
        resized = image.resize((3, 3))
        array += 1
        return image, resized

    assert "resize" in same_with_speedups(lambda: changed((5, 4, 3)))
    assert "resize" in same_with_speedups(lambda: changed((5, 4)))


def test_the_datasets_own_threads_can_use_a_deferred_image(photo):
    def in_threads():
        image = Image.open(photo).convert("RGB").resize((50, 40))
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(np.asarray, [image] * 8))

    same_with_speedups(in_threads)


def test_a_thousand_steps_on_one_image(photo):
    def turned():
        image = Image.open(photo)
        for _ in range(1000):
            image = image.transpose(Image.Transpose.ROTATE_90)
        return image

    assert "jpeg" in same_with_speedups(turned)


def test_many_crops_decode_a_file_once(photo, monkeypatch):
    def crops():
        image = Image.open(photo).convert("RGB")
        return [np.asarray(image.crop((n, n, n + 20, n + 20))) for n in range(10)]

    same_with_speedups(crops)
    boxes, decode = [], native.decode_jpeg
    monkeypatch.setattr(
        native, "decode_jpeg", lambda *given: boxes.append(given[1]) or decode(*given)
    )
    outcome(crops, True)
    assert boxes == [(0, 0, 120, 90)]
    for _ in range(2):
        outcome(lambda: np.asarray(Image.open(photo).crop((50, 10, 80, 20))), True)
    assert boxes[-1] == (48, 10, 82, 20)


def test_a_files_bytes_are_freed_with_its_sample(photo):
    from stoker._speedups.pixels.plans import Plan

    def plans():
        return [each for each in gc.get_objects() if issubclass(type(each), Plan)]

    outcome(lambda: None, True)  # A module may keep one for good.
    gc.collect()
    before = plans()
    gc.disable()
    try:
        kept = []
        outcome(lambda: kept.append(Image.open(photo).convert("RGB").resize((9, 9))), True)
        assert kept and len(plans()) == len(before)
    finally:
        gc.enable()
