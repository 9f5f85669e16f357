"""Pinning a batch and moving it to a device, one batch ahead of the loop."""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from stoker._torch_private import pin
from stoker._transport.slots import Slot


class Stager:
    def __init__(self, ahead: bool) -> None:
        self._executor = ThreadPoolExecutor(1, "stoker-pin") if ahead else None

    def start(self, batch: Any, slot: Slot | None) -> Any:
        """Begin staging. `slot` stays lent for as long as `batch` is referred to."""
        if self._executor is not None:
            return self._executor.submit(pin, batch)
        future: Future[Any] = Future()
        future.set_result(pin(batch))
        return future

    def finish(self, staged: Any) -> Any:
        return staged.result()

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()


def stager_for(pin_memory: bool, pin_memory_device: str, device: Any, ahead: bool) -> Stager | None:
    """None if batches are handed over as they are. `ahead`: the loader has workers."""
    if pin_memory and pin_memory_device:
        warnings.warn("pin_memory_device is deprecated, and is ignored.", stacklevel=2)
    if pin_memory and not torch.cuda.is_available():
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found, then device pinned "
            "memory won't be used.",
            stacklevel=2,
        )
        return None
    return Stager(ahead) if pin_memory else None
