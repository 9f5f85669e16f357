"""The hook on soundfile, whose `read`, `info` and `blocks` all open a `SoundFile`."""

import contextlib
import os
from typing import Any

import soundfile

from stoker._speedups.cache import writes
from stoker._speedups.cache.client import CacheClient
from stoker._speedups.cache.opening import descriptor_of, open_raw
from stoker._speedups.cache.replacements import replace


def _open(
    cache: CacheClient, original: Any, self: Any, file: Any, mode_int: int, closefd: bool
) -> Any:
    if mode_int != soundfile._snd.SFM_READ:
        writes.announce(file)
    elif (opened := open_raw(cache, file)) is not None:
        # libsndfile closes the descriptor, even if it fails. It tells a few formats by their names.
        with opened, contextlib.suppress(RuntimeError):
            return original(self, os.dup(descriptor_of(opened)), mode_int, True)
    return original(self, file, mode_int, closefd)


replace(soundfile.SoundFile, "_open", _open)
