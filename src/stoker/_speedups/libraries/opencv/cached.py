"""OpenCV's `imread` and `imdecode` through the cache."""

import functools
import os
from typing import Any

import cv2

from stoker._file_cache.cached_file import descriptor_of
from stoker._file_cache.client import CacheClient
from stoker._speedups.libraries.opencv.arguments import array_flags, path_flags
from stoker._speedups.runtime import hooks

_BUILD = cv2.__version__, cv2.__file__
# `imdecode` and `imread` differ on a truncated file, so a copy is read by a path of its own.
_HAS_PROC = os.path.isdir("/proc/self/fd")


def _imread(cache: CacheClient, original: Any, /, *arguments: Any, **options: Any) -> Any:
    by_library = functools.partial(original, *arguments, **options)
    flags = path_flags(arguments, options)
    if flags is None or (file := cache.open_raw(arguments[0])) is None:
        return by_library()

    def decode() -> Any:
        image = original(f"/proc/self/fd/{descriptor_of(file)}", flags) if _HAS_PROC else None
        return by_library() if image is None else image  # Its complaint then names the real file.

    with file:
        return cache.result(cache.source(file), ("imread", flags, _BUILD), decode)


def _imdecode(cache: CacheClient, original: Any, /, *arguments: Any, **options: Any) -> Any:
    by_library = functools.partial(original, *arguments, **options)
    if (flags := array_flags(arguments, options)) is None:
        return by_library()
    return cache.result(cache.source(arguments[0]), ("imdecode", flags, _BUILD), by_library)


hooks.reader(cv2, "imread", _imread)
hooks.reader(cv2, "imdecode", _imdecode)
hooks.encoder(cv2, "imencode")
