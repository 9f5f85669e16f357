"""A digest that is the same for equal samples, in any process."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from stoker._datasets.arrays import is_dense, is_simple, raw_bytes

_ATOMS = (type(None), bool, int, float, complex, str)
_NUMPY = (np.ndarray, np.generic)


def sample_digest(value: Any, within: tuple[int, ...] = ()) -> str:
    """A digest of a value inside the objects with these ids. A pickle would vary with identity."""
    hasher = xxhash.xxh3_128()
    for piece in _pieces(value, within):
        hasher.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    return hasher.hexdigest()


def _pieces(value: Any, within: tuple[int, ...]) -> Iterator[Any]:
    yield f"<{type(value).__name__}>"
    if id(value) in within:
        return
    within, is_tensor = (*within, id(value)), isinstance(value, torch.Tensor)
    if type(value) in _ATOMS:
        yield repr(value)
    elif isinstance(value, bytes | bytearray):
        yield from (f"{len(value)}:", value)
    elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        yield value.__qualname__
    elif (is_tensor and is_dense(value)) or (isinstance(value, _NUMPY) and is_simple(value)):
        yield from (f"{value.dtype}{tuple(value.shape)}", raw_bytes(value))
    elif is_tensor and value.is_sparse:
        merged = value.coalesce()
        yield from _pieces((merged.indices(), merged.values(), value.shape), within)
    elif is_tensor:
        yield repr(value)
    elif isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        yield from sorted(sample_digest(item, within) for item in items)
    elif isinstance(value, list | tuple):
        yield f"{len(value)}:"
        for item in value:
            yield from _pieces(item, within)
    else:
        yield from _pieces(_state(value), within)


def _state(value: Any) -> Any:
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # What cannot be pickled is never stored, so its type is enough.
        return None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
