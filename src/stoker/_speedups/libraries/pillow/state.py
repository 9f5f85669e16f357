"""Whether Pillow works on an image as its authors wrote it to."""

import functools
import sys

from PIL import Image, ImageOps

from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry, has_own_methods

# What a plan skips, and what its replay calls.
_METHODS = "load copy convert crop transpose resize reduce thumbnail tobytes frombytes"
_METHODS += " __array_interface__"
_ENTRIES = (
    *(Entry(vars(Image), name) for name in ("Image", "fromarray", "frombytes")),
    *(Entry(Image.DECODERS, name) for name in ("raw", "jpeg", "zip")),
    *(Entry(Image.ENCODERS, "raw"), Entry(vars(ImageOps), "expand")),
)


@functools.lru_cache(maxsize=64)
def watch_for(kind: type) -> CodeWatch:
    """The watch on Pillow's work with the images of a class."""
    methods = _METHODS if kind is Image.Image else f"{_METHODS} load_read load_seek"
    return CodeWatch(Calls(classes=(kind,), methods=methods, entries=_ENTRIES))


PLAIN_IMAGES = watch_for(Image.Image)


def is_plain(image: Image.Image) -> bool:
    return watch_for(type(image)).holds() and not has_own_methods(image)  # type: ignore[arg-type]


def is_unpatched() -> bool:
    """Whether a replay would now do what Pillow would have done when its plan was made."""
    plugin = sys.modules.get("PIL.JpegImagePlugin")
    return watch_for(getattr(plugin, "JpegImageFile", Image.Image)).holds()
