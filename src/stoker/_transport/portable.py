"""Any platform: named shared memory from the standard library, and a watching thread."""

import contextlib
import errno
import mmap
import os
import shutil
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory

from stoker._transport.segment import PAGE, Handle, Segment, round_up
from stoker._util.errors import StokerError
from stoker._util.sizes import format_bytes


class SharedMemoryFull(StokerError, OSError):
    """The error for a full /dev/shm. A worker never blames an `OSError` on its batch."""


class _Memory(SharedMemory):
    """Named shared memory that may be dropped while a batch still uses it."""

    def __del__(self) -> None:
        # A batch may outlive this object; the mapping then closes with the batch.
        with contextlib.suppress(BufferError, OSError):
            self.close()


class _Named(Segment):
    """A segment of named shared memory."""

    def __init__(self, memory: _Memory, size: int) -> None:
        assert memory.buf is not None and isinstance(memory.buf.obj, mmap.mmap)
        super().__init__(memoryview(memory.buf.obj)[:size])
        self.name = memory.name
        self._memory: _Memory | None = memory
        # The mapping has a descriptor of its own, and `close` cannot get past a live mapping.
        if (spare := getattr(memory, "_fd", -1)) >= 0:
            os.close(spare)
            memory._fd = -1  # type: ignore[attr-defined]

    def detach(self) -> None:
        self._memory = None

    def unshare(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            with contextlib.suppress(FileNotFoundError):
                memory.unlink()


def _reserve(memory: _Memory) -> None:
    """Take the pages now: a later write to one that /dev/shm has no room for is a bus error."""
    try:
        os.posix_fallocate(memory._fd, 0, memory.size)  # type: ignore[attr-defined]
    except OSError as error:
        memory.unlink()
        if error.errno != errno.ENOSPC:
            raise
        total, _, free = shutil.disk_usage("/dev/shm")
        raise SharedMemoryFull(
            f"/dev/shm is full: the loader needs {format_bytes(memory.size)} more, and "
            f"{format_bytes(free)} of {format_bytes(total)} are free. It uses /dev/shm only where "
            "memfd_create is forbidden or STOKER_PLATFORM is set. Enlarge it (docker run "
            "--shm-size), or load less at once: a smaller memory= or batch, or num_workers=0."
        ) from None


def _watch(lifeline: socket.socket, report: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while lifeline.recv(1):
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            stacks = ("".join(traceback.format_stack(frame)[::-1]) for frame in frames.values())
            text = "".join(f"Thread (most recent call first):\n{stack}\n" for stack in stacks)
            report.sendall(text.encode(errors="replace"))
    os._exit(1)


def _free_the_trackers_lock() -> None:
    """Another thread's loader may have held it at the fork, and every new mapping takes it."""
    resource_tracker._resource_tracker._lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_the_trackers_lock)


class Portable:
    """The platform that needs nothing but the standard library."""

    name = "portable"
    shared_loans = most_loans = 8  # Each mapping holds a descriptor.

    def __init__(self, can_fork: bool) -> None:
        self.can_fork = can_fork
        # This process removes names after a crash. It starts first, so that the workers share it.
        if os.name == "posix":
            resource_tracker.ensure_running()

    def create(self, size: int) -> Segment:
        size = round_up(size, PAGE)
        memory = _Memory(create=True, size=size)
        if sys.platform == "linux":
            _reserve(memory)
        return _Named(memory, size)

    def attach(self, handle: Handle, descriptor: Callable[[], int], private: bool) -> Segment:
        segment = _Named(_Memory(handle.name), handle.size)
        return Segment(memoryview(bytearray(segment.view))) if private else segment

    def tie_to_parent(self, lifeline: socket.socket, report: socket.socket) -> None:
        lifeline.setblocking(True)
        threading.Thread(target=_watch, args=(lifeline, report), daemon=True).start()

    def ask_for_stack(self, pid: int, lifeline: socket.socket) -> None:
        lifeline.send(b"?")
