"""The hook on `np.fromfile`, which reads from a descriptor."""

from typing import Any

import numpy as np

from stoker._speedups.cache.client import CacheClient
from stoker._speedups.cache.opening import descriptor_of, open_raw
from stoker._speedups.cache.replacements import replace


def _fromfile(cache: CacheClient, original: Any, /, file: Any, *more: Any, **options: Any) -> Any:
    if (opened := open_raw(cache, file)) is None:
        return original(file, *more, **options)
    with opened:
        descriptor_of(opened)  # From here on, `fileno` gives that one.
        return original(opened, *more, **options)


replace(np, "fromfile", _fromfile)
