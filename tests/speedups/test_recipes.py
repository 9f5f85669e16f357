"""torchvision's and timm's transforms give the same tensors and draws with the speedups."""

import io
import random
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from speedups_kit import MEAN, STD, any_file, encoded, picture, same_with_speedups, side

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
FILTERS = [v1.InterpolationMode[name] for name in ("BILINEAR", "BICUBIC", "LANCZOS", "BOX")]
ALL_PATHS = {"deferred image", "jpeg", "resize", "random crop", "to tensor"}
# Before it was named `make_params`, v2's draw of a crop is left to the library.
V2_PATHS = ALL_PATHS if hasattr(v2.Transform, "make_params") else ALL_PATHS - {"random crop"}
PHOTO = encoded(picture(random.Random(0), 130, 100))


def opened(data=PHOTO):
    return Image.open(io.BytesIO(data)).convert("RGB")


def sign_in_place(image):
    """Shows in the pixels what an image carries, and whether it is a copy."""
    image.putpixel((0, 0), len(image.info) + 100 * image.readonly)
    return image


def any_recipe(rng, kit):
    size, low = (side(rng), side(rng)), rng.choice([0.05, 0.08, 0.9])
    geometry = [
        kit.RandomResizedCrop(size, (low, 1.0), rng.choice([(3 / 4, 4 / 3), (1, 1), [0.2, 3]])),
        kit.RandomResizedCrop(size[0], interpolation=rng.choice(FILTERS)),
        kit.Resize(rng.choice([size, size[0]]), rng.choice(FILTERS)),
        kit.CenterCrop(size),
        kit.RandomCrop(size, rng.choice([None, 4]), True, rng.choice([0, 128])),
        kit.Pad(1, padding_mode=rng.choice(["constant", "reflect"])),
        kit.RandomHorizontalFlip(),
        kit.RandomVerticalFlip(),
        rng.choice([kit.ColorJitter(0.3, 0.3), kit.RandomGrayscale(0.5), kit.RandomRotation(9)]),
    ]
    dtype = rng.choice([torch.float32] * 3 + [torch.float16, torch.bfloat16, torch.float64])
    mean, std = rng.choice([(MEAN, STD), ([0.5], [0.25]), (torch.tensor(MEAN), np.array(STD))])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ends = [[kit.ToTensor()], [kit.PILToTensor(), kit.ConvertImageDtype(dtype)]]
    ends.append([kit.PILToTensor()])
    if kit is v2:
        ends.append([v2.ToImage(), v2.ToDtype(dtype, scale=rng.random() < 0.8)])
    tail = [kit.Normalize(mean, std, rng.random() < 0.3)] * (rng.random() < 0.7)
    tail += [v2.ToPureTensor()] * (kit is v2 and rng.random() < 0.5)
    tail += [kit.RandomErasing()] * (rng.random() < 0.1)
    return kit.Compose([*rng.sample(geometry, rng.randrange(4)), *rng.choice(ends), *tail])


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
@pytest.mark.slow
def test_any_recipe_on_any_file(kit):
    seen = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        data, recipe = any_file(rng), any_recipe(rng, kit)
        start = opened if rng.random() < 0.8 else lambda data: Image.open(io.BytesIO(data))
        seen.update(same_with_speedups(lambda: recipe(start(data)), seed))  # noqa: B023
    assert min(seen[name] for name in (ALL_PATHS if kit is v1 else V2_PATHS)) > 30, seen


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
def test_random_crops_draw_the_same(kit):
    for seed in range(40):
        rng = random.Random(seed)
        image = Image.new("L", (rng.randint(1, 700), rng.randint(1, 700)))
        crop = kit.RandomResizedCrop(4, scale=(rng.choice([0.08, 0.7]), 1))

        def boxes():
            if kit is v1:
                return [crop.get_params(image, crop.scale, crop.ratio) for _ in range(50)]  # noqa: B023
            return [crop.make_params([image]) for _ in range(50)]  # noqa: B023

        if kit is v1 or hasattr(crop, "make_params"):
            assert same_with_speedups(boxes, seed) == {"random crop"}


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
def test_crops_and_flips_anywhere_in_a_recipe(kit):
    taken = 0
    for seed in range(500):
        rng = random.Random(seed)
        width, height = rng.randint(1, 9), rng.randint(1, 9)
        pixels = np.asarray(picture(rng, width, height))
        data = encoded(picture(rng, width, height, "L"))
        padding = rng.choice([None, 0, 1, 2, (1, 2), (0, 1, 2, 3), [3, 0, 0, 0]])
        fill = rng.choice([0, 0, 9, 300, (1, 2, 3)])
        mode = rng.choice(["constant", "constant", "edge", "reflect", "symmetric"])
        size = rng.choice([height, rng.randint(1, 9)]), rng.choice([width, rng.randint(1, 9)])
        steps = [
            kit.RandomCrop(size, padding, rng.random() < 0.3, fill, mode),
            kit.RandomHorizontalFlip(rng.choice([0, 0.3, 0.5, 1])),
            kit.RandomVerticalFlip(),
            sign_in_place,
        ]
        ending = [kit.PILToTensor()] * (rng.random() < 0.7)
        recipe = kit.Compose([*rng.sample(steps, rng.randint(1, 4)), *ending])

        def samples():
            images = Image.fromarray(pixels), Image.open(io.BytesIO(data)).copy()  # noqa: B023
            return [recipe(image) for image in images * 2], images  # noqa: B023

        taken += "crops and flips" in same_with_speedups(samples, seed)
    assert taken > 300


