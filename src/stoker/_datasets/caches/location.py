"""Finding or making the store for a dataset: at a path, or unnamed and shared among ranks."""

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
from stoker._datasets.fingerprint.sources import SourceChanges, Survey, kept_lines
from stoker._system import meeting, memfd
from stoker._system.files import FilePool, NamedFile, UnnamedFile, WriteLock
from stoker._system.host import available_memory
from stoker._system.places import make_private, refuse_if_others_can_write, remove, scratch_folder
from stoker._util.errors import warn

FILE_NAME = "samples.stoker-cache"
SOURCES_ENDING = ".sources"
_made: collections.Counter[str] = collections.Counter()


class Home(NamedTuple):
    """A store, and where it lies."""

    store: Store
    place: str  # for messages
    room: int  # the size that the file may reach if the caller sets no limit
    address: str  # a path by which another process of this host may open the file


def named_home(folder: str, label: dict[str, Any], dataset: Any, survey: Survey) -> Home:
    """The store in `folder`. One that another dataset left there is replaced, with a warning."""
    path = os.path.join(folder, FILE_NAME)
    make_private(path, path + SOURCES_ENDING)
    writable = os.access(folder, os.W_OK)
    with FileLock(path + ".lock", mode=0o600) if writable else contextlib.nullcontext():
        store = _stored(path, label, dataset, survey, writable) or _create(path, label, survey)
    return Home(store, folder, store.file.size() + shutil.disk_usage(folder).free * 9 // 10, path)


def _stored(
    path: str, label: dict[str, Any], dataset: Any, survey: Survey, writable: bool
) -> Store | None:
    """The store at `path`, less its stale samples, if it is this dataset's. Else it is removed."""
    folder, file = os.path.dirname(path), NamedFile(path, os.O_RDWR if writable else os.O_RDONLY)
    try:
        store = Store.load(file)
    except FileNotFoundError:
        return None
    except ValueError as error:
        problem = str(error)
    else:
        refuse_if_others_can_write(path)  # It may have appeared since the first look.
        changes, sources = SourceChanges(), path + SOURCES_ENDING
        if store.version > 1:
            changes = survey.changes(sources, store.label["id"])
        difference = other_dataset(store, label, dataset, folder, changes)
        if not difference and (writable or not changes.reason):
            if writable:
                _bring_up_to_date(store, label, survey, changes, sources)
            return store
        problem = f"is stale: another dataset made it ({difference or changes.reason})"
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


def _bring_up_to_date(
    store: Store, label: dict[str, Any], survey: Survey, changes: SourceChanges, sources: str
) -> None:
    if changes.indices or store.version == 1:
        with WriteLock(store.file.open()):  # No process adds a sample meanwhile.
            store.forget(changes.indices or [])
            lines = kept_lines(sources, changes) if changes.indices else survey.adopted()
            survey.save(sources, lines, store.label["id"])
    samples = {**store.label["samples"], **label["samples"]}
    if store.version == 1 or changes.indices or store.label["code"] != label["code"]:
        store.relabel({"code": label["code"], "samples": samples})


def _create(path: str, label: dict[str, Any], survey: Survey) -> Store:
    file = NamedFile(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    file.open()
    try:
        store = Store.create(file, label)
        survey.save(path + SOURCES_ENDING, owner=store.label["id"])
    except OSError:
        remove(path)
        raise
    return store


def unnamed_home(label: dict[str, Any], expected_bytes: int, survey: Survey | None) -> Home:
    """A store that vanishes with its last user. The ranks of a host get the same one."""
    job = meeting.job()
    if job is None or survey is None or not label["samples"]:
        store = _new_unnamed(label, expected_bytes)
    else:
        text = json.dumps([job, label, survey.digests], sort_keys=True)
        key = xxhash.xxh3_128_hexdigest(text.encode())
        _made[key] += 1  # A rank's second cache of such a dataset meets the other ranks' second.
        name = f"{key}-{_made[key]}"
        join = functools.partial(reopen, field="meeting", value=name)
        make = functools.partial(_new_unnamed, {**label, "meeting": name}, expected_bytes)
        store = meeting.meet(name, join, make, lambda store: (store.file, store.start))
    return Home(store, store.label["place"], store.label["room"], meeting.address_of(store.file))


def reopen(address: str, start: int, field: str, value: str) -> Store | None:
    """The store at `address`, if it is still the one whose label has this value."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(address):
            named = os.path.basename(address) == FILE_NAME
            file = NamedFile(address, os.O_RDWR) if named else UnnamedFile.reopen(address)
            if (store := Store.load(file, start)).label.get(field) == value:
                if named:
                    refuse_if_others_can_write(address, os.path.dirname(address))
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
