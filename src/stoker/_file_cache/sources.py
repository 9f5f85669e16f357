"""What a reader's result depends on: one version of a file, or some bytes."""

import os
import time
import weakref
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

# A second change this soon after the first may leave a file's times as they are.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Stamp(NamedTuple):
    """What a file's status says of its version. No program can set the time of a change."""

    size: int
    modified: int
    changed: int = 0
    inode: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def is_settled(self) -> bool:
        """Whether any change from now on will give another stamp."""
        tick = _FINE_TICK_NS if self.changed % 1_000_000_000 else _COARSE_TICK_NS
        return abs(time.time_ns() - self.changed) > tick


class Source:
    """One version of what a reader reads. This base class is for bytes, which never change."""

    may_keep = True  # False if it is likely to be read only once.
    _file: Any = None

    def __init__(self, identity: bytes, kind: int) -> None:
        self.identity = identity
        self.kind = kind  # A number that sources share if their results are worth about the same.

    def is_current(self) -> bool:
        """Whether the reader would still read this version."""
        return self._file is None or not getattr(self._file(), "closed", True)

    def ends_with(self, file: Any) -> None:
        """Be current only while a file object is open."""
        self._file = weakref.ref(file)

    def save(self) -> None:
        """Let other processes and later runs know this version, now that it has a result."""

    def key(self, key: Any) -> bytes:
        return xxh3_128_digest(self.identity + repr(key).encode())

    def __reduce__(self) -> Any:
        return type(None), ()


class Unexamined(Source):
    """A file whose version is not worth finding out, since nothing of it would be kept."""

    def __init__(self, kind: int, may_keep: bool) -> None:
        super().__init__(os.urandom(16), kind)
        self.may_keep = may_keep
