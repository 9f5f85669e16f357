"""The image processors of transformers give the same tensors with the speedups."""

import io
import random

import pytest
import torch
from PIL import Image
from speedups_kit import encoded, picture, same_with_speedups

transformers = pytest.importorskip("transformers")
SETTINGS = {
    "CLIP": {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 40}},
    "Siglip": {"size": {"height": 40, "width": 56}},
    "ViT": {"size": {"height": 32, "width": 32}},
    "Qwen2VL": {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 12},
}
CHANGES = [
    *({"resample": 2}, {"resample": 0}, {"do_normalize": False}, {"do_rescale": False}),
    *({"do_resize": False}, {"image_mean": 0.3, "image_std": 0.2}, {"do_pad": True}),
    *({"do_center_crop": True, "crop_size": 61}, {"disable_grouping": False}, {"device": "cpu"}),
]


def processor_of(name):
    return getattr(transformers, f"{name}ImageProcessor")(**SETTINGS[name])


def files(rng):
    sizes = [(rng.randint(2, 200), rng.randint(20, 200)) for _ in range(rng.choice([1, 1, 3]))]
    modes = rng.choices(["RGB", "L"], [4, 1], k=len(sizes))
    images = [picture(rng, *size, mode) for size, mode in zip(sizes, modes, strict=True)]
    return [encoded(image, rng.choice(["JPEG", "PNG"])) for image in images]


def process(processor, data, **options):
    images = [Image.open(io.BytesIO(one)).convert("RGB") for one in data]
    result = processor(images[0] if len(images) == 1 else images, **options)
    return type(result), dict(result)


@pytest.mark.parametrize("name", SETTINGS)
def test_any_pictures_and_settings(name):
    processor = processor_of(name)
    for seed in range(60):
        rng = random.Random(seed)
        data, change = files(rng), rng.choice(CHANGES) if seed % 2 else {}
        options = {"return_tensors": rng.choice(["pt", "pt", "np", None]), **change}
        taken = same_with_speedups(lambda: process(processor, data, **options), seed)  # noqa: B023
        assert change or "image processor" in taken, taken


def test_a_subclass_or_a_patch_runs(monkeypatch):
    class Darker(transformers.CLIPImageProcessor):
        def center_crop(self, *arguments, **options):
            return super().center_crop(*arguments, **options) // 2

    data, plain = files(random.Random(0)), processor_of("CLIP")
    assert "image processor" not in same_with_speedups(lambda: process(Darker(), data))
    assert "image processor" in same_with_speedups(lambda: process(plain, data))
    base = transformers.image_processing_backends.TorchvisionBackend
    monkeypatch.setattr(base, "center_crop", lambda self, image, size: image[..., :9, :9])
    assert "image processor" not in same_with_speedups(lambda: process(plain, data))


def test_a_patch_of_what_qwen_reaches_through_super_runs(monkeypatch):
    data, processor = files(random.Random(0)), processor_of("Qwen2VL")
    assert "image processor" in same_with_speedups(lambda: process(processor, data))
    base = transformers.image_processing_backends.TorchvisionBackend
    real = base.resize
    monkeypatch.setattr(base, "resize", lambda *given, **options: real(*given, **options) // 2)
    assert "image processor" not in same_with_speedups(lambda: process(processor, data))


def test_means_that_print_alike_and_a_short_default_dtype():
    data, processor = files(random.Random(0)), processor_of("Qwen2VL")
    for mean in (0.48501, 0.48504):
        processor.image_mean = (torch.tensor(mean),) * 3
        same_with_speedups(lambda: process(processor, data))
    torch.set_default_dtype(torch.bfloat16)
    try:
        same_with_speedups(lambda: process(processor_of("Qwen2VL"), data, do_normalize=False))
    finally:
        torch.set_default_dtype(torch.float32)
