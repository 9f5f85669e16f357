"""A copy of the parts of a sample that a dataset could write the next one over."""

import copy
import ctypes
import dataclasses
import types
from collections import deque
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from stoker._guards.attributes import SCALARS, assign
from stoker._guards.content import hash_of
from stoker._guards.repeats import digest
from stoker._inspect.objects import fields, is_a

_DEEPEST = 5
_SMALL_BYTES = 1 << 14
_MOST_PARTS = 4096  # A longer container is copied without its parts, or is no buffer if a mapping.


class SampleCopy:
    """A sample as it was when loaded. Of the user's code it runs only a mapping's methods."""

    __slots__ = ("_content", "_mark", "_parts", "_value")

    def __init__(self, value: Any, only_to_check: bool = False, depth: int = _DEEPEST) -> None:
        """`only_to_check` keeps a digest of each array, from which it cannot be restored."""
        self._value = value
        self._content: Any = None  # Of an array.
        self._mark: Any = None  # Its digest.
        self._parts: dict[Any, Any] | None = None  # Of a container.
        if _is_buffer(value):
            if only_to_check:
                self._mark = _mark_of(value)
            else:
                self._content = (
                    value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
                )
        elif depth and (parts := _parts_of(value, is_sample=depth == _DEEPEST)) is not None:
            self._parts = parts
            if len(parts) <= _MOST_PARTS and not SCALARS.issuperset(map(type, parts.values())):
                for key, part in parts.items():
                    if type(part) not in SCALARS:
                        parts[key] = SampleCopy(part, only_to_check, depth - 1)

    def is_intact(self) -> bool:
        """A mapping that has only grown is, since a sample may refer to a table that does."""
        if self._content is not None:
            if (small := _small_content(self._value)) and small == _small_content(self._content):
                return True
            return hash_of(self._value) == hash_of(self._content)
        if self._parts is None:
            return self._mark is None or self._mark == _mark_of(self._value)
        if (parts := _parts_of(self._value, is_sample=True)) is None:  # It has grown long.
            return True
        for key, part in self._parts.items():
            present = parts.get(key, self)
            if type(part) is SampleCopy:
                if present is not part._value or not part.is_intact():
                    return False
            elif present is not part:
                return False
        # A refilled list may begin with the same items.
        return len(parts) == len(self._parts) or not isinstance(self._value, list | deque)

    def restored(self) -> Any:
        """The value itself if it is intact, and otherwise one like what it was."""
        if self.is_intact():
            return self._value
        if self._parts is None:
            return self._content
        kind: Any = type(self._value)
        parts = {k: v.restored() if type(v) is SampleCopy else v for k, v in self._parts.items()}
        if isinstance(self._value, tuple):
            return tuple.__new__(kind, parts.values())
        if kind in (list, deque):
            return kind(parts.values())
        if isinstance(self._value, MutableMapping):
            return kind(parts) if kind is dict else _refilled(self._value, parts)
        made = kind.__new__(kind)
        for name, part in parts.items():
            assign(made, name, part)
        return made


def _small_content(value: Any) -> tuple[Any, bytes] | None:
    """The shape and bytes of a small plain array, which compare far sooner than any hash."""
    if type(value) is np.ndarray and value.nbytes <= _SMALL_BYTES:
        return value.shape, value.tobytes()
    is_plain = type(value) is torch.Tensor and not value.is_nested and value.is_contiguous()
    if is_plain and value.nbytes <= _SMALL_BYTES and (address := value.data_ptr()):
        return value.shape, ctypes.string_at(address, value.nbytes)
    return None


def _mark_of(value: Any) -> Any:
    return _small_content(value) or digest(value)


def _refilled(mapping: Any, parts: dict[Any, Any]) -> Any:
    made = copy.copy(mapping)
    made.clear()
    made.update(parts)
    return made


def _is_buffer(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not isinstance(value, np.memmap) and not value.dtype.hasobject
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and not value.requires_grad
    if is_a(value, "PIL.Image", "Image"):
        return not getattr(value, "tile", None)  # Or it is not decoded yet.
    return type(value) is bytearray or is_a(value, "pandas", "Series", "DataFrame")


def _parts_of(value: Any, is_sample: bool) -> dict[Any, Any] | None:
    """Any object that is a whole sample counts as a record. One inside it may be a tool."""
    kind = type(value)
    if kind in (list, deque) or isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, dict) or is_a(value, "collections", "UserDict"):
        return dict(value.items()) if len(value) <= _MOST_PARTS else None
    is_record = is_sample or kind is types.SimpleNamespace or dataclasses.is_dataclass(kind)
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return dict(fields(value)) if is_record and is_plain and not hasattr(kind, "__del__") else None
