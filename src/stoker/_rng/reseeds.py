"""A counter by which a thread that watches the global generators tells seeding from a draw."""

import contextlib
from collections.abc import Iterator

_edges = 0  # Odd while the generators are being seeded.


@contextlib.contextmanager
def under_way() -> Iterator[None]:
    """Mark the loader's seeding. Only one thread may do so."""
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
