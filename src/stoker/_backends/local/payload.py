"""Pickling the jobs once for all workers that are not forked from the trainer."""

import contextlib
import io
import mmap
import os
import pickle
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Sequence
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NamedTuple

import cloudpickle
import numpy as np
import torch

from stoker._backends.local.main_module import MainScript
from stoker._inspect.unpicklable import find_unpicklable
from stoker._protocol.messages import WorkerSpec
from stoker._transport.classes import MAIN_MODULES, has_name, remember_origin
from stoker._transport.platform import Platform
from stoker._transport.segment import round_up
from stoker._transport.serialization import ALIGNMENT, INLINE_BYTES, Deserializer, storage_bytes
from stoker._util.errors import UnpicklableError
from stoker._util.patching import attribute_set, items_set
from stoker._util.torch_private import reduce_shared_storage

_inherited: list[int] = []


class _InheritedDescriptor(NamedTuple):
    """A descriptor that travels beside the payload."""

    number: int

    def detach(self) -> int:
        return _inherited[self.number]


class NeedsTarget(Exception):
    """On Windows, a lock or pipe can be pickled only for one given process."""


class _Start:
    """Stands in for a starting process: locks and shared values pickle only during one."""

    DupFd = _InheritedDescriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        if sys.platform == "win32":
            raise NeedsTarget
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def _storage_from(elements: np.ndarray) -> torch.UntypedStorage:
    if elements.nbytes < INLINE_BYTES:
        return torch.from_numpy(elements).clone().untyped_storage()
    return torch.from_numpy(elements).untyped_storage()


def _reduce_code(code: types.CodeType) -> Any:
    """cloudpickle drops the file's name, without which no error could show its line."""
    make, parts = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
    return make, tuple(code.co_filename if part == "<dynamic-code>" else part for part in parts)


def _can_map_again(array: Any) -> bool:
    """Whether a `memmap` is a whole mapping of a file that holds all of its changes."""
    whole = isinstance(array.base, mmap.mmap) and array.mode != "c"
    return bool(whole and array.filename and os.path.exists(array.filename))


