"""torchvision's `decode_image` and its kin through the cache.

Their operators are wrapped, so their own checks and warnings run as ever.
"""

import functools
from typing import Any

import numpy as np
import torch
import torchvision

from stoker._file_cache.cached_file import CachedFile
from stoker._file_cache.client import CacheClient
from stoker._file_cache.results import memory_of
from stoker._speedups.runtime import hooks

_OPERATORS = torch.ops.image
_BUILD = torchvision.__version__, torchvision.__file__


def _read_file(cache: CacheClient, original: Any, /, *arguments: Any, **options: Any) -> Any:
    is_plain = len(arguments) == 1 and type(arguments[0]) is str and not options
    if is_plain and (file := cache.open_raw(arguments[0])) is not None:
        with file:
            if type(file) is CachedFile:
                data = np.empty(file.source.stamp.size + 1, np.uint8)
                if file.readinto(data) == len(data) - 1:
                    return torch.from_numpy(data[:-1])
    return original(*arguments, **options)


def _decode(
    name: str, cache: CacheClient, original: Any, /, *arguments: Any, **options: Any
) -> Any:
    by_library = functools.partial(original, *arguments, **options)
    data, *settings = arguments or (None,)
    if options or type(data) is not torch.Tensor or not {int, bool} >= set(map(type, settings)):
        return by_library()
    if not data.is_cpu or (data.dtype, data.stride()) != (torch.uint8, (1,)):
        return by_library()
    source = cache.source(memory_of(data, len(data)))
    return cache.result(source, (name, settings, _BUILD), by_library)


if hasattr(_OPERATORS, "read_file"):  # torchvision can be built without its codecs.
    hooks.reader(_OPERATORS, "read_file", _read_file, wraps_any=True)
for _name in ("decode_image", "decode_jpeg", "decode_png", "decode_webp", "decode_gif"):
    if hasattr(_OPERATORS, _name):
        hooks.reader(_OPERATORS, _name, functools.partial(_decode, _name), wraps_any=True)
for _name in ("encode_jpeg", "encode_png"):
    if hasattr(_OPERATORS, _name):
        hooks.encoder(_OPERATORS, _name)
