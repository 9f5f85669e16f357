"""Settings of torch under which a call does something else than usual. Some names are private."""

import sys
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

from stoker._speedups.runtime.watches import has_own_methods
from stoker._transport.serialization import is_dense

_ANY_TENSOR = torch.empty(0, device="cpu")
_are_transforms_active = torch._C._are_functorch_transforms_active


def calls_are_redirected() -> bool:
    """Whether a mode is active, as after `set_default_device`, for fake tensors or in `vmap`."""
    has_mode = torch.overrides.has_torch_function((_ANY_TENSOR,))
    return bool(has_mode or torch._C._len_torch_dispatch_stack() or _are_transforms_active())


def is_plain_tensor(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is a tensor of that dtype, and nothing but numbers in host memory."""
    if type(value) is not torch.Tensor or value.dtype is not dtype or not is_dense(value):
        return False
    is_recorded = value.requires_grad or forward_ad._current_level >= 0 or torch._C._is_tracing()
    return not (is_recorded or value.is_neg())


def is_customised(transform: Any) -> bool:
    """Whether calling it runs a forward hook, or a method that is not its class's."""
    own = vars(transform)
    if "_forward_hooks" not in own:
        return False  # It is no module.
    hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or has_own_methods(transform)
    return bool(hooks or _module._global_forward_hooks or _module._global_forward_pre_hooks)


def loading_is_customised() -> bool:
    """Whether `torch.load` has been told to map files, to skip their data, or where to put it."""
    config = sys.modules.get("torch.utils.serialization.config")
    local = getattr(torch.serialization, "_serialization_tls", None)
    if torch.serialization._package_registry[0][2] is not torch.serialization._cpu_deserialize:
        return True
    return bool((config and config.load.mmap) or getattr(local, "skip_data", False))
