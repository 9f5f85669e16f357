"""Copies of a state in values that `torch.load(weights_only=True)` accepts, and the way back."""

import base64
import copy
import functools
import random
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

_TAG = "__stoker__"
_REMEMBERED_BYTES = 8192
_ATOMS = frozenset({int, float, bool, str, type(None)})


def encode(value: Any) -> Any:
    """What has no plain form here, such as an object of the user's class, is only copied."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is bytes:
        return _tagged("bytes", (_text if len(value) > _REMEMBERED_BYTES else _recent_text)(value))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmM":
        name = "array" if kind is np.ndarray else "scalar"
        return _tagged(name, [encode(value.tobytes()), value.dtype.str, list(value.shape)])
    if kind in (set, frozenset):
        return _tagged(kind.__name__, encode(list(value)))
    if kind is deque:
        return _tagged("deque", [encode(list(value)), value.maxlen])
    return _copy(value, encode)


def _text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


_recent_text = functools.lru_cache(16)(_text)  # Step after step, generators' states are the same.


def _tagged(name: str, content: Any) -> dict[str, Any]:
    return {_TAG: name, "content": content}


def decode(value: Any) -> Any:
    if type(value) in _ATOMS:
        return value
    if type(value) is dict and _TAG in value:
        return _DECODERS[value[_TAG]](decode(value["content"]))
    return _copy(value, decode)


def _array(content: list[Any]) -> np.ndarray:
    data, dtype, shape = content
    return np.frombuffer(data, dtype).reshape(shape).copy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "bytes": lambda text: zlib.decompress(base64.b64decode(text)),
    "array": _array,
    "scalar": lambda content: _array(content)[()],
    "set": set,
    "frozenset": frozenset,
    "deque": lambda content: deque(*content),
}


def copy_of(value: Any) -> Any:
    """`copy.deepcopy`, but quick for the containers, arrays and tensors that states are made of."""
    kind = type(value)
    if kind in _ATOMS or kind is bytes:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is random.Random:
        twin = random.Random(0)
        twin.setstate(value.getstate())
        return twin
    return _copy(value, copy_of)


def _copy(value: Any, convert: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in (dict, OrderedDict, defaultdict):
        result = value.copy()
        result.update({key: convert(item) for key, item in value.items()})
        return result
    if kind in (list, tuple):
        return kind(value if _ATOMS.issuperset(map(type, value)) else map(convert, value))
    return value.detach().clone() if kind is torch.Tensor else copy.deepcopy(value)


def hashable(value: Any) -> Hashable:
    """A key that is equal for equal values, also for arrays and containers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if isinstance(value, dict | set):
        return frozenset(map(hashable, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, Hashable) else repr(value)
