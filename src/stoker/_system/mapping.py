"""Mapping a part of a file without holding a descriptor for it."""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_part(
    fd: int, start: int, size: int, writable: bool = False, private: bool = False
) -> memoryview:
    """Before Python 3.13, `mmap.mmap` keeps a copy of the descriptor for each mapping.

    Writes to a `private` mapping, which Windows does not get, stay in this process.
    """
    if sys.platform == "win32":  # There a mapping holds a handle, and those do not run out.
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return memoryview(mmap.mmap(fd, size, access=access, offset=start))
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, protection, sharing, fd, start)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # The cycle collector cannot see through an array, so it never unmaps ahead of a `__del__`.
    return np.asarray(_Mapped(address, size, writable)).data


class _Mapped:
    """The base of an array, unmapped when the last view of that array is gone."""

    def __init__(self, address: int, size: int, writable: bool) -> None:
        data = address, not writable
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
