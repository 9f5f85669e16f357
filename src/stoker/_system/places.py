"""Where caches go when the caller names no place, and who else can write to one."""

import contextlib
import os
import stat
import sys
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


def refuse_if_others_can_write(*paths: str) -> None:
    """Raise a PermissionError if another user can write to a cache's folder or to a file of it."""
    for path in filter(os.path.exists, paths):
        if who := _other_writers(os.stat(path)):
            raise PermissionError(
                f"{who} can write to {path}. A cache may hold pickles, so whoever can write to it "
                "can run code as you. Remove it, or choose a folder that only you can write to"
            )


def make_private(path: str, *others: str) -> None:
    """Make the folder of the cache at `path`, check it, and hide the cache from other users."""
    os.makedirs(folder := os.path.dirname(path), 0o700, exist_ok=True)
    refuse_if_others_can_write(folder, path, *others)
    with contextlib.suppress(OSError):  # It may be new, or on a drive that is only read.
        if (mode := os.stat(path).st_mode) & 0o077:
            os.chmod(path, mode & 0o700)


def _other_writers(status: os.stat_result) -> str:
    if sys.platform == "win32":  # Its modes say nothing of other users.
        return ""
    if status.st_uid not in (os.geteuid(), 0):
        return f"its owner, user {status.st_uid},"
    if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX:
        return ""  # As in /tmp, nobody can replace another's file.
    if status.st_mode & stat.S_IWOTH:
        return "every user"
    if status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid):
        return f"every member of group {status.st_gid}"
    return ""


def _is_private_group(number: int) -> bool:
    """Whether a group is this user's alone. Many systems make new files writable by that."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # a container's user without a name
        return number == os.geteuid()
    return {group.gr_name, *group.gr_mem} == {user}


def remove(*paths: str) -> None:
    """Remove files, but for those that are gone already or cannot be removed."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
