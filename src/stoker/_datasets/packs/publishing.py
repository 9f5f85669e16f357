"""The move of a finished draft into place, which harms nothing that `pack` did not write."""

import os
import shutil
from collections.abc import Iterable

from stoker._datasets.packs import manifest
from stoker._datasets.packs.draft import MARK, PROGRESS, Draft, is_draft
from stoker._datasets.packs.object_store import ObjectStore
from stoker._util.errors import StokerError

LOCK_ENDING = ".stoker-lock"
# What a folder may hold and still count as empty. The third is the lock of stoker 0.1.0.
_HARMLESS = (".partial", ".partial" + LOCK_ENDING, ".partial.lock", "lost+found")


def make_way(place: str, folder: str, is_url: bool) -> None:
    """Refuse a place or a draft folder that holds anything else, and undo a stopped move."""
    if os.path.lexists(folder) and not is_draft(folder):
        raise StokerError(f"pack works in {folder}, which holds something else: move that away")
    if is_url or not os.path.lexists(place):
        return
    if not os.path.isdir(place):
        raise _taken(place)
    names = sorted(set(os.listdir(place)).difference(_HARMLESS))
    for name in names:
        if not _is_copy(os.path.join(place, name), os.path.join(folder, name)):
            raise _taken(place, f" (it holds {name!r})")
    for name in names:
        os.unlink(os.path.join(place, name))


def _taken(place: str, detail: str = "") -> StokerError:
    return StokerError(f"{place} exists and is not a pack{detail}: give a new or empty folder")


def _is_copy(path: str, shard: str) -> bool:
    """Whether `path` is a link to a file of the draft, or a copy of its beginning."""
    is_data = shard.endswith((".arrow", manifest.SOURCES))
    if not (is_data and os.path.isfile(shard) and os.path.isfile(path)):
        return False
    with open(path, "rb") as copy, open(shard, "rb") as original:
        while chunk := copy.read(manifest.CHUNK):
            if chunk != original.read(len(chunk)):
                return False
    return True


def check_upload(draft: Draft, store: ObjectStore, name: str) -> None:
    if not draft.began_upload(name) and store.has(name):
        raise StokerError(
            f"{store.where(name)} exists, and no attempt on this host wrote it: "
            "remove it or choose another URL"
        )


def upload(draft: Draft, store: ObjectStore, shards: Iterable[str]) -> None:
    for name in shards:
        check_upload(draft, store, name)
        draft.note_upload(name)
        store.upload(os.path.join(draft.folder, name), name)
    store.upload(os.path.join(draft.folder, manifest.NAME), manifest.NAME)
    draft.remove()


def move(draft: Draft, place: str, shards: Iterable[str]) -> None:
    """At once, or else with the manifest last."""
    if not os.path.exists(place):
        os.rename(draft.folder, place)
        for name in (PROGRESS, MARK):
            os.unlink(os.path.join(place, name))
        return
    for name in shards:
        _link_or_copy(os.path.join(draft.folder, name), os.path.join(place, name))
    if os.path.lexists(target := os.path.join(place, manifest.NAME)):
        raise _taken(place, f" (it holds {manifest.NAME!r})")
    os.replace(os.path.join(draft.folder, manifest.NAME), target)
    draft.remove()


def _link_or_copy(source: str, target: str) -> None:
    """Neither replaces a file."""
    try:
        os.link(source, target)
    except OSError:
        with open(source, "rb") as original, open(target, "xb") as copy:
            shutil.copyfileobj(original, copy, manifest.CHUNK)
