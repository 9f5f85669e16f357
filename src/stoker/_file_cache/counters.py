"""Numbers that all the users of a cache see in their own memory."""

import os
from typing import Any

from stoker._system.files import UnnamedFile
from stoker._system.mapping import map_part

_START = 1 << 16  # After the file's header, and at the start of a page of any size.


def counters(file: UnnamedFile, code: Any, *lengths: int) -> list[Any]:
    """Arrays of 8-byte numbers of a `struct` code. They take memory only as they are used."""
    descriptor, size = file.open().fd, 8 * sum(lengths)
    os.ftruncate(descriptor, _START + size)
    rest, arrays = map_part(descriptor, _START, size, writable=True).cast(code), []
    for length in lengths:
        arrays.append(rest[:length])
        rest = rest[length:]
    return arrays
