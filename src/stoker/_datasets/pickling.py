"""A pickler for many small values: compact tensors, and classes that have no importable name."""

import io
import pickle
import types
from typing import Any

import torch

from stoker._datasets.arrays import array_type, dtype_name, is_dense, raw_bytes
from stoker._transport.classes import has_name


def is_plain_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and not (value.requires_grad or value.__dict__)
        and is_dense(value)
    )


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own pickle is slow, and holds the whole storage that a view looks into."""
    return _tensor, (dtype_name(tensor.dtype), tuple(tensor.shape), bytes(raw_bytes(tensor)))


def _tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> torch.Tensor:
    return array_type("tensor", dtype).read(data, 0, shape)


def _numbered(number: int) -> Any:
    raise pickle.UnpicklingError("this pickle needs its table of definitions")


class ValuePickler(pickle.Pickler):
    """A pickler that writes a notebook's classes and functions as numbers in `definitions`.

    The table travels once with its owner, so that no value has to carry a class's code.
    Without one, it only writes tensors compactly.
    """

    def __init__(self, file: io.BytesIO, definitions: dict[Any, int] | None = None) -> None:
        super().__init__(file, 5)
        self._definitions = definitions

    def reducer_override(self, value: Any) -> Any:
        if is_plain_tensor(value):
            return reduce_tensor(value)
        if self._definitions is None or not isinstance(value, type | types.FunctionType):
            return NotImplemented
        module = getattr(value, "__module__", None) or "__main__"
        if module == "builtins" or (module != "__main__" and has_name(value)):
            return NotImplemented
        return _numbered, (self._definitions.setdefault(value, len(self._definitions)),)


class ValueUnpickler(pickle.Unpickler):
    """An unpickler that turns `ValuePickler`'s numbers back into their definitions."""

    def __init__(self, data: memoryview, definitions: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._definitions = definitions

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._definitions.__getitem__ if found is _numbered else found
