"""The files, file objects and bytes from which recordings are read."""

import contextlib
import io
import os
import re
import sys
import weakref
from typing import Any

import torch

from stoker._file_cache.cached_file import CachedFile
from stoker._file_cache.client import CacheClient
from stoker._file_cache.sources import Source
from stoker._file_cache.versions import absolute

# How the files begin that hold all of their data, and in which a seek lands on a key frame.
# FFmpeg also opens playlists, patterns of names and transport streams, which do not.
_CONTAINERS = re.compile(
    rb"....(ftyp|moov|mdat|wide|free)|\x1aE\xdf\xa3|RIFF|RF64|FORM|fLaC|OggS|NIST|caff|ID3"
    rb"|\xff[\xe0-\xff]",
    re.DOTALL,
)


def is_path(file: Any) -> bool:
    return isinstance(file, str | os.PathLike)


def source_of(cache: CacheClient, file: Any) -> Source | None:
    """The present version of what a decoder is given."""
    if type(file) is torch.Tensor:
        is_plain = file.is_cpu and file.dtype is torch.uint8 and file.is_contiguous()
        return cache.source(file.numpy()) if is_plain else None
    local_files = sys.modules.get("fsspec.implementations.local")
    if type(file) is getattr(local_files, "LocalFileOpener", None):
        file = file.f
    return cache.source(file)


def hold(cache: CacheClient, path: Any) -> Any:
    """`open_raw` for a decoder that may be kept, and then outlive the file's entry."""
    if isinstance(file := cache.open_raw(path), CachedFile):
        cache.left_open.append(weakref.ref(file))
    return file


def again(file: Any, source: Source) -> Any:
    """What a decoder was given, for another one, whose reads the program does not notice."""
    if not is_path(file):
        return FileView(file) if hasattr(file, "read") else file
    whole = getattr(source, "path", file)
    with contextlib.suppress(OSError):
        if absolute(os.fsdecode(file)) == whole:
            return file
    return whole  # The working directory has changed.


def head_of(file: Any) -> bytes:
    """The first bytes of anything that has a source."""
    with contextlib.suppress(OSError, ValueError):
        if is_path(file):
            with io.FileIO(file) as opened:
                return opened.read(12)
        if hasattr(file, "read"):
            return FileView(file).read(12)
        return bytes(file[:12].tolist() if type(file) is torch.Tensor else file[:12])
    return b""


def is_container(head: bytes) -> bool:
    return _CONTAINERS.match(head) is not None


class FileView(io.RawIOBase):
    """A second reader of a file object, which leaves that where it was."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0

    def _at_own_position(self, method: Any, *arguments: Any) -> Any:
        before = self._file.tell()
        try:
            self._file.seek(self._position)
            result = method(*arguments)
            self._position = self._file.tell()
            return result
        finally:
            self._file.seek(before)

    def readinto(self, buffer: Any) -> int:
        return self._at_own_position(self._file.readinto, buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._at_own_position(self._file.seek, offset, whence)
