"""Tells the user's own code from libraries, and finds lines in it."""

import functools
import os
import re
import sys
import sysconfig
import types
from typing import Any

from stoker._inspect.objects import is_library, package_of
from stoker._inspect.wrappers import step_inside

Place = tuple[str, int]

_FOREIGN = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<frozen",
)
_installed_by_user: set[str] = set()


@functools.lru_cache(maxsize=4096)
def is_own(filename: str) -> bool:
    installed = filename.partition("-packages" + os.sep)[2]
    if installed:
        return installed.split(os.sep)[0].removesuffix(".py") in _installed_by_user
    return not (filename.startswith(_FOREIGN) or re.search(r"/lib(64)?/python3\.\d+t?/", filename))


def leaf_dataset(dataset: Any) -> Any:
    """Look through torch's wrappers. The package that defines the result is the user's own."""
    for _ in range(8):
        if step := step_inside(dataset):
            dataset = step[1]
    package = package_of(type(dataset))
    if not is_library(package) and package not in _installed_by_user:
        _installed_by_user.add(package)
        is_own.cache_clear()
    return dataset


def own_frame(frame: types.FrameType | None) -> types.FrameType | None:
    while frame and not is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def caller() -> Place:
    """Return the user's line that led here, or the outermost line if all are a library's."""
    outermost = sys._getframe(1)  # This frame in its own variable would keep all its callers'.
    frame = own_frame(outermost)
    while frame is None and outermost.f_back and outermost.f_back.f_code.co_filename[0] != "<":
        outermost = outermost.f_back
    frame = frame or outermost
    return frame.f_code.co_filename, frame.f_lineno


def definition(target: Any, *methods: str) -> Place | None:
    """Return where the user defined a function, or the first of an object's `methods`."""
    if isinstance(target, functools.partial):
        target = target.func
    candidates = [getattr(type(target), name, None) for name in methods]
    if type(target) in (types.FunctionType, types.MethodType):
        candidates = [target]
    for function in candidates:
        code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        if code and is_own(code.co_filename):
            return code.co_filename, code.co_firstlineno
    return None
