"""`ImageFolder`'s loader, where opening a file would take Pillow about as long as all the rest.

That is so for a tiny PNG file, and for a JPEG file whose pixels are in the cache.
"""

import functools
import io
import struct
import sys
from typing import Any

from PIL import Image
from torchvision.datasets import folder

from stoker._speedups.libraries.pillow import cached, deferred, images, png
from stoker._speedups.pixels.plans import Converted
from stoker._speedups.pixels.png import END, START, read_chunk
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry

_MOST_BYTES = 1 << 15
_MODES = {b"\x08\0\0\0\0": "L", b"\x08\2\0\0\0": "RGB", b"\x08\6\0\0\0": "RGBA"}  # By header.
_TO_RGB = functools.partial(Image.Image.convert, mode="RGB")
# By format: the plugin's classes, and the methods that Pillow calls without naming them.
_PLUGINS = {
    "PNG": (("PngImageFile", "PngStream"), "__init__ _open load_read chunk_IHDR chunk_IDAT"),
    "JPEG": (("JpegImageFile",), "__init__ _open load_read"),
}

FOLDER_LOADER = FastPath("folder loader", "torchvision")


@functools.cache
def _watch(name: str) -> CodeWatch:
    plugin, (classes, methods) = sys.modules[f"PIL.{name.title()}ImagePlugin"], _PLUGINS[name]
    decoders = (Entry(Image.DECODERS, decoder) for decoder in ("zip", "jpeg"))
    entries = Entry(vars(Image), "open"), Entry(Image.OPEN, name), *decoders
    kinds = Image.Image, *(getattr(plugin, one) for one in classes)
    return CodeWatch(Calls((_LOADER,), kinds, methods, entries))


def _small_png(file: Any) -> Any:
    """The plan of a file that has no chunk but its header and its pixels."""
    data = file.read(_MOST_BYTES)
    if not (data.startswith(START) and data.endswith(END) and data[37:41] == b"IDAT"):
        return None
    (chunks := io.BytesIO(data)).seek(len(START))
    header = read_chunk(chunks, START[-8:]) or b""
    if (mode := _MODES.get(header[8:])) is None or not png.PNG.is_on():
        return None
    if not images.is_usual(size := struct.unpack_from(">II", header)):
        return None
    plan = png.plan_of(chunks, size, mode, mode, images.PATHS)
    return plan if chunks.tell() == len(data) - len(END) else None


def _load(path: Any) -> Any:
    name = "PNG" if type(path) is str and path.endswith((".png", ".PNG")) else "JPEG"
    if name not in Image.OPEN or (name == "JPEG" and scope.cache() is None):
        return NotImplemented
    if not (_watch(name).holds() and images.can_defer() and FOLDER_LOADER.is_on()):
        return NotImplemented
    with open(path, "rb") as file:  # Only once, since a slow drive takes long over that.
        start, plan = Image.Image(), None
        if name == "JPEG":
            plan, start.info = cached.find_untouched(file, images.PATHS)
        elif file.seekable():
            plan = _small_png(file)
        if plan is None or not images.is_usual(plan.size):
            return cached.untouched(Image.open(file)).convert("RGB")
        plan = plan if plan.channels == 3 else Converted(plan, _TO_RGB, 3)
        return FOLDER_LOADER.checked(deferred.derive(start, plan), lambda: _by_pillow(file))


def _by_pillow(file: Any) -> Image.Image:
    with scope.libraries_alone(uses_cache=False):
        return Image.open(file).convert("RGB")


_LOADER: Any = hooks.hook(folder, "pil_loader", _load)
