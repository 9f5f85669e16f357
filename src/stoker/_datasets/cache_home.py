"""Finding or making the store for a dataset: at a path, or unnamed and shared among ranks."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import shutil
from multiprocessing import util
from typing import Any, NamedTuple

import torch.distributed
import xxhash
from filelock import FileLock

from stoker._datasets.cache_store import Store, overhead
from stoker._datasets.places import own_folder, scratch_folder
from stoker._datasets.shared import SharedFile
from stoker._errors import warn
from stoker._probes.host import available_memory

FILE_NAME = "samples.stoker-cache"
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_made: collections.Counter[str] = collections.Counter()


class Home(NamedTuple):
    store: Store
    place: str  # for messages
    room: int  # the size that the file may reach if the caller sets no limit
    address: str  # a path by which another process of this host may open the file


def named_home(folder: str, label: dict[str, Any]) -> Home:
    """The store in `folder`. One that another dataset left there is replaced, with a warning."""
    path = os.path.join(folder, FILE_NAME)
    os.makedirs(folder, exist_ok=True)
    writable = os.access(folder, os.W_OK)
    with FileLock(path + ".lock") if writable else contextlib.nullcontext():
        store = _stored(path, label, writable)
        if store is None:
            # A new file, so that whoever still uses the old one keeps their own samples.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            try:
                store = Store.create(SharedFile.open(path, os.O_RDWR | os.O_CREAT), label)
            except OSError:
                with contextlib.suppress(OSError):
                    os.unlink(path)
                raise
    return Home(store, folder, store.file.size() + shutil.disk_usage(folder).free * 9 // 10, path)


def _stored(path: str, label: dict[str, Any], writable: bool) -> Store | None:
    folder = os.path.dirname(path)
    try:
        store = Store.load(SharedFile.open(path, os.O_RDWR if writable else os.O_RDONLY))
        _check_owner(store.label, label)
    except FileNotFoundError:
        return None
    except ValueError as reason:
        warn(f"The cache in {folder} {reason}. It is not used, and is filled anew.")
        return None
    if label["length"] and not store.label["samples"].keys() & label["samples"].keys():
        warn(
            f"The cache in {folder} is trusted on length and code alone: the dataset raised an "
            "error for each sample that was to be compared."
        )
    return store


def _check_owner(stored: dict[str, Any], label: dict[str, Any]) -> None:
    if stored["length"] != label["length"]:
        reason = f"its length was {stored['length']:,}, not {label['length']:,}"
    elif stored["code"] != label["code"]:
        reason = "its code, or its choice of samples, was different"
    else:
        samples = label["samples"].items()
        changed = [at for at, digest in samples if stored["samples"].get(at, digest) != digest]
        if not changed:
            return
        reason = f"sample {changed[0]} was different"
    raise ValueError(f"is stale: another dataset made it ({reason})")


def unnamed_home(label: dict[str, Any], expected_bytes: int) -> Home:
    """A store that vanishes with its last user. The ranks of a host get the same one."""
    job = _job()
    if job is None or not label["samples"] or not os.path.isdir("/proc/self/fd"):
        return _new_unnamed(label, expected_bytes)
    key = xxhash.xxh3_128_hexdigest(json.dumps([job, label]).encode())
    _made[key] += 1  # A rank's second cache of such a dataset meets the other ranks' second.
    label = {**label, "meeting": f"{key}-{_made[key]}"}
    folder = own_folder("ranks")
    with FileLock(os.path.join(folder, "lock")):
        home = _join(folder, label) or _new_unnamed(label, expected_bytes)
        note = os.path.join(folder, f"{label['meeting']}.{os.getpid()}")
        _remove(note)
        os.symlink(home.address, note)
    util.Finalize(home.store, _remove, (note,), exitpriority=0)
    return home


def reopen(address: str, field: str, value: str) -> Store | None:
    """The store at `address`, if it is still the one whose label has this value."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(address):
            store = Store.load(SharedFile.open(address, os.O_RDWR))
            if store.label.get(field) == value:
                return store
    return None


def _join(folder: str, label: dict[str, Any]) -> Home | None:
    for name in os.listdir(folder):
        note = os.path.join(folder, name)
        if not os.path.exists(note):  # Its rank was killed.
            _remove(note)
        elif name.startswith(label["meeting"] + ".") and (
            store := reopen(note, "meeting", label["meeting"])
        ):
            return _unnamed(store)
    return None


def _new_unnamed(label: dict[str, Any], expected_bytes: int) -> Home:
    free = available_memory()
    # The estimate rests on a few samples, so it may be out by a factor of two.
    if hasattr(os, "memfd_create") and overhead(label["length"]) + expected_bytes <= free // 4:
        file, place, room = SharedFile.in_memory(), "memory", free // 2
    else:
        place = scratch_folder()
        file, room = SharedFile.on_disk(place), shutil.disk_usage(place).free // 2
    return _unnamed(Store.create(file, {**label, "place": place[-200:], "room": room}))


def _unnamed(store: Store) -> Home:
    address = f"/proc/{os.getpid()}/fd/{store.file.fd}"
    return Home(store, store.label["place"], store.label["room"], address)


def _job() -> str | None:
    """What the ranks of one launch have in common, or None if this process is no rank."""
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not joined and all(os.environ.get(name, "1") == "1" for name in _RANK_COUNTS):
        return None
    if port := os.environ.get("MASTER_PORT"):
        return f"{os.environ.get('MASTER_ADDR')}:{port}"
    return str(os.getppid())


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
