"""Colour changes, blurs and affine transforms give Pillow's pixels, errors and `info`."""

import io
import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from speedups_kit import any_file, encoded, outcome, picture, same_with_speedups, side

from stoker._native import native
from stoker._speedups.runtime import paths
from stoker._speedups.runtime.session import Speedups

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
PHOTO = encoded(picture(random.Random(0), 130, 100))
ENHANCERS = [getattr(ImageEnhance, n) for n in ("Brightness", "Color", "Contrast", "Sharpness")]


def opened(data=PHOTO):
    return Image.open(io.BytesIO(data)).convert("RGB")


def factor(rng):
    return rng.choice([0, 1, 0.1, 1.9, -0.5, 1e9, *(rng.uniform(0, 2) for _ in range(6))])


def fill(rng, image):
    return rng.choice([None, None, 0, 77, "red", *[(124, 116, 104)[: len(image.getbands())]] * 3])


def affine(rng, image):
    matrix = [rng.choice([one, one + 0.1, one + rng.uniform(-1, 1)]) for one in (1, 0, 0, 0, 1, 0)]
    size = rng.choice([image.size, (side(rng), side(rng))])
    resample = rng.choice([0, 1, 2, 2, 3, 3])
    return image.transform(size, 0, matrix, resample, fillcolor=fill(rng, image))


def table(rng, image):
    entries = [rng.randrange(256) for _ in range(256 * len(image.getbands()))]
    entries[0] = rng.choice([0, 0, 0, 0, 300, -1, 2.5])
    return image.point(entries[: rng.choice([None, None, None, 100])])


def blur(rng, image):
    radius = rng.choice([0, 2, 29.9, 45, (1, 2), *(rng.uniform(0.1, 4) for _ in range(6))])
    return image.filter(ImageFilter.GaussianBlur(radius))


STEPS = [
    *[lambda rng, image: rng.choice(ENHANCERS)(image).enhance(factor(rng))] * 4,
    *[affine, table, blur] * 2,
    lambda rng, image: image.rotate(rng.uniform(-40, 40), rng.choice([2, 3]), rng.random() < 0.3),
    lambda rng, image: v1.functional.adjust_hue(image, rng.uniform(-0.55, 0.55)),
    lambda rng, image: Image.blend(image, image.transpose(rng.randrange(3)), factor(rng)),
    lambda rng, image: image.convert(rng.choice(["L", "RGB"])),
    lambda rng, image: image.transpose(rng.randrange(7)),
    lambda rng, image: ImageOps.solarize(image, rng.randrange(256)),
    lambda rng, image: ImageOps.posterize(image, rng.randint(1, 8)),
    lambda rng, image: rng.choice([ImageOps.equalize, ImageOps.autocontrast])(image),
]


def chain(data, seed):
    rng = random.Random(seed)
    images = [rng.choice([opened, opened, lambda data: Image.open(io.BytesIO(data))])(data)]
    for _ in range(rng.randint(1, 4)):
        images.append(rng.choice(STEPS)(rng, rng.choice([images[-1]] * 3 + images)))
    return images


def test_chains_of_operations(kernels):
    seen = Counter()
    for seed in range(600):
        data = any_file(random.Random(seed))
        seen.update(same_with_speedups(lambda: chain(data, seed), seed))  # noqa: B023
    names = [
        "affine",
        "blend",
        "blur",
        "brightness",
        "contrast",
        "grey",
        "histogram",
        "hue",
        "sharpness",
        "table",
    ]
    assert min(seen[name] for name in names) > 15, seen


@pytest.mark.parametrize("red", range(0, 256, 64))
@pytest.mark.many_cases
def test_the_hue_of_every_colour(red, kernels):
    colours = np.arange(red << 16, red + 64 << 16, dtype="<u4").view(np.uint8)
    colours = colours.reshape(2048, 2048, 4)[:, :, 2::-1].copy()
    shift = (red - 100) / 255
    expected = np.asarray(v1.functional.adjust_hue(Image.fromarray(colours), shift))
    assert np.array_equal(native.shift_hue(colours, int(shift * 255)), expected)


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
def test_torchvisions_augmentations(kit):
    bilinear, seen = kit.InterpolationMode.BILINEAR, set()
    steps = kit.ColorJitter(0.4, 0.4, 0.2, 0.1), kit.RandomGrayscale(0.2), kit.RandomSolarize(128)
    recipe = kit.Compose([*steps, kit.RandAugment(interpolation=bilinear), kit.PILToTensor()])
    for seed in range(40):
        seen |= same_with_speedups(lambda: recipe(opened()), seed)
    assert {"hue", "blend", "grey", "table", "affine"} <= seen
    assert ("colour jitter" in seen) == (kit is v1)


def test_an_image_processor_of_transformers():
    pytest.importorskip("transformers.image_processing_backends")
    processor = pytest.importorskip("transformers").ViTImageProcessor()

    def process():
        images = [opened(), opened().transpose(0), Image.open(io.BytesIO(PHOTO))]
        return dict(processor(images, return_tensors="pt"))

    assert "image processor" in same_with_speedups(process)


def test_an_operation_that_goes_wrong_is_switched_off(monkeypatch):
    from stoker._speedups.libraries.pillow import filters

    expected = opened().filter(ImageFilter.GaussianBlur(1)).tobytes()
    assert filters.BLUR.path.is_on()
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1)
    monkeypatch.setattr(filters.BLUR, "_ours", lambda pixels, sigma: pixels.copy())
    with (session := Speedups(True)):
        blurred = session.load(lambda _: opened().filter(ImageFilter.GaussianBlur(1)), None)
    assert blurred.tobytes() == expected
    assert list(session.take_usage().switched_off) == ["blur"]


@pytest.mark.parametrize("name", ["histogram", "colour jitter"])
def test_other_paths_are_checked_again_too(monkeypatch, name):
    from stoker._speedups.libraries.torchvision import jitter

    def work():
        return opened().histogram(), v1.ColorJitter(0.4)(opened())

    assert name in same_with_speedups(work)
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1)
    if name == "histogram":
        monkeypatch.setattr(native, "histogram", lambda pixels: [0] * 768)
    else:
        monkeypatch.setattr(jitter, "_jitter", lambda transform, image: image)
    result, usage = outcome(work, True)
    assert result == outcome(work, False)[0] and list(usage.switched_off) == [name]
