"""Tells from a stack which step of making a sample a thread is in."""

import linecache
import re
from types import CodeType, FrameType
from typing import Any

from stoker._doctor.agent.places import is_own

DECODING, READING = "decoding", "reading"
_DECODERS = re.compile(
    r"PIL\.(ImageFile|\w+ImagePlugin)$"
    r"|stoker\._speedups\.(media\b|pixels\.png|libraries\.(pillow\.(jpeg|png|cached)|opencv))"
    r"|(torchvision\.io|torchcodec|torchaudio|soundfile|av|decord|imageio|json|gzip)\b"
)
_READERS = re.compile(
    r"numpy\.lib\._?(npyio|format)|torch\.serialization|stoker\._file_cache"
    r"|stoker\._speedups\.libraries\.(numpy|torch\.files|python|soundfile)$"
    r"|(h5py|pyarrow|zipfile|tarfile|pathlib|fsspec|genericpath|pickle)\b"
)
# A call into native code has no frame, so there the user's own line has to tell.
_DECODING_LINE = re.compile(r"\b(imread|imdecode|\w*decode\w*)\(")
_READING_LINE = re.compile(r"\b(open|read|pread|readinto|fromfile|stat)\(")
_FAST_PATHS = re.compile(r"stoker\._speedups\.[\w.]+\.(resize|tensors|tables|geometry)$")
_FAST_NAMES = {"tensors": "to tensor", "tables": "to tensor", "geometry": "crops and flips"}
_CONTAINERS = re.compile(r"Compose|Sequential|Random(Apply|Choice|Order)|OneOf|StandardTransform")


def step_of(top: FrameType | None, base: CodeType | None) -> tuple[str, int]:
    """Return the step, and while an image is decoded, its pixels."""
    step, transform, function, innermost, pixels, frame = "", "", "", "", 0, top
    while frame is not None and frame.f_code is not base:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_top = not innermost  # But for stoker's hooks.
        innermost = innermost or ("" if module.startswith("stoker.") else code.co_name)
        if _DECODERS.match(module):
            step, size = DECODING, getattr(frame.f_locals.get("self"), "__dict__", {})
            size = size.get("_size") or size.get("size")
            pixels = size[0] * size[1] if type(size) is tuple and len(size) == 2 else pixels
        elif not step and _READERS.match(module):
            step = READING
        elif not step and (fast := _FAST_PATHS.match(module)):
            step = _FAST_NAMES.get(fast[1], fast[1])
        elif code.co_name in ("forward", "__call__") and not module.startswith("stoker."):
            name = type(frame.f_locals.get("self")).__name__
            is_container = _CONTAINERS.search(name) or name == "NoneType"
            # The innermost class that is a transform is the one that a user knows it by.
            transform = transform or ("" if is_container else name)
        if is_own(code.co_filename) and not function:
            function = code.co_name
            if is_top:
                line = linecache.getline(code.co_filename, frame.f_lineno or 0)
                step = DECODING if _DECODING_LINE.search(line) else step
                step = step or READING * bool(_READING_LINE.search(line))
        elif (module, code.co_name) == ("PIL.Image", "open") and not step:
            step = READING
        frame = frame.f_back
    return step or transform or function or innermost or "other", pixels


def key_in(top: FrameType | None, base: CodeType | None) -> list[Any]:
    """Return the argument of the outermost `__getitem__`, alone in a list, if there is one."""
    found, frame = [], top
    while frame is not None and frame.f_code is not base:
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount == 2:
            found = [frame.f_locals.get(code.co_varnames[1])]
        frame = frame.f_back
    return found
