"""Conversions of tensors and arrays to raw bytes, and back."""

import functools
from typing import Any

import numpy as np
import torch

# numpy holds these under the same name. Any other dtype travels as an integer of its size.
_IN_NUMPY = {
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether dtype, shape and elements say all there is to say about a tensor."""
    return tensor.layout is torch.strided and not (
        tensor.is_quantized or tensor.is_nested or tensor.is_meta
    )


def is_simple(array: Any) -> bool:
    """Whether a numpy value is rebuilt from `dtype.str`, its shape and its bytes."""
    dtype = array.dtype
    return dtype.kind in "biufcmMSU" and dtype.itemsize > 0 and dtype.isbuiltin != 2


def raw_bytes(array: Any) -> memoryview:
    """The elements of a dense tensor or a numpy value, in row-major order."""
    if isinstance(array, torch.Tensor):
        try:
            array = array.numpy()
        except (TypeError, RuntimeError):  # bfloat16, a gradient, a lazy conjugate, a device
            flat = torch.empty(array.numel(), dtype=array.dtype, device="cpu")
            array = flat.copy_(array.detach().reshape(-1)).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).ravel().view(np.uint8).data


class ArrayType:
    """A dtype of a "tensor", an "ndarray" or a numpy "scalar", which rebuilds such values."""

    def __init__(self, kind: str, dtype: str) -> None:
        self.kind = kind
        self._view_as: torch.dtype | None = None
        if kind == "tensor" and dtype not in _IN_NUMPY:
            self._view_as = vars(torch).get(dtype)
            if not isinstance(self._view_as, torch.dtype) or dtype.startswith(("qint", "quint")):
                raise ValueError(f"torch {torch.__version__} has no dense dtype {dtype!r}")
            dtype = f"u{self._view_as.itemsize}"
        self.carrier = np.dtype(dtype)
        if not is_simple(np.empty(0, self.carrier)):
            raise ValueError(f"{dtype!r} is not a plain dtype")
        # Whether the default collate turns these into a tensor of the same dtype.
        self.stacks = self.carrier.isnative and self.carrier.name in _IN_NUMPY
        if kind == "scalar" and self.carrier.kind == "u" and self.carrier.itemsize > 1:
            self.stacks = False

    def read(self, data: Any, offset: int, shape: Any) -> Any:
        """A value with memory of its own."""
        array = np.ndarray(shape, self.carrier, data, offset).copy()
        if self.kind == "tensor":
            return self.tensor(array)
        return array if self.kind == "ndarray" else array[()]

    def stack(self, rows: list[memoryview], shape: tuple[int, ...]) -> torch.Tensor:
        """Rows of one shape as a batch, copied once."""
        return self.tensor(np.ndarray((len(rows), *shape), self.carrier, bytearray().join(rows)))

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._view_as is None else tensor.view(self._view_as)


array_type = functools.lru_cache(maxsize=256)(ArrayType)
