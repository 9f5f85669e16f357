"""Pinning a batch and moving it to a device, one batch ahead of the loop."""

import contextlib
import functools
import os
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from stoker._transport.device_copier import DeviceCopier, Transfer, accelerator_type, copier_for
from stoker._transport.slots import Slot
from stoker._transport.to_device import place, tensors_of
from stoker._util.errors import StokerError, warn

_MOST_TRANSFERS = 3  # Each holds a slot, so a slow device must not let them pile up.


class _Pinning:
    """A batch that is being pinned, perhaps in a thread."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.future: Future[None] | None = None

    def pin(self, copier: DeviceCopier) -> None:
        self.batch = copier.pin(self.batch)  # This frees the slot.


class _Copying(NamedTuple):
    """A batch that is being copied from its slot to the device."""

    batch: Any  # On the host. Its containers may come to hold the copies, and reach the user.
    sources: list[torch.Tensor]  # While these are referred to, their slot is not reused.
    transfer: Transfer


class Stager:
    """The default way to a device: torch pins each batch, in a thread if there are workers.

    Pinned memory from torch's allocator is safe to hand out: torch tracks copies from it.
    """

    def __init__(
        self, copier: DeviceCopier | None, device: torch.device | None, ahead: bool
    ) -> None:
        self._copier = copier  # None where nothing is pinned.
        self._device = device
        self._ahead = ahead
        self._thread: ThreadPoolExecutor | None = None
        self._pid = os.getpid()

    def start(self, batch: Any, slot: Slot | None) -> Any:
        """Begin staging. `slot` stays lent for as long as `batch` is referred to."""
        if slot is not None and slot.unpin is not None:
            slot.unpin()  # Or torch would take the batch for pinned, and hand the slot out.
        staged = _Pinning(batch)
        if self._copier is not None and self._ahead:
            if self._thread is None:  # Not earlier: the workers are forked first.
                enter = self._copier.thread_initializer()
                self._thread = ThreadPoolExecutor(1, "stoker-pin", enter)
            staged.future = self._thread.submit(staged.pin, self._copier)
        return staged

    def finish(self, staged: Any) -> Any:
        """The batch as the loop gets it."""
        try:
            if staged.future is not None:
                staged.future.result()
            elif self._copier is not None:
                staged.pin(self._copier)
        except RuntimeError as error:
            if self._copier is not None:
                self._copier = None
                warn(f"Pinning a batch failed, so batches stay unpinned from here on: {error}")
        if self._device is None:
            return staged.batch
        return place(staged.batch, self._device, self._move)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        # Only from torch's pinned memory may a copy go on after the batch is dropped.
        return tensor.to(self._device, non_blocking=self._copier is not None and tensor.is_pinned())

    def close(self) -> None:
        if self._thread is not None and self._pid == os.getpid():
            self._thread.shutdown(wait=False, cancel_futures=True)


class DirectStager(Stager):
    """A stager that pins each slot once, and copies straight from it on a side stream.

    A pinned slot must never reach the user, whose own copy from it nothing would track.
    """

    def __init__(self, copier: DeviceCopier, device: torch.device) -> None:
        super().__init__(copier, device, ahead=True)
        self._direct = copier
        self._works = True
        self._notice: str | None = None
        self._copying: deque[_Copying] = deque()

    def start(self, batch: Any, slot: Slot | None) -> Any:
        self._reap(_MOST_TRANSFERS - 1)
        # After a failure, such as a full device, torch's way raises it in the batch's turn.
        with contextlib.suppress(RuntimeError):
            if slot is not None and _cover(tensors := tensors_of(batch), slot) and self._pin(slot):
                self._copying.append(_Copying(batch, tensors, self._direct.send(tensors)))
                return self._copying[-1]
        return super().start(batch, slot)

    def finish(self, staged: Any) -> Any:
        if self._notice is not None:  # Not in `start`, where an exception would spoil the epoch.
            notice, self._notice = self._notice, None
            warn(notice)
        if not isinstance(staged, _Copying):
            return super().finish(staged)
        assert self._device is not None
        copies = iter(staged.transfer.receive())
        self._reap(_MOST_TRANSFERS)
        return place(staged.batch, self._device, lambda _: next(copies))

    def _reap(self, most: int) -> None:
        """Let go of the batches whose copies have ended, and wait until at most `most` are left."""
        copying = self._copying
        while copying and (len(copying) > most or copying[0].transfer.has_ended()):
            copying[0].transfer.wait()
            copying.popleft()

    def _pin(self, slot: Slot) -> bool:
        if slot.unpin is None:
            if not self._works:
                return False
            try:
                self._direct.register(slot.segment.address, slot.segment.size)
            except RuntimeError as error:
                self._works = False
                self._notice = f"Pinning shared memory failed, so torch pins a copy: {error}"
                return False
        # The loaders of a Zip share their slots, and the last to copy from one answers for it.
        slot.unpin = functools.partial(self._unpin, slot)
        _last_users[slot] = self
        return True

    def _unpin(self, slot: Slot) -> None:
        if _last_users.pop(slot, None) is not None:
            slot.unpin = None
            self._direct.unregister(slot.segment.address)

    def close(self) -> None:
        if self._pid == os.getpid():
            self._reap(0)
            for slot, user in list(_last_users.items()):
                if user is self:
                    self._unpin(slot)
        super().close()


_last_users: dict[Slot, DirectStager] = {}


def _cover(tensors: list[torch.Tensor], slot: Slot) -> bool:
    """Whether all these tensors can be copied on a side stream, and nothing else is in the slot."""
    if any(one.layout is not torch.strided or one.is_nested or one.is_quantized for one in tensors):
        return False  # `record_stream` takes only plain tensors.
    offsets = {tensor.untyped_storage().data_ptr() - slot.segment.address for tensor in tensors}
    return offsets.issuperset(slot.loans.copy())


def stager_for(pin_memory: bool, pin_memory_device: str, device: Any, ahead: bool) -> Stager | None:
    """None if batches are handed over as they are. `ahead`: the loader has workers."""
    if pin_memory and pin_memory_device:
        warnings.warn("pin_memory_device is deprecated, and is ignored.", stacklevel=2)
    target = None if device is None else torch.device(device)
    if target is not None and target.type != "cpu":
        copier = copier_for(target)
        if copier is not None and copier.can_register and ahead and _wants_direct_copies():
            return DirectStager(copier, target)
        return Stager(copier, target, ahead)
    kind = accelerator_type() if pin_memory else None
    if kind not in (None, "mps"):
        return Stager(copier_for(torch.device(str(kind))), None, ahead)
    if pin_memory:
        why = "not supported on MPS now," if kind else "no accelerator is found, then"
        warnings.warn(
            f"'pin_memory' argument is set as true but {why} device pinned memory won't be used.",
            stacklevel=2,
        )
    return None


def _wants_direct_copies() -> bool:
    mode = os.environ.get("STOKER_DEVICE_COPY") or "torch"
    if mode not in ("torch", "direct"):
        raise StokerError(f'STOKER_DEVICE_COPY must be "torch" or "direct", not {mode!r}')
    return mode == "direct"


class OnDevice:
    """One of torch's iterators, with its batches moved."""

    def __init__(self, batches: Iterator[Any], device: Any) -> None:
        self._batches = batches
        self._stager = Stager(None, torch.device(device), ahead=False)

    def __iter__(self) -> "OnDevice":
        return self

    def __next__(self) -> Any:
        return self._stager.finish(self._stager.start(next(self._batches), None))

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]
