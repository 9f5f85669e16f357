"""torchvision's transforms on tensors give the same values, layouts and draws with the speedups."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from speedups_kit import MEAN, STD, picture, same_with_speedups, side
from torch.autograd import forward_ad
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2


def any_pixels(rng, least=1):
    """A picture or a clip, laid out as a decoder or a crop leaves it."""
    frames = rng.choice([(), (), (1,), (3,)])
    shape = *frames, rng.choice([3] * 8 + [1, 4]), side(rng) + least, side(rng) + least
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, shape, np.uint8)
    image = torch.from_numpy(values // 128 * 255 if rng.random() < 0.2 else values)
    if rng.random() < 0.6:
        image = image.movedim(-3, -1).contiguous().movedim(-1, -3)
    views = [lambda x: x] * 4 + [lambda x: x[..., 1:, :], lambda x: x[..., 1:], lambda x: x.mT]
    return rng.choice([*views, lambda x: x[..., ::2], lambda x: x[..., ::2, :]])(image)


def any_recipe(rng):
    size = rng.choice([24, (side(rng), side(rng))])
    modes = v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC
    how = {"interpolation": rng.choice([*modes * 3, v2.InterpolationMode.NEAREST])}
    how["antialias"] = rng.random() < 0.9
    first = [v2.RandomResizedCrop(size, **how)] * 3 + [v2.Resize(size, **how), v2.CenterCrop(9)]
    flips = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(0.7), v1.RandomHorizontalFlip()]
    dtype = rng.choice([torch.float32] * 4 + [torch.float16, torch.float64, torch.uint8])
    scale = rng.choice([v2.ToDtype(dtype, rng.random() < 0.8)] * 3 + [v1.ConvertImageDtype(dtype)])
    normalize = rng.choice([v2, v2, v1]).Normalize(MEAN, STD, rng.random() < 0.3)
    steps = [*rng.sample(first, rng.choice([0, 1, 1, 2])), *rng.sample(flips, rng.randrange(3))]
    steps += [scale, normalize, v2.ToPureTensor()][: rng.randint(1, 3)]
    return rng.choice([v2, v2, v1]).Compose([v2.ToImage()] * (rng.random() < 0.2) + steps)


def test_recipes_on_pictures_and_clips(kernels):
    seen = Counter()
    for seed in range(700):
        rng = random.Random(seed)
        image, recipe = any_pixels(rng), any_recipe(rng)
        if rng.random() < 0.3:
            image = (tv_tensors.Video if image.ndim == 4 else tv_tensors.Image)(image)
        seen.update(same_with_speedups(lambda: (recipe(image), image), seed))  # noqa: B023
    assert min(seen["tensor resize"], seen["to tensor"], 2 * seen["crops and flips"]) > 150, seen


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizes_of_every_scale(mode):
    rng, served = random.Random(0), 0
    image = torch.randint(256, (3, 700, 700), dtype=torch.uint8, generator=torch.Generator())
    for seed in range(300):
        old, new = rng.randint(2, 700), rng.choice([224, 256, 336, rng.randint(2, 500)])
        part, size = (image[:, :3, :old], [3, new]) if seed % 2 else (image[:, :old, :3], [new, 3])
        resize = v2.Resize(size, v2.InterpolationMode(mode))
        served += "tensor resize" in same_with_speedups(lambda: resize(part), seed)  # noqa: B023
    assert served > 280


def test_a_patched_kernel_runs(monkeypatch):
    image, recipe = (
        torch.zeros(3, 30, 30, dtype=torch.uint8),
        v2.Compose([v2.RandomResizedCrop(8), v2.ToDtype(torch.float32)]),
    )
    assert "tensor resize" in same_with_speedups(lambda: recipe(image))
    real = v2.functional._geometry.interpolate
    monkeypatch.setattr(v2.functional._geometry, "interpolate", lambda *a, **k: real(*a, **k) + 1)
    assert "tensor resize" not in same_with_speedups(lambda: recipe(image))


@pytest.mark.parametrize("functional", [v1.functional, v2.functional])
def test_normalize_of_any_floats(kernels, functional):
    values = np.random.default_rng(0).integers(0, 1 << 32, (2, 3, 70, 67), np.uint32).view("f4")
    clip = torch.from_numpy(np.nan_to_num(values, posinf=np.inf))
    for image, mean, std in ((clip, MEAN, STD), (clip[0], [1], [-3]), (clip[1], (0.1,), STD)):
        assert same_with_speedups(lambda: functional.normalize(image, mean, std)) == {"normalize"}  # noqa: B023
    for arguments in ((MEAN, [0, 1, 1]), (MEAN[:2], STD), (MEAN, STD, True), (MEAN, [1e-50])):
        assert not same_with_speedups(lambda: functional.normalize(clip.clone(), *arguments))  # noqa: B023


@pytest.mark.parametrize("version", [v1, v2])
def test_gaussian_blur(version):
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        blur = version.GaussianBlur(rng.choice([3, 23, (5, 9)]), rng.choice([(0.1, 2), (1, 9)]))
        image = any_pixels(rng, 20) if seed % 2 else picture(rng, side(rng) + 9, side(rng) + 9)
        seen.update(same_with_speedups(lambda: blur(image), seed))  # noqa: B023
    assert (
        seen["tensor blur"] + seen["blur that torch sums in another order on this processor"] > 20
    )


def test_vmap_and_forward_gradients_are_left_to_torch():
    clip = torch.arange(2 * 3 * 70 * 70).reshape(2, 3, 70, 70).to(torch.uint8)
    normalize = v2.Normalize(MEAN, STD)
    ending = v2.Compose([v2.ToDtype(torch.float32), normalize])

    def tangent():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(clip.float(), clip.float())
            return forward_ad.unpack_dual(normalize(dual)).tangent

    tangent()  # torch warns the first time.
    assert not same_with_speedups(tangent)
    for transform in (ending, v1.GaussianBlur(3, 1), v2.Resize(9)):
        assert not same_with_speedups(lambda: torch.vmap(transform, randomness="same")(clip))  # noqa: B023
