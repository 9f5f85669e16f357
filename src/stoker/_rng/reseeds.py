"""Lets a thread that watches the global generators tell the loader's seeding from a draw."""

import contextlib
from collections.abc import Iterator

_edges = 0  # Odd while the generators are being seeded.


@contextlib.contextmanager
def under_way() -> Iterator[None]:
    """For the one thread that seeds."""
    global _edges
    _edges += 1
    try:
        yield
    finally:
        _edges += 1


def mark() -> int:
    return _edges


def any_since(mark: int) -> bool:
    return mark != _edges or mark % 2 == 1
