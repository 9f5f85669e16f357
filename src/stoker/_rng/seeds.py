"""Seeds that follow from position and index alone, the same on every machine."""

import operator
import zlib
from typing import Any

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def mix(first: int, second: int) -> int:
    """64 well-stirred bits from two integers, by the SplitMix64 finalizer."""
    bits = ((first + 1) * _GOLDEN + second) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


def key_number(key: Any) -> int:
    """A stable integer for an index of any type; 0 for a type with no stable content."""
    if type(key) is int:
        return key
    if type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is int:
        return (key[0] << 44 ^ key[1]) & _MASK  # A Mix has such a key for every sample.
    if isinstance(key, str):
        key = key.encode(errors="replace")
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if hasattr(key, "tolist"):
        key = key[:16].tolist() if getattr(key, "ndim", 0) else key.tolist()
    if isinstance(key, tuple | list | range):
        number = len(key)
        for part in key[:16]:
            number = mix(number, key_number(part))
        return number
    try:
        return operator.index(key)
    except TypeError:
        return 0
