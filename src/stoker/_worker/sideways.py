"""Noticing photographs that are upright only by an EXIF tag, which the dataset never reads."""

import contextlib
import functools
import re
import sys
from typing import Any

from stoker._worker.reads import listener, observe

# The first entry for the orientation, in either byte order. Parsing could warn of a damaged block.
_ORIENTATION = re.compile(
    rb"\x01\x12\x00\x03\x00\x00\x00\x01\x00(.)|\x12\x01\x03\x00\x01\x00\x00\x00(.)\x00", re.DOTALL
)
_FIRST_DIRECTORY_BYTES = 512
_TURNED = {b"\3": "upside down", **dict.fromkeys((b"\5", b"\6", b"\7", b"\10"), "on their side")}
_TEXT = (
    "Some photographs reach the batch {how}, such as {name}. They are upright only by their EXIF "
    "orientation, which Pillow does not apply. Call PIL.ImageOps.exif_transpose(image) after "
    "Image.open, unless the labels were made for the stored pixels."
)


def watch() -> None:
    """From now on, look at each image that is opened while the readers' hooks are in place."""
    if "PIL.Image" in sys.modules:
        _declare()


@functools.cache
def _declare() -> None:
    """`Image.open` itself stays as it is, since datasets store, compare and pickle it."""
    with contextlib.suppress(ImportError, AttributeError):  # Pillow may be a test's stub.
        from PIL import Image, ImageFile

        observe(ImageFile.ImageFile, "__init__", _open)
        observe(Image.Image, "getexif", _getexif)


def _open(original: Any, image: Any, /, *arguments: Any, **options: Any) -> None:
    original(image, *arguments, **options)
    if (reads := listener.reads) is None or reads.has_read_tags:
        return
    exif = image.info.get("exif")
    found = type(exif) is bytes and _ORIENTATION.search(exif, 0, _FIRST_DIRECTORY_BYTES)
    if found and (how := _TURNED.get(found[1] or found[2])):
        name = image.filename or getattr(image.fp, "name", "one that was read from memory")
        reads.sideways = _TEXT.format(how=how, name=name)


def _getexif(original: Any, image: Any) -> Any:
    """A JPEG file's plugin reads the tags for itself, to learn the resolution."""
    if (reads := listener.reads) is not None:
        caller = sys._getframe(2).f_code.co_name
        reads.has_read_tags |= caller not in ("_read_dpi_from_exif", "APP", "_open")
    return original(image)
