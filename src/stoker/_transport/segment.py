"""Segments: the blocks of mapped memory that every platform provides."""

import ctypes
import mmap
from typing import NamedTuple

PAGE = mmap.PAGESIZE
WARMED_BYTES = 4 * PAGE  # A range is worth warming only if it is longer.
# It holds the GIL, since winning that back can take far longer than a short copy.
copy_few_bytes = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def copy_bytes(target: int, source: int, count: int) -> None:
    (copy_few_bytes if count < 1 << 17 else ctypes.memmove)(target, source, count)


def address_of(buffer: memoryview | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if len(buffer) else 0


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class Handle(NamedTuple):
    """What another process needs to map a segment: its name, or a descriptor sent beside it."""

    size: int
    name: str | None


class Segment:
    """Mapped memory. The mapping lasts for as long as anything refers to `view`."""

    name: str | None = None
    descriptor: int | None = None

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.size = len(view)
        self.address = address_of(view)

    def share(self) -> tuple[Handle, list[int]]:
        return Handle(self.size, self.name), [] if self.descriptor is None else [self.descriptor]

    def warm(self, offset: int, count: int) -> None:
        """Get a range ready to be written, where that is cheaper than a fault per page."""

    def write(self, offset: int, source: int, count: int) -> None:
        """Copy `count` bytes here from the address `source`."""
        copy_bytes(self.address + offset, source, count)

    def discard(self, offset: int, count: int) -> None:
        """Give the whole pages of a range back to the system, where it allows that."""

    def settle(self) -> None:
        """In a worker, once the trainer has the segment too: `detach`, unless writing gains."""
        self.detach()

    def detach(self) -> None:
        """Give up this process's means of sharing the segment. The mapping stays."""

    def unshare(self) -> None:
        """As `detach`, called by the owner: no process can map the segment from now on."""
        self.detach()
