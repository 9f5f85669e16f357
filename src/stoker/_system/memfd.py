"""Linux's unnamed files in memory, through libc: conda's Python has no `os.memfd_create`."""

import ctypes
import errno
import functools
import os
import sys

_CLOSE_ON_EXEC = 1
_FORBIDDEN = (errno.ENOSYS, errno.EPERM, errno.EACCES)  # What a sandbox answers.

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def create(name: str) -> int | None:
    """Return the descriptor of a new, empty file, or None if this system makes none."""
    if _libc is None or not hasattr(_libc, "memfd_create"):
        return None
    descriptor = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor >= 0:
        return descriptor
    if (code := ctypes.get_errno()) in _FORBIDDEN:
        return None
    raise OSError(code, os.strerror(code))


@functools.cache
def works() -> bool:
    descriptor = create("stoker")
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None