class _Pickler(cloudpickle.Pickler):
    """multiprocessing's rules first; by value only what a new process could not import."""

    dispatch_table: ClassVar[Any] = ChainMap(
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(self, script: MainScript | None) -> None:
        self._file = io.BytesIO()
        self._buffers: list[memoryview] = []
        super().__init__(self._file, 5, buffer_callback=self._keep_inline)
        self.modules: dict[str, None] = {}
        self.classes: list[type] = []
        self.shared: list[torch.UntypedStorage] = []
        self.loads_once = False
        self._script = script

    def pieces(self, value: Any) -> list[memoryview]:
        """The pickle of `value`, and then each of its large buffers, for `unpickle`."""
        self.dump(value)
        self.dump([(kind, id(kind)) for kind in self.classes])
        buffers, self._buffers = self._buffers, []  # The pickler lasts until a collection.
        self.clear_memo()
        return [self._file.getbuffer(), *buffers]

    def _keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= INLINE_BYTES:
            self._buffers.append(raw)
        return raw.nbytes < INLINE_BYTES

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or isinstance(value, type):
            return self._reduce_definition(value)
        if kind is types.CodeType:
            return _reduce_code(value)
        if kind is types.ModuleType:
            self.modules[value.__name__] = None
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            self.loads_once = True  # torch counts one user for each handle on a device's memory.
        elif kind is torch.UntypedStorage and value.device.type == "cpu":
            if value.is_shared():
                self.shared.append(value)
                return reduce_shared_storage(value)
            # torch would move it to /dev/shm, at a descriptor for each tensor.
            return _storage_from, (storage_bytes(value).numpy(),)
        elif kind is np.memmap and _can_map_again(value):
            mode, order = "r" if value.mode == "r" else "r+", "F" if np.isfortran(value) else "C"
            return np.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
        elif kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")  # cloudpickle would read all of it.
        return NotImplemented

    def _reduce_definition(self, definition: Any) -> Any:
        module = definition.__module__
        if module in MAIN_MODULES:
            if self._script is not None and self._script.defines(definition):
                return NotImplemented
        elif has_name(definition):
            self.modules[module] = None
        # In a spawned rank the script is `__mp_main__`, which cloudpickle takes for importable.
        with items_set(sys.modules, {module: None} if module == "__mp_main__" else {}):
            reduced = super().reducer_override(definition)
        if reduced is not NotImplemented and isinstance(definition, type):
            self.classes.append(definition)
        return reduced


class Payload:
    """The jobs in one segment. Workers map it copy-on-write, so large arrays are held once."""

    def __init__(
        self,
        specs: Sequence[WorkerSpec],
        platform: Platform,
        script: MainScript | None,
        target: Any = None,
    ) -> None:
        def try_dump(value: Any) -> None:
            with contextlib.closing(self._start):
                _Pickler(script).dump(value)

        self._start, pickler = _Start(), _Pickler(script)
        with attribute_set(context._tls, "spawning_popen", target or self._start):  # type: ignore[attr-defined]
            try:
                buffers = pickler.pieces(list(specs))
            except NeedsTarget:
                raise
            except Exception as error:
                advice = "Or use num_workers=0."
                raise explain_refusal(specs, try_dump, error, "a worker process", advice) from error
        self.serves_all = target is None and not pickler.loads_once
        self.modules = list(pickler.modules)
        self._shared = pickler.shared  # Their files last only while something holds them.
        pieces, self.nbytes = [], 0
        for buffer in buffers:
            pieces.append((self.nbytes, buffer.nbytes))
            self.nbytes += round_up(buffer.nbytes, ALIGNMENT)
        self._segment = platform.create(self.nbytes)
        for (offset, count), buffer in zip(pieces, buffers, strict=True):
            self._segment.view[offset : offset + count] = buffer
        handle, own = self._segment.share()
        self.manifest = handle, pieces, len(self._start.descriptors)
        self.descriptors = [*own, *self._start.descriptors]

    def close(self) -> None:
        self._start.close()
        self._shared.clear()
        self._segment.unshare()


def explain_refusal(
    specs: Sequence[WorkerSpec],
    dump: Callable[[Any], None],
    error: Exception,
    target: str,
    advice: str,
) -> UnpicklableError:
    """Name the part of the jobs that `dump` refuses, and the fix."""
    for spec in specs:
        for name, root in (spec.roots() | {"worker_init_fn": spec.worker_init_fn}).items():
            try:
                dump(root)
            except Exception as refusal:
                path, part = find_unpicklable(name, root, dump)
                return UnpicklableError(
                    f"{path}, a {type(part).__name__}, cannot be sent to {target} "
                    f"({type(refusal).__name__}: {refusal}). Create it in the worker instead: on "
                    "first use in __getitem__, or in worker_init_fn. Or leave it out in "
                    f"__getstate__. {advice}",
                    path=path,
                )
    return UnpicklableError(f"the dataset cannot be sent to {target}: {error}", path="dataset")


def load(manifest: Any, platform: Platform, descriptor: Callable[[], int]) -> list[WorkerSpec]:
    """A payload's jobs. Its segment's descriptor comes first, and then the inherited ones."""
    handle, pieces, inherited = manifest
    segment = platform.attach(handle, descriptor, private=True)
    segment.detach()
    _inherited[:] = [descriptor() for _ in range(inherited)]
    return unpickle([segment.view[start : start + count] for start, count in pieces], [])


def unpickle(pieces: list[Any], left_out: list[Any]) -> Any:
    """The value that `_Pickler.pieces` was given. `left_out` has what travelled beside it."""
    unpickler = Deserializer(io.BytesIO(pieces[0]), buffers=pieces[1:])
    unpickler.values = left_out
    value = unpickler.load()
    for kind, trainer_id in unpickler.load():
        remember_origin(kind, trainer_id)
    return value
