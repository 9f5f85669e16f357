"""Open files and connections that a forked worker inherits."""

import contextlib
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Mapping
from typing import Any

from stoker._inspect.objects import is_a, package_of
from stoker._inspect.walk import walk

if sys.platform != "win32":
    import fcntl


def fragile_handles(roots: Mapping[str, Any]) -> str | None:
    """Name the open handles that are known to break when several processes share them."""
    kinds = ((node, _open_kind(node.value)) for node in walk(roots, budget=400, share=3))
    found = [f"{node.name} (an open {kind})" for node, kind in kinds if kind]
    if not found:
        return None
    listed = ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")
    return (
        f"Forked workers will inherit {listed}. Such a handle is not safe to share between "
        "processes: reads can fail, hang or return the wrong data. Keep only its path or address, "
        "and open it in each worker, on first use in __getitem__ or in worker_init_fn."
    )


def _open_kind(value: Any) -> str | None:
    with contextlib.suppress(Exception):
        if is_a(value, "_socket", "socket"):
            return "socket" if sys.modules["_socket"].socket.fileno(value) >= 0 else None
        if is_a(value, "sqlite3", "Cursor"):
            value = sys.modules["sqlite3"].Cursor.connection.__get__(value)
        if is_a(value, "sqlite3", "Connection"):
            sys.modules["sqlite3"].Connection.total_changes.__get__(value)  # Raises once closed.
            return "SQLite connection"
        if is_a(value, "h5py", "HLObject"):
            return "HDF5 file" if value.id.valid else None
        if package_of(type(value)) == "tables" and is_a(value, "tables", "File"):
            return "HDF5 file" if value.isopen else None
    return None


def reopen_read_files(roots: Mapping[str, Any]) -> None:
    """In a forked child, give every regular file that is open for reading its own offset.

    One that is open for writing too may be a shared log, and counts only if `roots` hold it.
    """
    try:
        names = os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    except OSError:
        return
    held = functools.cache(lambda: _descriptors_in(roots))
    for name in names:
        # The listing's own descriptor fails, as does a file that may not be opened again.
        with contextlib.suppress(OSError):
            _reopen(int(name), held)


def _descriptors_in(roots: Mapping[str, Any]) -> set[int]:
    held = (node.value for node in walk(roots, budget=400, share=3))
    files = (one for one in held if type(one) in (io.FileIO, io.BufferedRandom))
    return {file.fileno() for file in files if not file.closed}


def _reopen(descriptor: int, held: Callable[[], set[int]]) -> None:
    flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
    if flags & os.O_ACCMODE == os.O_WRONLY or not stat.S_ISREG(status.st_mode):
        return
    if flags & os.O_ACCMODE == os.O_RDWR and (descriptor <= 2 or descriptor not in held()):
        return
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    if sys.platform == "darwin":
        path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    else:
        path = b"/proc/self/fd/%d" % descriptor  # Leads to a deleted file too.
    fresh = os.open(path, flags & ~(os.O_NOFOLLOW | os.O_CREAT | os.O_TRUNC | os.O_EXCL))
    try:
        if os.path.samestat(status, os.fstat(fresh)):
            os.lseek(fresh, position, os.SEEK_SET)
            os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(fresh)
