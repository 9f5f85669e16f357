"""The arguments of `imread` and `imdecode` that the hooks on them handle."""

from typing import Any

import cv2
import numpy as np


def path_flags(arguments: tuple[Any, ...], options: dict[str, Any]) -> int | None:
    """The flags of a call to `imread`; None if it has anything but its source and those."""
    given = (*arguments[1:], *options.values()) or (cv2.IMREAD_COLOR,)
    is_plain = len(given) == 1 and type(given[0]) is int and options.keys() <= {"flags"}
    return given[0] if is_plain and arguments else None


def array_flags(arguments: tuple[Any, ...], options: dict[str, Any]) -> int | None:
    """The same for `imdecode`, which needs its flags, and only for a flat array of bytes."""
    data = arguments[0] if arguments and len(arguments) + len(options) == 2 else None
    is_flat = type(data) is np.ndarray and (data.dtype, data.strides) == (np.uint8, (1,))
    return path_flags(arguments, options) if is_flat else None
