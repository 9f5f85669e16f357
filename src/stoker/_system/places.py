"""Where caches go when the caller names no place, and who else can write to one."""

from __future__ import annotations

import os
import stat
import sys
import tempfile

import psutil

from stoker._util.errors import StokerError, warn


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


def warn_if_others_can_write(path: str, chooser: str) -> None:
    """`chooser` is the function or option that was given the cache's folder."""
    for part in (path, os.path.dirname(path)):
        if who := _other_writers(os.stat(part)):
            warn(
                f"{who} can write to {part}. A cache may hold pickles, so whoever can write to it "
                f"can run code as you. Give {chooser} a folder that only you can write to."
            )
            return


def _other_writers(status: os.stat_result) -> str:
    if sys.platform == "win32":  # Its modes say nothing of other users.
        return ""
    if status.st_uid not in (os.geteuid(), 0):
        return f"Its owner, user {status.st_uid},"
    if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX:
        return ""  # As in /tmp, nobody can replace another's file.
    if status.st_mode & stat.S_IWOTH:
        return "Every user"
    if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid):
        return f"Every member of group {status.st_gid}"
    return ""


def _is_private_group(number: int) -> bool:
    """Many systems give each user a group of their own, and make new files writable by it."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # a container's user without a name
        return number == os.geteuid()
    return {group.gr_name, *group.gr_mem} == {user}
