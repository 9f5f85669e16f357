"""Making a new process a good worker: signals, heap, library threads and cores."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import torch

from stoker._system.memory import free_heap_bytes, release_free_heap
from stoker._util.sizes import MB
from stoker._util.torch_private import keep_collation_out_of_dev_shm

# What a terminal or a scheduler sends to the whole group is for the trainer to act on.
_GROUP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
]
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def group_signals_held() -> Iterator[None]:
    """A process started in here cannot be hit by one before it has set its own handlers."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _do_nothing(number: int, frame: Any) -> None:
    """Unlike SIG_IGN, a handler is not passed on to programs that the dataset starts."""


def outlast_group_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in _GROUP_SIGNALS:
        signal.signal(number, _do_nothing)
    if hasattr(signal, "pthread_sigmask"):
        for number in _GROUP_SIGNALS:
            signal.siginterrupt(number, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)


def refuse_breakpoints() -> None:
    """pdb would find its input closed, and on some versions of Python end the process."""

    def refuse(*arguments: Any, **options: Any) -> None:
        import bdb

        raise bdb.BdbQuit("breakpoint() was called in a worker")

    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = refuse


def drop_inherited_free_heap() -> None:
    """A leak into pages that the parent had freed would copy them, and not show as growth."""
    if free_heap_bytes() > 32 * MB:
        release_free_heap()


def keep_heap_warm() -> None:
    """Have glibc reuse freed samples' memory instead of faulting fresh pages in for each."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        if not mallopt(_M_MMAP_THRESHOLD, 256 << 20):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc before 2.35 takes.
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def find_thread_pools() -> list[Any]:
    """The loaded OpenMP and BLAS libraries. Before a fork, it spares each child the search."""
    return _thread_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _thread_pools(modules_loaded: int) -> list[Any]:
    import threadpoolctl

    try:
        return list(threadpoolctl.ThreadpoolController().lib_controllers)
    except Exception:  # An odd library is no reason not to load data.
        return []


def use_one_core(thread_pools: list[Any] | None = None) -> None:
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    torch.set_num_threads(1)
    for library in find_thread_pools() if thread_pools is None else thread_pools:
        if library.num_threads != 1:
            library.set_num_threads(1)
            # OpenBLAS answers that call by starting a thread per core, each of which spins.
            if stop := getattr(library.dynlib, "blas_thread_shutdown_", None):
                stop()
    if set_threads := getattr(sys.modules.get("cv2"), "setNumThreads", None):
        set_threads(0)
    keep_collation_out_of_dev_shm()


def restore_cores(cores: set[int]) -> None:
    """A library's hook on a fork, or its OpenMP runtime, may have bound all workers to one."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # The cgroup has lost them since.
            os.sched_setaffinity(0, cores)
