"""How much memory this process holds, at a cost that allows asking after every batch."""

import ctypes
import mmap
import os
import re
import sys
import time

from stoker._util.sizes import MB

if sys.platform != "win32":
    import resource

_LINUX = sys.platform == "linux" and os.path.exists("/proc/self/statm")
_FORKED_WITHOUT_EXEC = 0x40
_PRIVATE_MAPPING = re.compile(rb" [-r][-w][-x]p .*?\nPrivate_Dirty: +(\d+)", re.DOTALL)


def footprint() -> tuple[int, int, int]:
    """Return this process's mapped, resident and resident anonymous bytes.

    The last is 0 where the system does not tell it from the pages of mapped files, as on macOS
    and gVisor. The guards that rest on it then stay silent.
    """
    if not _LINUX:
        import psutil

        info = psutil.Process().memory_info()
        return info.vms, info.rss, getattr(info, "private", 0)
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:  # Out of descriptors, which is no reason for a guard to end the job.
        return 0, 0, 0
    mapped, resident, shared = map(int, os.read(descriptor, 128).split()[:3])
    os.close(descriptor)
    anonymous = resident - shared if shared else 0  # Python's own code is always a shared file.
    return mapped * mmap.PAGESIZE, resident * mmap.PAGESIZE, anonymous * mmap.PAGESIZE


def anonymous_bytes() -> int:
    """Return resident memory that no file or shared segment backs. Inherited pages count."""
    return footprint()[2]


def private_bytes() -> int | None:
    """Return the memory that only this process holds, shared segments aside. Takes milliseconds."""
    try:
        with open("/proc/self/smaps_rollup", "rb") as file:
            totals = dict(re.findall(rb"(\w+): +(\d+) kB", file.read()))
        if int(totals.get(b"Pss_Shmem", 1 << 30)) < 4096:
            return int(totals[b"Private_Dirty"]) * 1024
        # The totals count a shared segment as private while nobody else has touched it.
        with open("/proc/self/smaps", "rb") as file:
            return sum(map(int, _PRIVATE_MAPPING.findall(file.read()))) * 1024
    except (OSError, KeyError):
        return None


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, of which only the free bytes are read."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("_", ctypes.c_size_t))


def free_heap_bytes() -> int:
    """Return what glibc's allocator keeps for reuse, or 0 with another allocator."""
    query = getattr(ctypes.CDLL(None), "mallinfo2", None) if _LINUX else None
    if query is None:
        return 0
    query.restype = _MallocInfo
    return query().free


def release_free_heap() -> None:
    """Have glibc's allocator give back the pages that it keeps for reuse."""
    if _LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class PrivateGrowth:
    """Growth of this process's private memory since construction, copy-on-write included.

    New memory shows in a cheap counter. A copied page does not, and finding those means walking
    the page tables, so that is done only when page faults suggest it, in under 1% of the time.
    """

    _TICK = 0.01  # Seconds for which an answer is reused.
    _FAULTS_WORTH_A_WALK = 16 * MB
    _USUAL_WALK_SECONDS = 0.01

    def __init__(self, rest_ratio: float = 150) -> None:
        """After a walk, the next is put off for `rest_ratio` times as long as it took."""
        self._rest_ratio = rest_ratio
        _, resident, self._anonymous = footprint()
        self._growth = self.copied = 0
        self._next_tick = 0.0
        self._next_walk = time.monotonic() + rest_ratio * self._USUAL_WALK_SECONDS
        self._forked = self._anonymous > 0 and _was_forked()
        if self._forked:
            self._unexplained = _faulted_bytes() - resident
            # Just after a fork next to nothing is private, and the walk would cost too much.
            fresh = time.process_time() < 0.05
            self._private = _faulted_bytes() if fresh else private_bytes() or 0

    def bytes(self) -> int:
        now = time.monotonic()
        if now < self._next_tick:
            return self._growth
        _, resident, anonymous = footprint()
        allocated = anonymous - self._anonymous
        if self._forked and now >= self._next_walk:
            unexplained = _faulted_bytes() - resident
            if unexplained - self._unexplained >= self._FAULTS_WORTH_A_WALK:
                self._unexplained = unexplained
                started = time.thread_time()
                if (private := private_bytes()) is not None:
                    self.copied = max(0, private - self._private - allocated)
                self._next_walk = now + self._rest_ratio * (time.thread_time() - started)
        before, self._growth = self._growth, max(0, allocated + self.copied)
        self._next_tick = now + self._TICK * (1 if self._growth > before + MB // 4 else 4)
        return self._growth


def _was_forked() -> bool:
    try:
        with open("/proc/self/stat", "rb", buffering=0) as file:
            return bool(int(file.read(1024).rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _faulted_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
