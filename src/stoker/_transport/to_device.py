"""Rebuilding a nested batch with its tensors on a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def place(batch: Any, device: torch.device, move: Callable[[torch.Tensor], Any]) -> Any:
    """`move` gets the tensors of `tensors_of`, in its order. What has a `to` moves itself."""

    def moved(value: Any) -> Any:
        result = move(value) if isinstance(value, torch.Tensor) else value.to(device)
        return value if result is None else result  # Some move in place.

    return _rebuild(batch, moved)


def tensors_of(batch: Any) -> list[torch.Tensor]:
    found: list[Any] = []

    def note(value: Any) -> Any:
        found.append(value)
        return value

    _rebuild(batch, note)
    return [value for value in found if isinstance(value, torch.Tensor)]


def _rebuild(value: Any, move: Callable[[Any], Any]) -> Any:
    if callable(getattr(type(value), "to", None)):
        return move(value)
    if isinstance(value, Mapping):
        return _like_mapping(value, {key: _rebuild(item, move) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _like_sequence(value, [_rebuild(item, move) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                part = _rebuild(getattr(value, field.name), move)
                object.__setattr__(clone, field.name, part)  # It may be frozen.
        return clone
    return value


def _like_mapping(model: Any, items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)
        clone = copy.copy(model)
        for key, item in items.items():
            clone[key] = item
        return clone
    except TypeError:
        return items


def _like_sequence(model: Any, parts: list[Any]) -> Any:
    if isinstance(model, list):
        clone = copy.copy(model)
        clone[:] = parts
        return clone
    try:
        return type(model)(*parts) if hasattr(model, "_fields") else type(model)(parts)
    except TypeError:
        return tuple(parts)
