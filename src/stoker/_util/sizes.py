"""Sizes in bytes, as people write and read them."""

import math
import numbers
import re

MB = 1_000_000

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(size: object) -> int:
    """Read a positive size: a number of bytes, or text such as "2GB" or "512 MiB"."""
    advice = 'give a number of bytes or a size such as "2GB" or "512 MiB"'
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        if not match:
            raise ValueError(f"{size!r} is not a size: {advice}")
        number, unit, binary = match.groups("")
        count = float(number) * (1024 if binary else 1000) ** _UNITS[unit.lower()]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = size  # type: ignore[assignment]
    else:
        raise TypeError(f"a {type(size).__name__} is not a size: {advice}")
    if not 1 <= count < math.inf:
        raise ValueError(f"a size must be finite and at least one byte, not {size!r}")
    return round(count)


def format_bytes(count: float) -> str:
    """Write a size for people, in decimal units."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(count) < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.1f} {unit}" if abs(count) < 9.95 and unit != "B" else f"{count:.0f} {unit}"
