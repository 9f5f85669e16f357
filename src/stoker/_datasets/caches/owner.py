"""Whose a stored cache is: which dataset made it, and who else can write to it."""

from __future__ import annotations

import os
import stat
import sys
from typing import Any

from stoker._datasets.caches import entry
from stoker._datasets.caches.store import Store
from stoker._datasets.fingerprint.code_digest import is_same_code, unproven
from stoker._datasets.fingerprint.probe import first_difference, spread
from stoker._util.errors import warn

_OTHER_CODE = "its code, or its choice of samples, was different"


def other_dataset(store: Store, label: dict[str, Any], dataset: Any, folder: str) -> str:
    """How the dataset that made the store differed from this one, if it did."""
    stored = store.label
    if stored["length"] != label["length"]:
        return f"its length was {stored['length']:,}, not {label['length']:,}"
    same_code = stored["code"] == label["code"] or is_same_code(stored["code"], dataset)
    if same_code is False:
        return _OTHER_CODE
    for key, digest in label["samples"].items():
        # The digest of an object such as a Path can change with Python, so the entry decides.
        if stored["samples"].get(key, digest) != digest and (
            not store.get([int(key)]) or _first_changed(store, dataset, [int(key)]) is not None
        ):
            return f"sample {key} was different"
    if same_code is None:
        filled = store.filled()
        compared = [int(filled[at]) for at in spread(len(filled))]
        if _first_changed(store, dataset, compared) is not None:
            return _OTHER_CODE
        if len(compared) < len(filled):
            warn(unproven(f"The cache in {folder}", len(compared)))
    if label["length"] and not stored["samples"].keys() & label["samples"].keys():
        warn(
            f"The cache in {folder} is trusted on length and code alone: the dataset raised an "
            "error for each sample that was to be compared."
        )
    return ""


def _first_changed(store: Store, dataset: Any, indices: list[int]) -> int | None:
    def stored(index: int) -> Any:
        return entry.decode((store.get([index]) or [])[0])

    def as_stored(sample: Any) -> Any:
        return entry.decode(memoryview(entry.encode(sample)))

    return first_difference(dataset, indices, as_stored, stored)


def warn_if_others_can_write(path: str) -> None:
    for part in (path, os.path.dirname(path)):
        if who := _other_writers(os.stat(part)):
            warn(
                f"{who} can write to {part}. A cache holds pickles, so whoever can write to it "
                "can run code as you. Give cached() a folder that only you can write to."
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
