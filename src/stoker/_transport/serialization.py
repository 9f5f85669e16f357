"""Any object as a small pickle plus the raw bytes of its tensors and arrays."""

import copyreg
import io
import operator
import pickle
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._transport.classes import reduce_class, reduce_function
from stoker._transport.segment import Segment, address_of, copy_bytes, round_up
from stoker._transport.slots import Slot
from stoker._util.torch_private import is_plain_subclass

INLINE_BYTES = 1 << 16  # Up to here a batch rides in the message, and a field is copied out.
ALIGNMENT = 64
TORCH_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

# A torch dtype's name or a numpy dtype, shape, strides (None if row-major), offset, bytes.
Span = tuple[Any, tuple[int, ...], tuple[int, ...] | None, int, int]
# Gives memory of at least the size asked for.
Space = Callable[[int], Segment]

_all_leave_host = False


def serialize_for_other_hosts() -> None:
    """In a remote worker: from now on, `serialize` copies a GPU's tensors to the CPU."""
    global _all_leave_host
    _all_leave_host = True


class Private(Segment):
    """Memory that is not shared, and so travels inside the message."""

    def __init__(self, size: int) -> None:
        super().__init__(memoryview(bytearray(size)))


class SerializedBatch(NamedTuple):
    """A batch's pickle, and where the bytes of its tensors and arrays are."""

    pickled: bytes | tuple[int, int]  # Or its offset and length in the slot.
    spans: list[Span]
    inline: bytearray | None  # None if the bytes are in a slot.
    nbytes: int


class Placed(NamedTuple):
    """A stand-in for a tensor whose bytes are already in the batch's memory."""

    span: Span


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing but numbers in host memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def left_out(number: int) -> Any:
    """What a pickle calls in place of a value that travels beside it. See `Deserializer`."""
    raise AssertionError("replaced while a pickle is loaded")


def _restore_tensor(
    plain: torch.Tensor, kind: type, requires_grad: bool, state: dict[str, Any]
) -> Any:
    tensor = plain if kind is torch.Tensor else plain.as_subclass(kind)
    vars(tensor).update(state)
    return tensor.requires_grad_() if requires_grad else tensor


def _itself(value: Any) -> Any:
    return value


def storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


class _Serializer(pickle.Pickler):
    """A pickler that leaves out the bytes of tensors and arrays, and lists them to be copied."""

    def __init__(
        self, file: io.BytesIO, used: int, main_is_shared: bool, leaves_host: bool
    ) -> None:
        super().__init__(file, 4)  # Protocol 5 would hand back read-only arrays.
        self.used = used
        self.spans: list[Span] = []
        self.copies: list[tuple[Any, int, int, int]] = []
        self._main_is_shared = main_is_shared
        self._leaves_host = leaves_host or _all_leave_host
        self._detaches = leaves_host

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Placed:
            self.spans.append(value.span)
            return left_out, (len(self.spans) - 1,)
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            if not (value.flags.c_contiguous or value.flags.f_contiguous):
                value = np.ascontiguousarray(value)
            strides = None if value.flags.c_contiguous else value.strides
            return self._add(value, value.ctypes.data, value.dtype, strides)
        if kind is types.FunctionType:
            is_ours = value is left_out
            return NotImplemented if is_ours else reduce_function(value, self._main_is_shared)
        if isinstance(value, type):
            return reduce_class(value, self._main_is_shared)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return operator.methodcaller("untyped_storage"), (storage_bytes(value),)
        reducer = ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
        return (
            NotImplemented if reducer is None or kind in copyreg.dispatch_table else reducer(value)
        )

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        is_tied_to_host = self._leaves_host and not (tensor.is_cpu or tensor.is_meta)
        if is_tied_to_host or (self._detaches and tensor.requires_grad):
            return _itself, (tensor.detach().cpu(),)
        kind = type(tensor)
        ordinary = kind is torch.Tensor or (
            is_plain_subclass(tensor) and kind.__reduce_ex__ is torch.Tensor.__reduce_ex__
        )
        if not ordinary or not is_dense(tensor):
            reducer = ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
            # torch's reducers share a device's memory; the rest pickle as their dense parts.
            return reducer(tensor) if reducer and tensor.is_cuda else NotImplemented
        if kind is not torch.Tensor or tensor.requires_grad or vars(tensor):
            plain = tensor.as_subclass(torch.Tensor).detach()
            return _restore_tensor, (plain, kind, tensor.requires_grad, vars(tensor))
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        strides = None
        if not tensor.is_contiguous():
            if torch.empty_like(tensor).stride() == tensor.stride():  # It has no gap or overlap.
                strides = tensor.stride()  # channels_last, for one, is worth keeping.
            else:
                tensor = tensor.contiguous()
        return self._add(tensor, tensor.data_ptr(), DTYPE_NAMES[tensor.dtype], strides)

    def _add(self, array: Any, address: int, dtype: Any, strides: Any) -> Any:
        offset, count = round_up(self.used, ALIGNMENT), array.nbytes
        self.used = offset + count
        self.spans.append((dtype, tuple(array.shape), strides, offset, count))
        self.copies.append((array, address, offset, count))
        return left_out, (len(self.spans) - 1,)


