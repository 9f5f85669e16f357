"""Loading a PNG file as a plan. Pillow still reads every chunk but those with the pixels."""

import functools
import io
import sys
from typing import Any

from PIL import Image

from stoker._speedups.libraries.pillow import deferred
from stoker._speedups.libraries.pillow.cached import plan_through_cache
from stoker._speedups.libraries.pillow.rendering import CHANNELS, as_image, is_exact
from stoker._speedups.pixels.plans import Plan, noise
from stoker._speedups.pixels.png import END, Png, read_stream
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath

# By Pillow's mode and its name for the file's pixels: the arguments of `Png` after the size.
_FORMATS: dict[tuple[str, str], tuple[Any, ...]] = {
    ("1", "1"): (1, b"\0", 255),
    ("L", "L;2"): (2, b"\0", 85),
    ("L", "L;4"): (4, b"\0", 17),
    ("L", "L"): (8, b"\0"),
    **{("P", f"P;{bits}"): (bits, b"\0") for bits in (1, 2, 4)},
    ("P", "P"): (8, b"\0"),
    ("I;16", "I;16B"): (16, b"\1\0"),
    ("LA", "LA"): (16, b"\0\1"),
    ("RGB", "RGB"): (24, b"\0\1\2"),
    ("RGB", "RGB;16B"): (48, b"\0\2\4"),
    ("RGBA", "RGBA"): (32, b"\0\1\2\3"),
    ("RGBA", "LA;16B"): (32, b"\0\0\0\2"),
    ("RGBA", "RGBA;16B"): (64, b"\0\2\4\6"),
}
_MOST_LATE_BYTES = 1 << 16  # Of the chunks after the pixels.
_HEAD_BYTES, _CHECKSUM_BYTES = 8, 4  # Of a chunk.


def is_unloaded(image: Any) -> bool:
    plugin = sys.modules.get("PIL.PngImagePlugin")
    return type(image) is getattr(plugin, "PngImageFile", None) and bool(image.tile and image.fp)


def read(image: Any, paths: tuple[FastPath, ...]) -> Plan | None:
    """Do all of an unloaded image's `load` but decoding; or nothing, and leave it to Pillow."""
    if reason := _reason_to_leave(image):
        scope.decline(reason)
        return None
    if not PNG.is_on():
        return None
    if (plan := plan_through_cache(image, paths, lambda: _plan(image, paths))) is None:
        return None
    if image.mode not in CHANNELS:
        image.im = plan.blank = Image.core.new(image.mode, (1, 1))
        with scope.libraries_alone():
            Image.Image.load(image)  # It gives those pixels the palette.
    deferred.defer(image, plan)
    file = image.fp
    file.seek(-_CHECKSUM_BYTES, io.SEEK_CUR)
    image.tile, image.readonly, image.map, image._PngImageFile__idat = [], 0, None, 0
    image.load_end()
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None
    return plan


def _reason_to_leave(image: Any) -> str | None:
    name, box, _, raw_mode = image.tile[0]
    if image.info.get("interlace"):
        return "interlaced PNG file"
    if image.png is None or image.png.im_n_frames is not None:
        return "animated PNG file"
    is_whole = len(image.tile) == 1 and (name, box) == ("zip", (0, 0, *image.size))
    is_fresh = is_whole and not (image.decoderconfig or deferred.has_pixels(image))
    return (
        None if is_fresh and (image.mode, raw_mode) in _FORMATS else f"image of mode {image.mode}"
    )


def _plan(image: Any, paths: tuple[FastPath, ...]) -> Png | None:
    _, _, offset, raw_mode = image.tile[0]
    image.fp.seek(offset - _HEAD_BYTES)
    if (plan := plan_of(image.fp, image.size, image.mode, raw_mode, paths)) is None:
        return None
    rest = image.fp.read(_MOST_LATE_BYTES)
    image.fp.seek(-len(rest), io.SEEK_CUR)
    # A hook that asks for a plan has already looked for transparency in the image's `info`.
    if END not in rest or b"tRNS" in rest or b"transparency" in rest:
        scope.decline("PNG file with an unusual end")
        return None
    return plan


def plan_of(
    file: Any, size: Any, mode: str, raw_mode: str, paths: tuple[FastPath, ...]
) -> Png | None:
    """The plan of the chunks of pixels from here on, if they are sound. It stops after them."""
    settings = _FORMATS[mode, raw_mode]
    stream = read_stream(file, size, settings[0]) or b""
    if not (plan := Png(stream, size, *settings)).is_sound():
        scope.decline("damaged PNG file")
        return None
    plan.paths = (*paths, PNG)
    plan.call = functools.partial(Image.frombytes, mode, size, stream, "zip", raw_mode)
    return plan


def _self_test() -> bool:
    from PIL.PngImagePlugin import PngImageFile

    for channels in (1, 3):
        as_image(noise(channels, 40) // 64).save(file := io.BytesIO(), "PNG")
        plan = _plan(PngImageFile(io.BytesIO(file.getvalue())), ())
        if plan is None or not is_exact(plan, (3, 5, 31, 38)):
            return False
    return True


PNG = FastPath("png", "Pillow", _self_test)
