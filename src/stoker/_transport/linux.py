"""Linux: unnamed shared memory, and signals that reach a process stuck in C code."""

import ctypes
import os
import signal
import socket
from collections.abc import Callable

from stoker._system import memfd
from stoker._system.mapping import map_part
from stoker._system.stacks import arm_stack_dumps, request_stack
from stoker._transport.segment import PAGE, WARMED_BYTES, Handle, Segment, copy_bytes, round_up

_MADV_REMOVE, _MADV_POPULATE_READ = 9, 22
_F_SETSIG = 10
_WORTH_A_CALL = 1 << 18
_WORTH_A_DESCRIPTOR = 16 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.pwrite.restype = ctypes.c_ssize_t
_libc.pwrite.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Memfd(Segment):
    """A segment of a file that has no name, so the kernel frees it however a process ends."""

    def __init__(self, descriptor: int, size: int, private: bool = False) -> None:
        try:
            super().__init__(map_part(descriptor, 0, size, writable=True, private=private))
        except OSError as error:
            os.close(descriptor)
            text = f"cannot map {size} bytes of shared memory: {error.strerror}"
            raise OSError(error.errno, text) from None
        self.descriptor = descriptor
        self._warm = bytearray(size // PAGE + 1)

    def warm(self, offset: int, count: int) -> None:
        first, last = offset // PAGE, (offset + count - 1) // PAGE
        if count > WARMED_BYTES and self._warm.find(0, first, last + 1) >= 0:
            self._warm[first : last + 1] = b"\1" * (last + 1 - first)
            # Maps many pages a step, and writably. Kernels before 5.14 refuse, which is harmless.
            length = (last + 1 - first) * PAGE
            _libc.madvise(self.address + first * PAGE, length, _MADV_POPULATE_READ)

    def write(self, offset: int, source: int, count: int) -> None:
        if count >= _WORTH_A_CALL and self.descriptor is not None and self._is_hole(offset + PAGE):
            # The kernel zeroes a new page that is faulted in, but not one that is written whole.
            written = max(0, _libc.pwrite(self.descriptor, source, count, offset))
            offset, source, count = offset + written, source + written, count - written
        if count > WARMED_BYTES:
            self.warm(offset, count)
        copy_bytes(self.address + offset, source, count)

    def _is_hole(self, offset: int) -> bool:
        page, resident = offset // PAGE, ctypes.c_ubyte(1)
        if not self._warm[page]:
            _libc.mincore(self.address + page * PAGE, 1, ctypes.byref(resident))
        return not resident.value & 1

    def settle(self) -> None:
        if self.size < _WORTH_A_DESCRIPTOR:
            self.detach()

    def discard(self, offset: int, count: int) -> None:
        start, end = round_up(offset, PAGE), (offset + count) // PAGE * PAGE
        if end > start:
            _libc.madvise(self.address + start, end - start, _MADV_REMOVE)

    def detach(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Linux:
    """The platform of Linux, where `memfd_create` is allowed."""

    name = "linux"
    can_fork = True
    shared_loans = 16

    def __init__(self) -> None:
        page = self.create(PAGE)
        page.detach()
        frees_pages = _libc.madvise(page.address, PAGE, _MADV_REMOVE) == 0
        # The first is far below the kernel's limit of 65,530 mappings. Where no part of a slot can
        # be freed, as on gVisor, each kept field holds its whole batch, so few are lent.
        self.most_loans = 8192 if frees_pages else 8

    def create(self, size: int) -> Segment:
        size = round_up(size, PAGE)
        descriptor = memfd.create("stoker")
        assert descriptor is not None
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            raise
        return _Memfd(descriptor, size)

    def attach(self, handle: Handle, descriptor: Callable[[], int], private: bool) -> Segment:
        return _Memfd(descriptor(), handle.size, private)

    def tie_to_parent(self, lifeline: socket.socket, report: socket.socket) -> None:
        import fcntl

        # The kernel itself kills this process when the other end closes. A parent-death
        # signal would also fire when only the thread that started the process ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        try:
            lifeline.recv(1)
        except BlockingIOError:
            arm_stack_dumps(report.fileno())
        else:
            os._exit(1)

    def ask_for_stack(self, pid: int, lifeline: socket.socket) -> None:
        request_stack(pid)