def serialize(
    value: Any,
    space: Space = Private,
    begun: Segment | None = None,
    used: int = 0,
    main_is_shared: bool = True,
    leaves_host: bool = False,
) -> tuple[SerializedBatch, Segment]:
    """Write `value` into memory from `space`, after the `used` bytes already in `begun`.

    A tensor on a GPU goes as a handle, which only this host can open, unless `leaves_host` asks for
    a detached copy of each tensor on the CPU.
    """
    file = io.BytesIO()
    pickler = _Serializer(file, used, main_is_shared, leaves_host)
    pickler.dump(value)
    pickled = file.getvalue()
    end = pickler.used + (len(pickled) if len(pickled) > INLINE_BYTES else 0)
    segment = begun if begun is not None and begun.size >= end else space(end)
    if begun is not None and segment is not begun:
        copy_bytes(segment.address, begun.address, used)
    for _, address, offset, count in pickler.copies:
        if count:
            segment.write(offset, address, count)
    if isinstance(segment, Private):
        assert isinstance(segment.view.obj, bytearray)
        return SerializedBatch(pickled, pickler.spans, segment.view.obj, end), segment
    if end == pickler.used:
        return SerializedBatch(pickled, pickler.spans, None, end), segment
    segment.view[pickler.used : end] = pickled
    return SerializedBatch((pickler.used, len(pickled)), pickler.spans, None, end), segment


class Deserializer(pickle.Unpickler):
    """An unpickler that puts `values` back, each where its number was `left_out`."""

    values: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "left_out" and module == __name__:
            return self.values.__getitem__
        return super().find_class(module, name)


def deserialize(serialized: SerializedBatch, slot: Slot | None = None) -> Any:
    """Rebuild the object. Its large fields borrow the slot; all else is copied out."""
    pickled, spans, inline, _ = serialized
    if inline is not None:
        slot, address = None, address_of(inline)
    else:
        assert slot is not None
        address = slot.segment.address
        if isinstance(pickled, tuple):
            pickled = bytes(slot.segment.view[pickled[0] : sum(pickled)])
    assert isinstance(pickled, bytes)
    unpickler = Deserializer(io.BytesIO(pickled))
    unpickler.values = [read_span(span, address, slot) for span in spans]
    return unpickler.load()


def read_span(span: Span, address: int, slot: Slot | None) -> Any:
    dtype, shape, strides, offset, count = span
    owner = slot.lend(offset, count) if slot is not None and count > INLINE_BYTES else None
    if not isinstance(dtype, str):
        if owner is not None:
            return np.ndarray(shape, dtype, owner, 0, strides)
        array = np.empty(shape, dtype, "C" if strides is None else "F")
        copy_bytes(array.ctypes.data, address + offset, count)
        return array
    dtype = TORCH_DTYPES[dtype]
    if owner is not None:
        tensor = torch.frombuffer(owner, dtype=dtype)
        # `share_memory_` swaps the storage's bytes out while an older numpy alias still reads them.
        tensor.untyped_storage()._stoker_loan = owner  # type: ignore[attr-defined]
        return tensor.resize_(shape) if strides is None else tensor.as_strided_(shape, strides)
    if strides is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if count:
        copy_bytes(tensor.data_ptr(), address + offset, count)
    return tensor
