"""Where caches go when the caller names no place."""

from __future__ import annotations

import os
import tempfile

import psutil

from stoker._util.errors import StokerError


def scratch_folder() -> str:
    """$STOKER_CACHE_DIR, or else a temporary folder that is on a disk rather than in RAM."""
    if chosen := os.environ.get("STOKER_CACHE_DIR"):
        os.makedirs(chosen := os.path.abspath(os.path.expanduser(chosen)), exist_ok=True)
        return chosen
    folder = tempfile.gettempdir()
    mounts = psutil.disk_partitions(all=True)
    in_ram = folder == "/tmp" and any((m.mountpoint, m.fstype) == (folder, "tmpfs") for m in mounts)
    return "/var/tmp" if in_ram and os.access("/var/tmp", os.W_OK) else folder


def own_folder(purpose: str) -> str:
    """A scratch folder that only this user can write to."""
    user = os.getuid() if hasattr(os, "getuid") else None
    folder = os.path.join(scratch_folder(), f"stoker-{purpose}-{'user' if user is None else user}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if user is not None and os.lstat(folder).st_uid != user:
        raise StokerError(f"{folder} belongs to another user: set STOKER_CACHE_DIR")
    return folder
