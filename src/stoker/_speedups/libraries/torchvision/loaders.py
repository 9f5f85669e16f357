"""`ImageFolder`'s loader on tiny PNG files, which take Pillow longer to open than to decode."""

import functools
import io
import struct
import sys
from typing import Any

from PIL import Image
from torchvision.datasets import folder

from stoker._speedups.libraries.pillow import deferred, images, png
from stoker._speedups.pixels.plans import Converted
from stoker._speedups.pixels.png import END, START, read_chunk
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry

_MOST_BYTES = 1 << 15
_MODES = {b"\x08\0\0\0\0": "L", b"\x08\2\0\0\0": "RGB", b"\x08\6\0\0\0": "RGBA"}  # By header.
_TO_RGB = functools.partial(Image.Image.convert, mode="RGB")

SMALL_PNG = FastPath("small png", "torchvision")


@functools.cache
def _watch(plugin: Any) -> CodeWatch:
    classes = Image.Image, plugin.PngImageFile, plugin.PngStream
    entries = Entry(vars(Image), "open"), Entry(Image.OPEN, "PNG"), Entry(Image.DECODERS, "zip")
    methods = "__init__ _open load_read chunk_IHDR chunk_IDAT"
    return CodeWatch(Calls((_LOADER,), classes, methods, entries))


def _load(path: Any) -> Any:
    """The picture of a file that has no chunk but its header and its pixels."""
    plugin = sys.modules.get("PIL.PngImagePlugin")
    if plugin is None or type(path) is not str or not path.endswith((".png", ".PNG")):
        return NotImplemented
    with open(path, "rb", buffering=0) as opened:
        data = opened.read(_MOST_BYTES)
    if not (data.startswith(START) and data.endswith(END)):
        return NotImplemented
    (file := io.BytesIO(data)).seek(len(START))
    header = read_chunk(file, START[-8:]) or b""
    if (mode := _MODES.get(header[8:])) is None or data[37:41] != b"IDAT":
        return NotImplemented
    if not (images.is_usual(size := struct.unpack_from(">II", header)) and _watch(plugin).holds()):
        return NotImplemented
    if not (images.can_defer() and png.PNG.is_on() and SMALL_PNG.is_on()):
        return NotImplemented
    plan: Any = png.plan_of(file, size, mode, mode, images.PATHS)
    if plan is None or file.tell() != len(data) - len(END):
        return NotImplemented
    image = deferred.derive(Image.Image(), plan if mode == "RGB" else Converted(plan, _TO_RGB, 3))
    return SMALL_PNG.checked(image, lambda: _LOADER(path))


_LOADER: Any = hooks.hook(folder, "pil_loader", _load)
