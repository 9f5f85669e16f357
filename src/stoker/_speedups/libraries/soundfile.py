"""soundfile through the cache. Its `read`, `info` and `blocks` all open a `SoundFile`."""

import contextlib
import os
from typing import Any

import soundfile

from stoker._file_cache.cached_file import descriptor_of
from stoker._file_cache.client import CacheClient
from stoker._speedups.runtime import hooks, scope


def _open(
    cache: CacheClient, original: Any, self: Any, file: Any, mode_int: int, closefd: bool
) -> Any:
    if mode_int != soundfile._snd.SFM_READ:
        scope.announce_write(file)
    elif (opened := cache.open_raw(file)) is not None:
        # libsndfile closes the descriptor, even if it fails. It tells a few formats by their names.
        with opened, contextlib.suppress(RuntimeError):
            return original(self, os.dup(descriptor_of(opened)), mode_int, True)
    return original(self, file, mode_int, closefd)


hooks.reader(soundfile.SoundFile, "_open", _open)
