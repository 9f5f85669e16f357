"""torchaudio's resampling kernels, windows and filter banks, made once and copied for each call."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torchaudio.compliance import kaldi
from torchaudio.functional import functional

from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.paths import FastPath, are_same
from stoker._speedups.runtime.watches import Calls, CodeWatch

_MOST_BYTES = 32 << 20  # In all. Random rates would make new kernels without end.
_MOST_TABLES = 256
_PLAIN = {int, float, str, bool, type(None), torch.dtype, torch.device}

_PATH = FastPath("audio filters", "torchaudio")
_lock = threading.Lock()
_tables: OrderedDict[Any, tuple[Any, int]] = OrderedDict()  # With their sizes, the oldest first.


def _parts(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple else (result,)


def _copy(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_copy, result))
    return result.clone() if isinstance(result, torch.Tensor) else result


def _are_same(ours: Any, theirs: Any) -> bool:
    return all(map(are_same, _parts(ours), _parts(theirs)))


def _keep(key: Any, result: Any) -> None:
    tensors = [part for part in _parts(result) if isinstance(part, torch.Tensor)]
    size = sum(tensor.nbytes for tensor in tensors)
    is_plain = all(type(tensor) is torch.Tensor and tensor.is_cpu for tensor in tensors)
    # Not waiting, since a fork may have left the lock held.
    if is_plain and size <= _MOST_BYTES and _lock.acquire(blocking=False):
        try:
            _tables[key] = _copy(result), size
            while len(_tables) > _MOST_TABLES or sum(s for _, s in _tables.values()) > _MOST_BYTES:
                _tables.popitem(last=False)
        finally:
            _lock.release()


def _make_once(module: ModuleType, name: str, warns: Callable[..., Any] | None = None) -> None:
    """Hook a function of plain values. `warns(result, arguments)` tells a call that must run."""

    def fast(*arguments: Any) -> Any:
        has_modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
        if has_modes or not _PLAIN.issuperset(map(type, arguments)):
            return NotImplemented
        if not (watch.holds() and _PATH.is_on()):
            return NotImplemented
        # Threads divide a tensor, and the end of each part is computed by other instructions.
        settings = torch.get_default_dtype(), torch.get_num_threads()
        key = name, repr(arguments), settings, torch.is_autocast_enabled("cpu")
        if (found := _tables.get(key)) is not None:
            return _PATH.checked(_copy(found[0]), lambda: original(*arguments), _are_same)
        result = original(*arguments)
        if warns is None or not warns(result, arguments):
            _keep(key, result)
        return result

    fast.__signature__ = inspect.signature(getattr(module, name))  # type: ignore[attr-defined]
    original = hooks.hook(module, name, fast)
    watch = CodeWatch(Calls((original,), inside=("torchaudio.",)))


_make_once(
    functional,
    "_get_sinc_resample_kernel",
    lambda _, arguments: "sinc_interpolation" in arguments or "kaiser_window" in arguments,
)
_make_once(functional, "melscale_fbanks", lambda bank, _: (bank.amax(0) == 0).any())
_make_once(functional, "linear_fbanks")
_make_once(functional, "create_dct")
_make_once(kaldi, "get_mel_banks")
_make_once(kaldi, "_feature_window_function")
