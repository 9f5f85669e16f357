"""Made-up pictures, and running the same code with the speedups and without."""

import io
import random
import warnings

import numpy as np
import torch
from PIL import Image

from stoker._speedups.runtime.session import Speedups

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture(rng, width, height, mode="RGB"):
    """Blocks of colour with grain, so that both edges and rounding show. `rng` is a Random."""
    values = np.random.default_rng(rng.getrandbits(32))
    coarse = values.integers(0, 256, (height // 5 + 1, width // 5 + 1, 3))
    pixels = coarse.repeat(5, 0).repeat(5, 1)[:height, :width]
    pixels = pixels + values.integers(-20, 21, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert(mode)


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def side(rng):
    return rng.choice([rng.randint(1, 4), rng.randint(1, 40), rng.randint(17, 150)])


def any_file(rng):
    """A picture's bytes, saved in one of the ways that turn up in real datasets."""
    mode = rng.choice(["RGB"] * 7 + ["L", "L", "CMYK"])
    if rng.random() < 0.12:
        return encoded(
            picture(rng, side(rng), side(rng), rng.choice(["RGB", "L", "P", "RGBA"])), "PNG"
        )
    options = {"quality": rng.choice([20, 75, 92, 100]), "optimize": rng.random() < 0.2}
    if mode == "RGB":
        options["subsampling"] = rng.randrange(3)
    if rng.random() < 0.1:
        options["progressive"] = True
    if rng.random() < 0.2:
        options["restart_marker_blocks"] = rng.randint(1, 9)
    if rng.random() < 0.3:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = rng.randint(1, 8)
    data = encoded(picture(rng, side(rng), side(rng), mode), **options)
    return data + rng.randbytes(9) if rng.random() < 0.1 else data


def damaged(rng, data):
    data, at = bytearray(data), rng.randrange(len(data))
    kind = rng.randrange(6)
    if kind == 0:
        del data[at:]
    elif kind == 1:
        del data[at : at + rng.randint(1, 40)]
    elif kind == 2:
        data[at:at] = bytes([0xFF, rng.choice([0, 1, 0xC4, 0xD0, 0xD3, 0xD9, 0xDA, 0xFF])])
    elif kind == 3:
        data[at : at + 20] = bytes(20)
    else:
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def facts(value):
    """All that can be seen of a result, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        plain = value.as_subclass(torch.Tensor).detach()
        data = (
            plain.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            if plain.numel()
            else b""
        )
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, data
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.shape, value.strides, value.flags.num, data
    if isinstance(value, Image.Image):
        names = sorted(vars(value))
        # Pillow keeps a fourth byte with each RGB pixel, and this shows it.
        data = value.tobytes("raw", "RGBX") if value.mode == "RGB" else value.tobytes()
        palette = value.palette and (value.palette.mode, value.palette.palette, value.getpalette())
        return type(value), value.mode, value.size, value.format, value.info, data, names, palette
    if isinstance(value, dict):
        return type(value), [(key, facts(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [facts(item) for item in value]
    return type(value), value


def outcome(function, speedups, seed=0):
    """The result or error of `function()`, its warnings and its draws; and the speedups' counts."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    session = Speedups(speedups)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)
        try:
            with session:
                result = session.load(lambda _: function(), None)
            result = facts(result)
        except Exception as error:
            result = "raised", type(error), str(error).partition(" at 0x")[0]
    said = [(warning.category, str(warning.message)) for warning in caught]
    return (result, said, random.random(), torch.rand(1).item()), session.take_usage()


def same_with_speedups(function, seed=0):
    """Assert that, and return the names of the paths that were taken and of the reasons noted."""
    expected, _ = outcome(function, False, seed)
    actual, usage = outcome(function, True, seed)
    assert not (usage and usage.switched_off), f"seed {seed}: {usage.switched_off}"
    is_same = actual == expected  # pytest would take minutes to show a difference in pixels.
    assert is_same, f"seed {seed}: {str(actual)[:400]} != {str(expected)[:400]}"
    return {*usage.taken, *usage.declined} if usage else set()


def write_folder(folder, count, size=(96, 72), seed=0):
    """An ImageFolder of two classes."""
    rng = random.Random(seed)
    for number in range(count):
        path = folder / f"class{number % 2}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        mode, grown = "L" if number % 7 == 3 else "RGB", number % 11
        image = picture(rng, size[0] + grown, size[1] + grown, mode)
        path.write_bytes(encoded(image, subsampling=0 if mode == "L" else number % 3))
    return folder
