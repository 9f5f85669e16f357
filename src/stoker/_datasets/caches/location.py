"""Finding or making the store for a dataset: at a path, or unnamed and shared among ranks."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import shutil
from typing import Any, NamedTuple

import xxhash
from filelock import FileLock

from stoker._datasets.caches.owner import other_dataset
from stoker._datasets.caches.store import Store, is_stokers, overhead
from stoker._system import meeting, memfd
from stoker._system.files import FilePool, NamedFile, UnnamedFile
from stoker._system.host import available_memory
from stoker._system.places import scratch_folder, warn_if_others_can_write
from stoker._util.errors import warn

FILE_NAME = "samples.stoker-cache"
_made: collections.Counter[str] = collections.Counter()


class Home(NamedTuple):
    """A store, and where it lies."""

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
        warn_if_others_can_write(path, "cached()")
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
    job = meeting.job()
    if job is None or not label["samples"]:
        return _unnamed(_new_unnamed(label, expected_bytes))
    key = xxhash.xxh3_128_hexdigest(json.dumps([job, label]).encode())
    _made[key] += 1  # A rank's second cache of such a dataset meets the other ranks' second.
    name = f"{key}-{_made[key]}"
    make = functools.partial(_new_unnamed, {**label, "meeting": name}, expected_bytes)

    def join(address: str, start: int) -> Store | None:
        return reopen(address, start, "meeting", name)

    return _unnamed(meeting.meet(name, join, make, lambda store: (store.file, store.start)))


def reopen(address: str, start: int, field: str, value: str) -> Store | None:
    """The store at `address`, if it is still the one whose label has this value."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(address):
            named = os.path.basename(address) == FILE_NAME
            file = NamedFile(address, os.O_RDWR) if named else UnnamedFile.reopen(address)
            if (store := Store.load(file, start)).label.get(field) == value:
                if named:
                    warn_if_others_can_write(address, "cached()")
                return store
    return None


def _new_unnamed(label: dict[str, Any], expected_bytes: int) -> Store:
    free = available_memory()
    # The estimate rests on a few samples, so it may be out by a factor of two.
    if memfd.works() and overhead(label["length"]) + expected_bytes <= free // 4:
        place, room = "memory", free // 2
    else:
        place = scratch_folder()
        room = shutil.disk_usage(place).free // 2
    with _pool(place).next_file() as (file, shares):
        label = {**label, "place": place[-200:], "room": room, "shares_file": shares}
        return Store.create(file, label)


@functools.cache
def _pool(place: str) -> FilePool:
    on_disk = functools.partial(UnnamedFile.on_disk, place)
    return FilePool(UnnamedFile.in_memory if place == "memory" else on_disk)


def _unnamed(store: Store) -> Home:
    address = meeting.address_of(store.file)
    return Home(store, store.label["place"], store.label["room"], address)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
