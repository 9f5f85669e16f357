"""Every call that stoker makes to an accelerator. Tests put a stand-in in a copier's place."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from stoker._util import torch_private
from stoker._util.errors import StokerError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device's context.


class Transfer:
    """Copies that run on a side stream."""

    def __init__(self, copies: list[torch.Tensor], stream: Any) -> None:
        self._copies = copies
        self._device = stream.device
        self._end = stream.record_event()

    def has_ended(self) -> bool:
        return self._end.query()

    def wait(self) -> None:
        self._end.synchronize()

    def receive(self) -> list[torch.Tensor]:
        """The copies, safe to use on the caller's stream. The host does not wait."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._end)
        copies, self._copies = self._copies, []
        for tensor in copies:
            tensor.record_stream(stream)  # Or the side stream could reuse it too early.
        return copies


class DeviceCopier:
    """The calls that pin memory and copy it to one device."""

    def __init__(self, device: torch.device) -> None:
        self.can_register = device.type == "cuda"
        self._device = device
        self._stream: Any = None

    def thread_initializer(self) -> Callable[[], None]:
        """A new thread starts on device 0, where pinning would make a context for every rank."""
        module, index = getattr(torch, self._device.type), self._device.index
        index = module.current_device() if index is None else index

        def enter() -> None:
            torch.set_num_threads(1)  # As in torch's pinning thread, or each copy takes every core.
            module.set_device(index)

        return enter

    def pin(self, batch: Any) -> Any:
        return torch_private.pin(batch)

    def register(self, address: int, size: int) -> None:
        with torch.cuda.device(self._device):
            status = torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)
            if int(status):
                # CUDA keeps the error, and torch would raise it at the loop's next kernel.
                with contextlib.suppress(RuntimeError):
                    torch.zeros(1, device=self._device).add_(1)
                raise torch.cuda.CudaError(int(status))

    def unregister(self, address: int) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def send(self, tensors: list[torch.Tensor]) -> Transfer:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            try:
                copies = [tensor.to(self._stream.device, non_blocking=True) for tensor in tensors]
            except BaseException:
                self._stream.synchronize()  # Earlier copies are still reading the slot.
                raise
        return Transfer(copies, self._stream)


def accelerator_type() -> str | None:
    if not hasattr(torch, "accelerator"):
        return "cuda" if torch.cuda.is_available() else None
    current = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if current is None else current.type


def copier_for(device: torch.device) -> DeviceCopier | None:
    """None for a device that has no use for pinned memory."""
    module: Any = getattr(torch, device.type, None)
    if hasattr(module, "device_count") and (device.index or 0) >= module.device_count():
        raise StokerError(
            f'device="{device}" is not available: torch finds {module.device_count()} '
            f"{device.type} devices"
        )
    can_pin = device.type != "mps" and device.type == accelerator_type()
    return DeviceCopier(device) if can_pin else None
