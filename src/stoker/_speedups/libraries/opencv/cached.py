"""OpenCV's `imread` and `imdecode` through the cache."""

import functools
import os
from typing import Any

import cv2
import numpy as np

from stoker._file_cache.cached_file import descriptor_of
from stoker._file_cache.client import CacheClient
from stoker._speedups.runtime import hooks

_BUILD = cv2.__version__, cv2.__file__
# `imdecode` and `imread` differ on a truncated file, so a copy is read by a path of its own.
_HAS_PROC = os.path.isdir("/proc/self/fd")


def _flags(arguments: tuple[Any, ...], options: dict[str, Any]) -> int | None:
    """The flags among the arguments after the source; None if there is anything else."""
    given = (*arguments, *options.values()) or (cv2.IMREAD_COLOR,)
    is_plain = len(given) == 1 and type(given[0]) is int and options.keys() <= {"flags"}
    return given[0] if is_plain else None


def _imread(cache: CacheClient, original: Any, /, *arguments: Any, **options: Any) -> Any:
    by_library = functools.partial(original, *arguments, **options)
    flags = _flags(arguments[1:], options)
    if flags is None or not arguments or (file := cache.open_raw(arguments[0])) is None:
        return by_library()

    def decode() -> Any:
        image = original(f"/proc/self/fd/{descriptor_of(file)}", flags) if _HAS_PROC else None
        return by_library() if image is None else image  # Its complaint then names the real file.

    with file:
        return cache.result(cache.source(file), ("imread", flags, _BUILD), decode)


def _imdecode(cache: CacheClient, original: Any, /, *arguments: Any, **options: Any) -> Any:
    by_library = functools.partial(original, *arguments, **options)
    flags = _flags(arguments[1:], options) if len(arguments) + len(options) == 2 else None
    data = arguments[0] if flags is not None and arguments else None
    if type(data) is not np.ndarray or (data.dtype, data.strides) != (np.uint8, (1,)):
        return by_library()
    return cache.result(cache.source(data), ("imdecode", flags, _BUILD), by_library)


hooks.reader(cv2, "imread", _imread)
hooks.reader(cv2, "imdecode", _imdecode)
hooks.encoder(cv2, "imencode")
