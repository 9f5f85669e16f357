"""`torch.load` for files of dense CPU tensors in plain containers.

It is no less safe than `weights_only=True`. A pickle can name only the few globals below, and it
is run only after torch itself has loaded one with the same instructions.
"""

import functools
import io
import os
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch.serialization import get_default_load_endianness

from stoker._file_cache.cached_file import READING_MODULES
from stoker._speedups.libraries.torch.archive import read_archive, require
from stoker._speedups.libraries.torch.state import calls_are_redirected, loading_is_customised
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch, Entry

_MOST_OUTLINES = 256
_DTYPES = {
    **{"Bool": torch.bool, "Byte": torch.uint8, "Char": torch.int8, "Short": torch.int16},
    **{"Int": torch.int32, "Long": torch.int64, "Half": torch.float16, "Float": torch.float32},
    **{"Double": torch.float64, "BFloat16": torch.bfloat16, "ComplexFloat": torch.complex64},
}
_GLOBALS: dict[str, Any] = {
    "collections OrderedDict": OrderedDict,
    "torch._utils _rebuild_tensor_v2": None,  # Each unpickler has its own.
    **{f"torch {name}Storage": dtype for name, dtype in _DTYPES.items()},
}
_VALUES = {
    **dict.fromkeys(("BININT", "BININT1", "BININT2", "LONG1"), "int"),
    **{"BINFLOAT": "float", "BINUNICODE": "str", "NEWTRUE": "bool", "NEWFALSE": "bool"},
}
_STRUCTURE = {
    *("PROTO", "STOP", "MARK", "NONE", "GLOBAL", "REDUCE", "BINPERSID"),
    *("BINPUT", "BINGET", "LONG_BINPUT", "LONG_BINGET", "EMPTY_LIST", "APPEND", "APPENDS"),
    *("EMPTY_DICT", "SETITEM", "SETITEMS", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
}
_VARIABLES = ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
_WARNS_UNLESS_TOLD = torch.__version__ < "2.6"  # Of the coming default for `weights_only`.
_UNUSUAL = "torch.load of another file than plain tensors"

_accepted: set[Hashable] = set()  # Outlines that torch has loaded, with or without `weights_only`.


@functools.lru_cache(maxsize=256)
def _outline(pickled: bytes) -> Hashable:
    """A pickle's instructions without its numbers and texts; None if any is not plain."""
    steps: list[Any] = []
    for opcode, argument, _ in pickletools.genops(pickled):
        name = opcode.name
        if name in _VALUES:
            steps.append(_VALUES[name])
        elif name in _STRUCTURE and (name != "GLOBAL" or argument in _GLOBALS):
            steps.append((name, argument))
        else:
            return None
    return repr(steps) if steps[0] == ("PROTO", 2) else None


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that knows only dense tensors and plain containers."""

    def __init__(self, file: Any, records: Any, pickled: bytes, any_device: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self._file, self._records, self._any_device = file, records, any_device
        self._storages: dict[str, tuple[torch.UntypedStorage, torch.dtype]] = {}
        self._bare: list[None] = []  # An item for each storage that no tensor has taken yet.

    def find_class(self, module: str, name: str) -> Any:
        # With a method here, the memo would refer back to the unpickler and keep tensors alive.
        return _GLOBALS[f"{module} {name}"] or functools.partial(_tensor, self._bare)

    def persistent_load(self, identity: Any) -> Any:
        kind, dtype, key, device, count = identity
        require(kind == "storage" and (device == "cpu" or self._any_device) and count > 0)
        if key not in self._storages:
            start, size = self._records[b"data/" + key.encode()]
            data = torch.empty(size, dtype=torch.uint8)
            self._file.seek(start)
            # After `numpy()` the storage cannot be resized, and nor can one that torch has loaded.
            require(self._file.readinto(data.numpy()) == size == count * dtype.itemsize)
            self._storages[key] = data.untyped_storage(), dtype
        self._bare.append(None)
        return self._storages[key]

    def load(self) -> Any:
        result = super().load()
        require(not self._bare)
        return result


def _tensor(bare: list[None], stored: Any, *facts: Any) -> torch.Tensor:
    bare.pop()
    offset, size, stride, requires_grad, backward_hooks = facts
    tensor = torch.empty(0, dtype=stored[1]).set_(stored[0], offset, size, stride)
    tensor.requires_grad, tensor._backward_hooks = requires_grad, backward_hooks
    return tensor


def _facts(value: Any, seen: dict[int, int]) -> Any:
    """All that can be told of a loaded value, with which of its parts share their memory."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
        place = seen.setdefault(storage.data_ptr(), len(seen)), value.storage_offset()
        layout = value.dtype, value.shape, value.stride(), place
        return type(value), layout, value.requires_grad, data
    if isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else value
        return type(value), [_facts(part, seen) for part in parts]
    return type(value), repr(value)


def _is_usual_call(map_location: Any, weights_only: Any) -> bool:
    is_device = isinstance(map_location, str | torch.device)
    if map_location is not None and not (is_device and str(map_location) == "cpu"):
        return False
    if (weights_only is None and _WARNS_UNLESS_TOLD) or any(map(os.environ.get, _VARIABLES)):
        return False
    return not (loading_is_customised() or calls_are_redirected())


def _load(f: Any, map_location: Any, weights_only: Any) -> Any:
    if not isinstance(f, str | os.PathLike):
        return scope.decline("torch.load of a file object")
    if not _is_usual_call(map_location, weights_only) or str(f).endswith(".safetensors"):
        return scope.decline("torch.load with unusual settings")
    if not (_WATCH.holds() and _PATH.is_on()):
        return NotImplemented
    by_library = functools.partial(_LOAD, map_location=map_location, weights_only=weights_only)
    with open(f, "rb", buffering=0) as file:
        if not file.seekable():  # A pipe cannot be opened a second time.
            return by_library(io.BufferedReader(file))
        try:
            records, pickled = read_archive(file)
            require(b"byteorder" in records or not get_default_load_endianness())
            key = _outline(pickled), weights_only is None or bool(weights_only)
            require(key[0] and (key in _accepted or len(_accepted) < _MOST_OUTLINES))
        except Exception:  # torch says what is wrong, if anything is.
            return scope.decline(_UNUSUAL)
        is_checked = _PATH.is_due() or key not in _accepted
        expected = by_library(f) if is_checked else NotImplemented
        try:
            result = _TensorUnpickler(file, records, pickled, map_location is not None).load()
            is_wrong = is_checked and _facts(result, {}) != _facts(expected, {})
        except Exception:
            scope.decline(_UNUSUAL)
            return expected
    if is_wrong:
        _PATH.switch_off()
        return expected
    _accepted.add(key)
    scope.take(_PATH.name)
    return result


READING_MODULES.add("torch.serialization")
_PATH = FastPath("torch.load", "torch")  # It is tested on the first file of each outline.
_LOAD = hooks.hook(torch.serialization, "load", _load)
_WATCH = CodeWatch(
    Calls((_LOAD,), inside=("torch.serialization", "torch._weights_only_unpickler")),
    Calls(entries=(Entry(vars(torch._utils), "_rebuild_tensor_v2"),), inside=("torch._utils",)),
)
