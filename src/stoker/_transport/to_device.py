"""Rebuilding a nested batch with its tensors on a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

Move = Callable[[torch.Tensor], torch.Tensor]


def place(batch: Any, device: torch.device, move: Move) -> Any:
    """`move` gets the tensors of `tensors_of`, in its order. What has a `to` moves itself."""
    return _rebuild(batch, move, lambda value: _or(value.to(device), value))


def tensors_of(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _rebuild(batch, note, lambda value: value)
    return found


def _or(result: Any, value: Any) -> Any:
    return value if result is None else result  # Some move in place.


def _rebuild(value: Any, move: Move, move_whole: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return move(value)
    if callable(getattr(type(value), "to", None)):
        return move_whole(value)
    if isinstance(value, Mapping):
        items = {key: _rebuild(item, move, move_whole) for key, item in value.items()}
        return _like_mapping(value, items)
    if isinstance(value, list | tuple):
        parts = [_rebuild(item, move, move_whole) for item in value]
        return _like_sequence(value, parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                part = _rebuild(getattr(value, field.name), move, move_whole)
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
