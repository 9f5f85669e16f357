"""Whether a process of this host has a file open for writing.

The kernel reports no write through a memory map, so such a file may change unseen at any time.
"""

import functools
import os
import re
import signal
import sys

if sys.platform == "linux":
    import fcntl

# These refuse leases for reasons of their own, and are slow to open a file.
_REMOTE = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|lustre|gpfs|beegfs|wekafs|panfs|afs")


def can_tell(status: os.stat_result) -> bool:
    """Whether `has_writer` knows of this file. Only its owner may ask."""
    is_allowed = sys.platform == "linux" and os.geteuid() in (0, status.st_uid)
    return is_allowed and _is_local(status.st_dev)


@functools.cache
def _is_local(device: int) -> bool:
    number = re.escape(f"{os.major(device)}:{os.minor(device)}")
    try:
        with os.fdopen(os.open("/proc/self/mountinfo", os.O_RDONLY), "rb") as file:
            mounts = os.fsdecode(file.read())
    except OSError:
        return False
    found = re.search(rf"^\d+ \d+ {number} .* - (\S+)", mounts, re.MULTILINE)
    return not (found and _REMOTE.match(found[1]))


def has_writer(descriptor: int) -> bool:
    """Ask for a read lease, which the kernel refuses while there is one, and give it back."""
    try:
        # A writer that comes between the two calls sends a signal, and the usual one would kill.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
