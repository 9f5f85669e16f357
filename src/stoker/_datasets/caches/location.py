"""Finding or making the store for a dataset: at a path, or unnamed and shared among ranks."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import os
import shutil
from multiprocessing import util
from typing import Any, NamedTuple

import torch.distributed
import xxhash
from filelock import FileLock

from stoker._datasets.caches.owner import other_dataset, warn_if_others_can_write
from stoker._datasets.caches.store import Store, is_stokers, overhead
from stoker._system import memfd
from stoker._system.files import FilePool, NamedFile, UnnamedFile
from stoker._system.host import available_memory
from stoker._system.places import own_folder, scratch_folder
from stoker._util.errors import warn

FILE_NAME = "samples.stoker-cache"
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_made: collections.Counter[str] = collections.Counter()


class Home(NamedTuple):
    """A cache's store, and where it is."""

    store: Store
    place: str  # for messages
    room: int  # the size that the file may reach if the caller sets no limit
    address: str  # a path by which another process of this host may open the file


def named_home(folder: str, label: dict[str, Any], dataset: Any) -> Home:
    """The store in `folder`. One that another dataset left there is replaced, with a warning."""
    path = os.path.join(folder, FILE_NAME)
    os.makedirs(folder, exist_ok=True)
    writable = os.access(folder, os.W_OK)
    with FileLock(path + ".lock") if writable else contextlib.nullcontext():
        store = _stored(path, label, dataset, writable) or _create(path, label)
    return Home(store, folder, store.file.size() + shutil.disk_usage(folder).free * 9 // 10, path)


def _stored(path: str, label: dict[str, Any], dataset: Any, writable: bool) -> Store | None:
    """The store at `path` if it is this dataset's. Otherwise the path is cleared."""
    folder, file = os.path.dirname(path), NamedFile(path, os.O_RDWR if writable else os.O_RDONLY)
    try:
        store = Store.load(file)
    except FileNotFoundError:
        return None
    except ValueError as error:
        problem = str(error)
    else:
        warn_if_others_can_write(path)
        if not (difference := other_dataset(store, label, dataset, folder)):
            if writable and store.label["code"] != label["code"]:
                samples = {**store.label["samples"], **label["samples"]}
                store.relabel({"code": label["code"], "samples": samples})
            return store
        problem = f"is stale: another dataset made it ({difference})"
        del store
    proven = is_stokers(bytes(file.view[: overhead(0)]))
    del file  # Windows removes no file that is open.
    if proven:
        warn(f"The cache in {folder} {problem}. It is not used, and is filled anew.")
        os.unlink(path)  # A new file, so that whoever still uses this one keeps their samples.
    else:
        os.rename(path, aside := f"{path}.{os.urandom(4).hex()}")
        warn(f"The cache in {folder} {problem}, or is no cache. It is kept as {aside}.")
    return None


def _create(path: str, label: dict[str, Any]) -> Store:
    file = NamedFile(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    file.open()
    try:
        return Store.create(file, label)
    except OSError:
        _remove(path)
        raise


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
        _remove_dead_notes(folder)
        home = None
        for number in itertools.count():
            if not os.path.islink(note := os.path.join(folder, f"{label['meeting']}.{number}")):
                break
            home = home or _join(note, label["meeting"])
        home = home or _new_unnamed(label, expected_bytes)
        os.symlink(f"{home.address}@{home.store.start}", note)
    util.Finalize(home.store, _remove, (note,), exitpriority=0)
    return home


def reopen(address: str, start: int, field: str, value: str) -> Store | None:
    """The store at `address`, if it is still the one whose label has this value."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(address):
            named = os.path.basename(address) == FILE_NAME
            file = NamedFile(address, os.O_RDWR) if named else UnnamedFile.reopen(address)
            if (store := Store.load(file, start)).label.get(field) == value:
                if named:
                    warn_if_others_can_write(address)
                return store
    return None


def _join(note: str, meeting: str) -> Home | None:
    """A note is a symbolic link whose text is a store's address and start."""
    with contextlib.suppress(OSError, ValueError):
        address, _, start = os.readlink(note).partition("@")
        if store := reopen(address, int(start), "meeting", meeting):
            return _unnamed(store)
    return None


@functools.cache
def _remove_dead_notes(folder: str) -> None:
    """Those of ranks that were killed. Once is enough for a process."""
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(OSError):
            if entry.is_symlink() and not os.path.exists(os.readlink(entry).partition("@")[0]):
                os.unlink(entry)


def _new_unnamed(label: dict[str, Any], expected_bytes: int) -> Home:
    free = available_memory()
    # The estimate rests on a few samples, so it may be out by a factor of two.
    if memfd.works() and overhead(label["length"]) + expected_bytes <= free // 4:
        place, room = "memory", free // 2
    else:
        place = scratch_folder()
        room = shutil.disk_usage(place).free // 2
    with _pool(place).next_file() as (file, shares):
        label = {**label, "place": place[-200:], "room": room, "shares_file": shares}
        return _unnamed(Store.create(file, label))


@functools.cache
def _pool(place: str) -> FilePool:
    on_disk = functools.partial(UnnamedFile.on_disk, place)
    return FilePool(UnnamedFile.in_memory if place == "memory" else on_disk)


def _unnamed(store: Store) -> Home:
    address = f"/proc/{os.getpid()}/fd/{store.file.open().fd}"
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