def test_a_setting_that_is_left_to_the_library_is_not_tested_for_each_sample(monkeypatch):
    from stoker._speedups.libraries.torchvision import geometry

    trials = []
    monkeypatch.setattr(geometry, "_tested", set())
    monkeypatch.setattr(geometry, "_agrees", lambda *arguments: not trials.append(arguments))
    recipe = v1.Compose([v1.RandomCrop(8, 2, fill=(1, 2, 3)), v1.ToTensor()])
    paths = same_with_speedups(lambda: [recipe(opened()) for _ in range(20)])
    assert "to tensor" in paths and "crops and flips" not in paths and not trials


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
def test_a_resized_crop_ahead_of_the_conversion(kit):
    taken = 0
    for seed in range(120):
        rng = random.Random(seed)
        sides = [rng.choice([1, 2, 7, 8, 40, 150]) for _ in range(4)]
        data = encoded(picture(rng, *sides[:2], rng.choice(["L", "RGB"])))
        ratio = rng.choice([(3 / 4, 4 / 3), (1, 1), [0.05, 9], (0.01, 0.02), (2, 3)])
        scale = rng.choice([(0.08, 1.0), (1, 1), (2, 3)])
        mode = rng.choice([*FILTERS, v1.InterpolationMode.NEAREST])
        crop = kit.RandomResizedCrop(sides[2:], scale, ratio, mode, rng.random() < 0.9)
        recipe = kit.Compose([crop, kit.PILToTensor()])
        paths = same_with_speedups(lambda: recipe(Image.open(io.BytesIO(data)).copy()), seed)  # noqa: B023
        taken += "crops and flips" in paths
    assert taken > 30 or (kit is v2 and "random crop" not in V2_PATHS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_training": True},
        {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.25},
        {"is_training": True, "color_jitter": None, "interpolation": "random"},
        {"is_training": True, "normalize": False},
    ],
)
def test_timms_recipes(options):
    recipe = pytest.importorskip("timm.data").create_transform(48, **options)
    for seed in range(15):
        assert {"jpeg", "resize", "to tensor"} <= same_with_speedups(lambda: recipe(opened()), seed)


def test_functions_called_by_hand_and_by_an_imported_name():
    from torchvision.transforms.functional import five_crop, pil_to_tensor, resize, to_tensor

    def by_hand():
        crops = five_crop(resize(opened(), 60), 32)
        return [convert(crop) for crop in crops for convert in (to_tensor, pil_to_tensor)]

    assert same_with_speedups(by_hand) == ALL_PATHS - {"random crop"}


def test_v2_on_a_picture_with_its_label_and_on_tensors():
    tail = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    first = v2.Compose([v2.RandomResizedCrop(20), v2.ToImage(), *tail])
    assert same_with_speedups(lambda: first(opened(), 3)) == V2_PATHS
    assert same_with_speedups(lambda: first({"image": opened(), "label": 3})) == V2_PATHS
    second = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(20), *tail])
    assert "jpeg" in same_with_speedups(lambda: second(opened()))


def test_a_changed_transform_is_seen():
    normalise = v1.Normalize(torch.tensor(MEAN), list(STD))
    recipe = v1.Compose([v1.ToTensor(), normalise])
    for change in (
        lambda: None,
        lambda: normalise.mean.add_(0.1),
        lambda: normalise.std.reverse(),
        lambda: setattr(normalise, "std", [1, 0, 1]),
        lambda: setattr(normalise, "std", torch.rand(3, 100, 130)),
        lambda: setattr(normalise, "std", STD),
        lambda: normalise.register_forward_hook(lambda module, given, result: result.flip(2)),
    ):
        change()
        assert "to tensor" in same_with_speedups(lambda: recipe(opened())) or 0 in normalise.std


def test_a_subclass_runs_its_own_code():
    class Noisy(v1.Normalize):
        def forward(self, tensor):
            return super().forward(tensor) + torch.rand(1)

    recipe = v1.Compose([v1.ToTensor(), Noisy(MEAN, STD)])
    assert "to tensor" in same_with_speedups(lambda: recipe(opened()))


def test_torchs_modes_and_default_dtype_hold():
    recipe = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    for mode in (torch.inference_mode(), torch.device("cpu"), torch.autocast("cpu")):
        with mode:
            same_with_speedups(lambda: (result := recipe(opened()), result.is_inference()))
    torch.set_default_dtype(torch.float64)
    try:
        assert "to tensor" in same_with_speedups(lambda: recipe(opened()))
    finally:
        torch.set_default_dtype(torch.float32)
