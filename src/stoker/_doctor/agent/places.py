"""Finds lines in the user's code, to which a report can point."""

import functools
import sys
import types
from typing import Any

from stoker._inspect.objects import is_library, package_of
from stoker._inspect.user_code import installed_package, is_users_file
from stoker._inspect.wrappers import step_inside

Place = tuple[str, int]

_dataset_packages: set[str] = set()


def is_own(filename: str) -> bool:
    """Whether a file is the user's, or in an installed project that defines a watched dataset."""
    return is_users_file(filename) or installed_package(filename) in _dataset_packages


def leaf_dataset(dataset: Any) -> Any:
    """Return the dataset inside torch's wrappers, and note its package for `is_own`."""
    for _ in range(8):
        if step := step_inside(dataset):
            dataset = step[1]
    if (package := package_of(type(dataset))) and not is_library(package):
        _dataset_packages.add(package)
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
