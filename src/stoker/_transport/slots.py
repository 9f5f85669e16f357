"""The shared-memory slots that batches arrive in, each reused once the loop has dropped it."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker._transport.platform import Platform
from stoker._transport.segment import Segment, round_up
from stoker._util import interrupts

_HEADROOM = 1.25  # Costs nothing until it is written to, and spares ragged batches a new slot.
_LARGE_SAMPLE, _SLOW_SECONDS_A_BYTE = 32e6, 1e-8
_KEPT_AFTER = 3  # Batches after which a field that is still held counts as kept.


def new_slot_id() -> int:
    """Unique across processes, since a worker makes a slot when none fits."""
    return int.from_bytes(os.urandom(7), "little") + 1


def slot_capacity(nbytes: int) -> int:
    return round_up(int(nbytes * _HEADROOM), 1 << 16)


def is_worth_keeping(batch_bytes: int, batch_rows: int, rows: int, seconds: float) -> bool:
    """Whether to keep a batch's memory for the next, given that `rows` of it took `seconds`.

    Fresh pages cost a millisecond a MB, and several in a virtual machine. Only a sample as large as
    a volume, and slow anyway, is worth that.
    """
    sample_bytes = batch_bytes / max(1, batch_rows)
    return sample_bytes < _LARGE_SAMPLE or seconds < rows * sample_bytes * _SLOW_SECONDS_A_BYTE


class Slot:
    """The shared memory of one batch.

    A loan is a large field that the loop reads in place. The slot is free again once the engine
    has released it and every loan has ended.
    """

    def __init__(self, pool: "SlotPool", slot_id: int, segment: Segment) -> None:
        self.id = slot_id
        self.segment = segment
        self.on_free: Callable[[], None] | None = None
        self.unpin: Callable[[], None] | None = None  # Set while a device has the pages locked.
        self.loans: dict[int, tuple[weakref.ref[Any], int]] = {}
        self.reusable = True
        self.seen_by_child = False
        self.kept = False
        self.lent_at = 0
        self._lent_fields = 0
        self._pool = pool
        self._claims = {-1}  # The engine's, and each loan's offset.

    def lend(self, offset: int, count: int) -> np.ndarray | None:
        """Bytes that hold the slot for as long as they live, or None if the caller must copy."""
        if not self.loans and not self._pool.start_loan(self):
            return None
        owner = np.frombuffer(self.segment.view, np.uint8, count, offset)
        self._claims.add(offset)
        self._lent_fields += 1
        self.loans[offset] = (
            weakref.ref(owner, interrupts.callback(self._end_loan, offset)),
            count,
        )
        return owner

    def release(self) -> None:
        """The engine has no further use for the slot."""
        self._drop_claim(-1)

    def claim(self) -> None:
        self._claims = {-1}
        self._lent_fields = 0
        self.kept = False
        self.on_free = None

    def partly_freed(self) -> bool:
        return not self.kept and len(self.loans) < self._lent_fields

    def discard_unlent(self) -> None:
        """Free the pages of the fields that are gone, so that a kept field costs only itself."""
        self.kept = True
        if self.seen_by_child or self.unpin or -1 in self._claims:
            return
        start = 0
        for offset, (_, count) in [*sorted(self.loans.copy().items()), (self.segment.size, (0, 0))]:
            self.segment.discard(start, offset - start)
            start = offset + count

    def _end_loan(self, offset: int) -> None:
        # Runs wherever a tensor dies: in any thread, or in a forked child.
        if self._pool.pid == _pid:
            _, count = self.loans.pop(offset)
            if self.kept and not (self.seen_by_child or self.unpin):
                self.segment.discard(offset, count)
            self._drop_claim(offset)

    def _drop_claim(self, claim: int) -> None:
        self._claims.discard(claim)
        if not self._claims and self._pool.end_use(self) and self.on_free is not None:
            on_free, self.on_free = self.on_free, None
            on_free()


class SlotPool:
    """A loader's slots. It grows, or has batches copied, but never waits for the loop."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.pid = _pid
        self.shared: dict[int, Slot] = {}  # Those that workers may have mapped.
        self.withdrawals = 0  # Changes whenever a slot leaves `shared`.
        self.closed = False
        self._idle: dict[int, Slot] = {}
        self._busy: dict[int, Slot] = {}
        self._lent: dict[int, Slot] = {}
        self._loans_made = 0
        _pools.add(self)

    def take(self, nbytes: int) -> Slot | None:
        """An idle slot that suits a batch of this size."""
        idle = self._idle.copy().values()
        for slot in reversed(idle):
            if nbytes <= slot.segment.size <= 4 * slot_capacity(nbytes) and self._unidle(slot):
                slot.claim()
                self._busy[slot.id] = slot
                return slot
        outgrown = next((slot for slot in idle if slot.segment.size < nbytes), None)
        if outgrown is not None and self._unidle(outgrown):
            self._drop(outgrown)
        return None

    def grow(self, nbytes: int, room: int) -> Slot:
        """A new slot. Other loaders lose their idle ones if those exceed `room`."""
        others = [pool for pool in _pools if pool is not self]
        if sum(pool.idle_bytes() for pool in others) > room:
            for pool in others:
                pool.trim(0)
        return self.adopt(new_slot_id(), self.platform.create(slot_capacity(nbytes)))

    def adopt(self, slot_id: int, segment: Segment) -> Slot:
        slot = self.shared[slot_id] = self._busy[slot_id] = Slot(self, slot_id, segment)
        return slot

    def start_loan(self, slot: Slot) -> bool:
        if len(self._lent) >= self.platform.most_loans:
            return False
        self._loans_made += 1
        slot.lent_at = self._loans_made
        self._lent[slot.id] = slot
        _on_loan.add(slot)
        if len(self._lent) > _KEPT_AFTER:
            self._review_loans()
        return True

    def _review_loans(self) -> None:
        held = [slot for slot in self.shared.copy().values() if slot.loans]
        held.sort(key=lambda slot: slot.lent_at)
        for age, slot in enumerate(reversed(held)):
            if slot.lent_at <= self._loans_made - _KEPT_AFTER and slot.partly_freed():
                slot.discard_unlent()
            if age >= self.platform.shared_loans:
                slot.discard_unlent()
                self._withdraw(slot)

    def end_use(self, slot: Slot) -> bool:
        """Take a slot back; false if another thread just did."""
        if self._busy.pop(slot.id, None) is None:
            return False
        self._lent.pop(slot.id, None)
        _on_loan.discard(slot)
        if slot.reusable and not self.closed:
            self._idle[slot.id] = slot
        else:
            self._drop(slot)
        return True

    def idle_bytes(self) -> int:
        return int(sum(slot.segment.size for slot in self._idle.copy().values()) / _HEADROOM)

    def trim(self, keep_bytes: int, keep_count: int = 0) -> None:
        """Drop the longest idle slots until either limit is met."""
        while len(self._idle) > keep_count and self.idle_bytes() > keep_bytes:
            slot = next(iter(self._idle.copy().values()), None)
            if slot is not None and self._unidle(slot):
                self._drop(slot)

    def close(self) -> None:
        """Free all that the loop does not hold; the rest goes as the loop lets go of it."""
        if self.pid != _pid:
            return
        self.closed = True
        self.trim(0)
        for slot in self.shared.copy().values():
            if slot.loans:
                slot.discard_unlent()
                self._withdraw(slot)

    def _unidle(self, slot: Slot) -> bool:
        return self._idle.pop(slot.id, None) is not None

    def _withdraw(self, slot: Slot) -> None:
        slot.reusable = False
        if self.shared.pop(slot.id, None):
            slot.segment.unshare()
            self.withdrawals += 1

    def _drop(self, slot: Slot) -> None:
        if slot.unpin is not None:
            slot.unpin()
        if not slot.seen_by_child:
            slot.segment.discard(0, slot.segment.size)  # At once, whoever still maps it.
        self._withdraw(slot)

    def mark_loans_inherited(self) -> None:
        for slot in self._lent.copy().values():
            if slot.loans:
                slot.seen_by_child, slot.reusable = True, False

    def disown(self) -> None:
        """In a forked child: keep nothing mapped but the batches that it can see."""
        for slot in self.shared.values():
            slot.segment.detach()
            slot.segment = Segment(memoryview(bytearray()))
        self.shared.clear()
        self._idle.clear()


_pid = os.getpid()
_on_loan: set[Slot] = set()  # They outlive their loader, to free each field as it dies.
_pools: "weakref.WeakSet[SlotPool]" = weakref.WeakSet()


def _mark_loans_inherited() -> None:
    for pool in list(_pools):
        pool.mark_loans_inherited()


def _disown_all() -> None:
    global _pid
    _pid = os.getpid()
    for pool in list(_pools):
        pool.disown()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_mark_loans_inherited,
        after_in_parent=_mark_loans_inherited,
        after_in_child=_disown_all,
    )
