"""What a reader's result depends on."""

import os
import stat
from typing import Any

from xxhash import xxh3_128_digest


def stamp(where: Any) -> bytes:
    status = os.stat(where)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("not a regular file")
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return xxh3_128_digest(repr(facts).encode())


class Source:
    """One version of what a reader reads."""

    def __init__(self, identity: bytes, where: Any = None) -> None:
        self.identity, self._where = identity, where

    def is_current(self) -> bool:
        try:
            return self._where is None or stamp(self._where) == self.identity
        except (OSError, ValueError):
            return False

    def key(self, key: Any) -> bytes:
        return xxh3_128_digest(self.identity + repr(key).encode())

    def __reduce__(self) -> Any:
        return type(None), ()
